"""Has the sandbox's API server call the webhook of a controller that runs beside it, outside any pod."""

import base64
from datetime import UTC, datetime

from kthena.api.names import MODEL_SERVING
from kthena.client.client import ApiError
from kthena.controller.certificates import generate
from kthena.install.manifests import WEBHOOK_PATH, Install
from kthena.plugins.registry import Registry
from kthena.sandbox.api import Api
from kthena.sandbox.control_plane import ControlPlane
from kthena.sandbox.processes import free_port

# Not the install's name, so that `kthena manifests` can be applied as well.
_NAME = "kthena-sandbox"


def register(api: Api, plane: ControlPlane, registry: Registry) -> list[str]:
    """Gives the flags with which the controller serves it."""
    certificate, key = generate("localhost", datetime.now(UTC))
    port = free_port()
    address = {"url": f"https://localhost:{port}{WEBHOOK_PATH}", "caBundle": base64.b64encode(certificate).decode()}
    api.apply(Install(registry).webhook_configuration(_NAME, address))
    return [
        f"--port={port}",
        f"--tls-cert-file={plane.write('webhook.crt', certificate.decode())}",
        f"--tls-private-key-file={plane.write('webhook.key', key.decode())}",
    ]


def is_called(api: Api) -> bool:
    """Its failure policy is `Ignore`, so only a refusal shows that it works."""
    role = {"name": "any", "workerReplicas": 0, "entryTemplate": {"spec": {"containers": []}}}
    invalid = {
        "apiVersion": MODEL_SERVING.api_version,
        "kind": MODEL_SERVING.kind,
        "metadata": {"generateName": "probe-"},
        "spec": {"template": {"roles": [role]}},
    }
    try:
        api.run(api.client.create(MODEL_SERVING, "default", invalid, dry_run=True))
    except ApiError as error:
        if "admission webhook" not in str(error):
            raise
        return True
    return False

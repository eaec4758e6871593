from kthena import container
from kthena.testing import check_contract
from tests.support import readme
from tests.support.specs import role, serving


def test_the_readmes_plugin_mounts_the_cache_in_the_role_that_its_manifest_names():
    defined = {}
    exec(readme.block("python"), defined)
    manifest = serving(role("prefill"), role("decode"), plugins=readme.plugins())

    made = check_contract(manifest, {"model-cache": defined["ModelCache"]})

    decode, prefill = (made.get("Pod", f"llm-0-{name}-0-0") for name in ("decode", "prefill"))
    assert decode["spec"]["volumes"] == [{"name": "models", "hostPath": {"path": "/var/lib/models"}}]
    assert container(decode)["volumeMounts"] == [{"name": "models", "mountPath": "/models", "readOnly": True}]
    assert "volumes" not in prefill["spec"]

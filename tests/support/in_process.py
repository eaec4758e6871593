"""A controller in the test's own process, so that its patience can be shortened."""

from kthena.client.client import Client
from kthena.client.credentials import Credentials
from kthena.controller.manager import Manager, Options
from kthena.controller.process import Service, ServiceOptions
from kthena.plugins.registry import Registry
from kthena.testing import wait_for
from tests.support.plugins import CLASSES


def run_controller(site, kubeconfig, namespaces):
    """Gives its manager. It ends with the test."""
    managers, registry = [], Registry(CLASSES)

    async def run():
        async with Client(Credentials(str(kubeconfig))) as client:
            managers.append(Manager(client, registry, Options(namespaces), "kthena-system"))
            await Service(managers[0], client, registry, "kthena-system", ServiceOptions()).run()

    site.cleanup.callback(site.api.spawn(run()).cancel)
    return wait_for(lambda: managers, "the controller to start")[0]

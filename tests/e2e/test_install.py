"""The controller as `kthena manifests` installs it: two pods, with their own token and webhook."""

import pytest

from kthena import MODEL_SERVING, Kind
from kthena.client.client import ApiError
from kthena.client.lease import LEASE
from kthena.controller.certificates import WEBHOOK_CONFIGURATION
from kthena.install import manifests as install
from kthena.k8s.kinds import POD
from tests.e2e.real_site import STAY, RealSite, passes, pod_of, shell
from tests.support.site import kthena
from tests.support.specs import plugin, role, rolling, serving

DEPLOYMENT = Kind("apps/v1", "Deployment", "deployments")


@pytest.fixture
def home(site, kthena_image):
    """The controller's namespace. It is not the default one, where the sandbox has granted rights already."""
    site.stop_controller()
    home = RealSite(site.box)
    site.cleanup.callback(home.close)
    home.kubectl("apply", "-f", "-", input=kthena("manifests", "--image", kthena_image, "-n", home.namespace).stdout)
    home.cleanup.callback(uninstall, home)
    home.cleanup.callback(
        site.api.delete, WEBHOOK_CONFIGURATION, install.cluster_wide(install.WEBHOOK_NAME, home.namespace)
    )
    both_are_ready(home)
    return home


def uninstall(home):
    home.delete(DEPLOYMENT, install.NAME)
    home.until(lambda: not home.list(POD), "the controller pods to end")


def both_are_ready(home):
    home.until(lambda: home.get(DEPLOYMENT, install.NAME)["status"].get("readyReplicas") == 2, "both controller pods")


def leader(home):
    holder = home.get(LEASE, install.NAME)["spec"].get("holderIdentity", "")
    return next((pod for pod in home.names(POD) if holder.startswith(pod)), None)


def refusal(site, manifest):
    try:
        site.api.run(site.api.client.create(MODEL_SERVING, site.namespace, manifest, dry_run=True))
    except ApiError as error:
        return str(error)
    return None


def version(name):
    pod = pod_of(shell(f"echo {name}; sleep 1; touch /tmp/up; {STAY}", readinessProbe=passes("test -e /tmp/up")))
    return serving(role(workers=1, pod=pod), replicas=4, rolloutStrategy=rolling(maxUnavailable=1))


def test_its_webhook_answers_and_losing_the_leader_in_mid_rollout_breaks_no_budget(site, home):
    message = site.until(lambda: refusal(site, serving(plugins=[plugin("gateway-rout")])), "the webhook")
    assert "did you mean 'gateway-route'" in message
    site.up(version("v1"))
    before, history, first = site.uids(), site.history(), leader(home)

    site.apply(version("v2"))
    site.until(lambda: site.uids().items() - before.items(), "the first new pod")
    home.delete(POD, first)
    home.until(lambda: leader(home) not in (None, first), "the standby to lead")
    left_to_the_successor = before.items() & site.uids().items()
    site.available()

    assert left_to_the_successor and not before.items() & site.uids().items()
    assert history.fewest_ready(2) == 3 and history.most_existing() == 4
    assert list(history.created().values()) == [1] * 8
    assert site.box.logs("llm-0-server-0-0", site.namespace) == "v2\n"
    both_are_ready(home)
    for pod in home.list(POD):
        assert pod["status"]["containerStatuses"][0]["restartCount"] == 0
        assert '"level":"error"' not in site.box.logs(pod["metadata"]["name"], home.namespace).lower()

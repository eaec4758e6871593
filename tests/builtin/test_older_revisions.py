"""Objects of the whole ModelServing that pods of an older revision need, once their plugin is removed or edited."""

import pytest

from kthena import CONFIG_MAP, POD, Plugin, hookimpl
from kthena.api.names import PAUSE, STOP
from kthena.plan.planner import plan
from kthena.plugins.cluster import StaticSource
from plugins_builtin.endpoint_picker.rbac import ROLE, ROLE_BINDING
from tests.builtin.serving_bench import ACCOUNT, DEPLOYMENT, POOL, Bench, picker, route, split_roles
from tests.support.specs import BY_ROLE, plugin, role, rolling, serving, template

NEEDED = {ACCOUNT: "llm-sidecar-sa", ROLE: "llm-sidecar-role", ROLE_BINDING: "llm-sidecar-rb", POOL: "llm-sidecar-pool"}
DECODER = "llm-0-decode-0-0"


def present(cluster):
    return {kind: name for kind, name in NEEDED.items() if name in cluster.names(kind)}


def test_a_protected_decode_pod_is_made_again_after_the_picker_is_removed(site):
    def version(partition, *plugins):
        return serving(*split_roles(), replicas=2, plugins=[*plugins], rolloutStrategy=rolling(partition=partition))

    site.up(version(1, picker()))
    site.until(lambda: present(site) == NEEDED, "the sidecar's objects")
    # A new account of the same name would void the tokens of running pods.
    account = site.get(ACCOUNT, NEEDED[ACCOUNT])["metadata"]["uid"]

    site.apply(version(1))
    site.until(lambda: "llm-epp-sa" not in site.names(ACCOUNT) and not site.names(DEPLOYMENT), "the picker to go")
    assert present(site) == NEEDED

    site.delete(ROLE_BINDING, NEEDED[ROLE_BINDING])
    site.replace_pod(DECODER)
    site.until(lambda: present(site) == NEEDED, "the binding to be repaired")
    assert site.get(POD, DECODER)["spec"]["serviceAccountName"] == NEEDED[ACCOUNT]
    assert site.get(ACCOUNT, NEEDED[ACCOUNT])["metadata"]["uid"] == account

    site.apply(version(0))
    site.until(lambda: not any(site.names(kind) for kind in (ROLE, ROLE_BINDING, POOL)) and not present(site))


@pytest.mark.parametrize("strategy", [rolling(), BY_ROLE], ids=["by group", "by role"])
@pytest.mark.parametrize("held", ["paused", "slow"])
def test_the_sidecars_objects_last_as_long_as_the_rollout(strategy, held):
    def version(*plugins, **fields):
        roles = role("prefill"), role("decode", replicas=2)
        return serving(*roles, replicas=2, plugins=[route(), *plugins], rolloutStrategy=strategy, **fields)

    bench = Bench().up(version(picker()))
    if held == "slow":
        bench.unready = {"llm-1-decode-1-0", "llm-0-decode-1-0"} if strategy == BY_ROLE else {"llm-1-decode-1-0"}
    bench.up(version(annotations={PAUSE: "true"} if held == "paused" else None))
    assert "serviceAccountName" in bench.get(POD, DECODER)["spec"]
    assert present(bench) == NEEDED and not bench.names(DEPLOYMENT)

    bench.unready = set()
    assert not present(bench.up(version())) and not bench.names(POOL)


def test_they_go_with_a_stop_and_come_back_with_the_protected_group():
    def version(*plugins, **fields):
        return serving(*split_roles(), replicas=2, plugins=[*plugins], rolloutStrategy=rolling(partition=1), **fields)

    bench = Bench().up(version(picker())).up(version())

    assert not present(bench.up(version(annotations={STOP: "true"})))
    assert present(bench.up(version())) == NEEDED
    assert bench.get(POD, DECODER)["spec"]["serviceAccountName"] == NEEDED[ACCOUNT]


def test_they_stay_for_a_role_whose_revision_is_neither_its_groups_nor_the_latest():
    def version(partition, image, *plugins):
        prefill = role("prefill", pod=template(image), partition=1)
        decode = role("decode", pod=template(image), partition=partition)
        return serving(prefill, decode, plugins=[*plugins], rolloutStrategy=BY_ROLE)

    bench = Bench().up(version(0, "app:v1")).up(version(0, "app:v2", picker())).up(version(1, "app:v3"))

    assert bench.get(POD, DECODER)["spec"]["serviceAccountName"] == NEEDED[ACCOUNT]
    assert present(bench) == NEEDED


class Mounts(Plugin):
    """A third party's, which knows nothing of revisions."""

    writes = (CONFIG_MAP,)
    file: str

    @hookimpl
    def on_pod_create(self, pod):
        pod["spec"]["volumes"] = [{"name": "file", "configMap": {"name": self.file}}]

    @hookimpl
    def serving_companions(self, ctx):
        if ctx.model_serving.metadata.annotations.get("fail") == self.file:
            raise RuntimeError("as asked")
        for name in (self.file, "shared"):
            yield {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": {"from": self.file}}


@pytest.mark.parametrize("after", [[], ["new"]], ids=["removed", "edited"])
def test_any_plugin_that_shaped_the_pods_keeps_its_objects_and_the_live_config_wins_a_name(after):
    def up(partition, files):
        plugins = [plugin("mounts", file=each) for each in files]
        bench.up(serving(replicas=2, plugins=plugins, rolloutStrategy=rolling(partition=partition)))
        assert "CompanionConflict" not in str(bench.status)
        return {
            name: bench.get(CONFIG_MAP, name)["data"]["from"] for name in bench.names(CONFIG_MAP) if "-" not in name
        }

    bench = Bench(plugins={"mounts": Mounts})
    up(1, ["old"])
    live = {"new": "new", "shared": "new"} if after else {}

    assert up(1, after) == {"old": "old", "shared": "old"} | live
    assert up(0, after) == live


@pytest.mark.parametrize("failing", ["old", "new"])
def test_a_failing_hook_of_either_config_loses_and_reverts_nothing(failing):
    def version(file, **fields):
        plugins = [plugin("mounts", file=file)]
        return serving(replicas=2, plugins=plugins, rolloutStrategy=rolling(partition=1), **fields)

    bench = Bench(plugins={"mounts": Mounts}).up(version("old")).up(version("new"))
    bench.apply(version("new", annotations={"fail": failing}), StaticSource())

    made = plan(bench.snapshot(), bench.cache)

    assert "as asked" in str(*made.effects.hook_errors)
    assert not {"old", "new", "shared"} & {write.name for write in made.writes}

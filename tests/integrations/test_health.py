"""What GitOps tools make of real statuses: the Argo CD check under Lua 5.1, and kstatus inside Helm."""

import json
from copy import deepcopy

import pytest
import yaml
from lupa.lua51 import LuaRuntime

from kthena import MODEL_SERVING, find_condition
from kthena.plan.status.report import stalled_status
from kthena.state.pods import Trouble
from tests.support.data import files, needs_data
from tests.support.programs import PROJECT

KEY = f"resource.customizations.health.{MODEL_SERVING.group}_{MODEL_SERVING.kind}"
SCRIPT = yaml.safe_load((PROJECT / "integrations/argocd/argocd-cm.yaml").read_text())["data"][KEY]
RELEASED = PROJECT / "tests/released/bdf3887"
# Argo CD opens only the base, package and table libraries, and a part of os that the check has no use for.
CLOSE_LIBRARIES = """
debug.setmetatable("", nil)
for _, name in ipairs({"string", "math", "io", "os", "debug", "coroutine", "python"}) do
  _G[name], package.loaded[name] = nil, nil
end
"""

# For Argo CD, and for kstatus.
VERDICTS = {
    "new": ("Progressing", "InProgress"),
    "edited": ("Progressing", "InProgress"),
    "starting": ("Progressing", "InProgress"),
    "unrouted": ("Progressing", "InProgress"),
    "hindered": ("Progressing", "InProgress"),
    "rolling": ("Progressing", "InProgress"),
    "canary": ("Progressing", "InProgress"),
    "shrinking": ("Progressing", "InProgress"),
    "stopping": ("Progressing", "InProgress"),
    "ready": ("Healthy", "Current"),
    "zero": ("Healthy", "Current"),
    "partitioned": ("Healthy", "Current"),
    "paused": ("Suspended", "Current"),
    "paused-rollout": ("Suspended", "InProgress"),
    "stopped": ("Suspended", "InProgress"),
    "rolled-back": ("Degraded", "Failed"),
    "role-rolled-back": ("Degraded", "Failed"),
    "overdue": ("Degraded", "Failed"),
    "invalid": ("Degraded", "Failed"),
}
ARGO = {name: verdict for name, (verdict, _) in VERDICTS.items()}


def health(obj):
    lua = LuaRuntime()
    lua.execute(CLOSE_LIBRARIES)
    lua.globals().obj = lua.table_from(obj, recursive=True)
    return dict(lua.execute(SCRIPT))


def verdicts(objects):
    return {name: health(obj)["status"] for name, obj in objects.items()}


def without(obj, *types):
    obj = deepcopy(obj)
    if "conditions" in obj["status"]:
        obj["status"]["conditions"] = [each for each in obj["status"]["conditions"] if each["type"] not in types]
    return obj


def with_counts_alone(obj):
    return without(obj, *(each["type"] for each in obj["status"]["conditions"]))


def test_argo_cd_in_each_state(recorded):
    assert verdicts(recorded.objects) == ARGO


def test_kstatus_in_each_state(recorded):
    assert recorded.kstatus == {name: verdict for name, (_, verdict) in VERDICTS.items()}


def test_the_message_says_why(recorded):
    message = {name: health(obj)["message"] for name, obj in recorded.objects.items()}

    assert message["ready"] == "Settled"
    assert message["rolling"] == "RollingOut: waiting for group rolling-1 to be available"
    assert message["invalid"].startswith("InvalidPlugin: spec.plugins[0].config.vaule: unknown field")


def test_a_stall_counts_only_for_the_spec_that_it_is_about(recorded):
    mended, unplanned = deepcopy(recorded.objects["invalid"]), deepcopy(recorded.objects["edited"])
    mended["metadata"]["generation"] += 1
    unplanned["status"] = stalled_status(unplanned, Trouble("RecordUnreadable", "a newer release wrote it"), 0)

    assert health(mended)["status"] == "Progressing"
    assert health(unplanned) == {"status": "Degraded", "message": "RecordUnreadable: a newer release wrote it"}
    # Upstream's controller, once it has taken over again, moves this on and leaves our conditions.
    mended["status"]["observedGeneration"] += 1
    assert health(mended)["status"] == "Healthy"


def test_without_reconciling_and_stalled_only_the_deadline_and_the_end_of_a_stop_are_lost(recorded):
    older = {name: without(obj, "Reconciling", "Stalled") for name, obj in recorded.objects.items()}

    assert verdicts(older) == ARGO | {"overdue": "Progressing", "stopping": "Suspended"}


def test_counts_alone_tell_done_from_not_done(recorded):
    names = ("ready", "zero", "partitioned", "starting", "rolling", "canary", "shrinking")
    counted = {name: with_counts_alone(recorded.objects[name]) for name in names}
    # Upstream leaves out a count that is zero.
    for obj in counted.values():
        obj["status"] = {key: value for key, value in obj["status"].items() if value}

    assert verdicts(counted) == {name: ARGO[name] for name in names}
    assert health(counted["rolling"])["message"] == "Groups: 2 wanted, 2 present, 1 available, 1 updated"


@pytest.mark.parametrize(
    ("of_groups", "of_role", "expected"),
    [(0, 0, "Progressing"), (1, 0, "Progressing"), (2, 0, "Healthy"), ("50%", 0, "Healthy"), (0, 1, "Healthy")],
)
def test_counts_allow_for_each_kind_of_partition(of_groups, of_role, expected):
    obj = released(RELEASED / "partitioned.json")
    obj["spec"]["rolloutStrategy"]["rollingUpdateConfiguration"]["partition"] = of_groups
    obj["spec"]["template"]["roles"][0]["partition"] = of_role

    assert health(obj)["status"] == expected


def released(path):
    return next(each for each in json.loads(path.read_text())["objects"] if each["kind"] == MODEL_SERVING.kind)


def test_statuses_of_a_release_without_reconciling():
    objects = {path.stem: released(path) for path in RELEASED.glob("*.json")}

    assert not any(find_condition(obj, "Reconciling") for obj in objects.values())
    at_rest = {"warmed-up": "Healthy", "partitioned": "Healthy", "rolled-back": "Degraded"}
    assert verdicts(objects) == dict.fromkeys(objects, "Progressing") | at_rest


@needs_data
def test_statuses_of_the_go_controller():
    objects = {path.stem: json.loads(path.read_text())["modelserving"] for path in files("recorded/*.json")}

    assert "partitioned-midway" in objects
    assert set(verdicts(objects).values()) == {"Healthy"}

"""The record on a real API server, after a later release or a person has written to it."""

import json

import pytest

from kthena.api import names
from kthena.k8s.kinds import CONFIG_MAP
from tests.support.specs import plugin, role, serving

RECORD = names.record_name("llm")
POD = "llm-0-server-0-0"


def stored(site):
    return json.loads(site.get(CONFIG_MAP, RECORD)["data"]["record"])


def store(site, record):
    site.patch(CONFIG_MAP, RECORD, {"data": {"record": json.dumps(record)}})


def first(entries):
    """The entry that holds ordinal 0."""
    return next(each for each in entries if each["ordinals"][0][0] == 0)


def levels(record):
    group = first(record["groups"])
    replica = first(group["replicas"])
    health = replica.setdefault("health", {})
    return {"top": record, "steering": record["steering"], "group": group, "replica": replica, "health": health}


def test_unknown_keys_at_every_level_survive_the_controllers_rewrites(site):
    site.up(serving(replicas=2, plugins=[plugin("progressive-rollout")], group={"restartGracePeriodSeconds": 600}))
    site.settled()
    before, record = site.uids(), stored(site)
    added = {level: {"from": [level, 1]} for level in levels(record)}
    for level, fields in levels(record).items():
        fields["later"] = added[level]

    def kept():
        return {level: fields.get("later") for level, fields in levels(stored(site)).items()}

    store(site, record)
    site.settled()
    assert kept() == added

    site.scale(3)
    site.available()
    site.crash(POD)
    site.until(lambda: "failing" in levels(stored(site))["health"], "the failure to be recorded")
    assert kept() == added
    assert before.items() < site.uids().items() and not site.events("RecordDamaged")


@pytest.mark.parametrize(
    ("level", "field", "value"),
    [("health", "rebuilds", "1"), ("group", "drained_at", "soon"), ("top", "counts", {"server": "1"})],
)
def test_a_wrong_type_is_reported_by_name_restarts_nothing_and_recovery_goes_on(site, level, field, value):
    site.up(serving(role(workers=1), replicas=2))
    site.settled()
    before, record = site.uids(), stored(site)
    levels(record)[level][field] = value

    store(site, record)

    event = site.event("RecordDamaged")
    assert event["type"] == "Warning" and field in event["message"]
    site.settled()
    assert site.uids() == before and levels(stored(site))[level].get(field) != value
    site.crash(POD)
    site.until(lambda: len(site.uids().items() - before.items()) == 2, "the rebuild")
    assert site.available() and site.condition("Reconciled", True)

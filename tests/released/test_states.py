"""An upgrade restarts no pod, and goes on from whatever a release left in the cluster as that release would have."""

import json
from pathlib import Path

import pytest

from kthena.k8s.kinds import CONTROLLER_REVISION
from tests.builtin.serving_bench import DEPLOYMENT
from tests.released.states import outcome, perform, restore
from tests.support.site import Site

pytestmark = pytest.mark.slow

FOLDER = Path(__file__).parent
STATES = sorted(FOLDER.glob("*/*.json"))


def upgraded(site, recording, seconds_later=0):
    """Starts today's controller on the recorded state. Gives the pods' uids and their history from before that."""
    site.stop_controller(kill=True)
    restore(site, recording, seconds_later)
    uids, history = site.uids(), site.history()
    site.start_controller()
    return uids, history


def reaches(site, uids, expected):
    try:
        site.until(lambda: outcome(site, uids) == expected, "the release's outcome")
    except AssertionError:
        # For the difference.
        assert outcome(site, uids) == expected


def pod_templates(objects):
    """A change to one would restart its Deployment's pods."""
    return [each["spec"]["template"] for each in objects if each["kind"] == DEPLOYMENT.kind]


def revisions(site):
    return {each["metadata"]["name"]: each["data"] for each in site.list(CONTROLLER_REVISION)}


@pytest.mark.parametrize("path", STATES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_no_pod_restarts_and_each_further_step_ends_as_it_did_under_the_release(sandbox, request, path):
    recording = json.loads(path.read_text())
    stored = {each["metadata"]["name"]: each["data"] for each in recording["objects"] if "revision" in each}
    pickers = pod_templates(recording["objects"])
    # The namespace's name goes into digests that the release stored.
    site = Site(sandbox, recording["namespace"])
    request.addfinalizer(site.close)

    uids, history = upgraded(site, recording)
    site.settled()

    assert outcome(site, uids) == recording["outcome"]
    assert not history.created() and revisions(site) == stored
    assert pod_templates(site.list(DEPLOYMENT)) == pickers
    for then in recording["then"]:
        perform(site, then["step"])
        reaches(site, uids, then["outcome"])
    site.settled()
    assert outcome(site, uids) == then["outcome"] and history.created().total() == then["created"]


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*/back-off.json")), ids=lambda path: path.parent.name)
def test_a_back_off_that_ran_out_during_the_upgrade_ends_in_a_rebuild_and_the_count_goes_on(site, path):
    uids, _ = upgraded(site, json.loads(path.read_text()), seconds_later=130)

    site.until(lambda: len(site.uids().items() - uids.items()) == 2, "the rebuild")
    site.available()

    assert {name for name, uid in site.uids().items() if uid == uids[name]} == {"llm-1-server-0-0", "llm-1-server-0-1"}
    assert dict(site.record().groups[0].replicas)[0].health.rebuilds == 8

"""What `kthena status` makes of the states that the controller leaves, in the simulated cluster."""

import io
from dataclasses import replace

import pytest
from rich.console import Console

from kthena.cli.log_sources import Selection
from kthena.cli.screen import fitted, whole
from kthena.cli.status_table import table_lines
from kthena.cli.status_text import status_lines
from kthena.cli.status_view import Overview
from kthena.cli.troubles import Told, explained
from kthena.k8s.kinds import POD
from kthena.sandbox.pod_status import creating_status, running_status, waiting_status
from tests.simulation.scenarios import running, version
from tests.support.specs import plugin, role, serving, template
from tests.unit.overviews import crash, overview_of, set_status

PATIENT = {"restartGracePeriodSeconds": 600}


def text_of(overview):
    return whole(status_lines(overview), Console(width=10_000)).plain


def section(text, title):
    return [" ".join(line.split()) for line in text.partition(f"\n{title}\n")[2].partition("\n\n")[0].splitlines()]


def event(reason, message, kind="Warning"):
    about = {"fieldPath": "spec.containers{main}"}
    return {
        "type": kind,
        "reason": reason,
        "message": message,
        "involvedObject": about,
        "metadata": {"resourceVersion": 1},
    }


@pytest.fixture(scope="module")
def crashed():
    """40 groups, of which two late ones have a worker that has crashed."""
    simulation = running(serving(role("prefill"), role("decode", workers=1), replicas=40, group=PATIENT))
    log = "".join(f"\x1b[36mshard\x1b[0m {number}\n" for number in range(30)) + "\x1b[2J[bold]out of memory[/nope]"
    for group in (37, 38):
        crash(simulation, f"llm-{group}-decode-0-1", log)
    simulation.quiesce()
    simulation.server.now += 100
    return overview_of(simulation)


def test_trouble_comes_first_with_its_pods_and_log_and_is_given_once(crashed):
    text = text_of(crashed)

    assert text.index("\nTrouble\n") < text.index("\nLast failures\n") < text.index("\nGroups\n")
    cause, pods, *log = section(text, "Trouble")
    assert cause == "ContainerFailed container main exited with code 1 (Error)"
    assert pods == "llm-37-decode-0-1 on node-1, llm-38-decode-0-1 on node-1"
    assert log[-2:] == ["| shard 29", r"| \x1b[2J[bold]out of memory[/nope]"] and len(log) == 10
    assert text.count("exited with code 1") == text.count("out of memory") == 1 and "\x1b" not in text
    assert "DecodeRoleReady False ContainerFailed: 38 of 40 decode replicas are available" in section(
        text, "Conditions"
    )


def test_healthy_groups_fold_into_one_line(crashed):
    groups = section(text_of(crashed), "Groups")

    assert groups[-1].startswith("llm-0..36, llm-39 Ready 38 groups, 114 pods") and len(groups) == 11
    assert groups[2] == "llm-37-decode-0-1 ContainerFailed node-1 app:v1"


@pytest.mark.parametrize(("width", "height"), [(100, 30), (80, 24), (60, 12)])
def test_a_watch_fits_the_terminal_and_keeps_the_failing_pod(crashed, width, height):
    console = Console(width=width, height=height, file=io.StringIO())

    console.print(fitted(status_lines(crashed), console))

    rows = console.file.getvalue().splitlines()
    assert len(rows) < height and "more lines" in rows[-1]
    assert any("llm-37-decode-0-1 on node-1" in row for row in rows) and any("out of memory" in row for row in rows)


def test_a_long_message_does_not_push_the_failing_pod_off_the_screen(crashed):
    refused = {"type": "Reconciled", "status": "False", "reason": "CreateRefused", "message": "quota " * 600}
    long = replace(crashed, serving=crashed.serving | {"status": {"conditions": [refused]}})

    shown = fitted(status_lines(long), Console(width=100, height=30)).plain

    assert shown.index("CreateRefused") < shown.index("llm-37-decode-0-1 on node-1")


def test_failures_give_node_time_rebuilds_and_next_try_and_outlast_the_pod():
    simulation = running(serving(group=PATIENT))
    crash(simulation, "llm-0-server-0-0", "first words")
    simulation.quiesce()
    simulation.server.now += 601
    simulation.run()
    crash(simulation, "llm-0-server-0-0", "last words")
    simulation.quiesce()
    waiting = overview_of(simulation)

    _, new, old = section(text_of(waiting), "Last failures")
    assert old == "08:00:00Z llm-0-server-0-0 node-1 ContainerFailed 0 -"
    seconds = waiting.record.failures[-1].next_try - round(waiting.now)
    assert new == f"08:10:01Z llm-0-server-0-0 node-1 ContainerFailed 1 in {seconds} s" and seconds >= 600
    assert [each["log"] for each in waiting.as_json()["failures"]] == ["last words", "first words"]

    simulation.settle()
    text = text_of(overview_of(simulation))
    assert "Trouble" not in text
    assert section(text, "Last failures")[2:4] == ["container main exited with code 1 (Error)", "| last words"]


def test_many_failing_groups_fold_too():
    simulation = running(version("app:v1", replicas=30))
    for name in list(simulation.server.pods):
        set_status(simulation, name, lambda pod: waiting_status(pod, "ErrImagePull"))
    simulation.quiesce()
    overview = overview_of(simulation)

    text = text_of(overview)
    assert text.count("cannot pull") == 1 and section(text, "Trouble")[1].endswith("and 27 more")
    assert section(text, "Groups")[-1].startswith("llm-3..29 ImagePullBackOff 27 groups")
    assert table_lines([overview], with_namespace=False)[1].text.plain.endswith("ImagePullBackOff (30)")


def test_a_cause_from_events_is_shared_although_each_probe_names_its_own_address():
    simulation = running(version("app:v1", replicas=2))
    for number, name in enumerate(list(simulation.server.pods)):
        set_status(simulation, name, lambda pod, n=number: running_status(pod, ready=False) | {"podIP": f"10.0.0.{n}"})

    def troubles(after):
        def explain(pod):
            events = [event("Unhealthy", f"Readiness probe failed: dial tcp {pod.ip}:80")]
            return explained(pod, events, simulation.server.now + after)

        return overview_of(simulation, explain).as_json()["troubles"]

    message = "container main: Readiness probe failed: dial tcp POD_IP:80"
    assert troubles(11) == [{"reason": "ProbeFailing", "message": message, "pods": list(simulation.server.pods)}]
    assert troubles(2) == []


def test_an_event_stays_text():
    simulation = running(version("app:v1"))
    set_status(simulation, "llm-0-server-0-0", creating_status)
    events = [event("FailedMount", "\x1b]0;title\x07[red]x")]

    text = text_of(overview_of(simulation, lambda pod: explained(pod, events, simulation.server.now + 60)))

    assert section(text, "Trouble")[0] == r"FailedMount \x1b]0;title\x07[red]x"


def test_an_invalid_spec_is_one_trouble_and_an_unseen_edit_is_pointed_out():
    simulation = running(version("app:v1"))
    simulation.server.apply(version("app:v1", plugins=[plugin("nope")]))
    assert "has not seen the last edit" in text_of(overview_of(simulation))

    simulation.quiesce()

    text = text_of(overview_of(simulation))
    assert text.startswith("default/llm  Stalled") and "has not seen" not in text
    (trouble,) = section(text, "Trouble")
    assert trouble.startswith("InvalidPlugin") and text.count("nope") == trouble.count("nope") > 0


def test_only_whole_quotations_are_left_out():
    told = Told()
    told.add("pod a: failed")

    assert told.news_in("waiting for a: ContainerFailed: pod a: failed") == "waiting for a"
    assert told.news_in("pod a: failed; pod b: lost; and 3 more") == "pod b: lost"
    assert told.news_in("pod a: failed twice") == "pod a: failed twice"


def test_a_rollout_is_done_while_a_pod_that_was_given_up_is_still_there():
    def model(image):
        return serving(role(pod=template(image)), plugins=[plugin("node-failover", replaceStuckAfterSeconds=0)])

    simulation = running(model("app:v1"))
    simulation.server.apply(model("app:v2"))
    simulation.quiesce()
    assert not overview_of(simulation).rolled_out

    simulation.server.now += 120
    simulation.quiesce()
    simulation.server.report("llm-1-server-0-0", "ready")
    simulation.quiesce()

    overview = overview_of(simulation)
    assert "llm-0-server-0-0" in simulation.server.objects[POD] and overview.rolled_out
    assert [each["state"] for each in overview.groups_json()] == ["Abandoned", "Ready"]
    assert overview.images() == ["app:v2"]


@pytest.mark.parametrize("containers", [None, ["main"], {"name": "main"}, [{"name": "main", "image": 5}]])
def test_an_invalid_model_that_the_crd_admits_is_shown(containers):
    written = serving(role(pod={"spec": {"containers": containers}})) if containers else {}
    metadata = {"name": "llm", "namespace": "default", "uid": "1", "generation": 1}
    overview = Overview.of(written | {"metadata": metadata}, [], None)

    Selection().check(overview)
    assert "0 of 1 groups updated" in text_of(overview) and overview.as_json()["images"] == []
    assert " 0/1 " in table_lines([overview], with_namespace=True)[1].text.plain

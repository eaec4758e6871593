"""Which logs `kthena logs` reads, and how their bytes become lines. tests/e2e/test_logs.py reads real ones."""

import asyncio

import pytest

from kthena.api.problems import UserError
from kthena.cli import log_streams
from kthena.cli.log_sources import Selection
from kthena.sandbox.pod_status import creating_status, running_status
from tests.simulation.scenarios import running
from tests.support.specs import role, serving
from tests.unit.overviews import crash, overview_of, set_status

EXITED = {"terminated": {"exitCode": 2}}
BACKING_OFF = {"ready": False, "state": {"waiting": {"reason": "CrashLoopBackOff"}}, "lastState": EXITED}


def model(annotations=None):
    main, proxy, fetch = ({"name": name, "image": "app:v1"} for name in ("main", "proxy", "fetch"))
    pod = {
        "metadata": {"annotations": annotations or {}},
        "spec": {"containers": [main, proxy], "initContainers": [fetch]},
    }
    return running(serving(role("prefill", pod=pod), role("decode", workers=1), replicas=2))


def changed(status_of, container, **fields):
    def status(pod):
        found = status_of(pod)
        for each in (*found["initContainerStatuses"], *found["containerStatuses"]):
            each |= fields if each["name"] == container else {}
        return found

    return status


def labels(simulation, **selection):
    return [each.label for each in Selection(**selection).sources(overview_of(simulation)) if each.run is not None]


def test_pods_are_chosen_by_role_group_and_container():
    simulation = model()

    assert len(labels(simulation)) == 6
    assert labels(simulation, roles=["decode"], groups=["1"]) == ["llm-1-decode-0-0/main", "llm-1-decode-0-1/main"]
    assert labels(simulation, groups=["llm-0"], container="fetch") == ["llm-0-prefill-0-0/fetch"]
    assert labels(simulation, failing=True) == labels(simulation, previous=True) == []


def test_kubectls_default_container_is_heeded():
    simulation = model({"kubectl.kubernetes.io/default-container": "proxy"})

    assert labels(simulation, roles=["prefill"], groups=["0"]) == ["llm-0-prefill-0-0/proxy"]


@pytest.mark.parametrize(
    ("status", "container"),
    [
        (changed(creating_status, "fetch", **BACKING_OFF), "fetch"),
        (changed(creating_status, "fetch", state=EXITED), "fetch"),
        (changed(lambda pod: running_status(pod, ready=False), "proxy", **BACKING_OFF), "proxy"),
    ],
)
def test_a_failing_pod_gives_the_container_that_fails(status, container):
    simulation = model()

    set_status(simulation, "llm-1-prefill-0-0", status)

    assert labels(simulation, failing=True) == [f"llm-1-prefill-0-0/{container}"]


def test_previous_finds_the_container_that_has_restarted_in_a_pod_that_is_well_again():
    simulation = model()

    set_status(simulation, "llm-1-prefill-0-0", changed(running_status, "proxy", lastState=EXITED, restartCount=1))

    assert labels(simulation, previous=True) == ["llm-1-prefill-0-0/proxy"]


def test_a_pod_that_is_still_in_its_init_container_gives_that_one():
    simulation = model()

    set_status(simulation, "llm-1-prefill-0-0", changed(creating_status, "fetch", state={"running": {}}))

    assert labels(simulation, roles=["prefill"]) == ["llm-0-prefill-0-0/main", "llm-1-prefill-0-0/fetch"]


def test_the_kept_tail_of_a_rebuilt_pod_is_offered_only_where_it_was_asked_for():
    simulation = model()
    crash(simulation, "llm-1-decode-0-1", "last words")
    simulation.settle()
    overview = overview_of(simulation)

    assert Selection(previous=True, roles=["decode"], container="main").kept_failure(overview).log == "last words"
    for other in (Selection(), Selection(failing=True, groups=["0"]), Selection(previous=True, container="proxy")):
        assert other.kept_failure(overview) is None


def test_a_name_that_fits_nothing_is_an_error():
    overview = overview_of(model())

    for selection, message in (
        (Selection(roles=["decod"]), "llm has no role 'decod'; did you mean 'decode'"),
        (Selection(groups=["7"]), "llm has no group '7'; it has llm-0, llm-1"),
        (Selection(roles=["decode"], container="proxy"), "no container 'proxy'; expected one of: main"),
    ):
        with pytest.raises(UserError, match=message):
            selection.check(overview)


def lines_of(*chunks):
    async def source():
        for chunk in chunks:
            yield chunk

    async def read():
        return [line async for lines in log_streams.whole_lines(source()) for line in lines]

    return asyncio.run(read())


def test_lines_are_the_same_wherever_the_bytes_are_cut():
    log = "é\tx\r\n\n10%\r20%\n\x1b[1;36mcyan\x1b[0m \x1b[2J\x9b\u202e[red]\n".encode() + b"\xff end"
    expected = ["é\tx", "", "10%", "20%", r"cyan \x1b[2J\x9b\u202e[red]", r"\xff end"]

    for cut in range(len(log)):
        assert lines_of(log[:cut], log[cut:]) == expected


def test_output_with_no_line_end_is_not_held_without_limit():
    assert [len(line) for line in lines_of(*[b"x" * 600_000] * 5)] == [1_200_000, 1_200_000, 600_000]

"""Where every pod of a replica has an API server, every pod gets requests."""

import pytest

from kthena import Label
from kthena.testing import Rejected, check_contract, render
from tests.builtin.serving_bench import ACCOUNT, POOL, SHARED_POOL, Bench, message, picker, route, verdict
from tests.support.specs import plugin, role, serving, template

RENDEZVOUS = plugin("engine-rendezvous")
HYBRID = "--data-parallel-hybrid-lb"
LABELLED = {"metadata": {"labels": {Label.TAKES_REQUESTS: "true"}}}


def engine(*flags, **fields):
    return template(command=["vllm", "serve", "model", "--data-parallel-size=2", *flags], **fields)


def in_pool(bench):
    return bench.selected(bench.get(POOL, SHARED_POOL)["spec"]["selector"]["matchLabels"])


def split(worker, entry=None):
    return role("prefill"), role("decode", workers=1, pod=entry or worker) | {"workerTemplate": worker}


@pytest.mark.parametrize(
    ("flags", "serves"),
    [
        ([HYBRID], True),
        (["--data-parallel-external-lb"], True),
        (["--data-parallel-rank=$(WORKER_INDEX)"], True),
        (["--data-parallel-multi-port-external-lb", "--data-parallel-size=4"], True),
        ([], False),
        (["--data-parallel-rank=$(WORKER_INDEX)", "--headless"], False),
    ],
)
def test_a_worker_is_in_the_pool_if_it_has_an_api_server(flags, serves):
    bench = Bench().up(serving(role(workers=1, pod=engine(*flags)), plugins=[RENDEZVOUS, picker(), route()]))

    assert in_pool(bench) == ["llm-0-server-0-0", "llm-0-server-0-1"][: 1 + serves]


@pytest.mark.parametrize(
    ("worker", "plugins"),
    [
        (engine(HYBRID, "--port=8001"), [RENDEZVOUS, picker()]),
        (engine(HYBRID, "--port=8001"), [picker(), RENDEZVOUS]),
        (template() | LABELLED, [picker()]),
    ],
)
def test_a_decode_worker_that_serves_is_shaped_as_its_entry_pod_is(worker, plugins):
    made = check_contract(serving(*split(worker), plugins=plugins))

    entry, worker = (made.get("Pod", f"llm-0-decode-0-{index}") for index in (0, 1))
    assert worker["metadata"]["labels"].items() >= {"llm-d.ai/role": "decode", Label.TAKES_REQUESTS: "true"}.items()
    assert worker["spec"]["initContainers"] == entry["spec"]["initContainers"]
    assert worker["spec"]["serviceAccountName"] == "llm-sidecar-sa"


@pytest.mark.parametrize(
    ("metadata", "plugins"),
    [({}, [picker()]), ({"labels": {Label.TAKES_REQUESTS: "false"}}, [picker(), RENDEZVOUS])],
)
def test_a_worker_that_is_not_labelled_gets_no_sidecar(metadata, plugins):
    made = render(serving(*split(engine(HYBRID, "--port=8001") | {"metadata": metadata}), plugins=plugins))

    worker = made.get("Pod", "llm-0-decode-0-1")
    assert "initContainers" not in worker["spec"] and worker["metadata"]["labels"].get(Label.TAKES_REQUESTS) != "true"


def test_the_workers_sidecar_has_an_account_when_only_the_entry_names_one():
    roles = split(template() | LABELLED, entry=template(pod={"serviceAccountName": "mine"}))

    assert "llm-sidecar-sa" in Bench().up(serving(*roles, plugins=[picker()])).names(ACCOUNT)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("flags", "scope", "why"), [([], {}, "default port 8000"), (["--port=8001"], {"target": "Entry"}, "scope.target")]
)
def test_a_worker_that_cannot_split_is_left_out_of_traffic(flags, scope, why, order):
    roles = split(engine(HYBRID, *flags), entry=engine(HYBRID, "--port=8001"))

    bench = Bench().up(serving(*roles, plugins=[RENDEZVOUS, picker() | {"scope": scope}][::order]))

    assert in_pool(bench) == ["llm-0-decode-0-0", "llm-0-prefill-0-0"]
    assert verdict(bench, "WorkersTakeRequests") == ("False", "CannotSplit")
    assert why in message(bench, "WorkersTakeRequests")


def test_a_labelled_worker_on_the_sidecars_port_or_out_of_scope_is_refused():
    roles = split(engine(HYBRID) | LABELLED, entry=engine(HYBRID, "--port=8001"))
    with pytest.raises(Rejected, match=r"workerTemplate.spec.containers\[0\]: runs vLLM on its default port"):
        render(serving(*roles, plugins=[picker(), RENDEZVOUS]))

    with pytest.raises(Rejected, match="cannot be Entry, since the workers of decode take requests"):
        render(serving(*split(template() | LABELLED), plugins=[picker() | {"scope": {"target": "Entry"}}]))

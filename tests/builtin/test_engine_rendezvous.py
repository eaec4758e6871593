import copy
import itertools
import random
import shlex
import subprocess
from types import SimpleNamespace

import pytest
import yaml

from kthena import InvalidSpecError, Label, Role
from kthena.testing import Rejected, check_contract, render
from plugins_builtin.engine_rendezvous import EngineRendezvous
from plugins_builtin.gpu_shaping import GpuShaping
from tests.support.data import FOLDER, needs_data
from tests.support.specs import plugin, role, serving, template

GPU = "nvidia.com/gpu"
ENTRY = "$(ENTRY_ADDRESS)"
VLLM = "vllm serve model"
SGLANG = "python3 -m sglang.launch_server"
DATA = f"--data-parallel-address {ENTRY} --data-parallel-rpc-port 29550"


def argv(line, **container):
    return template(command=shlex.split(line), **container)


def engines(entry, workers=1, worker=None, plugins=None, **config):
    shape = role(pod=entry, workers=workers) | ({"workerTemplate": worker} if worker else {})
    rendered = render(serving(shape, plugins=[plugin("engine-rendezvous", **config)] if plugins is None else plugins))
    return [pod["spec"]["containers"][0] for pod in rendered.pods]


def added(*arguments, **config):
    return [" ".join(engine.get("args", ())) for engine in engines(*arguments, **config)]


def test_vllm_spreads_one_model_over_nodes_with_headless_workers():
    assert added(argv(f"{VLLM} -tp 4 -pp 3"), 2) == [
        f"--nnodes 3 --node-rank 0 --master-addr {ENTRY} --master-port 29501",
        f"--nnodes 3 --node-rank 1 --master-addr {ENTRY} --master-port 29501 --headless",
        f"--nnodes 3 --node-rank 2 --master-addr {ENTRY} --master-port 29501 --headless",
    ]


def test_vllm_data_parallel_ranks_are_counted_out():
    assert added(argv(f"{VLLM} -tp 2 -dp 6"), 2) == [
        f"--data-parallel-size-local 2 {DATA}",
        f"--data-parallel-size-local 2 {DATA} --data-parallel-start-rank 2 --headless",
        f"--data-parallel-size-local 2 {DATA} --data-parallel-start-rank 4 --headless",
    ]


def test_workers_start_at_rank_0_when_the_entry_has_no_engine():
    assert added(argv(f"{VLLM} -dp 4 -dpl 0"), 2, argv(f"{VLLM} -dp 4")) == [
        DATA,
        f"--data-parallel-size-local 2 {DATA} --data-parallel-start-rank 0 --headless",
        f"--data-parallel-size-local 2 {DATA} --data-parallel-start-rank 2 --headless",
    ]


@pytest.mark.parametrize(
    ("balancing", "worker"),
    [
        ("--data-parallel-hybrid-lb", f"--data-parallel-size-local 1 {DATA} --data-parallel-start-rank 1"),
        ("-dp 4 -dpm", f"--data-parallel-size-local 2 {DATA} --data-parallel-start-rank 2"),
        (
            "-dp 4 -dpm -n2",
            f"--node-rank 1 --data-parallel-size-local 2 --master-addr {ENTRY} --master-port 29501",
        ),
        ("--data-parallel-external-lb", f"--data-parallel-rank 1 {DATA}"),
        ("--data-parallel-rank $(WORKER_INDEX)", DATA),
    ],
)
def test_a_worker_that_serves_requests_is_not_headless(balancing, worker):
    assert added(argv(f"{VLLM} -dp 2 {balancing}"))[1] == worker


@pytest.mark.parametrize("count", ["--api-server-count 4", "--api_server_count=$(N)", "-asc 1"])
def test_a_headless_worker_starts_no_api_servers(count):
    entry, worker = added(argv(f"{VLLM} -dp 4 {count}"))

    assert "--api-server-count" not in entry
    assert worker.endswith("--headless --api-server-count 0")
    assert "--api-server-count" not in added(argv(f"{VLLM} -dp 4 -dph {count}"))[1]


@pytest.mark.parametrize(
    ("line", "headless", "takes_requests"),
    [
        (f"{VLLM} -dp 4 -dpr $(WORKER_INDEX) -dph", False, True),
        (f"{VLLM} -dp 4 -dpr $(WORKER_INDEX) $(MAYBE_HEADLESS)", True, False),
        (f"{VLLM} -dp 4 -dph --no-data-parallel-hybrid-lb", True, False),
        ("python3 -m dynamo.vllm --model m -tp 2", True, False),
        ("python3 -m dynamo.vllm --model m -dp 4 -dph", False, False),
    ],
)
def test_only_a_worker_with_an_api_server_takes_requests(line, headless, takes_requests):
    worker = render(serving(role(pod=argv(line), workers=1), plugins=[plugin("engine-rendezvous")])).pods[1]

    assert ("--headless" in worker["spec"]["containers"][0]["args"]) == headless
    assert (Label.TAKES_REQUESTS in worker["metadata"]["labels"]) == takes_requests


@pytest.mark.parametrize(
    ("line", "spec", "policy"),
    [
        (f"{SGLANG} --tp 2", {"hostNetwork": True}, "ClusterFirstWithHostNet"),
        ("ray start --block", {"hostNetwork": True, "dnsPolicy": "ClusterFirst"}, "ClusterFirstWithHostNet"),
        (f"{VLLM} -tp 2", {"hostNetwork": True, "dnsPolicy": "None", "dnsConfig": {"nameservers": ["::1"]}}, "None"),
        (f"{VLLM} -tp 2", {}, None),
    ],
)
def test_a_pod_on_the_hosts_network_asks_the_clusters_dns(line, spec, policy):
    pods = render(serving(role(pod=argv(line, pod=spec), workers=1), plugins=[plugin("engine-rendezvous")])).pods

    assert [pod["spec"].get("dnsPolicy") for pod in pods] == [policy, policy]


def test_flags_are_added_at_the_right_place_in_a_script_that_the_kubelet_expands():
    text = f"echo $$ $(LONG); {VLLM} -tp $(TP) | tee $(LONG)"
    env = [{"name": "LONG", "value": "a longer text"}, {"name": "TP", "value": "2"}]

    entry = engines(template(command=["sh", "-c", text], env=env))[0]

    flags = f"--nnodes 2 --node-rank 0 --master-addr {ENTRY} --master-port 29501"
    assert entry["command"][2] == f"echo $$ $(LONG); {VLLM} -tp $(TP) {flags} | tee $(LONG)"


def test_sglang_gets_the_same_flags_on_every_pod():
    assert added(argv(f"{SGLANG} --tp 16"), port=5000) == [
        f"--nnodes 2 --node-rank {rank} --dist-init-addr {ENTRY}:5000" for rank in (0, 1)
    ]


def test_flags_that_are_written_stay_and_sizes_may_be_variables():
    line = f"{VLLM} -tp $(TP) --nnodes=$(GROUP_SIZE) --master_port 1234 $(MORE)"

    assert added(argv(line))[1] == f"--node-rank 1 --master-addr {ENTRY} --headless"
    assert added(argv(f"{SGLANG} --tp 2 --nccl-init-addr a:1 --nnodes 2 --node-rank $(WORKER_INDEX)")) == ["", ""]


def test_only_a_worker_that_it_makes_headless_loses_its_network_probes():
    probes = {
        "readinessProbe": {"httpGet": {"port": 8000}},
        "startupProbe": {"tcpSocket": {"port": 8000}},
        "livenessProbe": {"exec": {"command": ["true"]}},
    }

    def kept(line):
        return [sorted(probes.keys() & engine.keys()) for engine in engines(argv(line, **probes))]

    assert kept(f"{VLLM} -tp 2") == [sorted(probes), ["livenessProbe"]]
    assert kept(f"{SGLANG} --tp 2") == [sorted(probes)] * 2


@pytest.mark.parametrize(
    "text",
    [
        "vllm serve model \\\n  -tp 2\n",
        "true; vllm serve 'model' 2>&1 -tp 2 | cat # done",
        "if true; then (vllm serve model -tp '2')& wait; fi; :",
    ],
)
@pytest.mark.parametrize("in_args", [False, True])
def test_flags_added_to_a_script_reach_the_engine(text, in_args):
    pod = template(command=["sh", "-c"], args=[text]) if in_args else template(command=["sh", "-c", text])

    worker = engines(pod)[1]

    as_the_kubelet_expands_it = [*worker["command"], *worker.get("args", ())][2].replace(ENTRY, "entry")
    ran = subprocess.run(["sh", "-c", 'vllm() { echo "$@"; }\n' + as_the_kubelet_expands_it], capture_output=True)
    assert (
        ran.stdout == b"serve model -tp 2 --nnodes 2 --node-rank 1 --master-addr entry --master-port 29501 --headless\n"
    )


def test_single_pods_and_ray_clusters_are_left_alone():
    joins = template(command=["sh", "-c", "ray start --block"])

    for shape in (
        (template(), 0),
        (argv(f"{VLLM} -tp 2 --distributed-executor-backend ray"), 1, template()),
        (template(command=["sh", "-c", f"ray start --head && {VLLM} -tp 2"]), 1, joins),
    ):
        assert engines(*shape) == engines(*shape, plugins=[])


@needs_data
def test_the_public_ray_manifest_is_left_alone():
    manifest = yaml.safe_load((FOLDER / "public-manifests" / "vllm-pd-multinode.yaml").read_text())
    before = [pod["spec"] for pod in render(manifest).pods]
    manifest["spec"]["plugins"] = [plugin("engine-rendezvous")]

    assert [pod["spec"] for pod in check_contract(manifest).pods] == before


@pytest.mark.parametrize(
    ("entry", "worker", "message"),
    [
        (template(), None, "entryTemplate: .*found no vLLM or SGLang command"),
        (argv(f"{VLLM} -tp 2"), template(), "workerTemplate: .*found no vLLM or SGLang command"),
        (argv("python -m vllm.entrypoints.openai.api_server -tp 2"), None, "workerTemplate: .*with `vllm serve`"),
        (argv(f"{VLLM} -tp 3"), None, "cannot be divided evenly over the role's 2 pods"),
        (argv(f"{VLLM} -tp $(TP) --nnodes 3"), None, "--nnodes is 3, but the role has 2 pods"),
        (argv(f"{VLLM} -dp $(DP)"), None, "--data-parallel-size cannot be known: DP is not set"),
        (argv(f"{VLLM} -dp 4 -dpm"), argv(f"{VLLM} -dp 4 -dpm --headless"), "together with --headless"),
        (argv(f"{VLLM} -dp 2 -dpe -dpl 2"), None, "--data-parallel-size-local must be 1"),
        (
            template(command=["sh", "-c", "$(RUN)"], env=[{"name": "RUN", "value": f"{VLLM} -tp 2; true"}]),
            None,
            "ends inside a",
        ),
        (argv(f"{VLLM} -dp 8 -dpl 2"), None, "--data-parallel-size is 8, but the role's 2 pods hold 4 ranks"),
        (argv(f"{VLLM} -dp 4 -dpe"), None, "--data-parallel-size is 4, but the role's 2 pods hold 2 ranks"),
        (argv(f"{VLLM} -tp 2"), argv(f"{SGLANG} --tp 2"), "the entry pod runs vllm and its workers run sglang"),
    ],
)
def test_a_role_that_could_never_start_is_refused(entry, worker, message):
    with pytest.raises(Rejected, match=message):
        engines(entry, 1, worker)


def with_env(line, **values):
    return template(command=["sh", "-c", line], env=[{"name": name, "value": value} for name, value in values.items()])


@pytest.mark.parametrize(
    ("pod", "message"),
    [
        (argv(f"{VLLM} -dp 2 -dpm"), "needs two or more whole data-parallel ranks on each pod, and this pod has 1"),
        (argv(f"{VLLM} -tp 16 -dph"), "hybrid-lb needs a whole data-parallel rank on each pod"),
        (argv(f"{VLLM} -dp 4 -dph -dpm"), "refuses --data-parallel-hybrid-lb together with --data-parallel-multi"),
        (argv(f"{VLLM} -dp 2 -dpe -dpr 0"), "together with --data-parallel-start-rank"),
        (argv(f"{VLLM} -tp 2 --grpc-port 9"), "with --grpc-port cannot be --headless"),
        (argv(f"{VLLM} -tp 2", pod={"dnsPolicy": "Default"}), "asks the node's resolver"),
        (argv(f"{VLLM} -dp $(GROUP_SIZE) -dpr $(WORKER_INDEX)"), "on the entry pod for hybrid balancing"),
        (with_env(f"{VLLM} -tp 8 --nnodes $N --node-rank $R", N="4"), "--nnodes is 4, but the role has 2 pods"),
        (with_env(f"{VLLM} -tp $TP", TP="3"), "cannot be divided evenly"),
        (argv(f"{VLLM} -tp 2 --master-addr 10.0.0.1", pod={"dnsPolicy": "Default"}), None),
        (argv(f"{VLLM} -tp 2 --master-addr {ENTRY}", pod={"hostNetwork": True}), None),
        (argv(f"{VLLM} -dp 2 -tp 16 -n 2 -dpe -asc $(SERVERS)"), None),
        (argv(f"{VLLM} -dp 4 -dph -dpr $(START)"), None),
    ],
)
def test_a_role_that_may_be_running_stays_valid_with_a_warning(pod, message):
    warnings = render(serving(role(pod=pod, workers=1), plugins=[plugin("engine-rendezvous")])).warnings

    assert {message in each.message for each in warnings} == {True} if message else not warnings


NODE = f"--nnodes 2 --node-rank 1 --master-addr {ENTRY} --master-port 29501 --headless"


@pytest.mark.parametrize(
    ("line", "more", "flags"),
    [
        (f"{VLLM} -dp 4 -dpr $START", "", f"--data-parallel-size-local 2 {DATA} --headless"),
        (f"{VLLM} $MORE", "-dp 4 -tp 2", NODE),
        (f"{VLLM} $MORE -dpr $START", "-dp 4", NODE),
        (f"{VLLM} $MORE -dph", "-dp 4", NODE.removesuffix(" --headless")),
        (f"{VLLM} $(MORE)", "-tp 2 ", NODE),
        (f"{VLLM} -tp 2 $MORE", "--master-port 1234 --headless", NODE),
        (f"{SGLANG} --tp 2 $MORE", "--dist-init-addr a:1", f"--nnodes 2 --node-rank 1 --dist-init-addr {ENTRY}:20000"),
    ],
)
def test_a_rebuilt_worker_can_join_an_entry_pod_of_the_first_release(line, more, flags):
    assert engines(with_env(line, MORE=more))[1]["command"][2] == f"{line} {flags}"


def test_a_mode_that_one_template_names_is_given_to_the_other():
    assert added(argv(f"{VLLM} -dp 4 -dph"), 1, argv(f"{VLLM} -dp 4"))[1].endswith("--data-parallel-hybrid-lb")
    assert added(argv(f"{VLLM} -dp 4 -dpr 0"), 1, argv(f"{VLLM} -dp 4 -dph"))[0].endswith("--data-parallel-hybrid-lb")


@pytest.mark.parametrize(
    ("line", "spec", "workers", "warned"),
    [
        (f"join {ENTRY}", {"hostNetwork": True}, 1, 2),
        ("sh -c 'join ${ENTRY_ADDRESS}:1'", {"dnsPolicy": "Default"}, 1, 2),
        (f"join {ENTRY}", {"hostNetwork": True, "dnsPolicy": "ClusterFirstWithHostNet"}, 1, 0),
        (f"join {ENTRY}", {"hostNetwork": True, "dnsConfig": {"nameservers": ["::1"]}}, 1, 0),
        (f"join {ENTRY}.svc.cluster.local", {"hostNetwork": True}, 1, 0),
        ("sh -c '# $ENTRY_ADDRESS\njoin'", {"hostNetwork": True}, 1, 0),
        (f"join {ENTRY}", {"hostNetwork": True}, 0, 0),
    ],
)
def test_without_it_a_pod_that_cannot_resolve_its_entry_is_warned_of(line, spec, workers, warned):
    assert len(render(serving(role(pod=argv(line, pod=spec), workers=workers), plugins=[])).warnings) == warned


def test_gpu_shaping_warns_of_a_number_of_nodes_in_a_variable_unless_it_would_be_a_guess():
    def shaped(tensor):
        pod = with_env(f"{VLLM} -tp {tensor} --nnodes $N", N="2", TP="8")
        return render(serving(role(pod=pod), plugins=[plugin("gpu-shaping", count="auto")]))

    assert "--nnodes is 2, but the role has 1 pods" in shaped(8).warnings[0].message
    with pytest.raises(Rejected, match="--nnodes is 2"):
        shaped("$TP")


def test_it_works_with_gpu_shaping_in_either_order():
    chain = [plugin("engine-rendezvous"), plugin("gpu-shaping", count="auto")]

    pods = engines(argv(f"{VLLM} -tp 4 -pp 2"), plugins=chain)

    assert pods == engines(argv(f"{VLLM} -tp 4 -pp 2"), plugins=chain[::-1])
    assert [(each["resources"]["limits"][GPU], each["args"][3]) for each in pods] == [("4", "0"), ("4", "1")]


def shaped_by(chain, shape):
    """The role's engine containers, or `None` if it is refused. It calls the hooks alone, to afford many cases."""
    pods = [
        copy.deepcopy(shape["workerTemplate" if n else "entryTemplate"]) | {"metadata": {"labels": {}}}
        for n in range(shape["workerReplicas"] + 1)
    ]
    try:
        for (index, pod), link in itertools.product(enumerate(pods), chain):
            ctx = SimpleNamespace(role=Role.model_validate(shape), worker_index=index, is_entry=not index)
            ctx.plugins, ctx.model_serving = {}, None
            link.on_pod_create(pod, ctx)
    except InvalidSpecError:
        return None
    return [pod["spec"]["containers"][0] for pod in pods]


def test_for_any_layout_order_and_repeats_do_not_matter_and_every_rank_has_its_gpus():
    rng, accepted = random.Random(3), 0
    chain = [EngineRendezvous(), GpuShaping(count="auto")]

    for _ in range(500):
        tensor, pipeline, data = rng.choice([1, 2, 4, 8]), rng.choice([1, 2, 3]), rng.choice([1, 1, 2, 4, 6])
        entry = worker = f"{SGLANG} --tp {tensor} --pp {pipeline} --dp {data}"
        if rng.random() < 0.8:
            line = f"{VLLM} -tp {tensor} -pp {pipeline} -dp {data}" + rng.choice(["", "", "", " -dph", " -dpe"])
            entry, worker = (line + rng.choice(["", "", "", "", " -dpl 0", " -dpl 1", " -dpl 2"]) for _ in range(2))
        form = rng.choice([argv, lambda text: template(command=["sh", "-c", text])])
        shape = role(pod=form(entry), workers=rng.choice([1, 1, 2, 3])) | {"workerTemplate": form(worker)}

        pods = shaped_by(chain, shape)

        assert pods == shaped_by(chain[::-1], shape) == shaped_by(chain * 2, shape), shape
        if pods:
            accepted += 1
            limits = [each.get("resources", {}).get("limits", {}) for each in pods]
            assert sum(int(each.get(GPU, 0)) for each in limits) == tensor * pipeline * data, shape
    assert 100 < accepted < 400

"""`count: auto`, and the command-line reader under it."""

import random
import shlex
import subprocess

import pytest
import yaml

from kthena.testing import Rejected, check_contract, render
from plugins_builtin.engines.shell import ScriptError, simple_commands
from tests.support.data import FOLDER, needs_data
from tests.support.specs import plugin, role, serving, template

GPU = "nvidia.com/gpu"
VLLM = "vllm serve model"
SGLANG = "python3 -m sglang.launch_server --model-path model"


def argv(line, **container):
    return template(command=shlex.split(line), **container)


def script(text, **container):
    return template(command=["sh", "-c"], args=[text], **container)


def gpus(rendered):
    return [
        int(pod["spec"]["containers"][0].get("resources", {}).get("limits", {}).get(GPU, 0)) for pod in rendered.pods
    ]


def counts(entry, workers=0, worker=None, **config):
    shape = role(pod=entry, workers=workers) | ({"workerTemplate": worker} if worker else {})
    return gpus(render(serving(shape, plugins=[plugin("gpu-shaping", count="auto", **config)])))


@pytest.mark.parametrize("form", [argv, script])
@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (VLLM, [1]),
        (f"{VLLM} --tensor-parallel-size 4 --pipeline-parallel-size 2", [4, 4]),
        (f"{VLLM} --tensor_parallel_size=4 --pipeline_parallel_size 2", [8]),
        (f"{VLLM} -tp 8 -tp=2 -pp 2 -dp 2 --enable-expert-parallel -dcp 2", [8]),
        (f"{VLLM} --tensor-parallel 2 --prefill-context-parallel-size 2 --seed -1", [4]),
        (f"{VLLM} -tp 2 -dp 4", [4, 4]),
        (f"{VLLM} -tp 8 -dp 2 --nnodes 4", [4, 4, 4, 4]),
        (f"{VLLM} -tp 2 -dp 8 --data-parallel-size-local 2", [4]),
        (f"{VLLM} -tp 2 -dp 8 --data-parallel-rank $(RANK)", [2]),
        (f"{VLLM} -tp 8 --nnodes $(GROUP_SIZE) --port $(PORT) --download-dir /cache/$(NAME)", [4, 4]),
        ("/opt/bin/python -m vllm.entrypoints.openai.api_server --model $(MODEL) -tp 2", [2]),
        (f"{SGLANG} --tp 4 --dp 2", [8]),
        (f"{SGLANG} --tp-size 16 --dp-size 16 --enable-dp-attention --ep-size 16", [8, 8]),
        (f"{SGLANG} --tp 16 --attn-dp-size 16", [8, 8]),
        ("python3 -m dynamo.sglang --model-path model --tp 4", [2, 2]),
        ("python3 -m dynamo.vllm --model model -t 2 -pc 2", [4]),
        ("sglang serve --tensor-parallel-size=4 --pp-size 2", [4, 4]),
    ],
)
def test_the_flags_and_the_roles_size_give_the_count(form, line, expected):
    assert counts(form(line), len(expected) - 1) == expected


@pytest.mark.parametrize(
    "text",
    [
        "set -e\nexec vllm serve model \\\n  --tensor-parallel-size \\\n  '4' 2>&1 | tee log",
        "# vllm serve old -tp 8\nX=1 /usr/bin/vllm serve model -tp 4 # -pp 2",
        'echo vllm serve -tp 8; echo "vllm serve -tp 8" && vllm serve "$MODEL" --host $(hostname -i) -tp "4"',
        "cat <<-'END' >notes\nit's vllm serve -tp 8\n\tEND\nvllm serve model >log -tp 4 &\nbench -pp 2",
        """vllm serve model --kv-transfer-config '{"a": "; -pp 2"}' --name "${A:-"x y"}" --n $((1 + (2))) -tp 4""",
    ],
)
def test_a_script_is_read_as_a_shell_would(text):
    assert counts(script(text)) == [4]
    assert counts(template(args=["/bin/bash", "-euo", "pipefail", "-lc", text, "name"])) == [4]


def test_arguments_alone_are_read_for_vllms_image_or_a_named_engine():
    assert counts(template("vllm/vllm-openai:v0.11.0", args=["--model", "m", "-tp", "2"])) == [2]
    assert counts(template(command=["/start.sh"], args=["--tp", "4"]), engine="sglang") == [4]


def test_ray_workers_take_the_count_from_their_entry():
    entry = script(f"ray start --head; {VLLM} -tp 4 -pp 2")

    assert counts(entry, 1, script("ray start --block --address=$ENTRY_ADDRESS:6379")) == [4, 4]
    assert counts(entry, 1, argv("ray start --block"), engine="vllm") == [4, 4]


def test_an_entry_that_only_serves_the_api_gets_no_gpu():
    line = f"{VLLM} -tp 2 -dp 4"

    assert counts(argv(f"{line} --data-parallel-size-local 0"), 2, argv(line)) == [0, 4, 4]


def test_a_count_in_the_template_needs_no_reading():
    assert counts(script(f"{VLLM} -tp $TP", resources={"limits": {GPU: 2}})) == [2]


@pytest.mark.parametrize(
    ("pod", "workers", "message"),
    [
        (template(), 0, "found no vLLM or SGLang command in container 'main'"),
        (script("./serve.sh -tp 2"), 0, "found no vLLM or SGLang command"),
        (script(f"{VLLM} -tp $TP"), 0, "--tensor-parallel-size cannot be known: TP is not set"),
        (argv(f"{VLLM} -tp $(WORKER_INDEX)"), 0, "not '0'"),
        (argv(f"{VLLM} -tp --enforce-eager"), 0, "not ''"),
        (argv(f"{VLLM} -tp 2 --config engine.yaml"), 0, "cannot be read: --config names a file"),
        (argv("python -m dynamo.sglang --disagg-config c.yaml"), 0, "--disagg-config names a file"),
        (script(f"{VLLM} -tp 2 $EXTRA"), 0, "flags that cannot be read: EXTRA is not set"),
        (script(f"{VLLM} -dph ${{EXTRA}}"), 0, "cannot be read: EXTRA"),
        (script(f"{VLLM} --$KIND-parallel-size 2"), 0, "cannot be read: KIND"),
        (script('vllm serve "$@" --port 80'), 0, r"cannot be read: \$@"),
        (script("vllm serve $EVERYTHING"), 0, "cannot be read: EVERYTHING"),
        (script(f"A=; test -f x && A='-tp 2'; {VLLM} --odd-switch $A"), 0, "may or may not change A"),
        (script(f"for R in 0 1; do {VLLM} -dp 2 -dpn $R & done; wait"), 0, "starts its ranks in a loop"),
        (script(f"{VLLM} -tp 2 & {VLLM} -tp 4"), 0, "starts an engine in 2 places"),
        (script(f"{VLLM} -tp '2"), 0, "script cannot be read: a ' is never closed"),
        (argv(f"{VLLM} -tp 4"), 2, "--tensor-parallel-size 4 cannot be divided evenly over the role's 3 pods"),
        (argv(VLLM), 1, "an engine with no parallelism flags cannot be divided"),
        (argv(f"{VLLM} -tp 2 -dp 3"), 1, "--tensor-parallel-size 2 x --data-parallel-size 3 cannot be divided"),
        (argv(f"{VLLM} -dp 2 -dpl 2"), 1, "--data-parallel-size 2 cannot be divided over the role's 2 pods"),
        (argv(f"{VLLM} -tp 8 --nnodes 4"), 1, "--nnodes is 4, but the role has 2 pods"),
        (argv(f"{SGLANG} --tp 4 --dp 2"), 1, "over pods; use --attn-dp-size"),
        (argv(f"{SGLANG} --tp 4 --dp 2 --attn-dp 2"), 0, "or --attn-dp-size, not both"),
    ],
)
def test_what_cannot_be_read_or_divided_is_an_error(pod, workers, message):
    with pytest.raises(Rejected, match=rf"spec.template.roles\[0\].entryTemplate: .*count: auto: .*{message}"):
        counts(pod, workers)


def test_a_model_is_not_spread_over_slices():
    with pytest.raises(Rejected, match=r"needs 2 GPUs, and nvidia.com/mig-1g.10gb is a slice of one"):
        counts(argv(f"{VLLM} -tp 2"), resource="nvidia.com/mig-1g.10gb")


@needs_data
@pytest.mark.parametrize(("name", "expected"), [("vllm-pd-multinode", [1] * 4), ("multi-node", [8] * 4)])
def test_public_manifests_get_the_counts_that_their_authors_wrote(name, expected):
    manifest = yaml.safe_load((FOLDER / "public-manifests" / f"{name}.yaml").read_text())
    assert gpus(render(manifest)) == expected
    for each in manifest["spec"]["template"]["roles"]:
        for key in ("entryTemplate", "workerTemplate"):
            del each[key]["spec"]["containers"][0]["resources"]["limits"][GPU]
    manifest["spec"]["plugins"] = [plugin("gpu-shaping", count="auto")]

    assert gpus(check_contract(manifest)) == expected


def test_words_are_split_and_unquoted_as_a_real_shell_does():
    rng = random.Random(1)
    pieces = [
        "a",
        "-x=1",
        "'b c'",
        "';#'",
        '"d e"',
        '"\\""',
        '"\\n"',
        '"\'"',
        "\\ ",
        "\\;",
        "\\\n",
        "''",
        " ",
        "\t",
        "x#",
    ]
    lines = ["printf %s@ w" + "".join(rng.choices(pieces, k=12)) for _ in range(200)]

    printed = subprocess.run(["sh", "-c", "\necho\n".join(lines)], capture_output=True, text=True, check=True).stdout

    ours = ["".join(f"{word.text}@" for word in simple_commands(line)[0].words[2:]) for line in lines]
    assert ours == printed.split("\n")


def test_any_text_is_either_split_or_refused():
    rng, outcomes = random.Random(2), set()
    for text in ["$(" * 5000, *("".join(rng.choices("a1 \n\\'\"`$(){}<>&|;#-", k=12)) for _ in range(2000))]:
        try:
            ends = [word.end for command in simple_commands(text) for word in command.words]
        except ScriptError:
            outcomes.add("refused")
        else:
            outcomes.add("split")
            assert ends == sorted(set(ends)) and all(0 < end <= len(text) for end in ends), text
    assert outcomes == {"split", "refused"}

"""Sizes in variables: the kubelet's expansion, then the shell's, with real shells as the oracle."""

import random
import subprocess

import pytest
import yaml

from kthena import InvalidSpecError
from kthena.testing import Rejected, render
from plugins_builtin.engines.arithmetic import evaluate
from plugins_builtin.engines.command import find_command
from plugins_builtin.engines.flags import TENSOR
from plugins_builtin.engines.unknown import unknowns
from tests.support.data import FOLDER, needs_data
from tests.support.specs import plugin, role, serving, template

VLLM = "vllm serve model"
FROM_SECRET = {"valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}}
SHELLS = pytest.mark.parametrize("shell", ["sh", "bash"])


def env(*pairs):
    return [{"name": name} | (value if isinstance(value, dict) else {"value": value}) for name, value in pairs]


def script(text, *pairs):
    return {"command": ["sh", "-c", text], "env": env(*pairs)}


def plain(size, *pairs):
    return {"command": [*VLLM.split(), "-tp", size], "env": env(*pairs)}


def tensor(container):
    return find_command(container, None).number(TENSOR)


def gpus(pods):
    return [int(pod["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"]) for pod in pods]


@pytest.mark.parametrize(
    "container",
    [
        plain("$(B)", ("A", "1"), ("B", "$(A)2")),
        plain("$(A)", ("A", FROM_SECRET), ("A", "12")),
        plain("$(B)", ("A", "1"), ("B", "$(A)"), ("A", "2"), ("B", "$(B)$(A)")),
        plain("$(A)", ("A", "12")) | {"envFrom": [{"configMapRef": {"name": "c"}}]},
        script(f"A=1; {VLLM} -tp '$(A)'", ("A", "12")),
        script(f"{VLLM} -tp $$(( $(A) * 2 ))", ("A", "6")),
        script(f"{VLLM} -tp $(B)", ("A", "12"), ("B", "$$A")),
        script(f"A=1 {VLLM} -tp ${{A:-1}}", ("A", "12")),
        script(f"{VLLM} -tp ${{A:-12}}", ("A", "")),
        script(f"{VLLM} --odd-switch $A", ("A", "--seed 1 -tp 12")),
        script(f"cd /app && export A=$((B * 2)) &&\n {VLLM} -tp $A", ("B", "6")),
        script(f". /opt/venv/bin/activate; {VLLM} -tp $A; A=1", ("A", "12")),
        script(f". ./site.sh; A=12; {VLLM} -tp $A"),
        script(f"for i in 1 2; do sleep $i; done; case $i in 1) :;; esac; A=12; {VLLM} -tp $A"),
    ],
)
def test_a_size_is_read_through_the_kubelet_and_the_shell(container):
    assert tensor(container) == 12


@pytest.mark.parametrize(
    ("container", "message"),
    [
        (plain("$(B)", ("B", "$(A)"), ("A", "2")), "A is not set before B"),
        (plain("$(B)", ("A", "2"), ("A", FROM_SECRET), ("B", "$(A)")), "A comes from valueFrom"),
        (plain("$$(A)", ("A", "2")), r"not '\$\(A\)'"),
        (plain("$A", ("A", "2")), r"not '\$A'; with no shell"),
        (script(f"{VLLM} -tp '$A'", ("A", "2")), r"not '\$A'$"),
        # The kubelet takes `( $(A` for the name, and so the shell runs a command A.
        (script(f"{VLLM} -tp $(( $(A) * 2 ))", ("A", "2")), r"\$\(A\) is the output of a command"),
        (script(f"{VLLM} -tp ${{A:-2}}"), "A is not set"),
        (script(f"A=$(nvidia-smi -L | wc -l); {VLLM} -tp $((A / 2))"), "is the output of a command"),
        (script(f"{VLLM} -tp ${{A%0}}", ("A", "20")), "expansion that is not read"),
        (script(f"{VLLM} -tp $((9 ** 9 ** 9))"), "not simple arithmetic"),
        (script(f"{VLLM} -tp $((A))", ("A", "A")), "not simple arithmetic"),
        (script(f"source site.sh; {VLLM} -tp $A", ("A", "2")), "`source site.sh` may change A"),
        (script(f"export $(cat .env); {VLLM} -tp $A", ("A", "2")), "`export` may change A"),
        (script(f"IFS=2; {VLLM} -tp $A", ("A", "12")), "`IFS=` may change A"),
        (script(f": ${{A:=2}}; {VLLM} -tp ${{A:-4}}", ("A", "")), "changes A by :="),
        (script(f"f() {{ {VLLM} -tp $A; }}; A=4; f", ("A", "2")), "changes A in a loop or a function"),
        ({"command": ["env", "A=4", "sh", "-c", f"{VLLM} -tp $A"], "env": env(("A", "2"))}, "the command sets A"),
    ],
)
def test_what_cannot_be_known_names_the_flag_and_the_cause(container, message):
    with pytest.raises(InvalidSpecError, match=f"^{TENSOR} .*{message}"):
        tensor(container)


def run(shell, lines):
    """Each line's output, from a subshell of its own."""
    text = "".join(f"(\n{line}\n) </dev/null 2>/dev/null; echo @\n" for line in lines)
    ran = subprocess.run([shell], input=text, capture_output=True, text=True, check=True)
    return [output.split() for output in ran.stdout.split("@\n")[:-1]]


@SHELLS
def test_arithmetic_agrees_with_a_real_shell(shell):
    rng, values = random.Random(4), {"A": "7", "B": "-3", "C": "010", "D": ""}

    def term(depth):
        if not depth or rng.random() < 0.2:
            return rng.choice(["0", "2", "5", "017", "0x1F", "-4", *values])
        return rng.choice(["{} {} {}", "({}{} {})"]).format(term(depth - 1), rng.choice("+-*/%"), term(depth - 1))

    terms = [term(3) for _ in range(150)]
    setup = " ".join(f"{name}={value}" for name, value in values.items())

    printed = run(shell, [f"{setup}; echo $(({each}))" for each in terms])

    ours = [evaluate(each, values.__getitem__) for each in terms]
    assert [[] if unknowns(each) else [each] for each in ours] == printed


CHANGES = [
    *("A=3", "B=$A", "A=$((A + B))", "export B=4 A=$B", 'A=5 B="$A"', "A=6 true", "A=7 :", "A=${B}1", "unset A"),
    *("read B", ": $((A += 1))", "eval A=8", "true", "false", "true", "B=2", "A='9'", "f"),
]
SHAPES = [
    *["{}; {}"] * 6,
    *("{}\n{}", "{} && {}", "{} &&\n{}", "{} || {}", "{} | {}", "{} & {}", "( {} ); {}", "{{ {}; }}; {}"),
    *("if {}; then {}; fi", "if false; then {}; else {}; fi", "for B in 1 3; do {}; {}; done"),
    *("case $A in 1) {};; *) {};; esac", "f() {{ {}; }}; {}", "f() ( {} ); {}"),
]
USES = ["$A", '"$A"', "${A}$B", "$((A * B))", "$(( ${A:-1} + $B ))", '"${B}"0']


def random_script(rng):
    def grow(depth, leaf=None):
        if not depth:
            return leaf or rng.choice(CHANGES)
        shape = rng.choice(SHAPES)
        if leaf and rng.random() < 0.15:
            return shape.format(grow(depth - 1, leaf), grow(0))
        return shape.format(grow(rng.randrange(depth)), grow(depth - 1, leaf))

    # A function that called itself would never end.
    while True:
        text = grow(rng.randint(1, 3), f"{VLLM} -tp {rng.choice(USES)}")
        if "f()" not in text:
            return text
        if "f" not in text.replace(";", " ").split():
            return f"{text}\nf"


@SHELLS
def test_a_size_that_is_read_is_the_one_that_a_real_shell_passes(shell):
    rng, count = random.Random(5), 100
    known = {}
    while len(known) < count:
        text = random_script(rng)
        size = find_command(script(text, ("A", "1"), ("B", "2")), None).flags.values[TENSOR]
        if not unknowns(size):
            known[text] = size
    setup = 'export A=1 B=2; exec 3>&1; f() { :; }; vllm() { echo "$4" >&3; }'

    printed = run(shell, [f"{setup}\n{text}\nwait" for text in known])

    assert [text for text, sizes in zip(known, printed, strict=True) if set(sizes) - {known[text]}] == []
    assert sum(map(bool, printed)) > count / 2


@pytest.mark.parametrize(
    "container",
    [
        plain("$(A)", ("A", "1"), *[("A", "$(A)$(A)")] * 100),
        script("A=1;" + "A=$A$A;" * 100 + f"{VLLM} -tp $A"),
        script("A=9;" + "A=$((A * A));" * 100 + f"{VLLM} -tp $A"),
        script(f"{VLLM} -tp $(({'-(' * 40}{'1+' * 5000}1{')' * 40}))"),
        script(f"{VLLM} -tp {'${A:-' * 500}{'}' * 500}", ("A", "")),
        plain("$(" * 100_000),
    ],
)
def test_input_that_would_expand_or_nest_without_bound_is_refused(container):
    with pytest.raises(InvalidSpecError):
        tensor(container)


WIDE = """
rm -f /dev/shm/*
FIRST=$(( ${LWS_WORKER_INDEX:-0} * PER_POD ))
MORE=""
if [ -n "${KERNEL:-}" ]; then MORE="--moe-backend ${KERNEL}"; fi
source /venv/bin/activate
exec vllm serve model -tp $TP ${MORE} --seed=${SEED-} \\
  --data-parallel-hybrid-lb \\
  --data-parallel-size $((LWS_GROUP_SIZE * PER_POD)) \\
  --data-parallel-size-local $PER_POD \\
  --data-parallel-address="${LWS_LEADER_ADDRESS}" \\
  --data-parallel-start-rank $FIRST
"""


def test_a_script_written_for_leaderworkerset_gets_its_gpus_and_only_the_missing_flag():
    ours = {"GROUP_SIZE": "GROUP_SIZE", "WORKER_INDEX": "WORKER_INDEX", "LEADER_ADDRESS": "ENTRY_ADDRESS"}
    pod = script(WIDE, *((f"LWS_{name}", f"$({our})") for name, our in ours.items()), ("PER_POD", "4"), ("TP", "2"))
    chain = [plugin("engine-rendezvous"), plugin("gpu-shaping", count="auto")]

    pods = render(serving(role(pod=template(**pod), workers=2), plugins=chain)).pods

    assert gpus(pods) == [8, 8, 8]
    scripts = {each["spec"]["containers"][0]["command"][2] for each in pods}
    assert scripts == {WIDE.replace("$FIRST", "$FIRST --data-parallel-rpc-port 29550")}


def test_a_size_cannot_differ_between_workers():
    pod = template(**script(f"{VLLM} -dp 6 -dpl $((WORKER_INDEX + 1))"))

    with pytest.raises(Rejected, match="size-local cannot be known: WORKER_INDEX differs between workers"):
        render(serving(role(pod=pod, workers=2), plugins=[plugin("gpu-shaping", count="auto")]))


@needs_data
def test_sizes_from_the_template_and_from_the_core_give_the_count():
    assert gpus(render(yaml.safe_load((FOLDER / "failing" / "sizes-in-variables.yaml").read_text())).pods) == [8, 8]

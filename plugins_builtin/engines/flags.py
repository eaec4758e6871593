"""The flags that decide an engine's layout, and how to pick them out of its arguments."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

Engine: TypeAlias = Literal["vllm", "sglang"]

TENSOR = "--tensor-parallel-size"
PIPELINE = "--pipeline-parallel-size"
DATA = "--data-parallel-size"
PREFILL_CONTEXT = "--prefill-context-parallel-size"
NODES = "--nnodes"
NODE_RANK = "--node-rank"
CONFIG = "--config"
MASTER_ADDRESS = "--master-addr"
MASTER_PORT = "--master-port"
HEADLESS = "--headless"
EXECUTOR = "--distributed-executor-backend"
DATA_BACKEND = "--data-parallel-backend"
DATA_LOCAL = "--data-parallel-size-local"
DATA_RANK = "--data-parallel-rank"
DATA_START_RANK = "--data-parallel-start-rank"
DATA_ADDRESS = "--data-parallel-address"
DATA_PORT = "--data-parallel-rpc-port"
HYBRID_BALANCING = "--data-parallel-hybrid-lb"
EXTERNAL_BALANCING = "--data-parallel-external-lb"
MULTI_PORT_BALANCING = "--data-parallel-multi-port-external-lb"
INIT_ADDRESS = "--dist-init-addr"
DATA_ATTENTION = "--enable-dp-attention"
USE_RAY = "--use-ray"

_OTHER_SPELLINGS: dict[Engine, dict[str, tuple[str, ...]]] = {
    "vllm": {
        TENSOR: ("-tp",),
        PIPELINE: ("-pp",),
        DATA: ("-dp",),
        PREFILL_CONTEXT: ("-pcp",),
        NODES: ("-n",),
        NODE_RANK: ("-r",),
        DATA_BACKEND: ("-dpb",),
        DATA_LOCAL: ("-dpl",),
        DATA_RANK: ("-dpn",),
        DATA_START_RANK: ("-dpr",),
        DATA_ADDRESS: ("-dpa",),
        DATA_PORT: ("-dpp",),
        HYBRID_BALANCING: ("-dph",),
        EXTERNAL_BALANCING: ("-dpe",),
        MULTI_PORT_BALANCING: ("-dpm",),
        **dict.fromkeys((CONFIG, MASTER_ADDRESS, MASTER_PORT, HEADLESS, EXECUTOR), ()),
    },
    "sglang": {
        TENSOR: ("--tp-size",),
        PIPELINE: ("--pp-size",),
        DATA: ("--dp-size",),
        INIT_ADDRESS: ("--nccl-init-addr",),
        **dict.fromkeys((CONFIG, NODES, NODE_RANK, DATA_ATTENTION, USE_RAY), ()),
    },
}
_NAMES = {
    engine: {spelling: name for name, others in flags.items() for spelling in (name, *others)}
    for engine, flags in _OTHER_SPELLINGS.items()
}
# Flags that take no value, so that a variable after one of them must be further flags.
_SWITCH = re.compile(
    r"--((enable|disable|no|enforce|trust|skip|use|allow)-.*|headless|async-scheduling|data-parallel-.*-lb)|-dp[hem]"
)
_MANY_WORDS = re.compile(r"\$\{?([@*]|\w+\[[@*]\])")
_VARIABLE = re.compile(r"\$[({]?(\w+)")


class Flags(NamedTuple):
    values: Mapping[str, str]
    """By their names above, as written. A switch has an empty value."""
    hidden: str | None
    """An argument behind which there may be more flags."""


def read_flags(engine: Engine, words: Sequence[str], holds_flags: Callable[[str], bool]) -> Flags:
    """`holds_flags` says whether a variable is known to contain flags. Of a repeated flag, the last counts."""
    values: dict[str, str] = {}
    hidden = []
    # The model comes first. Where a variable is all there is, it may as well be everything.
    awaits_value, pending = any(word.startswith("-") for word in words), None
    for word in words:
        if _MANY_WORDS.search(word) or any(map(holds_flags, _VARIABLE.findall(word))):
            hidden.append(word)
        if re.match("--?[^-0-9]", word):
            written, equals, value = word.partition("=")
            written = written.replace("_", "-")
            if "$" in written or "`" in written:
                hidden.append(word)
            name = _full_name(engine, written)
            if name:
                values[name] = value
            awaits_value = not (equals or _SWITCH.fullmatch(name or written))
            pending = name if awaits_value else None
            continue
        if pending:
            values[pending] = word
        if not awaits_value and word.startswith(("$", "`")):
            hidden.append(word)
        awaits_value, pending = False, None
    if CONFIG in values:
        hidden.append(f"{CONFIG} {values[CONFIG]}")
    return Flags(values, next(iter(hidden), None))


def _full_name(engine: Engine, written: str) -> str | None:
    """Both engines use argparse, which takes any unambiguous beginning of a flag, such as `--tp`."""
    names = _NAMES[engine]
    if written in names or not written.startswith("--"):
        return names.get(written)
    candidates = {name for spelling, name in names.items() if spelling.startswith(written)}
    return candidates.pop() if len(candidates) == 1 else None

"""The flags that decide an engine's layout, and how to pick them out of its arguments."""

import re
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

from plugins_builtin.engines.unknown import Holds, is_unknown, unknowns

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
API_SERVERS = "--api-server-count"
GRPC = "--grpc"
GRPC_PORT = "--grpc-port"
ATTENTION_DATA = "--attn-dp-size"
# Before SGLang 1.0, this made --dp-size mean what --attn-dp-size does now.
OLD_ATTENTION_DATA = "--enable-dp-attention"
DYNAMO_CONFIG = "--disagg-config"
USE_RAY = "--use-ray"

SIZES = (TENSOR, PIPELINE, PREFILL_CONTEXT, DATA)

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
        API_SERVERS: ("-asc",),
        **dict.fromkeys((CONFIG, MASTER_ADDRESS, MASTER_PORT, HEADLESS, EXECUTOR, GRPC, GRPC_PORT), ()),
    },
    "sglang": {
        TENSOR: ("--tp-size",),
        PIPELINE: ("--pp-size",),
        DATA: ("--dp-size",),
        INIT_ADDRESS: ("--nccl-init-addr",),
        ATTENTION_DATA: ("--attention-data-parallel-size",),
        **dict.fromkeys((CONFIG, DYNAMO_CONFIG, NODES, NODE_RANK, OLD_ATTENTION_DATA, USE_RAY), ()),
    },
}
_NAMES = {
    engine: {spelling: name for name, others in flags.items() for spelling in (name, *others)}
    for engine, flags in _OTHER_SPELLINGS.items()
}
_NEGATABLE = (HYBRID_BALANCING, EXTERNAL_BALANCING, HEADLESS)
# Flags that take no value, so that a variable after one of them must be further flags.
_SWITCH = re.compile(
    r"--((enable|disable|no|enforce|trust|skip|use|allow)-.*|headless|async-scheduling|data-parallel-.*-lb)"
    r"|-dp[hem]"
)


class Flags(NamedTuple):
    values: Mapping[str, str]
    """By their names above. A switch has an empty value, and another may have stand-ins for what is unknown."""
    hidden: str | None
    """Why there may be more flags."""


def read_flags(engine: Engine, words: Sequence[str]) -> Flags:
    """The words are the arguments as the engine gets them. Of a repeated flag, the last counts."""
    values: dict[str, str] = {}
    hidden = []
    # The model comes first. Where a variable is all there is, it may as well be everything.
    awaits_value, pending = any(word.startswith("-") for word in words), None
    for word in words:
        parts = unknowns(word)
        hidden += [part.reason for part in parts if part.holds is Holds.FLAGS]
        if re.match("--?[^-0-9]", word):
            # argparse lets the value of a one-letter flag follow at once.
            written, equals, value = re.sub("^(-[nr])(?=[0-9\0])", r"\1=", word).partition("=")
            hidden += [part.reason for part in unknowns(written)]
            written = written.replace("_", "-")
            name = _full_name(engine, written)
            if name:
                values[name] = value
            elif negated := _negated(engine, written):
                values.pop(negated, None)
            awaits_value = not (equals or _SWITCH.fullmatch(name or written))
            pending = name if awaits_value else None
            continue
        if pending:
            values[pending] = word
        is_harmless = is_unknown(word) and parts[0].holds is Holds.HARMLESS
        if not awaits_value and parts and word.startswith("\0") and not is_harmless:
            hidden.append(parts[0].reason)
        awaits_value, pending = False, None
    hidden += [f"{flag} names a file" for flag in (CONFIG, DYNAMO_CONFIG) if flag in values]
    return Flags(values, next(iter(hidden), None))


def rate(*texts: str) -> Holds:
    """What a variable holds that is one of these texts."""
    read = [read_flags(engine, ["--first=", *text.split()]) for text in texts for engine in _NAMES]
    if any(each.values for each in read) or any(part.holds is Holds.FLAGS for part in unknowns("".join(texts))):
        return Holds.FLAGS
    return Holds.ANYTHING if any(each.hidden for each in read) else Holds.HARMLESS


def rate_changed(text: str) -> Holds:
    """What a variable holds that was this text, and may since have become any other."""
    return Holds.FLAGS if rate(text) is Holds.FLAGS else Holds.ANYTHING


def _full_name(engine: Engine, written: str) -> str | None:
    """Both engines use argparse, which takes any unambiguous beginning of a flag, such as `--tp`."""
    names = _NAMES[engine]
    if written in names:
        return names[written]
    candidates = {name for spelling, name in names.items() if spelling.startswith(written)}
    return candidates.pop() if len(candidates) == 1 else None


def _negated(engine: Engine, written: str) -> str | None:
    name = _full_name(engine, "--" + written.removeprefix("--no-")) if written.startswith("--no-") else None
    return name if name in _NEGATABLE else None

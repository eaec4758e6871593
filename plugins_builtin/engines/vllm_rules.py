"""Combinations of flags on which vLLM stops, or with which a worker never joins.

What every version refuses is an error. The rest is a warning, since the image may hold a version that takes it.
"""

from collections.abc import Iterator

from kthena import InvalidSpecError
from plugins_builtin.engines import flags
from plugins_builtin.engines.command import API_SERVER_MODULE, EngineCommand

_EXTERNAL = (flags.EXTERNAL_BALANCING, flags.DATA_RANK)


def check_can_be_headless(command: EngineCommand) -> None:
    if API_SERVER_MODULE in command.launcher:
        raise InvalidSpecError(f"{API_SERVER_MODULE} ignores {flags.HEADLESS}; start workers with `vllm serve`")


def check_balancing(command: EngineCommand) -> None:
    written = command.flags.values.get(flags.DATA_LOCAL, "")
    for mode in command.balancing:
        if mode not in _EXTERNAL and command.has(flags.HEADLESS):
            raise InvalidSpecError(f"vLLM refuses {mode} together with {flags.HEADLESS}")
        if mode in _EXTERNAL and written.isdecimal() and command.number(flags.DATA_LOCAL, least=0) != 1:
            raise InvalidSpecError(f"with {mode}, {flags.DATA_LOCAL} must be 1")


def headless_warnings(command: EngineCommand) -> Iterator[str]:
    for flag in filter(command.has, (flags.GRPC, flags.GRPC_PORT)):
        yield f"a worker with {flag} cannot be {flags.HEADLESS}; leave it out of the workerTemplate"


def balancing_warnings(command: EngineCommand, local_ranks: int | None) -> Iterator[str]:
    """`local_ranks` is how many data-parallel ranks a worker holds, if that is known. 0 is a part of one."""
    modes = command.balancing
    if not modes:
        return
    is_external = modes[0] in _EXTERNAL
    clashes = [flags.MULTI_PORT_BALANCING] if is_external else modes[1:]
    # Only `vllm serve` minds this one.
    if is_external and "serve" in command.launcher:
        clashes.append(flags.DATA_START_RANK)
    for flag in filter(command.has, clashes):
        yield f"vLLM 0.36 refuses {modes[0]} together with {flag}"
    least = 2 if modes[0] == flags.MULTI_PORT_BALANCING else 1
    if local_ranks is not None and local_ranks < least and not command.may_be_headless:
        yield (
            f"{modes[0]} needs {'two or more whole data-parallel ranks' if least > 1 else 'a whole data-parallel rank'}"
            f" on each pod, and this pod has {local_ranks or 'none'}"
        )

"""Reads containers' logs and prints them as plain text. Notes about them go to standard error."""

import asyncio
import sys
from collections.abc import AsyncGenerator, AsyncIterable, Callable
from contextlib import aclosing
from encodings.utf_8 import IncrementalDecoder
from io import IncrementalNewlineDecoder

from kthena.api.problems import UserError
from kthena.cli.log_sources import Selection, Source
from kthena.cli.output import log_lines, printable
from kthena.cli.status_view import Overview, follow
from kthena.client.client import ApiError, Client
from kthena.k8s.times import format_time

# Each holds a connection through the API server to a kubelet.
_MAX_FOLLOWED = 64
# Output with no line ends is cut into lines of about this many characters, rather than held in memory.
_MAX_LINE = 1 << 20
_MAX_NOTES = 5


async def print_logs(client: Client, namespace: str, name: str, selection: Selection, tail: int) -> None:
    """One pod after another, so that a traceback stays in one piece."""
    async with aclosing(follow(client, namespace, name, events=True)) as overviews:
        overview = await anext(overviews)
    selection.check(overview)
    sources = selection.sources(overview)
    readable = [each for each in sources if each.run is not None]
    if not selection.previous:
        waiting = [each.why_none for each in sources if each.run is None]
        for line in waiting[:_MAX_NOTES]:
            _note(line)
        if len(waiting) > _MAX_NOTES:
            _note(f"{len(waiting) - _MAX_NOTES} more have not started")
    if not readable:
        _print_kept(overview, selection, tail, has_pods=bool(sources))
        return
    if len(sources) == 1 and selection.container is None:
        _note(f"Log of {readable[0].label}:")
    params = _tail(tail) | ({"previous": "true"} if selection.previous else {})
    whole = [await _copy(client, each, params, lambda: len(sources) > 1) for each in readable]
    if not all(whole):
        raise UserError(f"{whole.count(False)} of {len(whole)} logs could not be read")


async def follow_logs(client: Client, namespace: str, name: str, selection: Selection, tail: int) -> None:
    """Until it is interrupted. A container that starts or restarts meanwhile is read from its first line."""
    begun: set[tuple[str, str, int | None]] = set()
    labels: set[str] = set()
    tasks: set[asyncio.Task[None]] = set()
    running_before: set[tuple[str, str, int | None]] | None = None

    async def copy(source: Source, params: dict[str, str]) -> None:
        if await _copy(client, source, params | {"follow": "true"}, lambda: len(labels) > 1):
            _note(f"The log of {source.label} has ended.")

    try:
        async with aclosing(follow(client, namespace, name, events=True)) as overviews:
            async for overview in overviews:
                for task in [each for each in tasks if each.done()]:
                    tasks.remove(task)
                    task.result()
                sources = {(each.pod.uid, each.container, each.run): each for each in selection.sources(overview)}
                labels.update(each.label for each in sources.values())
                if running_before is None:
                    selection.check(overview)
                    _check_start(list(sources.values()))
                    running_before = set(sources)
                fresh = [key for key, each in sources.items() if each.run is not None and key not in begun]
                # Those beyond the limit get their turn as other logs end.
                for key in fresh[: _MAX_FOLLOWED - len(tasks)]:
                    if len(labels) == 1:
                        _note(f"Log of {sources[key].label}:")
                    begun.add(key)
                    # A pod that begins to fail may have run for weeks.
                    is_old = key in running_before or selection.failing
                    tasks.add(asyncio.create_task(copy(sources[key], _tail(tail if is_old else -1))))
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def _check_start(sources: list[Source]) -> None:
    if len(sources) > _MAX_FOLLOWED:
        raise UserError(f"--follow reads at most {_MAX_FOLLOWED} pods, not {len(sources)}; add --role or --group")
    if all(each.run is None for each in sources):
        _note(f"Waiting: {sources[0].why_none}" if sources else "Waiting for a pod that fits.")


def _print_kept(overview: Overview, selection: Selection, tail: int, *, has_pods: bool) -> None:
    among = " in that role or group" if selection.roles or selection.groups else ""
    if not has_pods:
        lack = f"{overview.name} has no {'failing ' * selection.failing}pod{among}"
    elif selection.previous:
        lack = f"{overview.name} has no restarted container{among}"
    else:
        lack = f"{overview.name} has no log yet{among}"
    if (failure := selection.kept_failure(overview)) is None:
        raise UserError(lack)
    _note(f"{lack}. The last failure was at {format_time(failure.at)} on node {failure.node}.")
    _note(f"Only the end of its log was kept: {failure.message}")
    lines = log_lines(failure.log)
    _print(lines if tail < 0 else lines[max(0, len(lines) - tail) :], "")


def _tail(lines: int) -> dict[str, str]:
    return {} if lines < 0 else {"tailLines": str(lines)}


async def _copy(client: Client, source: Source, params: dict[str, str], is_one_of_many: Callable[[], bool]) -> bool:
    """Says whether it got to the end. One node that does not answer is no reason to give up on the others."""
    chunks = client.log(source.pod.namespace, source.pod.name, params | {"container": source.container})
    try:
        async with aclosing(chunks), aclosing(whole_lines(chunks)) as batches:
            async for lines in batches:
                _print(lines, f"[{source.label}] " if is_one_of_many() else "")
    except ApiError as error:
        if error.status in (401, 403):
            raise
        _note(f"{source.label}: {error}")
        return False
    return True


async def whole_lines(chunks: AsyncIterable[bytes]) -> AsyncGenerator[list[str]]:
    """Printable lines, as soon as each is complete."""
    decoder, rest = IncrementalNewlineDecoder(IncrementalDecoder("backslashreplace"), translate=True), ""
    async for chunk in chunks:
        text = rest + decoder.decode(chunk)
        end = len(text) if len(text) > _MAX_LINE and "\n" not in text else text.rfind("\n") + 1
        yield log_lines(text[:end])
        rest = text[end:]
    yield log_lines(rest + decoder.decode(b"", final=True))


def _print(lines: list[str], prefix: str) -> None:
    print("".join(f"{prefix}{line}\n" for line in lines), end="", flush=True)


def _note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)

"""`kthena rollout`: watching, undoing and steering rollouts."""

import asyncio
from collections.abc import AsyncIterable, Callable, Mapping
from contextlib import aclosing, suppress
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from kthena.api import names
from kthena.api.names import MODEL_SERVING
from kthena.api.problems import UserError, suggest
from kthena.cli import options as opt
from kthena.cli.connection import connected, get_serving
from kthena.cli.history import read_history, undone_spec
from kthena.cli.output import Format, print_json, print_table, printable
from kthena.k8s.objects import Object
from kthena.k8s.times import format_time

if TYPE_CHECKING:
    from kthena.cli.status_view import Overview
    from kthena.client.client import Client

_UNSEEN = "waiting for the controller to see the last edit"
_SEEN_WITHIN_SECONDS = 15
# The status follows the record by up to a second, so just after a retry or a restart it still shows the old stall.
_STATUS_LAG_SECONDS = 3

app = typer.Typer(help="Watch, undo and steer rollouts.", no_args_is_help=True, rich_markup_mode=None)


@app.command()
def status(
    name: opt.Name,
    watch: Annotated[bool, typer.Option("--watch/--no-watch", help="Wait until it is done.")] = True,
    timeout: Annotated[float, typer.Option(min=0, metavar="SECONDS", help="Give up after this long; 0 for never.")] = 0,
    namespace: opt.Namespace = None,
    context: opt.KubeContext = None,
    kubeconfig: opt.Kubeconfig = None,
) -> None:
    """Follow a rollout. Exits 0 when it is done, and 1 when it has failed or stalled, or the time is up."""
    from kthena.cli.status_view import follow

    async def show(client: "Client", namespace: str) -> None:
        async with asyncio.timeout(timeout or None), aclosing(follow(client, namespace, name)) as overviews:
            await report_progress(overviews, name, watch=watch)

    try:
        connected(show, kubeconfig, context, namespace)
    except TimeoutError:
        raise UserError(f"{name} is not rolled out after {timeout:g} s; `kthena status {name}` says why") from None


async def report_progress(overviews: AsyncIterable["Overview"], name: str, *, watch: bool) -> None:
    """Prints each change until the rollout is done. Raises `UserError` if it has failed."""
    shown, failing_since = None, None
    async for overview in overviews:
        line = "; ".join(filter(None, (overview.progress(), overview.waiting)))
        if shown != (shown := line if overview.observed else _UNSEEN):
            print(printable(line + overview.time_left()) if overview.observed else _UNSEEN, flush=True)
        failing_since = (failing_since or overview.now) if overview.failure else None
        is_certain = overview.refusal or overview.steering.failure or not watch
        if failing_since and (is_certain or overview.now - failing_since >= _STATUS_LAG_SECONDS):
            raise UserError(f"{name} is not rolled out: {overview.failure}")
        if overview.rolled_out:
            print(f"{name} is rolled out")
        if overview.rolled_out or not watch:
            return


@app.command()
def history(
    name: opt.Name,
    output: opt.Output = Format.TEXT,
    namespace: opt.Namespace = None,
    context: opt.KubeContext = None,
    kubeconfig: opt.Kubeconfig = None,
) -> None:
    """List the stored revisions."""
    entries = connected(
        lambda client, namespace: read_history(client, namespace, name), kubeconfig, context, namespace
    ).entries()
    if output is Format.JSON:
        print_json(entries)
        return
    rows = [
        (
            each["number"],
            each["revision"] + " (spec)" * each["spec"],
            each["pods"],
            each["created"],
            ", ".join(each["images"]),
            ", ".join(each["plugins"]),
        )
        for each in entries
    ]
    print_table([("REVISION", "NAME", "PODS", "CREATED", "IMAGES", "PLUGINS"), *rows])


@app.command()
def undo(
    name: opt.Name,
    to_revision: Annotated[
        int, typer.Option(min=0, metavar="N", help="A number from `history`; 0 for the previous one.")
    ] = 0,
    namespace: opt.Namespace = None,
    context: opt.KubeContext = None,
    kubeconfig: opt.Kubeconfig = None,
) -> None:
    """Put an earlier revision's templates and pod-shaping plugins back in the spec. Counts and budgets stay."""

    async def edit(client: "Client", namespace: str) -> None:
        stored = await read_history(client, namespace, name)
        target = stored.find(to_revision)
        metadata = stored.serving["metadata"]
        # One patch, or a staged rollout would take the edit for a new release before it saw the request.
        patch = [
            {"op": "test", "path": "/metadata/generation", "value": metadata["generation"]},
            {"op": "replace", "path": "/spec", "value": undone_spec(stored, target)},
            *_annotation_patch(metadata, names.ROLLOUT_REQUEST, _request_text("undo", target.label, client)),
        ]
        await client.patch(MODEL_SERVING, namespace, name, patch)
        done = f"{name} is going back to revision {target.number} ({target.label})"
        print(printable(done + _pause_note(stored.serving)))

    connected(edit, kubeconfig, context, namespace)


def _annotation_patch(metadata: Object, key: str, value: str) -> list[Object]:
    """JSON Patch cannot add a key to a map that does not exist."""
    if metadata.get("annotations"):
        return [{"op": "add", "path": "/metadata/annotations/" + key.replace("/", "~1"), "value": value}]
    # The generation does not cover annotations, and a pause that was set meanwhile must not be overwritten.
    return [
        {"op": "test", "path": "/metadata/annotations", "value": None},
        {"op": "add", "path": "/metadata/annotations", "value": {key: value}},
    ]


def _request_text(verb: str, revision: str, client: "Client") -> str:
    return f"{verb} {revision} {format_time(client.clock(), 'milliseconds')}"


def _pause_note(serving: Object) -> str:
    metadata = serving["metadata"]
    paused = metadata.get("annotations", {}).get(names.PAUSE, "").lower() == "true"
    return f"; it is paused, so run `kthena rollout resume {metadata['name']}` too" if paused else ""


def _annotate(
    name: str, annotations: Callable[[Object, float], Mapping[str, str | None]], done: str, *where: str | None
) -> None:
    async def edit(client: "Client", namespace: str) -> None:
        patch = {"metadata": {"annotations": annotations(await get_serving(client, namespace, name), client.clock())}}
        await client.patch(MODEL_SERVING, namespace, name, patch)

    connected(edit, *where)
    print(f"{name} {done}")


@app.command()
def restart(
    name: opt.Name,
    role: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only this role's pods.")] = None,
    namespace: opt.Namespace = None,
    context: opt.KubeContext = None,
    kubeconfig: opt.Kubeconfig = None,
) -> None:
    """Replace the pods within the rollout's budget, with no change to the spec."""

    def annotations(serving: Object, now: float) -> dict[str, str]:
        roles = [each["name"] for each in serving["spec"]["template"]["roles"]]
        for each in set(role or ()).difference(roles):
            raise UserError(f"{name} has no role {each!r}" + suggest(each, roles))
        keys = list(map(names.role_restarted_at, role)) if role else [names.RESTARTED_AT]
        return dict.fromkeys(keys, format_time(now, "milliseconds"))

    _annotate(name, annotations, "is restarting", kubeconfig, context, namespace)


def _switch(verb: str, description: str, done: str, value: str | None) -> None:
    @app.command(verb, help=description)
    def command(
        name: opt.Name,
        namespace: opt.Namespace = None,
        context: opt.KubeContext = None,
        kubeconfig: opt.Kubeconfig = None,
    ) -> None:
        _annotate(name, lambda *_: {names.PAUSE: value}, done, kubeconfig, context, namespace)


async def _once_seen(client: "Client", namespace: str, name: str) -> "Overview":
    from kthena.cli.status_view import follow

    with suppress(TimeoutError):
        async with asyncio.timeout(_SEEN_WITHIN_SECONDS), aclosing(follow(client, namespace, name)) as overviews:
            async for overview in overviews:
                if overview.observed:
                    return overview
    raise UserError(f"the controller has not seen the last edit of {name}; is it running?")


async def _ask(verb: str, name: str, client: "Client", namespace: str) -> str:
    # Until then the status names an earlier revision, or an earlier request would be overwritten unread.
    overview = await _once_seen(client, namespace, name)
    steering = overview.record.steering
    if not steering:
        raise UserError(f"cannot {verb} {name}: no plugin steers its rollouts; add progressive-rollout to spec.plugins")
    if overview.record.invalid:
        raise UserError(f"cannot {verb} {name} while its spec is invalid: {overview.failure}")
    if verb not in (accepted := steering.accepts):
        where = overview.failure or steering.summary or "no rollout is under way"
        raise UserError(f"cannot {verb} {name}: {where}" + f". You can {' or '.join(accepted)} it" * bool(accepted))
    request = _request_text(verb, overview.record.update, client)
    await client.patch(MODEL_SERVING, namespace, name, {"metadata": {"annotations": {names.ROLLOUT_REQUEST: request}}})
    return f"{name} is asked to {verb}{_pause_note(overview.serving)}"


def _request(verb: str, description: str) -> None:
    @app.command(verb, help=description)
    def command(
        name: opt.Name,
        namespace: opt.Namespace = None,
        context: opt.KubeContext = None,
        kubeconfig: opt.Kubeconfig = None,
    ) -> None:
        print(connected(partial(_ask, verb, name), kubeconfig, context, namespace))


_switch("pause", "Suspend rollouts and recovery deletions.", "is paused", "true")
_switch("resume", "Undo a pause.", "is resumed", None)
_request("promote", "Skip the present stage's pause and checks. Its groups must still become ready.")
_request("abort", "Roll a staged rollout back.")
_request("retry", "Try a failed staged rollout again.")

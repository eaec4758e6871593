"""`kthena run`: the controller."""

import asyncio
import gc
import logging
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kthena.api.problems import UserError
from kthena.cli import go_flags
from kthena.cli import options as opt
from kthena.cli.connection import connected
from kthena.cli.log_setup import configure_logs
from kthena.cli.output import Format, printable
from kthena.plugins.translator import translators

if TYPE_CHECKING:
    from kthena.client.client import Client
    from kthena.controller.manager import Manager

log = logging.getLogger(__name__)

# Where upstream's chart mounts them.
_DEFAULT_TLS_FILES = (Path("/etc/tls/tls.crt"), Path("/etc/tls/tls.key"))


def _port(description: str) -> Any:
    return typer.Option(min=0, max=65535, metavar="PORT", help=description)


def run(
    ctx: typer.Context,
    kubeconfig: opt.Kubeconfig = None,
    context: opt.KubeContext = None,
    master: Annotated[
        str | None, typer.Option(metavar="URL", help="The API server, in place of the kubeconfig's.")
    ] = None,
    namespace: Annotated[
        list[str] | None, typer.Option("--namespace", "-n", metavar="A,B", help="Serve only these namespaces.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the next writes, make none, and exit.")] = False,
    workers: Annotated[int, typer.Option(min=1, help="ModelServings reconciled at once.")] = 16,
    hook_timeout: Annotated[
        float, typer.Option(min=0.01, metavar="SECONDS", help="The limit for a hook that does I/O.")
    ] = 60,
    crash_logs: Annotated[bool, typer.Option(help="Keep the last lines of a crashed container's log.")] = True,
    translate: opt.Translate = None,
    plugin: opt.ExtraPlugins = None,
    default_plugins: opt.DefaultPlugins = None,
    allow_plugins: opt.AllowPlugins = None,
    plugin_settings: opt.PluginSettings = None,
    leader_elect: Annotated[bool, typer.Option(help="Write only while holding a Lease.")] = False,
    lease_seconds: Annotated[int, typer.Option(min=2, help="How long a silent leader keeps the Lease.")] = 15,
    bind_address: Annotated[str, typer.Option(metavar="IP", help="For both ports; * for every address.")] = "127.0.0.1",
    metrics_port: Annotated[int, _port("Serve /healthz, /readyz and /metrics; 0 for none.")] = 0,
    enable_webhook: Annotated[
        bool | None, typer.Option(help="Serve the validating webhook. The next six flags imply it.")
    ] = None,
    port: Annotated[int | None, _port("The webhook's; 8443 by default.")] = None,
    webhook_timeout: Annotated[float | None, typer.Option(min=0.01, metavar="SECONDS", help="For one review.")] = None,
    tls_cert_file: Annotated[Path | None, typer.Option(metavar="PATH", help="In place of a generated one.")] = None,
    tls_private_key_file: Annotated[Path | None, typer.Option(metavar="PATH", help="That certificate's key.")] = None,
    cert_secret_name: Annotated[str | None, typer.Option(metavar="NAME", help="Holds the generated one.")] = None,
    service_name: Annotated[str | None, typer.Option(metavar="NAME", help="The webhook's Service.")] = None,
    kube_api_qps: Annotated[float, typer.Option(min=0, help="Requests a second; 0 for no limit.")] = 0,
    kube_api_burst: Annotated[int, typer.Option(min=0, help="Requests at once under that limit; 0 for 10.")] = 0,
    controllers: Annotated[str, typer.Option(metavar="A,B", help="As upstream. Only modelserving is here.")] = "*",
    log_format: Annotated[Format, typer.Option()] = Format.TEXT,
    verbosity: Annotated[int, typer.Option("--v", "-v", help="From 4 up, every write is logged.")] = 0,
) -> None:
    """Run the controller."""
    import resource

    from kthena.controller.manager import Manager, Options
    from kthena.controller.process import Service, ServiceOptions, WebhookOptions

    configure_logs(log_format, logging.DEBUG if verbosity >= 4 else logging.INFO)
    if log_format is Format.JSON:
        ctx.with_resource(_errors_in_the_log())
    for notice in ctx.meta[go_flags.NOTICES]:
        log.warning("%s", notice)
    # Each hook call holds a few files, and the soft limit is often 1,024. macOS may refuse an unlimited one.
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    registry = opt.PluginFlags(plugin, default_plugins, allow_plugins, plugin_settings).registry()
    followed = translators(registry, opt.translated(translate))
    options = Options(opt.namespaces("--namespace", namespace), workers, hook_timeout, crash_logs, followed)
    named: dict[str, Any] = {
        "port": port,
        "timeout": webhook_timeout,
        "service": service_name,
        "secret": cert_secret_name,
    }
    given = {key: value for key, value in named.items() if value}
    webhook = None
    if enable_webhook or (enable_webhook is None and (given or tls_cert_file or tls_private_key_file)):
        webhook = WebhookOptions(**given, files=_tls_files(tls_cert_file, tls_private_key_file))
    if not (reconcile := go_flags.runs_model_serving(controllers)):
        log.warning("--controllers leaves out modelserving, so nothing is reconciled")
    service_options = ServiceOptions(reconcile, leader_elect, lease_seconds, bind_address, metrics_port, webhook)

    async def serve(client: "Client", own_namespace: str) -> None:
        client.throttle.limit_rate(kube_api_qps, kube_api_burst or 10)
        # The caches are many long-lived objects with no cycles, which the collector would otherwise keep walking.
        gc.freeze()
        gc.set_threshold(20_000, 20, 20)
        # While a long plan runs, the event loop waits this long for the interpreter after each of its system calls.
        sys.setswitchinterval(0.001)
        manager = Manager(client, registry, options, own_namespace)
        if dry_run:
            await _list_writes(manager, client)
        else:
            await Service(manager, client, registry, own_namespace, service_options).run()

    async def until_signalled(client: "Client", own_namespace: str) -> None:
        task = asyncio.create_task(serve(client, own_namespace))
        for each in (signal.SIGINT, signal.SIGTERM):
            with suppress(NotImplementedError):
                asyncio.get_running_loop().add_signal_handler(each, task.cancel)
        with suppress(asyncio.CancelledError):
            await task

    connected(until_signalled, kubeconfig or None, context, server=master or None)


@contextmanager
def _errors_in_the_log() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        log.error("%s", error)
        raise typer.Exit(1) from None


def _tls_files(certificate: Path | None, key: Path | None) -> tuple[Path, Path] | None:
    files = (certificate or _DEFAULT_TLS_FILES[0], key or _DEFAULT_TLS_FILES[1])
    missing = [path for path in files if not path.is_file()]
    if missing and files != _DEFAULT_TLS_FILES:
        raise UserError(f"{missing[0]}: no such file; leave out both --tls flags to have a certificate generated")
    return None if missing else files


async def _list_writes(manager: "Manager", client: "Client") -> None:
    # The watches would wait for a server that cannot be reached.
    await client.request("GET", "/version")
    async with manager.watching():
        keys = manager.serving_keys()
        for key in keys:
            for line in await manager.preview(key) or ["nothing to do"]:
                print(printable(f"{key[0]}/{key[1]}: {line}"))
        for translation in manager.translations:
            for line in await translation.preview():
                print(printable(line))
    if not keys:
        print("There is no ModelServing.")

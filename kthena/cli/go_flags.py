"""Reads the command line of upstream's Go manager, so that its Deployment's arguments can stay as they are."""

import logging
from typing import Any

from typer.core import TyperCommand

from kthena.api.problems import UserError

log = logging.getLogger(__name__)

_SWITCHES = ("leader-elect", "enable-webhook")
_GO_BOOLEANS = dict.fromkeys(("1", "t", "true"), True) | dict.fromkeys(("0", "f", "false"), False)
_CONTROLLERS = ("modelserving", "modelbooster", "autoscaler")
_LOGS = "logs go to standard error, shaped by --v and --log-format"
_IGNORED_VALUES = {
    "debug-port": "`kthena status NAME -o json` shows the groups and roles",
    "autoscaling-sync-period-seconds": "AutoscalingPolicy is left to upstream's manager",
} | dict.fromkeys(("vmodule", "stderrthreshold", "log_dir", "log_file", "log_file_max_size", "log_backtrace_at"), _LOGS)
_IGNORED_SWITCHES = dict.fromkeys(
    ("logtostderr", "alsologtostderr", "add_dir_header", "skip_headers", "skip_log_headers", "one_output"), _LOGS
)
NOTICES = "kthena.notices"


class GoStyleCommand(TyperCommand):
    """Takes `--switch=false`, and leaves a notice in the context for each flag of a part that we do not have."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        kept, notices, rest = [], ctx.meta.setdefault(NOTICES, []), iter(args)
        for argument in rest:
            flag, has_value, value = argument.removeprefix("--").partition("=")
            if not argument.startswith("--"):
                kept.append(f"-{argument}" if argument.startswith("-v=") else argument)
            elif flag in _IGNORED_VALUES or flag in _IGNORED_SWITCHES:
                notices.append(f"--{flag} is ignored: {(_IGNORED_VALUES | _IGNORED_SWITCHES)[flag]}")
                if flag in _IGNORED_VALUES and not has_value:
                    next(rest, None)
            elif flag in _SWITCHES and has_value:
                if value.lower() not in _GO_BOOLEANS:
                    raise UserError(f"{argument}: expected true or false")
                kept.append(f"--{flag}" if _GO_BOOLEANS[value.lower()] else f"--no-{flag}")
            else:
                kept.append(argument)
        return super().parse_args(ctx, kept)


def runs_model_serving(controllers: str) -> bool:
    """Upstream's `--controllers`: the first mention wins, `*` covers the rest, and enabling none enables all."""
    mentions: dict[str, bool] = {}
    for item in map(str.strip, controllers.split(",")):
        mentions.setdefault(item.lstrip("+-"), not item.startswith("-"))
    for name in sorted(name for name, enabled in mentions.items() if enabled and name not in ("", "*", "modelserving")):
        log.warning("--controllers: %s is not part of this controller; leave it to upstream's manager", name)
    enabled = [name for name in _CONTROLLERS if mentions.get(name, "*" in mentions)]
    return "modelserving" in (enabled or _CONTROLLERS)

"""Logs, on standard error."""

import logging

import orjson

from kthena.cli.output import Format, printable
from kthena.k8s.times import format_time


class _Formatter(logging.Formatter):
    def __init__(self, style: Format) -> None:
        super().__init__()
        self._as_json = style is Format.JSON

    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": format_time(record.created, "milliseconds"),
            "level": record.levelname,
            "message": record.getMessage(),
        }
        trace = self.formatException(record.exc_info) if record.exc_info else ""
        if self._as_json:
            return orjson.dumps(fields | {"logger": record.name} | ({"traceback": trace} if trace else {})).decode()
        return "\n    ".join(map(printable, [" ".join(fields.values()), *trace.splitlines()]))


def configure_logs(style: Format = Format.TEXT, level: int = logging.INFO) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(style))
    # Libraries stay at INFO and above: their debug output can hold credentials.
    logging.basicConfig(level=max(level, logging.INFO), handlers=[handler], force=True)
    logging.getLogger("kthena").setLevel(level)

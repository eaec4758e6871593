"""RFC 3339 timestamps, to and from seconds since the epoch."""

from datetime import UTC, datetime


def parse_time(text: str | None) -> float | None:
    """`None` for a missing value, and for text that is not a time with a zone."""
    if not text:
        return None
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        return None
    return moment.timestamp() if moment.tzinfo else None


def format_time(seconds: float, precision: str = "seconds") -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec=precision).replace("+00:00", "Z")

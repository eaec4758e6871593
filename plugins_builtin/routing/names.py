"""Names of routing objects. They are stored in clusters and in pods, so none may change."""

import hashlib

from kthena import Context

MAX_NAME = 63
_HASH_LENGTH = 32


def child_name(parent: str, suffix: str) -> str:
    """`parent + suffix`, hashed as Knative and KServe do it when that is too long for a Service or a label."""
    if len(parent + suffix) <= MAX_NAME:
        return parent + suffix
    room = MAX_NAME - _HASH_LENGTH
    if len(suffix) < room:
        return parent[: room - len(suffix)] + _md5(parent) + suffix
    return (parent[:room] + _md5(parent + suffix) + suffix)[:MAX_NAME].rstrip("-._")


def _md5(text: str) -> str:
    return hashlib.md5(text.encode(), usedforsecurity=False).hexdigest()


def backend_name(ctx: Context, revision: str | None, suffix: str) -> str:
    name = ctx.model_serving.name
    return child_name(f"{name}-{revision}" if revision else name, suffix)

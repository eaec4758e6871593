import hashlib

from kthena import Plugin, hookimpl


class ContentHash(Plugin):
    """Names a revision after the SHA-256 of its content."""

    @hookimpl
    def revision_hash(self, data: bytes) -> str:
        return hashlib.sha256(data).hexdigest()[:10]

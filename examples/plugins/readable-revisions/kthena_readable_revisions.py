import hashlib
import json
import re
from collections.abc import Iterator

from kthena import Context, Plugin, Problem, hookimpl

# Short enough for a column of `kubectl get`.
MAX_TAG = 20


class ReadableRevisions(Plugin):
    """Names a revision after its engine's image tag: `v0-11-0-3f9a1c`."""

    role: str | None = None
    """The role whose image gives the name. By default the first in alphabetical order."""

    @hookimpl
    def validate_spec(self, ctx: Context) -> Iterator[Problem]:
        if self.role is not None and ctx.model_serving.spec.role(self.role) is None:
            yield Problem("config.role", f"{self.role!r} names no role")

    @hookimpl
    def revision_hash(self, data: bytes) -> str | None:
        role = next(each for each in json.loads(data)["data"] if self.role in (None, each["name"]))
        image = role["entryTemplate"]["spec"]["containers"][0].get("image", "")
        words = re.sub("[^a-z0-9]+", "-", _version(image).lower())[:MAX_TAG].strip("-")
        # The hash tells apart revisions of one image. With no tag to show, the next hasher in the chain answers.
        return f"{words}-{hashlib.sha256(data).hexdigest()[:6]}" if words else None


def _version(image: str) -> str:
    name, _, digest = image.partition("@")
    # A registry's port has a colon too.
    tag = name.rpartition("/")[2].partition(":")[2]
    return tag or digest.replace(":", "-")[: len("sha256-1234567")]

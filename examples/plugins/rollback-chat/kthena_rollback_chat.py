import html
import json
from collections.abc import Iterator
from contextlib import closing
from http.client import HTTPConnection, HTTPSConnection
from urllib.parse import urlsplit

from pydantic import Field, HttpUrl, Secret

from kthena import ConfigModel, Context, Event, Plugin, Problem, hookimpl


class RollbackChat(Plugin):
    """Posts to a chat webhook when a rollout was rolled back."""

    listed_once = True

    class Settings(ConfigModel):
        url: Secret[HttpUrl] | None = None
        """The incoming webhook. It is a secret, since whoever has it can post."""
        timeout_seconds: float = Field(default=10, gt=0)
        """How long the server may stay silent."""

    @hookimpl
    def validate_spec(self) -> Iterator[Problem]:
        if self.settings.url is None:
            yield Problem("", "the operator has not given this plugin a url in --plugin-settings")

    @hookimpl
    def on_event(self, event: Event, ctx: Context) -> None:
        # A rollback with groups to move causes RollingBack first. Every one ends with RolledBack, so that is posted.
        if event.reason == "RolledBack":
            serving = ctx.model_serving
            # A tenant can influence the message, and in Slack `<!channel>` would call everyone.
            self._post(html.escape(f"{serving.namespace}/{serving.name}: {event.message}", quote=False))

    def _post(self, text: str) -> None:
        settings: RollbackChat.Settings = self.settings
        if settings.url is None:
            return
        url = urlsplit(str(settings.url.get_secret_value()))
        connect = HTTPSConnection if url.scheme == "https" else HTTPConnection
        server = connect(url.hostname or "", url.port or connect.default_port, timeout=settings.timeout_seconds)
        with closing(server):
            path = f"{url.path}?{url.query}" if url.query else url.path
            server.request("POST", path, json.dumps({"text": text}), {"Content-Type": "application/json"})
            with server.getresponse() as answer:
                if not 200 <= answer.status < 300:
                    raise ConnectionError(f"the chat webhook gave status {answer.status}")

import json
import math
from collections.abc import Iterator
from contextlib import closing
from http.client import HTTPConnection, HTTPSConnection
from string import Template
from typing import Any, Self
from urllib.parse import urlencode, urlsplit

from pydantic import Field, FiniteFloat, HttpUrl, SecretStr, field_validator, model_validator

from kthena import Check, ConfigModel, Context, Plugin, Problem, ServingContext, hookimpl

PLACEHOLDERS = ("namespace", "name", "revision")
# Thousands of series. A query that gives more should aggregate.
MAX_ANSWER_BYTES = 1024 * 1024


class PrometheusGate(Plugin):
    """Lets a rollout go on to its next stage only while a Prometheus query stays within bounds."""

    query: str = Field(min_length=1)
    """PromQL. `$namespace`, `$name` and `$revision` stand for the ModelServing and the revision that is rolling out."""
    min: FiniteFloat | None = None
    """The lowest value that passes."""
    max: FiniteFloat | None = None
    """The highest value that passes."""

    class Settings(ConfigModel):
        url: HttpUrl | None = None
        """The server, with its path prefix if it has one."""
        token: SecretStr | None = None
        """Sent as a bearer token."""
        timeout_seconds: float = Field(default=10, gt=0)
        """How long the server may stay silent."""

        @field_validator("token")
        @classmethod
        def _fits_a_header(cls, token: SecretStr | None) -> SecretStr | None:
            # http.client would refuse it too, but quoting it in an error that ends up in the ModelServing's status.
            if token is not None and not all("!" <= letter <= "~" for letter in token.get_secret_value()):
                raise ValueError("must be printable ASCII with no spaces")
            return token

    @field_validator("query")
    @classmethod
    def _known_placeholders(cls, query: str) -> str:
        # A misspelt one would match no series, and the stage would wait for data until it timed out.
        if unknown := [name for name in Template(query).get_identifiers() if name not in PLACEHOLDERS]:
            raise ValueError(f"${unknown[0]} is not $namespace, $name or $revision; write $$ for a dollar sign")
        return query

    @model_validator(mode="after")
    def _has_bounds(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("give min, max or both")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("min is above max, so nothing would pass")
        return self

    @hookimpl
    def validate_spec(self, ctx: Context) -> Iterator[Problem]:
        if self.settings.url is None:
            yield Problem("", "the operator has not given this plugin a url in --plugin-settings")
        if not any(hasattr(plugin, "steer_rollout") for plugin in ctx.plugins.values()):
            yield Problem("", "gates nothing unless a plugin such as progressive-rollout makes stages")

    @hookimpl
    def check_rollout(self, revision: str, ctx: ServingContext) -> Check:
        serving = ctx.model_serving
        query = Template(self.query).safe_substitute(namespace=serving.namespace, name=serving.name, revision=revision)
        # A ratio over no requests is NaN, which says nothing about the revision.
        values = [value for value in _values(self._ask(query)) if not math.isnan(value)]
        if not values:
            return Check(None, "the Prometheus query has no data yet")
        if self.max is not None and max(values) > self.max:
            return Check(False, f"the Prometheus query gave {max(values):g}, above the maximum of {self.max:g}")
        if self.min is not None and min(values) < self.min:
            return Check(False, f"the Prometheus query gave {min(values):g}, below the minimum of {self.min:g}")
        return Check(True, "the Prometheus query is within bounds")

    def _ask(self, query: str) -> Any:
        """Raises when there is no answer. That counts as undecided, so an outage neither passes nor fails a stage."""
        settings: PrometheusGate.Settings = self.settings
        url = urlsplit(str(settings.url))
        headers = {"Content-Type": "application/x-www-form-urlencoded"}
        if settings.token:
            headers["Authorization"] = f"Bearer {settings.token.get_secret_value()}"
        # http.client follows no redirect, so the token goes to this server only.
        connect = HTTPSConnection if url.scheme == "https" else HTTPConnection
        server = connect(url.hostname or "", url.port or connect.default_port, timeout=settings.timeout_seconds)
        with closing(server):
            server.request("POST", f"{url.path.rstrip('/')}/api/v1/query", urlencode({"query": query}), headers)
            with server.getresponse() as answer:
                body = answer.read(MAX_ANSWER_BYTES + 1)
        if len(body) > MAX_ANSWER_BYTES:
            raise ValueError("the query gives too many series; aggregate them")
        if answer.status in (400, 422) and answer.headers.get_content_type() == "application/json":
            raise ValueError(f"Prometheus refused the query: {json.loads(body).get('error')}")
        if answer.status != 200:
            raise ConnectionError(f"Prometheus gave status {answer.status}")
        return json.loads(body)["data"]


def _values(data: Any) -> list[float]:
    if data["resultType"] == "scalar":
        return [float(data["result"][1])]
    if data["resultType"] != "vector" or any("value" not in series for series in data["result"]):
        raise ValueError("the query must give one number for each series, not a range, a string or a histogram")
    return [float(series["value"][1]) for series in data["result"]]

"""Finds a preset's ConfigMap and reads the chain in it."""

from functools import lru_cache
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from kthena import CONFIG_MAP, ConfigModel, Context, InvalidSpecError, PluginEntry, load_yaml

KEY = "plugins"
# The core allows a chain no more entries than this either.
MAX_ENTRIES = 64
MAX_KIB = 256


class NotFoundError(InvalidSpecError):
    pass


# Unlike PluginEntry these refuse unknown keys: no API server checks this YAML, and `confg:` must not pass unseen.
class _Scope(ConfigModel):
    roles: list[str] | None = None
    target: str | None = None


class _Entry(ConfigModel):
    name: str
    type: Literal["BuiltIn"] = "BuiltIn"
    config: dict[str, Any] | None = None
    scope: _Scope | None = None


_CHAIN = TypeAdapter(list[_Entry])
_WORDING = {"extra_forbidden": "unknown field", "missing": "is required", "model_type": "must be a mapping"}


def read_preset(name: str, ctx: Context) -> tuple[str, tuple[PluginEntry, ...]]:
    """Where it was found, as `namespace/name`, and its entries. Raises `InvalidSpecError`."""
    namespaces = dict.fromkeys((ctx.model_serving.namespace, ctx.cluster.controller_namespace))
    for namespace in namespaces:
        if config_map := ctx.cluster.get(CONFIG_MAP, name, namespace):
            place, data = f"{namespace}/{name}", config_map.get("data")
            text = data.get(KEY) if isinstance(data, dict) else None
            if not isinstance(text, str):
                raise InvalidSpecError(f"ConfigMap {place} is not a preset: it needs YAML text under data.{KEY}")
            if len(text) > MAX_KIB * 1024:
                raise InvalidSpecError(f"ConfigMap {place}, {KEY}: is longer than the limit of {MAX_KIB} KiB")
            chain = _parse(text, f"ConfigMap {place}, {KEY}")
            if isinstance(chain, str):
                raise InvalidSpecError(chain)
            return place, chain
    raise NotFoundError(f"there is no ConfigMap {name!r} in namespace {' or '.join(namespaces)}")


# Cached, because status_conditions reads the preset on every pass of every ModelServing that uses it. An error is
# returned as text, because lru_cache does not remember exceptions.
@lru_cache(maxsize=16)
def _parse(text: str, source: str) -> tuple[PluginEntry, ...] | str:
    try:
        written = load_yaml(text, source)
        if not isinstance(written, list):
            return f"{source}: must be a list, as spec.plugins is"
        if len(written) > MAX_ENTRIES:
            return f"{source}: has {len(written):,} entries; the limit is {MAX_ENTRIES}"
        chain = _CHAIN.validate_python(written)
    except InvalidSpecError as error:
        return str(error)
    except ValidationError as error:
        first = error.errors()[0]
        path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"])
        return f"{source}{path}: {_WORDING.get(first['type'], first['msg'].replace('Input should', 'must'))}"
    for index, entry in enumerate(chain):
        if entry.name == "preset":
            return f"{source}[{index}]: a preset cannot list another; list both in the ModelServing"
    return tuple(PluginEntry.model_validate(entry.model_dump(exclude_none=True)) for entry in chain)

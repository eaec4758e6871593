"""The picker's own config, an EndpointPickerConfig: its defaults, where it comes from, and its migrations."""

import re
from copy import deepcopy
from functools import cache, lru_cache
from typing import Any

import yaml

from kthena import CONFIG_MAP, Context, InvalidSpecError, load_yaml
from plugins_builtin.endpoint_picker.options import ConfigMapKey, PickerConfig
from plugins_builtin.routing.objects import Object

TOKENIZER_SOCKET = "/tmp/tokenizer/tokenizer-uds.socket"
TOKENIZER_MODEL = "base"
# Only ConfigMaps that the operator named for sharing can be read from the controller's namespace.
_SHARED_PREFIX = "config-scheduler-"


class ConfigNotFoundError(InvalidSpecError):
    pass


@cache
def default_text(*, split: bool) -> str:
    scorers: list[Object] = [
        {"pluginRef": "queue-scorer", "weight": 2},
        {"pluginRef": "prefix-cache-scorer", "weight": 3},
        {"pluginRef": "max-score-picker"},
    ]
    shared = [each["pluginRef"] for each in scorers]
    plugins: list[Object] = [{"type": name} for name in ("single-profile-handler", *shared)]
    profiles = [{"name": "default", "plugins": scorers}]
    if split:
        decider = "always-disagg-pd-decider"
        plugins = [
            *({"type": name} for name in ("prefill-header-handler", "prefill-filter", "decode-filter", *shared)),
            {"type": decider},
            {"type": "pd-profile-handler", "parameters": {"deciderPluginName": decider}},
        ]
        profiles = [
            {"name": phase, "plugins": [{"pluginRef": f"{phase}-filter"}, *deepcopy(scorers)]}
            for phase in ("prefill", "decode")
        ]
    header = {"apiVersion": "inference.networking.x-k8s.io/v1alpha1", "kind": "EndpointPickerConfig"}
    return _text(header | {"plugins": plugins, "schedulingProfiles": profiles})


def configured_text(config: PickerConfig, ctx: Context) -> str:
    if config.ref is not None:
        return _from_config_map(config.ref, ctx)
    return config.inline if isinstance(config.inline, str) else _text(config.inline)


def _from_config_map(ref: ConfigMapKey, ctx: Context) -> str:
    namespaces = [ctx.model_serving.namespace]
    if ref.name.startswith(_SHARED_PREFIX) and ctx.cluster.controller_namespace not in namespaces:
        namespaces.append(ctx.cluster.controller_namespace)
    for namespace in namespaces:
        if (found := ctx.cluster.get(CONFIG_MAP, ref.name, namespace)) is not None:
            if text := (found.get("data") or {}).get(ref.key):
                return str(text)
            raise ConfigNotFoundError(f"config.ref: ConfigMap {namespace}/{ref.name} has nothing under {ref.key!r}")
    raise ConfigNotFoundError(f"config.ref: there is no ConfigMap {ref.name} in {' or '.join(namespaces)}")


class _Dumper(yaml.SafeDumper):
    """Also quotes the strings that only Go's YAML takes for something else, such as `n` and `1e3`."""


_Dumper.add_implicit_resolver("!ambiguous", re.compile(r"[yYnN]$|[-+.0-9]"), None)


def _text(config: Any) -> str:
    # Sorted, so that the order of keys in a manifest restarts no picker.
    return yaml.dump(config, Dumper=_Dumper, sort_keys=True)


@lru_cache(maxsize=16)
def migrate(text: str, *, tokenizer: bool) -> str:
    """Brings a config up to what the pinned picker needs. Text that needs nothing, or is no mapping, is left as is."""
    try:
        before = load_yaml(text, "config")
    except InvalidSpecError:
        return text
    config = deepcopy(before)
    plugins = config.get("plugins") if isinstance(config, dict) else None
    for plugin in plugins if isinstance(plugins, list) else ():
        if isinstance(plugin, dict):
            _migrate_plugin(plugin, tokenizer)
    return text if config == before else _text(config)


def _migrate_plugin(plugin: Object, tokenizer: bool) -> None:
    precise = plugin.get("type") == "precise-prefix-cache-scorer"
    if precise and tokenizer:
        pool = _mapping(plugin, "parameters", "indexerConfig", "tokenizersPoolConfig")
        pool["modelName"] = TOKENIZER_MODEL
        _mapping(pool, "uds")["socketFile"] = TOKENIZER_SOCKET
    parameters = plugin.get("parameters")
    if not isinstance(parameters, dict):
        return
    indexer = parameters.get("indexerConfig")
    if precise and isinstance(indexer, dict) and "tokenProcessorConfig" in indexer:
        parameters.setdefault("tokenProcessorConfig", deepcopy(indexer["tokenProcessorConfig"]))
    if plugin.get("type") == "prefix-cache-scorer" and "blockSize" in parameters:
        parameters.setdefault("blockSizeTokens", parameters["blockSize"])


def _mapping(parent: Object, *path: str) -> Object:
    for key in path:
        if not isinstance(parent.get(key), dict):
            parent[key] = {}
        parent = parent[key]
    return parent

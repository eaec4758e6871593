"""A rollout's budget. A ModelServing is refused if its budget comes to nothing, where the operator would use 1."""

import re
from typing import Any

from plugins_builtin.leaderworkerset.api import Spec

_PERCENT = re.compile(r"(\d{1,3})%", re.A)
_NOTHING = (0, "0%")


def budget(spec: Spec) -> dict[str, Any]:
    update = spec.rollout_strategy.rolling_update_configuration
    optional = {"maxSurge": update.max_surge, "partition": update.partition}
    unavailable = 1 if is_raised(spec) else update.max_unavailable
    return {"maxUnavailable": unavailable} | {key: value for key, value in optional.items() if value}


def is_raised(spec: Spec) -> bool:
    """`/scale` passes no webhook, so an autoscaler can round a percentage down to 0."""
    update, replicas = spec.rollout_strategy.rolling_update_configuration, 1 if spec.replicas is None else spec.replicas
    if update.max_surge not in _NOTHING:
        return False
    # The operator too refuses a plain 0, unless there are no replicas.
    if update.max_unavailable in _NOTHING:
        return replicas == 0
    return replicas > 0 and comes_to_nothing(update.max_unavailable, replicas)


def comes_to_nothing(max_unavailable: object, replicas: int) -> bool:
    percent = _PERCENT.fullmatch(str(max_unavailable))
    return int(percent[1]) * replicas < 100 if percent else max_unavailable == 0

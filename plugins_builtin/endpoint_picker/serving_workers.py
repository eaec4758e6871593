"""Which workers take requests, and so need what an entry pod needs."""

from collections.abc import Mapping

from kthena import Context, InvalidSpecError, Label, Role
from plugins_builtin.engines.command import find_command
from plugins_builtin.routing.objects import Object


def takes_requests(labels: Mapping[str, str], spec: Object, ctx: Context) -> bool:
    if Label.TAKES_REQUESTS in labels:
        return labels[Label.TAKES_REQUESTS] == "true"
    # engine-rendezvous may run after us, so work out whether it will set the label. We cannot add the sidecar after
    # all other plugins instead, because the operator's mandatory plugins must see it.
    return "engine-rendezvous" in ctx.plugins and any(map(_is_balanced_outside, spec.get("containers", ())))


def has_serving_workers(role: Role, ctx: Context) -> bool:
    if not (role.worker_replicas and (template := role.worker_template)):
        return False
    return takes_requests(written_labels(role), template.spec, ctx)


def written_labels(role: Role) -> Mapping[str, str]:
    template = role.worker_template
    return (template and template.metadata and template.metadata.labels) or {}


def _is_balanced_outside(container: Object) -> bool:
    try:
        command = find_command(container, "vllm")
    except InvalidSpecError:
        return False
    return command is not None and command.is_balanced_outside and not command.uses_ray

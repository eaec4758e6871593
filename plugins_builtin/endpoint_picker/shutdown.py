"""How a picker's pod stops. Answers stream through it, so it has to outlast them."""

from collections.abc import Iterable

from kthena import Context, container
from plugins_builtin.endpoint_picker.template import MAIN
from plugins_builtin.routing.objects import Object

_LONG_ANSWER = 300
# The picker exits this long after SIGTERM, whatever its grace period. Only a delayed signal gives answers more time.
_OWN_LIMIT = 30


def answer_seconds(revisions: Iterable[Context]) -> int:
    """How long an answer from these revisions' pods may still take."""
    periods = (
        template.spec.get("terminationGracePeriodSeconds")
        for ctx in revisions
        for role in ctx.model_serving.spec.template.roles
        for template in (role.entry_template, role.worker_template)
        if template
    )
    return max([_LONG_ANSWER, *(each for each in periods if isinstance(each, int))])


def let_answers_finish(spec: Object, seconds: int, *, elects_leader: bool) -> None:
    """Adds a grace period and a wait before SIGTERM, unless the author has."""
    grace = spec.setdefault("terminationGracePeriodSeconds", seconds + _OWN_LIMIT)
    main, wait = container({"spec": spec}, MAIN), max(grace - _OWN_LIMIT, grace // 2)
    # A leader that waited would keep its Lease while it is out of the Service, and no standby could take over.
    if wait > 0 and not elects_leader:
        main["lifecycle"] = {"preStop": {"sleep": {"seconds": wait}}} | (main.get("lifecycle") or {})

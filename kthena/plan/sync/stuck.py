"""Reports what outlives its deletion deadline. Nothing is force-deleted: a pod's processes may still run."""

from kthena.k8s.kinds import POD, Kind
from kthena.plan.actions import Effects
from kthena.state.objects import ObjectView
from kthena.state.pods import DELETION_SLACK_SECONDS, PodView, Trouble


def report_if_stuck(kind: Kind, view: PodView | ObjectView, effects: Effects) -> None:
    if view.deadline is None or effects.waits_until(view.deadline + DELETION_SLACK_SECONDS):
        return
    body = view.body
    finalizers = body["metadata"].get("finalizers")
    where = f" on node {body['spec'].get('nodeName', '(none)')}" if kind == POD else ""
    if finalizers:
        remedy = f"it waits for the finalizers {', '.join(finalizers)}; check the controllers that own them"
    else:
        remedy = (
            "it has no finalizers, so check the node. If that is gone for good, delete the Node or run "
            f"`kubectl delete pod {view.name} -n {view.namespace} --force`"
        )
    message = f"{kind.kind} {view.name}{where} is past its deletion deadline: {remedy}"
    effects.troubles.append(Trouble("StuckTerminating", message))

"""Reports what outlives its deletion deadline. Nothing is force-deleted: a pod's processes may still run."""

from kthena.k8s.kinds import POD, Kind
from kthena.plan.situation import Situation
from kthena.state.pods import PodView, Trouble
from kthena.state.snapshot import ObjectView

# A kubelet kills at the deadline, and needs a moment more to clean up and say so.
SLACK_SECONDS = 5


def report_if_stuck(situation: Situation, kind: Kind, view: PodView | ObjectView) -> None:
    if view.deadline is None or situation.waits_until(view.deadline + SLACK_SECONDS):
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
    situation.troubles.append(
        Trouble("StuckTerminating", f"{kind.kind} {view.name}{where} is past its deletion deadline: {remedy}")
    )

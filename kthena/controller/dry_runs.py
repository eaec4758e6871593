"""Asks the API server whether it would accept a rollout's pods."""

from kthena.client.client import ApiError, Client
from kthena.k8s.kinds import POD
from kthena.plan.actions import DryRun
from kthena.state.snapshot import Outcome, Outcomes

_TRIES = 5


class DryRunner:
    """Serves one ModelServing."""

    def __init__(self, client: Client, namespace: str, outcomes: Outcomes) -> None:
        self._client, self._namespace, self._outcomes = client, namespace, outcomes
        self._unanswered = 0

    async def run(self, dry_run: DryRun, now: float) -> None:
        """Raises `ApiError`, and notes no outcome, when the server gave no verdict."""
        refusal, before = await self._refusal(dry_run), self._outcomes.dry_runs.get(dry_run.key)
        failures = min(16, before.failures + 1) if before else 0
        self._outcomes.dry_runs = {dry_run.key: Outcome(now, error=refusal, failures=failures)}

    async def _refusal(self, dry_run: DryRun) -> str | None:
        for pod in dry_run.pods:
            try:
                await self._client.create(POD, self._namespace, pod, dry_run=True)
            except ApiError as error:
                # A hiccup says nothing about the pods. One that lasts, such as a broken webhook, is reported.
                if (error.outcome_unknown or error.status == 429) and self._unanswered < _TRIES:
                    self._unanswered += 1
                    raise
                # The server checks the name last, so a taken one means that all else passed.
                # And the quota has room once the old pods are gone.
                excused = any(text in str(error).lower() for text in ("exceeded quota", *dry_run.excuses))
                if error.status != 409 and not excused:
                    return f"the API server refuses pod {pod['metadata']['name']}: {error}"
        self._unanswered = 0
        return None

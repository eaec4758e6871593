"""Takes a rollout from stage to stage: when one is over, when it has failed, and what follows."""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil

from kthena import Condition, GroupState, Rollout, Step, percentages
from plugins_builtin.progressive_rollout.config import Config
from plugins_builtin.progressive_rollout.counts import Fleet
from plugins_builtin.progressive_rollout.state import Stage, State, Stopwatch

CONDITION = "RolledOut"
# The state has a size limit, and a check or a scheduler may say a lot.
_MAX_FAILURE = 1000
# As many as the history holds by default.
_MAX_ABANDONED = 10


class Stages:
    """Serves one call of the hook."""

    def __init__(self, config: Config, rollout: Rollout, groups: Sequence[GroupState], update: str) -> None:
        self._config, self._rollout, self._groups, self._update = config, rollout, groups, update
        self._state = State.load(rollout.state)

    def step(self) -> Step:
        self._follow_spec()
        self._follow_groups()
        self._obey()
        step = self._decide()
        return replace(
            step,
            drain_seconds=self._config.drain_seconds,
            state=self._state.model_dump(exclude_defaults=True),
            keep=[self._state.stable] if self._state.stable else [],
        )

    @property
    def _stable(self) -> str | None:
        """The revision that is taken to be good."""
        stable = self._update if self._state.flees_stable else self._state.stable
        return stable if stable in self._rollout.revisions else None

    @property
    def _can_roll_back(self) -> bool:
        return self._stable not in (None, self._update)

    def _fleet(self, goal: str) -> Fleet:
        return Fleet(
            self._groups,
            goal,
            replicas=self._rollout.replicas,
            step_percent=self._config.step_percent,
            grows_first=self._config.strategy == "availability",
            newest_first=self._rollout.revisions,
            stable=self._stable,
        )

    def _has_work(self) -> bool:
        old = self._fleet(self._update).old
        return self._rollout.replicas > 0 and any(group.revision in self._rollout.outdated for group in old)

    @property
    def _is_untried(self) -> bool:
        """The spec's pods differ from the last ones that served."""
        return self._stable in self._rollout.kept_outdated

    def _follow_spec(self) -> None:
        before = self._state
        if before.revision != self._update:
            self._state = self._after_edit(before)
        state = self._state
        # With no edit, it is a lowered partition that has brought more groups into the rollout.
        widened = before is state and state.stable == self._update and not (state.stage or state.failure)
        if (not state.stable or widened) and self._has_work():
            # A plugin that has just been added cannot know what served before.
            state.stable_never_served = bool(before.revision) and not state.stable
            state.stable = self._rollout.current_revision
        for shown in () if before.revision else self._rollout.conditions:
            # The state was lost. Trying a failed revision again would cost groups.
            if shown.type == CONDITION and shown.status is False:
                state.failure, state.rolled_back = shown.message.partition(": ")[2], shown.reason != "Held"

    def _after_edit(self, before: State) -> State:
        undone = self._rollout.undo
        # Only an undo from one unfinished revision to another leaves the stable one as a way back.
        stays_ahead = self._update in before.abandoned and before.revision != before.stable
        left = [before.revision] if before.revision not in ("", before.stable) else []
        return State(
            revision=self._update,
            stable=before.stable if before.revision else self._rollout.parked_revision,
            stable_never_served=before.stable_never_served,
            abandoned=[*dict.fromkeys([*left, *before.abandoned])][:_MAX_ABANDONED],
            undone=undone,
            flees_stable=undone and not stays_ahead,
        )

    def _follow_groups(self) -> None:
        state = self._state
        serving = [group.revision for group in self._groups if group.can_serve]
        if state.flees_stable and self._update in serving:
            # A later edit must not be rolled back to what the undo fled, either.
            self._trust(self._update)
        elif serving and not state.stable:
            # Such as a protected group, which no stage or rest counts.
            self._trust(serving[0])
        elif state.stable in serving:
            state.stable_never_served = False
        elif state.stable_never_served and not state.failure and self._fleet(self._update).is_empty:
            state.stable, state.stable_never_served, state.stage = "", False, None

    def _trust(self, revision: str) -> None:
        state = self._state
        if state.stable != revision:
            state.stable, state.abandoned = revision, []
        state.stable_never_served = False

    def _obey(self) -> None:
        state, request = self._state, self._rollout.request
        if request not in self._accepted():
            return
        if request == "abort":
            state.failure = state.failure or "it was aborted"
            state.stage, state.rolled_back = None, True
            return
        if state.rolled_back:
            state.stage = None
        elif state.stage and state.failure:
            state.stage.unready, state.stage.healthy, state.stage.checking = Stopwatch(), Stopwatch(), Stopwatch()
        state.failure, state.rolled_back = "", False
        if state.stage:
            state.stage.promoted = request == "promote"

    def _accepted(self) -> list[str]:
        state = self._state
        under_way = bool(state.stage) and not state.rolled_back
        possible = {"promote": under_way, "abort": under_way and self._can_roll_back, "retry": bool(state.failure)}
        return [request for request, holds in possible.items() if holds]

    def _decide(self) -> Step:
        state = self._state
        if state.failure:
            if not state.rolled_back and self._config.on_timeout == "Rollback" and self._can_roll_back:
                state.stage, state.rolled_back = None, True
            return self._roll_back() if state.rolled_back and self._can_roll_back else self._hold()
        fleet = self._fleet(self._update)
        if not fleet.replicas and state.stage and not any(group.protected for group in self._groups):
            # Scaled to zero. The stage is kept, or the groups would all come back on the revision that is on trial.
            _stop_clocks(state.stage, self._rollout.now)
            return Step(counts={}, accepts=self._accepted(), conditions=[Condition(CONDITION, True, "ScaledToZero")])
        if not fleet.replicas:
            state.stage = None
        elif fleet.is_empty and (state.stage or self._is_untried):
            state.stage = self._after_zero(fleet, state.stage or _open(fleet, after=None))
        elif state.stage is None and self._has_work():
            state.stage = _open(fleet, after=None)
        return self._roll_out(fleet, state.stage) if state.stage else self._rest(fleet)

    def _after_zero(self, fleet: Fleet, stage: Stage) -> Stage:
        """The stage that the first groups belong to."""
        if stage.number == 1 and not stage.cleared:
            # An autoscaler starts one group and then the rest, and 1 of 1 must not become all of those.
            stage.target, stage.out_of = self._config.step_percent, 100
        stage.standby = self._can_roll_back and not any(group.protected for group in self._groups)
        # The hook is not called during a stop, so this clock may have run through it.
        stage.checking = Stopwatch()
        return stage

    def _rest(self, fleet: Fleet) -> Step:
        if fleet.available:
            self._trust(self._update)
        pending = f"revision {self._update} has yet to run; the next groups to start are its first stage"
        message = pending if fleet.is_empty and self._is_untried else ""
        return Step(accepts=(), conditions=[Condition(CONDITION, True, "Complete", message)])

    def _roll_out(self, fleet: Fleet, stage: Stage) -> Step:
        config, rollout = self._config, self._rollout
        target = fleet.scaled(stage.target, stage.out_of)
        if rollout.paused:
            _stop_clocks(stage, rollout.now)
            paused = Condition(CONDITION, None, "Paused", "the stage's clock is stopped")
            return self._staged(fleet, stage, _halt(fleet, stage), paused)
        # The last stage has no next one to protect, so it waits only where checks need something to judge.
        gated = not (stage.promoted or fleet.returning) and (target < fleet.replicas or bool(rollout.checks))
        ready = fleet.available >= target
        judged = gated and (ready or stage.healthy.since is not None)
        for check in rollout.checks if judged else ():
            if check.passed is False:
                return self._fail(f"stage {stage.number} failed a check: {check.message or 'it gave no reason'}")
        undecided = [check for check in rollout.checks if judged and not check.passed]
        stage.cleared = stage.cleared or (ready and not undecided)
        stage.standby = stage.standby and not (stage.cleared or fleet.has_broken_old)
        counts = fleet.toward(target, cleared=stage.cleared, standby=stage.standby)
        self._keep_time(fleet, stage, target, counts[fleet.goal])
        pause_ends = stage.healthy.reaches(config.pause_seconds) if gated and not self._state.undone else None
        pausing = pause_ends is not None and rollout.now < pause_ends
        stage.checking.run(ready and bool(undecided) and not pausing, rollout.now)

        deadline = None
        if stage.checking.since is not None:
            reason, waiting = "Checking", f"a check is undecided: {undecided[0].message or 'it gave no reason'}"
            deadline = stage.checking.reaches(config.stage_timeout_seconds)
        elif not fleet.has_reached(target):
            reason, waiting = "Progressing", _obstacle(fleet, target)
            deadline = stage.unready.reaches(config.stage_timeout_seconds)
        elif pausing:
            reason, waiting = "Pausing", f"the stage must stay healthy for {config.pause_seconds:.10g} s"
        elif target < fleet.replicas:
            self._state.stage = _open(fleet, after=stage)
            return self._decide()
        else:
            self._state.stage = None
            return self._rest(fleet)
        if deadline is not None and deadline <= rollout.now:
            return self._fail(f"stage {stage.number} timed out after {config.stage_timeout_seconds:.10g} s: {waiting}")
        deadline = pause_ends if reason == "Pausing" else deadline
        step = self._staged(fleet, stage, counts, Condition(CONDITION, None, reason, waiting))
        return replace(
            step, check=str(stage.number) if judged and rollout.checks else None, wake_at=deadline, deadline=deadline
        )

    def _keep_time(self, fleet: Fleet, stage: Stage, target: int, asked: int) -> None:
        now, ready = self._rollout.now, fleet.available >= target
        # New groups get the whole timeout, however long they had to wait for room or for the controller.
        if asked > max(stage.created, len(fleet.new)) or not (fleet.new or fleet.old or fleet.leaving):
            stage.unready = Stopwatch()
        stage.replicas, stage.created = fleet.replicas, target if ready else max(stage.created, asked)
        # A drain, a wait for a protected group and a scale-up that does not fit say nothing about the new revision.
        stage.size = stage.size or max((group.size for group in fleet.new), default=0)
        held_up = bool(fleet.protected_down) and fleet.available == len(fleet.new)
        held_up = held_up or fleet.waits_for_scale_up(stage.size)
        stage.unready.run(not (ready or held_up or any(group.draining for group in fleet.old)), now)
        if fleet.has_reached(target) or (stage.proven and fleet.available >= min(stage.proven, target)):
            stage.proven = min(fleet.available, target)
            stage.healthy.run(True, now)
        else:
            stage.healthy = Stopwatch()

    def _fail(self, why: str) -> Step:
        self._state.failure = why[:_MAX_FAILURE]
        return self._decide()

    def _hold(self) -> Step:
        state, fleet = self._state, self._fleet(self._update)
        stage = state.stage = state.stage or _open(fleet, after=None)
        _stop_clocks(stage, self._rollout.now)
        because = "" if self._can_roll_back else ", with no revision to go back to"
        held = Condition(CONDITION, False, "Held", f"revision {self._update} is held{because}: {state.failure}")
        return self._staged(fleet, stage, _halt(fleet, stage), held)

    def _roll_back(self) -> Step:
        state = self._state
        fleet, stage = self._fleet(state.stable), state.stage
        over = stage is None or fleet.has_reached(fleet.scaled(stage.target, stage.out_of))
        if over:
            stage = state.stage = _open(fleet, after=stage) if fleet.old else None
        reason, verb = ("RollingBack", "is being") if stage else ("RolledBack", "was")
        message = f"revision {self._update} {verb} rolled back to {state.stable}: {state.failure}"
        target = fleet.scaled(stage.target, stage.out_of) if stage else fleet.replicas
        return self._staged(fleet, stage, fleet.toward(target), Condition(CONDITION, False, reason, message))

    def _staged(self, fleet: Fleet, stage: Stage | None, counts: dict[str, int], condition: Condition) -> Step:
        return Step(
            counts=counts,
            # `availability` promises to grow first, so none of its groups is updated in place.
            making_room_for=fleet.goal if fleet.goal in self._rollout.revisions and not fleet.grows_first else None,
            max_unavailable=0 if fleet.grows_first or stage is None else fleet.step,
            accepts=self._accepted(),
            summary=self._summary(fleet, stage) if stage and fleet.replicas else "",
            conditions=[condition],
        )

    def _summary(self, fleet: Fleet, stage: Stage) -> str:
        target = fleet.scaled(stage.target, stage.out_of)
        stages = stage.number + ceil((fleet.replicas - target) / fleet.step)
        protected = [group.revision for group in self._groups if group.protected]
        moved, total = target + protected.count(fleet.goal), fleet.replicas + len(protected)
        share = percentages({"rest": total - moved, "goal": moved})["goal"]
        what = "stage" if fleet.goal == self._update else "rollback stage"
        return f"{what} {stage.number} of {stages}: {moved} of {total} groups ({share}%) on {fleet.goal}"


def _open(fleet: Fleet, after: Stage | None) -> Stage:
    number = after.number + 1 if after else 1
    return Stage(number=number, target=fleet.next_target(), out_of=max(1, fleet.replicas), replicas=fleet.replicas)


def _halt(fleet: Fleet, stage: Stage) -> dict[str, int]:
    stage.replicas = max(stage.replicas, fleet.replicas)
    return fleet.halted(fleet.scaled(stage.target, stage.out_of), scaled_down=fleet.replicas < stage.replicas)


def _stop_clocks(stage: Stage, now: float) -> None:
    for clock in (stage.unready, stage.healthy, stage.checking):
        clock.run(False, now)


def _obstacle(fleet: Fleet, target: int) -> str:
    unready = [group for group in fleet.new if not group.available] if fleet.available < target else []
    for group in sorted(unready, key=lambda group: not group.cause):
        return f"group {group.name} is not ready" + (f": {group.cause}" if group.cause else "")
    for group in fleet.leaving:
        return f"group {group.name} is still terminating"
    for group in fleet.old:
        if group.draining:
            return f"group {group.name} is draining"
    for group in fleet.protected_down:
        return f"the protected group {group.name} is not ready, so no other can be spared"
    return "groups are being moved"

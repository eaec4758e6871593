"""`kthena rollout status`, over what the real planner stores."""

import asyncio
from dataclasses import replace

import pytest

from kthena import CONFIG_MAP, find_condition
from kthena.api import names
from kthena.api.problems import UserError
from kthena.cli.rollout import report_progress
from kthena.cli.status_view import Overview
from kthena.k8s.objects import clone
from tests.builtin.progressive_rollout_bench import Bench, staged
from tests.simulation.scenarios import running
from tests.support.specs import plugin, role, serving, template
from tests.unit.overviews import overview_of


def plain(image):
    return serving(role(pod=template(image)), replicas=2)


def look(bench):
    record = bench.world.body(CONFIG_MAP, names.record_name("llm"))
    return replace(Overview.of(clone(bench.serving), bench.world.pods(), record), now=bench.now)


def follow(*seen, watch=True):
    async def overviews():
        for each in seen:
            yield each

    asyncio.run(report_progress(overviews(), "llm", watch=watch))


def test_a_plain_rollout_names_what_it_waits_for_and_fails_at_its_deadline(capsys):
    bench = Bench(plain("A")).edit(plain("missing"))
    waiting, stalled = look(bench.wait(100)), look(bench.wait(2000))

    follow(waiting, watch=False)
    shown = capsys.readouterr().out
    assert "; waiting for " in shown and "llm-1" in shown and "ImagePullBackOff" in shown

    failure = "llm is not rolled out: ProgressDeadlineExceeded: no progress for 1800 s; waiting for "
    with pytest.raises(UserError, match=failure):
        follow(waiting, stalled, look(bench.wait(5)))
    with pytest.raises(UserError, match=failure):
        follow(stalled, watch=False)


def test_a_rollback_fails_at_once_and_not_after_a_retry_that_the_status_has_yet_to_show(capsys):
    bench = Bench(staged("A", 2)).edit(staged("B", 2)).reconcile().ask("abort").run()
    rolled_back = look(bench)
    with pytest.raises(UserError, match="llm is not rolled out: RolledBack: "):
        follow(rolled_back)

    retried = look(bench.ask("retry").reconcile())
    # Unlike an API server, the bench counts an annotation as a new generation.
    old_status = rolled_back.status | {"observedGeneration": retried.status["observedGeneration"]}
    lagging = replace(retried, serving=retried.serving | {"status": old_status})
    assert lagging.failure
    follow(lagging, replace(lagging, now=lagging.now + 1), retried, look(bench.run()))

    assert capsys.readouterr().out.endswith("llm is rolled out\n")


def test_a_rollout_that_is_done_is_not_failed_by_a_deadline_that_something_else_has_missed(capsys):
    done = look(Bench(plain("A")).edit(plain("B")).run())
    find_condition(done.serving, "Stalled").update(status="True", reason="ProgressDeadlineExceeded")

    follow(done, watch=False)

    assert capsys.readouterr().out.endswith("llm is rolled out\n")


def test_a_spec_that_was_never_valid_fails_at_once():
    with pytest.raises(UserError, match="llm is not rolled out: InvalidPlugin: "):
        follow(overview_of(running(serving(plugins=[plugin("typo")]))))

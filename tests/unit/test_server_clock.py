"""The API server's time, from the `Date` of its answers."""

import random
import time
from email.utils import formatdate

import pytest

from kthena.client.clock import ServerClock


@pytest.mark.parametrize("skew", [0, 900.3, -900.3, 0.7])
def test_it_is_within_a_second_at_once_and_a_true_clock_is_not_moved(skew, monkeypatch):
    rng, now = random.Random(0), 1_800_000_000.25
    monkeypatch.setattr(time, "time", lambda: now + skew)
    monkeypatch.setattr(time, "monotonic", lambda: now - 1_700_000_000)
    clock = ServerClock()
    clock.observe("not a date", time.monotonic())

    for _ in range(200):
        asked_at = time.monotonic()
        now += rng.uniform(0, 0.02)
        date = formatdate(int(now), usegmt=True)
        now += rng.choice([0.001, 0.02])
        clock.observe(date, asked_at)
        assert abs(clock() - now) < (1.05 if skew else 1e-5)

    assert abs(clock() - now) < 0.05

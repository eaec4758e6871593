"""The brake on repeated writes, with the time in the test's hands."""

from itertools import pairwise

from kthena.controller.brake import FREE_REPEATS, MAX_DELAY_SECONDS, Brake
from kthena.k8s.kinds import CONFIG_MAP, POD
from kthena.plan.actions import Write

WRITE = Write("update", CONFIG_MAP, "settings", {})


def attempt(brake, now, pods_stamp=0, write=WRITE):
    brake.begin(now, "edit", {}, pods_stamp)
    if is_made := not brake.holds(write):
        brake.note(write)
    return is_made


def test_the_waits_double_up_to_a_minute_and_the_trouble_ends_with_the_loop():
    brake = Brake()
    made = [now for now in range(400) if attempt(brake, now)]

    waits = [after - before for before, after in pairwise(made)]
    assert waits[: FREE_REPEATS + 8] == [1] * FREE_REPEATS + [1, 2, 4, 8, 16, 32, MAX_DELAY_SECONDS, MAX_DELAY_SECONDS]
    assert [each.reason for each in brake.troubles()] == ["RepeatedWrites"]
    while (moment := brake.wake_at()) is not None:
        brake.begin(moment, "edit", {}, 0)
    assert not brake.troubles()


def test_a_change_to_a_pod_lets_one_write_through_and_does_not_lift_the_brake():
    brake = Brake()
    for now in range(100):
        attempt(brake, now)

    assert [attempt(brake, 100, pods_stamp=1) for _ in range(3)] == [True, False, False]


def test_writes_that_follow_from_changes_or_are_far_apart_are_never_held():
    busy, calm = Brake(), Brake()

    assert all(attempt(busy, 0, pods_stamp=step // 2) for step in range(200))
    assert all(attempt(calm, 6 * step) for step in range(200))


def test_a_pod_may_join_and_leave_traffic_at_any_pace_but_one_patch_may_not_be_repeated():
    def made(bodies):
        brake = Brake()
        return sum(attempt(brake, 0, write=Write("patch", POD, "pod", {"metadata": body}, "uid")) for body in bodies)

    assert made({"labels": {"serving": value}} for value in ["true", None] * 50) == 100
    assert made({"ownerReferences": [], "resourceVersion": str(version)} for version in range(100)) == FREE_REPEATS + 1

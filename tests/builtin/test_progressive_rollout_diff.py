"""`kthena diff` of a staged rollout."""

import json

import yaml
from typer.testing import CliRunner

from kthena.cli import app
from kthena.offline.diff import impact
from kthena.plugins.registry import Registry
from tests.builtin.progressive_rollout_bench import Judge, staged


def diff(tmp_path, old, new, *flags):
    for name, manifest in (("old", old), ("new", new)):
        (tmp_path / name).write_text(yaml.safe_dump(manifest))
    result = CliRunner().invoke(app, ["diff", str(tmp_path / "old"), str(tmp_path / "new"), *flags])
    assert result.exit_code == 0, result.output
    return result.output


def test_diff_prints_the_stages(tmp_path):
    output = diff(tmp_path, staged(also=()), staged("B", also=(), stepPercent=40))

    assert [line.strip().partition(" on ")[0] for line in output.splitlines()[-5:] if "drains:" not in line] == [
        "stage 1 of 3: 2 of 5 groups (40%)",
        "stage 2 of 3: 4 of 5 groups (80%)",
        "stage 3 of 3: 5 of 5 groups (100%)",
        "groups: at least 5 serving, at most 7 in existence",
    ]
    assert "server: 5 pods replaced\n" in output


def test_diff_shows_the_change_and_any_outage_at_one_replica(tmp_path):
    surging = json.loads(diff(tmp_path, staged("A", 1, also=()), staged("B", 1, also=()), "-o", "json"))["llm"]
    in_place = diff(tmp_path, staged("A", 1, also=()), staged("B", 1, also=(), strategy="resourceUtil"))

    assert "+    image: B" in surging["roles"][0]["diff"] and not surging["outage"]
    assert "means an outage" in in_place and "maxSurge" not in in_place


def test_diff_plays_through_long_pauses_with_checks():
    old, new = (staged(image, also=("judge",), pauseSeconds=3600) for image in "AB")

    result = impact(old, new, Registry({"judge": Judge}), (), ())

    assert (len(result.stages), result.roles[0].replaced) == (5, 5)

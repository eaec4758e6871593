"""Turns the rounds into medians of ratios. A ratio is always of two figures from one round."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

Round = Mapping[str, float]
"""Keys are `contender/workload/figure`."""


class Row(NamedTuple):
    what: str
    figure: str
    against: str | None = None
    unit: str = ""


def _one_model_serving(sizes: Sequence[int]) -> Iterator[Row]:
    for figure, verb in (("up", "Bring up"), ("roll", "Roll")):
        for size in sizes:
            what, floor = f"{verb} {size:,} pods", f"floor/{size}/{figure}"
            yield Row(what, f"controller/{size}/{figure}", floor, " x floor")
            yield Row(f"{what}: StatefulSet, pods alone", f"statefulset/{size}/{figure}", floor, " x floor")
            yield Row(f"{what}: the floor", floor, unit=" s")
    yield Row("Roll 1,000 pods in place", "in place/1000/roll", "floor/1000/roll", " x floor")
    yield Row("Roll 10,000 pods, against 1,000", "controller/10000/roll", "controller/1000/roll", " x")
    yield Row("Roll 10,000 pods, against 1,000: the floor", "floor/10000/roll", "floor/1000/roll", " x")
    for size in (size for size in sizes if size >= 1000):
        ours = f"controller/{size}"
        yield Row(f"Replace a role among {size:,} pods", f"{ours}/heal", f"floor/{size}/heal", " x floor")
        yield Row(f"Requests per object, {size:,} pods", f"{ours}/requests")
        yield Row(f"Requests at rest, {size:,} pods", f"{ours}/requests at rest")
        yield Row(f"Peak memory, {size:,} pods", f"{ours}/memory", unit=" MiB")
        yield Row(f"A small ModelServing during a {size:,}-pod bring-up", f"{ours}/neighbour", unit=" x idle")
        yield Row(f"Restart over {size:,} pods: writes", f"{ours}/writes on restart")
        if size == 10_000:
            yield Row(f"Restart over {size:,} pods: ready", f"{ours}/restart", f"floor/{size}/list", " x list")
        yield Row(f"A standby takes over {size:,} pods", f"{ours}/hand-over", unit=" s")
    yield Row("Five trivial plugins", "plugins/5/cpu", "plugins/0/cpu", " x CPU")


def _tenants(counts: Sequence[int]) -> Iterator[Row]:
    for count in counts:
        what, ours, floor = f"{count:,} ModelServings", f"controller/many {count}", f"floor/many {count}/up"
        yield Row(f"{what}: bring up", f"{ours}/up", floor, " x floor")
        yield Row(f"{what}: until every status says so", f"{ours}/reported", floor, " x floor")
        yield Row(f"{what}: StatefulSets, pods alone", f"statefulset/many {count}/up", floor, " x floor")
        yield Row(f"{what}: the floor", floor, unit=" s")
        yield Row(f"{what}: requests per object", f"{ours}/requests")
        yield Row(f"{what}: peak memory", f"{ours}/memory", unit=" MiB")
        yield Row(f"{what}: memory for each", f"{ours}/each", unit=" KiB")
    for what, contender, figure in (
        ("time", "controller", "up"),
        ("the floor's time", "floor", "up"),
        ("added memory", "controller", "added"),
    ):
        many, few = (f"{contender}/many {count}/{figure}" for count in (3000, 300))
        yield Row(f"3,000 ModelServings against 300: {what}", many, few, " x")
    for what, key in (
        ("a webhook that hangs", "hanging_webhook"),
        ("the largest group and chain", "largest_group"),
        ("a scale to 50,000 pods in mid-stage", "scale_in_mid_stage"),
    ):
        yield Row(f"A lost pod beside {what}: the slowest", f"beside/{key}/worst", unit=" s")
        yield Row(f"A lost pod beside {what}: against calm", f"beside/{key}/worst", f"beside/{key}/calm", " x")
        yield Row(f"Peak memory beside {what}", f"beside/{key}/memory", unit=" MiB")
    yield Row("Memory added by a preset, beside 100 MB of ConfigMaps", "memory/preset", unit=" MiB")
    yield Row("Memory added by 400 edits of a 100 KB config", "memory/edits", unit=" MiB")


def _values(rounds: Sequence[Round], figure: str, against: str | None) -> list[float]:
    return [
        each[figure] / (each[against] if against else 1)
        for each in rounds
        if figure in each and (against is None or against in each)
    ]


def table(rounds: Sequence[Round], sizes: Sequence[int], counts: Sequence[int]) -> str:
    lines = ["| | Median | Range |", "|---|---|---|"]
    for row in (*_one_model_serving(sizes), *_tenants(counts)):
        if values := _values(rounds, row.figure, row.against):
            lines.append(f"| {row.what} | {median(values):.3g}{row.unit} | {min(values):.3g} to {max(values):.3g} |")
        elif f"{row.figure.rpartition('/')[0]}/limit" in rounds[0]:
            lines.append(f"| {row.what} | given up | |")
    return "\n".join(lines)


def plot(rounds: Sequence[Round], sizes: Sequence[int], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    for axes, (key, title) in zip(
        figure.subplots(1, 2, sharey=True), (("up", "Bring up"), ("roll", "Roll")), strict=True
    ):
        for offset, contender, label in (
            (-0.2, "controller", "Kthena"),
            (0.2, "statefulset", "StatefulSet, pods alone"),
        ):
            found = {
                index: _values(rounds, f"{contender}/{size}/{key}", f"floor/{size}/{key}")
                for index, size in enumerate(sizes)
            }
            medians = {index + offset: median(values) for index, values in found.items() if values}
            axes.bar_label(axes.bar(list(medians), list(medians.values()), 0.4, label=label), fmt="%.2f")
            for index in (index for index, values in found.items() if not values):
                axes.text(index + offset, 0.05, "given up", rotation=90, ha="center")
        axes.axhline(1, color="black", linewidth=0.8, linestyle="--", label="floor")
        axes.set_xticks(range(len(sizes)), [f"{size:,} pods" for size in sizes])
        axes.set(title=title, xlim=(-0.6, len(sizes) - 0.4))
        axes.margins(y=0.1)
    figure.axes[0].set_ylabel("time, as a multiple of the floor")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)

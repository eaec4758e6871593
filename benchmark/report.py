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
    target: float | None = None
    unit: str = ""


def _rows(sizes: Sequence[int], many: int) -> Iterator[Row]:
    for figure, verb in (("up", "Bring up"), ("roll", "Roll")):
        for size in sizes:
            what, floor = f"{verb} {size:,} pods", f"floor/{size}/{figure}"
            yield Row(what, f"controller/{size}/{figure}", floor, 1.3 if size == 1000 else None, " x floor")
            yield Row(f"{what}: StatefulSet, pods alone", f"statefulset/{size}/{figure}", floor, None, " x floor")
            yield Row(f"{what}: the floor", floor, unit=" s")
    yield Row("Roll 10,000 pods, against 1,000", "controller/10000/roll", "controller/1000/roll", 12, " x")
    yield Row("Roll 10,000 pods, against 1,000: the floor", "floor/10000/roll", "floor/1000/roll", None, " x")
    for size in (size for size in sizes if size >= 1000):
        ours, large = f"controller/{size}", size == 10_000
        yield Row(f"Replace a role among {size:,} pods", f"{ours}/heal", f"floor/{size}/heal", 3, " x floor")
        yield Row(f"Requests per object, {size:,} pods", f"{ours}/requests", target=1.2)
        yield Row(f"Requests at rest, {size:,} pods", f"{ours}/requests at rest", target=0)
        yield Row(f"Peak memory, {size:,} pods", f"{ours}/memory", None, 200 if large else 120, " MiB")
        yield Row(f"A small ModelServing during a {size:,}-pod bring-up", f"{ours}/neighbour", None, 10, " x idle")
        yield Row(f"Restart over {size:,} pods: writes", f"{ours}/writes on restart", target=0)
        if large:
            yield Row(f"Restart over {size:,} pods: ready", f"{ours}/restart", f"floor/{size}/list", 3, " x list")
    what = f"{many:,} ModelServings of one group"
    yield Row(f"{what}: bring up", "controller/many/up", "floor/many/up", None, " x floor")
    yield Row(f"{what}: StatefulSets, pods alone", "statefulset/many/up", "floor/many/up", None, " x floor")
    yield Row(f"{what}: requests per object", "controller/many/requests")
    yield Row(f"{what}: peak memory", "controller/many/memory", unit=" MiB")
    yield Row("Five trivial plugins", "plugins/5/cpu", "plugins/0/cpu", 1.1, " x CPU")
    yield Row("Hand-over to a standby after SIGTERM", "controller/standby/seconds", None, 3, " s")


def _values(rounds: Sequence[Round], figure: str, against: str | None) -> list[float]:
    return [
        each[figure] / (each[against] if against else 1)
        for each in rounds
        if figure in each and (against is None or against in each)
    ]


def table(rounds: Sequence[Round], sizes: Sequence[int], many: int) -> str:
    lines = ["| | Median | Range | Target |", "|---|---|---|---|"]
    for row in _rows(sizes, many):
        if values := _values(rounds, row.figure, row.against):
            middle = median(values)
            verdict = (
                "" if row.target is None else f"≤ {row.target:g}" + ("" if middle <= row.target else ", **missed**")
            )
            lines.append(
                f"| {row.what} | {middle:.3g}{row.unit} | {min(values):.3g} to {max(values):.3g} | {verdict} |"
            )
        elif f"{row.figure.rpartition('/')[0]}/limit" in rounds[0]:
            lines.append(f"| {row.what} | given up | | |")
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

"""Runs the benchmark, and prints its table. Figures go to standard error as they come."""

import argparse
import shlex
import sys
from collections.abc import Awaitable
from functools import partial
from pathlib import Path

import uvloop

from benchmark import report, scenarios, tenants
from benchmark.contenders import Controller, Floor, StatefulSets
from kthena.api.problems import UserError
from kthena.sandbox.processes import kthena_command

# The StatefulSet controller is there for scale, and must not take up the day. Its long runs are in one round only.
_PATIENCE = 1.5


async def one_round(options: argparse.Namespace, number: int) -> dict[str, float]:
    figures: dict[str, float] = {}
    command = options.controller_command

    async def measure(name: str, run: Awaitable[scenarios.Figures]) -> scenarios.Figures:
        found = await run
        figures.update({f"{name}/{key}": value for key, value in found.items()})
        print(name, *(f"{key}={value:.3g}" for key, value in found.items()), file=sys.stderr)
        return found

    for size in options.pods:
        floor = await measure(f"floor/{size}", scenarios.floor(size))
        await measure(f"controller/{size}", scenarios.controller(size, command, with_neighbours=size >= 10_000))
        if command is None and size == 1000:
            await measure(f"in place/{size}", scenarios.in_place(size))
        if not options.quick and (size < 10_000 or number == 0):
            await measure(f"statefulset/{size}", scenarios.stateful_set(size, max(60, _PATIENCE * floor["roll"])))
    for count in options.model_servings:
        floor = await measure(f"floor/many {count}", scenarios.many(Floor, count))
        ours = partial(Controller, command=command or kthena_command("run"))
        await measure(f"controller/many {count}", scenarios.many(ours, count))
        if not options.quick and number == 0 and count <= 1000:
            limit = max(60, _PATIENCE * floor["up"])
            await measure(f"statefulset/many {count}", scenarios.many(StatefulSets, count, limit))
    if command is None and not options.quick:
        for plugins in (0, 5):
            await measure(f"plugins/{plugins}", scenarios.plugin_cpu(1000, plugins))
        for trouble in (tenants.hanging_webhook, tenants.largest_group, tenants.scale_in_mid_stage):
            await measure(f"beside/{trouble.__name__}", tenants.beside(trouble))
        await measure("memory", tenants.memory())
    return figures


def _counts(text: str) -> list[int]:
    return [count for each in text.split(",") if each and (count := int(each))]


def _sizes(text: str) -> list[int]:
    sizes = _counts(text)
    if any(size < 50 or size % 5 for size in sizes):
        raise argparse.ArgumentTypeError("each size must be a multiple of 5, from 50 up")
    return sizes


def main() -> None:
    parser = argparse.ArgumentParser(prog="tox -e bench --", description=__doc__)
    parser.add_argument(
        "--pods", type=_sizes, default=[100, 1000, 10_000], metavar="A,B", help="one ModelServing's sizes"
    )
    parser.add_argument(
        "--model-servings", type=_counts, default=[300, 1000, 3000], metavar="A,B", help="of one group each"
    )
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 100), metavar="N")
    parser.add_argument("--quick", action="store_true", help="only the controller and the floor")
    parser.add_argument(
        "--controller-command", type=shlex.split, metavar="COMMAND", help="gets --kubeconfig=PATH added"
    )
    parser.add_argument("--plot", type=Path, metavar="FILE")
    options = parser.parse_args()
    if sys.platform != "linux":
        sys.exit("The benchmark reads /proc, so it needs Linux.")
    try:
        rounds = [uvloop.run(one_round(options, number)) for number in range(options.rounds)]
    except UserError as error:
        sys.exit(str(error))
    print(report.table(rounds, options.pods, options.model_servings))
    if options.plot:
        report.plot(rounds, options.pods, options.plot)


main()

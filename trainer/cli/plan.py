"""Commands that say what a run will take, before it is paid for."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from trainer.cli.common import json_option, load, recipe_arguments
from trainer.cli.train import launcher_option, nproc_option, run_to_exit
from trainer.console import show, started_by_launcher
from trainer.errors import UnfitError

if TYPE_CHECKING:
    from trainer.launch.outcome import Outcome
    from trainer.plan.forecast import Plan
    from trainer.workflows.train import Request

_positive = click.FloatRange(min=0, max=1e18, min_open=True)


@click.command()
@recipe_arguments
@click.option(
    "--gpus",
    metavar="NxGPU",
    help="Like 8xH200; also B300, B200, H100, A100, L40S, RTX-PRO-6000, RTX5090, RTX4090, or any card as "
    "4x48GiB,362TFLOPS.  [default: this machine]",
)
@click.option("--host-memory", type=_positive, metavar="GIB", help="Of one node.  [default: 128 for each of --gpus]")
@click.option("--network", type=_positive, metavar="GBIT", help="What one node can send in a second.  [default: 100]")
@click.option("--price", type=_positive, metavar="USD", help="For one GPU and one hour.")
@click.option("--tokens", type=_positive, metavar="N", help="In one epoch, like 5e9.  [default: from the data]")
@json_option
def plan(
    words: tuple[str, ...],
    config: str | None,
    gpus: str | None,
    host_memory: float | None,
    network: float | None,
    price: float | None,
    tokens: float | None,
    as_json: bool,
) -> None:
    """Foresee memory, hours and cost, from the model's config alone."""
    recipe = load(words, config)
    from trainer.workflows.plan import estimate

    made = estimate(recipe, gpus, tokens, price, host_memory, network)
    show(made.model_dump_json() if as_json else "\n".join(_plan_lines(made)))


def _plan_lines(plan: "Plan") -> list[str]:
    from trainer.plan.memory import Choices

    def between(ends: tuple[float, float]) -> str:
        return " to ".join(f"{end:,.0f}" if ends[0] >= 10 else f"{end:.2g}" for end in ends)

    choices = Choices.model_validate(plan.model_dump())
    lines = [f"On {plan.hardware}: {plan.strategy}, {plan.dtype}, {choices.describe()}", "Memory of each rank:"]
    parts = plan.memory_gib | {"peak": plan.peak_gib}
    lines += [f"  {name.replace('_', ' '):<17}{gib:8.1f} GiB" for name, gib in parts.items() if gib]
    on_host = ""
    if plan.host_gib:
        lines.append(f"  {'in host memory':<17}{plan.host_gib:8.1f} GiB")
        on_host = f", and {plan.usable_host_gib:.1f} GiB on the host"
    verdict = "fits" if plan.fits else "does not fit"
    lines.append(f"It {verdict} in the {plan.usable_gib:.1f} GiB that can be used{on_host}.")
    if plan.arithmetic > 1:
        lines.append(f"Recomputation makes the arithmetic {plan.arithmetic:.2f} times as much, on the longest example.")
    if plan.changes:
        lines += ["Any one of these makes it fit:", *(f"  {change}" for change in plan.changes)]
    elif not plan.fits:
        lines.append("No single change makes it fit.")
    if plan.ranks > 1:
        inside, outside = plan.traffic_gib["within_node"], plan.traffic_gib["between_nodes"]
        lines.append(f"In a step a rank sends {inside:,.1f} GiB within its node, and a node {outside:,.1f} GiB out.")
        if plan.limited_by:
            limit = {"links": "the links within a node", "network": "the network"}.get(plan.limited_by, "arithmetic")
            lines.append(f"A step is limited by {limit}.")
    if plan.hours:
        cost = f", {between(plan.cost_usd)} USD" if plan.cost_usd else " (--price adds the cost)"
        lines.append(f"{plan.tokens:,} tokens to compute: {between(plan.hours)} hours{cost}")
    return lines + plan.assumptions


@click.command()
@recipe_arguments
@click.option("--layers", type=click.IntRange(min=1), help="Build only the first N layers.")
@click.option("--steps", type=click.IntRange(min=1), default=3, show_default=True, help="Timed, after one that is not.")
@click.option("--rows", type=click.IntRange(min=1), help="Of data.max_length in a step.  [default: 16k tokens a GPU]")
@click.option(
    "--shared-prefix", type=click.IntRange(min=0), default=0, metavar="TOKENS", help="That all rows begin with."
)
@click.option("--peak-tflops", type=_positive, metavar="N", help="Of one rank, for a device that is not known.")
@nproc_option
@launcher_option
@json_option
def bench(
    words: tuple[str, ...],
    config: str | None,
    layers: int | None,
    steps: int,
    rows: int | None,
    shared_prefix: int,
    peak_tflops: float | None,
    nproc: int | None,
    launcher: str | None,
    as_json: bool,
) -> None:
    """Time a few steps of the recipe's architecture, with random weights and no download."""
    from trainer.launch.topology import find_topology
    from trainer.plan.machine import this_machine

    recipe, gpus = load(words, config), len(this_machine().gpus)
    topology = find_topology(nproc, gpus)
    if started_by_launcher() or topology.nodes > 1:
        raise UnfitError("`trainer bench` starts its own ranks, on one node. Run it without a launcher, with --nproc.")
    rows = rows or topology.ranks * max(1, (16384 if gpus else 0) // recipe.data.max_length)
    folder = Path(tempfile.mkdtemp(prefix="trainer-bench-"))

    def request() -> "Request":
        from trainer.workflows.bench import bench_recipe
        from trainer.workflows.train import Request

        return Request(bench_recipe(recipe, folder, layers, steps, rows, shared_prefix), nproc=nproc, launcher=launcher)

    def report() -> "Outcome":
        from trainer.launch.outcome import Outcome
        from trainer.workflows.bench import measurements

        found = measurements(folder / "run", peak_tflops)
        show(json.dumps(found) if as_json else "\n".join(_bench_lines(found)))
        return Outcome(code=0)

    run_to_exit(request, then=report, last=lambda: shutil.rmtree(folder, ignore_errors=True))


def _bench_lines(found: dict[str, Any]) -> list[str]:
    share = found["mfu"]
    return [
        "{ranks}×{device}, {strategy}, {dtype}, {parameters:,} parameters, {tokens_per_step:,} tokens a step".format(
            **found
        ),
        "{tokens_per_second:,.0f} tokens/s ({tokens_per_second_per_rank:,.0f} for each rank)".format(**found),
        f"{found['teraflops_per_rank']:.3g} TFLOP/s for each rank"
        + (f", {share:.1%} MFU" if share else " (--peak-tflops adds the MFU)"),
        f"  operations = {found['formula']}",
        "Peak memory: {peak_gib:.1f} GiB, with {predicted_gib:.1f} GiB of tensors predicted".format(**found),
    ]

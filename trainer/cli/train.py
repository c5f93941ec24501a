"""Commands that train."""

import json
import sys
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import click

from trainer.cli.after import trust_option
from trainer.cli.common import load, recipe_arguments, smoke_option, unexpected, use_cpu_only
from trainer.console import say, started_by_launcher
from trainer.errors import TrainerError, UnfitError

if TYPE_CHECKING:
    from trainer.launch.outcome import Outcome
    from trainer.workflows.train import Request

nproc_option = click.option(
    "--nproc", type=click.IntRange(min=1), help="Ranks on this node.  [default: one for each GPU]"
)
launcher_option = click.option(
    "--launcher", type=click.Choice(["torchrun", "deepspeed"]), help="What starts the ranks.  [default: torchrun]"
)


@click.command()
@recipe_arguments
@smoke_option
@nproc_option
@launcher_option
@click.option(
    "--deepspeed", "zero_file", metavar="FILE", help="A ZeRO file; the same as execution.deepspeed_config=FILE."
)
@click.option("--restart", is_flag=True, help="Move the run in output.dir aside, and start afresh.")
@click.option("--check-only", is_flag=True, help="The same as `trainer check`.")
@click.option("--local_rank", "--local-rank", type=int, hidden=True, expose_value=False)
def train(
    words: tuple[str, ...],
    config: str | None,
    smoke: bool,
    nproc: int | None,
    launcher: str | None,
    zero_file: str | None,
    restart: bool,
    check_only: bool,
) -> None:
    """Train. The same command again resumes."""
    if zero_file is not None:
        words = (*words, f"execution.deepspeed_config={json.dumps(zero_file)}")
    if check_only:
        from trainer.cli.data import run_check

        run_check(words, config, smoke, as_json=False)
        return

    def request() -> "Request":
        recipe = load(words, config, smoke)
        from trainer.workflows.train import Request

        options = {"--config": config, "--nproc": nproc, "--launcher": launcher}
        typed = [*words, *(f"{name}={value}" for name, value in options.items() if value)]
        if smoke:
            typed.append("--smoke")
        return Request(recipe, smoke, nproc, launcher, restart, typed)

    run_to_exit(request)


@click.command()
@click.argument("run", type=click.Path(path_type=Path))
@click.option("--output", required=True, type=click.Path(path_type=Path), help="The new run's directory.")
@nproc_option
@trust_option
@click.option("--ancestor", type=click.IntRange(min=0), hidden=True)  # which `replay` gives to its own children
def replay(run: Path, output: Path, nproc: int | None, trust_code: bool, ancestor: int | None) -> None:
    """Run RUN again from its manifest, and say whether the losses match."""
    from trainer.launch.child import run_in_child
    from trainer.plan.machine import this_machine
    from trainer.run.manifest import require_manifest
    from trainer.workflows import replay, trust
    from trainer.workflows.train import Replayed, Request

    if started_by_launcher():
        raise UnfitError("`trainer replay` starts its own ranks. Run it without a launcher, with --nproc.")
    stage = replay.stage_of(require_manifest(run), run, output, ancestor)
    manifest, recipe = stage.manifest, stage.recipe
    if not trust_code:
        recipe = trust.trusted_recipe(run, manifest, recipe, trust.TRAIN_SECTIONS)
    if manifest.lineage:
        parent = manifest.lineage[-1]
        say(f"First {parent.run} is replayed, up to step {parent.step:,}.")
        words = ["replay", str(run.absolute()), f"--output={output}", f"--ancestor={len(manifest.lineage) - 1}"]
        if nproc:
            words.append(f"--nproc={nproc}")
        if trust_code:
            words.append("--trust-code")
        run_in_child(words)
    if manifest.smoke:
        use_cpu_only()
    machine = this_machine()
    ranks = nproc or replay.replay_ranks(manifest, machine)
    changes = replay.environment_differences(manifest, machine, ranks)
    say("\n  ".join(["The environment differs:", *changes]) if changes else "The environment is the same.")
    request = Request(recipe, manifest.smoke, ranks, replayed=Replayed(run, manifest, stage.last_step))
    run_to_exit(lambda: request, then=lambda: replay.compare(run, stage))


def run_to_exit(
    request: Callable[[], "Request"],
    then: Callable[[], "Outcome"] | None = None,
    last: Callable[[], None] = lambda: None,
) -> NoReturn:
    """`then` follows a run that has finished, and `last` any end at all."""
    from trainer.launch.outcome import Outcome
    from trainer.launch.watch import Watch

    watch = Watch(last).start()
    with ExitStack() as held, redirect_stdout(sys.stderr):  # libraries print their logs
        try:
            asked = request()
            from trainer.workflows.train import start

            outcome = start(asked, watch, held)
        except TrainerError as error:
            # Every rank of a launcher finds the same fault, and the launcher kills the rest when the first has ended.
            outcome = Outcome(code=error.exit_code, message=str(error))
        except Exception as error:
            code, message = unexpected(error)
            outcome = Outcome(code=code, message=message)
        if then is not None and outcome.code == 0:
            watch.on_exit(outcome.code)
            watch.on_exit, outcome = lambda code: code, then()
        watch.exit(outcome)

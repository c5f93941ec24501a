"""The command group, and the one place where errors become messages and exit codes."""

import os
import sys

import click

from trainer import __version__, errors
from trainer.cli import after, data, doctor, importing, k8s, logs, plan, recipes, slurm, sweep, train
from trainer.cli.common import set_library_defaults, unexpected
from trainer.console import complain, is_first_rank, results_only
from trainer.engine.allocator import restart_without_thread_cache


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(__version__, prog_name="recipe-trainer")
@click.option("--local_rank", "--local-rank", type=int, hidden=True, expose_value=False)  # from the deepspeed launcher
def cli() -> None:
    """Fine-tune language models from short recipes.

    RECIPE is a built-in name or a YAML file, which can be a config of Axolotl or LLaMA-Factory. KEY=VALUE overrides
    any of its keys. Start with:

    \b
      trainer train quickstart
    """


def _with_results_only(command: click.Command) -> click.Command:
    """Keep a command's standard output for its results. Its help is printed before that begins."""
    if isinstance(command, click.Group):
        for inner in command.commands.values():
            _with_results_only(inner)
    elif command.callback is not None:
        command.callback = results_only()(command.callback)
    return command


for _command in (
    *(recipes.recipes, recipes.show, recipes.init, importing.import_),
    *(doctor.doctor, data.check, data.preview, data.prepare),
    *(plan.plan, plan.bench, train.train, train.replay, sweep.sweep, *after.COMMANDS, logs.logs, k8s.k8s, slurm.slurm),
):
    cli.add_command(_with_results_only(_command))


def main() -> None:
    if {"train", "replay", "bench"}.intersection(sys.orig_argv):
        restart_without_thread_cache()
    set_library_defaults()
    try:
        sys.exit(cli.main(prog_name="trainer", standalone_mode=False))
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except errors.TrainerError as error:
        if is_first_rank():
            complain(str(error))
        sys.exit(error.exit_code)
    except (KeyboardInterrupt, click.Abort):
        sys.exit(130)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception as error:
        code, message = unexpected(error)
        complain(message)
        sys.exit(code)

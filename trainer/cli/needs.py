"""Tell scripts/train.sh what `trainer train` with these arguments needs from the machine outside its container.

The script runs this in the image, since that machine may have no Python. Each line is one of:

    needs variable NAME
    needs file NAME [PATH_IN_HOME]    the file that this variable names, or else the one at that path
    needs input PATH
    needs output PATH
    needs same-paths                  a server outside reads files in the run's directory
"""

import sys

import click

from trainer.cli.common import recipe_and_overrides
from trainer.cli.train import train
from trainer.cluster.kubernetes.payload import input_paths
from trainer.cluster.mounts import before_wildcards
from trainer.console import complain
from trainer.errors import TrainerError
from trainer.recipe.load import load_recipe
from trainer.recipe.variables import file_variables, value_variables


def needs(arguments: list[str]) -> list[str]:
    options = train.make_context("trainer train", arguments).params
    name, overrides = recipe_and_overrides(options["words"], options["config"])
    recipe, smoke = load_recipe(name, overrides), options["smoke"]
    inputs = [path for _, path in input_paths(recipe)]
    if options["zero_file"]:
        inputs.append(options["zero_file"])
    output = recipe.output.dir
    if smoke and not any(override.startswith("output.dir=") for override in overrides):
        output = f"runs/{recipe.name}-smoke"
    lines = [f"variable {variable}" for variable in value_variables(recipe)]
    lines += [f"file {variable} {default or ''}" for variable, default in file_variables(recipe).items()]
    if recipe.objective.samples_on_server and not smoke:
        lines.append("same-paths")
    return [*lines, f"output {output}", *(f"input {before_wildcards(path)}" for path in inputs)]


def main() -> None:
    try:
        for line in needs(sys.argv[1:]):
            print(f"needs {line}")
    except click.exceptions.Exit:  # after --help, which the real command prints again
        pass
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except TrainerError as error:
        complain(str(error))
        sys.exit(error.exit_code)


if __name__ == "__main__":
    main()

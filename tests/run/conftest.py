import pytest

from tests.support.processes import trainer
from tests.support.runs import tiny_recipe


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """A recipe of six steps that saves after every second, and its finished run on `ranks` ranks."""
    done = {}

    def run(*overrides, ranks=1):
        if (overrides, ranks) not in done:
            folder = tmp_path_factory.mktemp("unbroken")
            recipe = tiny_recipe(folder=folder, output={"save_every": 2}, execution={"micro_batch_tokens": 32})
            trainer("train", recipe, *overrides, ranks=ranks).ok()
            done[overrides, ranks] = ["train", recipe, *overrides, "output.dir=run"], folder / "run"
        return done[overrides, ranks]

    return run

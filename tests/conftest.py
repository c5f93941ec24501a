import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from trainer.cli.common import set_library_defaults

# Before any library reads them. Tests stay on loopback; only the `smol` fixture may download.
os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", HF_HUB_DISABLE_TELEMETRY="1")
os.environ["TRAINER_SHARED"] = str(
    Path(os.environ.get("TRAINER_SHARED", Path(__file__).parents[2] / "shared")).resolve()
)
for _name in ("HF_TOKEN", "WANDB_API_KEY"):
    os.environ.pop(_name, None)
set_library_defaults()
# A shell starts a background job with SIGINT ignored, and the processes that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

pytest.register_assert_rewrite("tests.support")

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pytest_addoption(parser):
    parser.addoption("--report-json", help="Add each test's outcome, time and recorded figures to this file.")


def pytest_configure(config):
    if config.getoption("-m") != "gpu":
        os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")
    if (path := config.getoption("--report-json")) and not hasattr(config, "workerinput"):
        config.pluginmanager.register(_JsonReport(Path(path)))


class _JsonReport:
    def __init__(self, path):
        self.path, self.tests, self.began = path, [], time.monotonic()

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            entry = {"name": report.nodeid, "outcome": report.outcome, "seconds": round(report.duration, 2)}
            self.tests.append(
                entry | dict(report.user_properties) | ({} if report.passed else {"detail": report.longreprtext})
            )

    def pytest_sessionfinish(self, exitstatus):
        from trainer.plan.machine import this_machine
        from trainer.run.manifest import this_environment

        before = json.loads(self.path.read_text()) if self.path.exists() else {"ok": True, "seconds": 0, "tests": []}
        seconds, tests = before["seconds"] + round(time.monotonic() - self.began), before["tests"] + self.tests
        about = {"ok": before["ok"] and exitstatus == 0, "seconds": seconds, "tests": tests}
        self.path.write_text(
            json.dumps(this_machine().model_dump() | this_environment().model_dump() | about, indent=2)
        )


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    os.environ["TRAINER_CACHE"] = str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache")


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _no_process_left():
    from tests.support import processes

    yield
    processes.end_all()


def _missing(reason):
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


@pytest.fixture(scope="session")
def shared():
    folder = Path(os.environ["TRAINER_SHARED"])
    if not (folder / "data").is_dir():
        _missing(f"the public data files are not in {folder}; set TRAINER_SHARED")
    return folder


@pytest.fixture(scope="session")
def smol():
    """The quickstart's real model, in the Hub's cache."""
    fetch = f"from trainer.model.loading.source import *; find_model(Model(name={SMOL!r})).fetch_weights(0)"
    environment = {name: value for name, value in os.environ.items() if name != "HF_HUB_OFFLINE"}
    for attempt in (os.environ, environment):
        fetched = subprocess.run([sys.executable, "-c", fetch], env=attempt, capture_output=True, text=True)
        if fetched.returncode == 0:
            return SMOL
    _missing(f"{SMOL} cannot be downloaded: {fetched.stderr.splitlines()[-2:]}")

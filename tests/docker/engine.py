"""A Docker engine for the tests alone, from the programs that scripts/docker-tools.sh unpacks.

It has its own network, in which its bridge and "the host" exist, so the machine's network and its own Docker are left
alone. Images and the build cache stay in .tools/docker/data; removing that folder frees the space.
"""

import contextlib
import ctypes
import json
import os
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
import pytest
from filelock import FileLock

ROOT = Path(__file__).parents[2]
FOLDER = (ROOT / ".tools").resolve() / "docker"
PROGRAMS = FOLDER / "programs"
PATH = f"{PROGRAMS}/usr/bin:{PROGRAMS}/usr/sbin:{os.environ['PATH']}"
_SETTINGS = {"deprecated-key-path": "/run/docker-key.json"}  # or it writes to /etc/docker


def _enter_namespace(file):
    assert ctypes.CDLL(None).setns(file.fileno(), 0) == 0


class Engine:
    def __init__(self, runtime, process):
        self.runtime, self.process = runtime, process
        self.environment = {
            "PATH": PATH,
            "HOME": str(runtime),
            "DOCKER_HOST": f"unix://{runtime}/docker.sock",
            "DOCKER_BUILDKIT": "1",
        }

    def run(self, *words, check=True, variables=None, **options):
        """Run a program that talks to this engine, and return its outcome, with stderr in stdout."""
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        environment = self.environment | (variables or {})
        done = subprocess.run(list(map(str, words)), env=environment, text=True, **pipes | options)
        assert not (check and done.returncode), f"{words} exited {done.returncode}:\n{(done.stdout or '')[-6000:]}"
        return done

    def docker(self, *words, **options):
        return self.run("docker", *words, **options)

    def inspect(self, name):
        return json.loads(self.docker("inspect", name).stdout)[0]

    def daemons(self):
        return [child for child in psutil.Process(self.process.pid).children(True) if child.name() == "dockerd"]

    @contextlib.contextmanager
    def host_network(self):
        """Put this thread in the engine's network, so that containers find its servers on their host."""
        own, engines = Path("/proc/thread-self/ns/net"), Path(f"/proc/{self.daemons()[0].pid}/ns/net")
        with own.open() as before, engines.open() as inside:
            _enter_namespace(inside)
            try:
                yield
            finally:
                _enter_namespace(before)

    def configure(self, **settings):
        """Replace the settings that the engine can reload."""
        (self.runtime / "docker.json").write_text(json.dumps(_SETTINGS | settings))
        for daemon in self.daemons():
            daemon.send_signal(signal.SIGHUP)

    def remove_containers(self):
        names = self.docker("ps", "--all", "--quiet").stdout.split()
        if names:
            self.docker("rm", "--force", *names, check=False)


@contextlib.contextmanager
def running_engine():
    """Start the engine, or skip the test where this machine cannot run one. A second user waits for the first."""
    if os.geteuid() != 0:
        pytest.skip("a Docker engine of the tests' own needs root")
    if not PROGRAMS.is_dir():
        pytest.skip("scripts/docker-tools.sh has not unpacked a Docker engine; it needs Debian's packages")
    with FileLock(FOLDER / "lock"), tempfile.TemporaryDirectory(prefix="docker-") as folder:
        runtime = Path(folder)
        (runtime / "docker.json").write_text(json.dumps(_SETTINGS))
        ends_with_us = ["setpriv", "--pdeathsig=KILL"]  # or a killed pytest would leave it running, with no lock
        namespaces = ["unshare", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
        with (runtime / "log").open("w") as log:
            line = [*ends_with_us, *namespaces, Path(__file__).with_name("engine.sh"), FOLDER / "data", runtime]
            process = subprocess.Popen(line, env={"PATH": PATH}, stdout=log, stderr=log, start_new_session=True)
        engine = Engine(runtime, process)
        try:
            while engine.docker("info", check=False).returncode:
                if process.poll() is not None:
                    pytest.skip(f"a Docker engine cannot start here: {(runtime / 'log').read_text()[-600:]}")
                time.sleep(0.2)
            engine.remove_containers()
            yield engine
        finally:
            if process.poll() is None:
                engine.remove_containers()
                for daemon in engine.daemons():
                    daemon.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(60)
                process.kill()
                process.wait()

"""Run `trainer` in real processes. Importing the libraries takes seconds, so most are forked from a server that has."""

import multiprocessing
import os
import socket
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
multiprocessing.set_forkserver_preload(["tests.support.preload"])
_started = []


@dataclass
class Result:
    code: int
    out: str
    err: str

    def ok(self):
        assert self.code == 0, self.err
        return self


def start_method():
    """The server's imports initialise CUDA where they see a GPU, and a forked child could then not use it."""
    return "forkserver" if os.environ.get("CUDA_VISIBLE_DEVICES") == "" else "spawn"


def _child(target, arguments, environment, folder, out, err):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    for descriptor, path in ((1, out), (2, err)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    target(*arguments)


def command_line(*words):
    """The body of a `trainer` process. A test's own target can change something first, and then call this."""
    from trainer.cli.main import main

    sys.argv = ["trainer", *map(str, words)]
    main()


class Process:
    """`target` is a function of a module under tests/support, since the new process must be able to import it."""

    def __init__(self, *arguments, env=None, target=command_line):
        if str(ROOT) not in os.environ.get("PYTHONPATH", "").split(os.pathsep):  # for the server's own imports
            os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        self._out, self._err = (tempfile.NamedTemporaryFile() for _ in range(2))  # noqa: SIM115
        environment = dict(os.environ) | (env or {})
        self._process = multiprocessing.get_context(start_method()).Process(
            target=_child, args=(target, arguments, environment, Path.cwd(), self._out.name, self._err.name)
        )
        self._process.start()
        self.pid = self._process.pid
        _started.append(self)

    @property
    def out(self):
        return Path(self._out.name).read_text()

    @property
    def err(self):
        return Path(self._err.name).read_text()

    @property
    def running(self):
        return self._process.is_alive()

    def signal(self, number):
        os.kill(self.pid, number)

    def descendants(self):
        return psutil.Process(self.pid).children(recursive=True)

    def wait(self, seconds=240):
        self._process.join(seconds)
        assert not self.running, f"still running after {seconds} s:\n{self.err}"
        return Result(self._process.exitcode, self.out, self.err)

    def wait_until(self, condition, seconds=240):
        deadline = time.monotonic() + seconds
        while not condition():
            assert (self.running or condition()) and time.monotonic() < deadline, self.err
            time.sleep(0.01)

    def kill(self):
        if self.running:
            with suppress(psutil.NoSuchProcess):
                for process in [*self.descendants(), psutil.Process(self.pid)]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
            self._process.join()


def end_all():
    while _started:
        _started.pop().kill()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start_ranks(count, *arguments, env=None, target=command_line):
    """Processes with the variables that a launcher gives its ranks."""
    common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(count)} | (env or {})
    return [
        Process(*arguments, env=common | {"RANK": str(rank), "LOCAL_RANK": str(rank)}, target=target)
        for rank in range(count)
    ]


def trainer(*arguments, ranks=1, env=None, target=command_line):
    """Run to the end. With several ranks: the first one's output, with the others' errors, and the highest code."""
    if ranks == 1:
        return Process(*arguments, env=env, target=target).wait()
    processes = start_ranks(ranks, *arguments, env=env, target=target)
    processes[0].wait_until(lambda: not all(process.running for process in processes))
    for process in processes:  # as a launcher does, once one has ended and the others have had time to
        process._process.join(10)
        process.kill()
    results = [process.wait() for process in processes]
    return Result(max((result.code for result in results), key=abs), results[0].out, "".join(r.err for r in results))

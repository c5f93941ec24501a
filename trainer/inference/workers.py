"""Answer many requests in this process, or in one process for each GPU, each with a whole copy of the model."""

import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Any

from trainer.errors import TrainerError, UnfitError
from trainer.generation.generate import Decoding, Reply, Request
from trainer.inference.models import Models, Side
from trainer.inference.result import Result
from trainer.plan.machine import this_machine

_WINDOW = 1024  # requests that are sorted by their prompts together
_WORTH_A_GPU = 32  # requests

OnReply = Callable[[int, Reply], None]


@dataclass(frozen=True)
class Job:
    side: Side
    decoding: Decoding
    batch_size: int | None


def answer(result: Result, job: Job, requests: dict[int, Request], on_reply: OnReply, nproc: int | None) -> None:
    """Give each reply to `on_reply` as it ends, with its request's index."""
    machine = this_machine(must_work=True)
    gpus = 0 if result.manifest.smoke else len(machine.gpus)
    if nproc and 0 < gpus < nproc:
        raise UnfitError(f"--nproc is {nproc}, and this machine has {gpus} GPU(s).")
    count = min(nproc, len(requests)) if nproc else min(gpus, -(-len(requests) // _WORTH_A_GPU))
    if count <= 1:
        _answer_here(result, job, requests, on_reply)
        return
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path),
        "OMP_NUM_THREADS": str(max(1, machine.cores // count)),
    }
    messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
    with ExitStack() as stack:
        command = [sys.executable, "-P", "-m", __name__]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        workers = [stack.enter_context(subprocess.Popen(command, env=environment, **pipes)) for _ in range(count)]
        for worker in workers:
            stack.callback(worker.kill)
        for number, worker in enumerate(workers):
            task = (result, job, dict(islice(requests.items(), number, None, count)), number)
            threading.Thread(target=_converse, args=(worker, pickle.dumps(task), messages), daemon=True).start()
        for _ in requests:
            if isinstance(message := messages.get(), TrainerError):
                raise message
            on_reply(*message)


def _answer_here(result: Result, job: Job, requests: dict[int, Request], on_reply: OnReply, gpu: int = 0) -> None:
    models, indexes = Models(result, gpu=gpu), list(requests)
    for start in range(0, len(indexes), _WINDOW):
        window = indexes[start : start + _WINDOW]

        def pass_on(at: int, reply: Reply, window: list[int] = window) -> None:
            on_reply(window[at], reply)

        models.generate(job.side, [requests[index] for index in window], job.decoding, job.batch_size, pass_on)


def _converse(worker: "subprocess.Popen[bytes]", task: bytes, messages: "queue.SimpleQueue[Any]") -> None:
    assert worker.stdin is not None and worker.stdout is not None
    with suppress(OSError, EOFError, ValueError, pickle.UnpicklingError):
        worker.stdin.write(task)
        worker.stdin.flush()
        while True:
            messages.put(pickle.load(worker.stdout))
    if code := worker.wait():
        messages.put(TrainerError(f"A process that generates ended with code {code}. The same command goes on."))


def _serve(tasks: IO[bytes], replies: IO[bytes]) -> None:
    result, job, requests, gpu = pickle.load(tasks)

    def send(message: object) -> None:
        pickle.dump(message, replies)
        replies.flush()

    try:
        _answer_here(result, job, requests, lambda *both: send(both), gpu)
    except TrainerError as error:
        send(error)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends this process,
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # or else the first reply after the parent has gone does
    _replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # libraries print their logs
    from trainer.inference.workers import _serve as serve  # where pickle finds its classes

    serve(sys.stdin.buffer, _replies)

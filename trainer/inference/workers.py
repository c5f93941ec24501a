"""Answer many requests in this process, or in one process for each GPU, each with a whole copy of the model."""

import os
import queue
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import Any

import loky

from trainer.errors import TrainerError, UnfitError
from trainer.generation.generate import Decoding, Reply, Request
from trainer.inference.models import Models, Side
from trainer.inference.result import Result
from trainer.plan.machine import this_machine

_WINDOW = 1024  # requests that are sorted by their prompts together
_WORTH_A_GPU = 32  # requests

_replies: Any = None  # in a worker, the queue to its parent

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
    else:
        shares = [dict(islice(requests.items(), number, None, count)) for number in range(count)]
        _answer_in_workers(result, job, shares, on_reply, threads=max(1, machine.cores // count))


def _answer_here(result: Result, job: Job, requests: dict[int, Request], on_reply: OnReply, gpu: int = 0) -> None:
    models, indexes = Models(result, gpu=gpu), list(requests)
    for start in range(0, len(indexes), _WINDOW):
        window = indexes[start : start + _WINDOW]

        def pass_on(at: int, reply: Reply, window: list[int] = window) -> None:
            on_reply(window[at], reply)

        models.generate(job.side, [requests[index] for index in window], job.decoding, job.batch_size, pass_on)


def _answer_in_workers(
    result: Result, job: Job, shares: list[dict[int, Request]], on_reply: OnReply, threads: int
) -> None:
    """Use loky's processes, which unlike those of `multiprocessing` do not run the caller's script again."""
    replies = loky.backend.get_context("loky").Queue()
    pool = loky.ProcessPoolExecutor(
        len(shares), initializer=_start_worker, initargs=(replies, os.getpid()), env={"OMP_NUM_THREADS": str(threads)}
    )
    try:
        tasks = [pool.submit(_answer_here, result, job, share, _send, gpu) for gpu, share in enumerate(shares)]
        waiting = sum(map(len, shares))
        while waiting:
            try:
                reply = replies.get(timeout=0.2)
            except queue.Empty:
                for task in tasks:
                    if task.done():
                        task.result()  # raises what the worker raised
            else:
                on_reply(*reply)
                waiting -= 1
    except loky.BrokenProcessPool as error:
        raise TrainerError(
            "A process that generates has died, perhaps for lack of memory. The same command goes on."
        ) from error
    finally:
        pool.shutdown(kill_workers=True)


def _start_worker(replies: Any, parent: int) -> None:
    global _replies
    _replies = replies
    os.dup2(2, 1)  # libraries print their logs
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends this process

    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()


def _send(index: int, reply: Reply) -> None:
    _replies.put((index, reply))

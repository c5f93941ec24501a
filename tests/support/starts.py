"""Bodies of `trainer` processes for tests of whole starts: with short waits, or with a fault of the machine."""

import ctypes
import os
import signal
import sys
import time
from pathlib import Path

import torch

from tests.support import faults
from tests.support.processes import command_line
from trainer.engine.distributed import node_check, rendezvous
from trainer.engine.distributed.world import World
from trainer.run import deaths, metrics
from trainer.storage import buckets
from trainer.sync import mirror
from trainer.workflows import attempt, train


def impatient(*words):
    """With waits that suit a test. At step STOP_AT the process sends itself STOP_WITH, once the file `go` exists."""
    mirror.POLL_SECONDS, mirror.RETRY_SECONDS, buckets.ATTEMPTS = 0.02, 0.2, 1
    mirror.OPEN_ATTEMPTS, buckets.LARGEST_COPY_BYTES = 2, 2**14  # so that small files are copied as large ones are
    rendezvous.POLL_SECONDS, rendezvous.GRACE_SECONDS = 0.1, 0.5
    rendezvous.SILENT_SECONDS = int(os.environ.get("SILENT_SECONDS", 60))
    attempt.LOCK_SECONDS, deaths.PEER_SECONDS = float(os.environ.get("LOCK_SECONDS", 60)), 1
    append = metrics.append

    def append_and_stop(run, line):
        append(run, line)
        if "loss" in line and line["step"] == int(os.environ.get("STOP_AT", -1)):
            while "WAIT_FOR_GO" in os.environ and not Path("go").exists():
                time.sleep(0.01)
            signal.raise_signal(int(os.environ.get("STOP_WITH", signal.SIGTERM)))

    metrics.append = append_and_stop
    command_line(*words)


def killed_while_preparing(*words):
    """As the kernel does to a pod that runs out of memory. Only rank FAULT_RANK dies; a launcher stops the others."""

    def die(*_, **__):
        print("Tokenizing a huge file", file=sys.stderr, flush=True)
        is_victim = os.environ.get("FAULT_RANK", "0") == os.environ.get("RANK", "0")
        signal.raise_signal(signal.SIGKILL if is_victim else signal.SIGTERM)

    train.preflight = die
    impatient(*words)


def raising(*words):
    """Step FAULT_STEP raises FAULT_MESSAGE, as torch does for an error of CUDA or NCCL."""

    def fail(*_):
        raise RuntimeError(os.environ["FAULT_MESSAGE"])

    faults._in_step(fail)
    command_line(*words)


def aborting(*words):
    """As NCCL's watchdog does: a line from C++, and no exception."""

    def abort(*_):
        os.write(2, b"Watchdog caught collective operation timeout\nframe #0\n")
        signal.raise_signal(signal.SIGKILL)

    faults._in_step(abort)
    command_line(*words)


def frozen(*words):
    """As a node that is lost: it answers nothing, and closes no connection."""
    faults._in_step(lambda *_: signal.raise_signal(signal.SIGSTOP))
    impatient(*words)


def filling_the_disk(*words):
    """Leaves room on the run's disk for the result's weights, and none for its tokenizer."""
    save_file = faults.saving.save_file

    def save_and_fill(*arguments, **options):
        from tokenizers import Tokenizer, models

        save_file(*arguments, **options)
        Tokenizer(models.BPE()).save("/dev/full")

    faults.saving.save_file = save_and_fill
    command_line(*words)


def without_privileges(*words):
    """Root then obeys a folder's mode too. Another user might not be able to read the interpreter's own files."""
    this_thread, no_capabilities = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert ctypes.CDLL(None).capset(this_thread, no_capabilities) == 0
    command_line(*words)


def under_nohup(*words):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    impatient(*words)


def on_a_terminal(*words):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may themselves run under nohup
    os.dup2(os.open(os.environ["TERMINAL"], os.O_RDWR | os.O_NOCTTY), 2)
    impatient(*words)


def in_mounts(*words):
    """In a mount namespace of its own, with a small /dev/shm and a volume at MOUNT."""
    import ctypes

    libc = ctypes.CDLL(None)
    assert libc.unshare(0x20000) == 0 and libc.mount(None, b"/", None, 0x44000, None) == 0  # private, recursively
    assert libc.mount(b"shm", b"/dev/shm", b"tmpfs", 0, b"size=64m") == 0
    if volume := os.environ.get("MOUNT"):
        assert libc.mount(volume.encode(), volume.encode(), None, 0x1000, None) == 0  # bind
    command_line(*words)


def checking_nodes(fault):
    """Two ranks run the check, of which the second has the fault."""
    torch.distributed.init_process_group("gloo")
    rank, multiply = int(os.environ["RANK"]), node_check._multiply
    node_check._multiply = lambda device: (5e12 if rank and fault == "slow" else 1e13, multiply(device)[1])
    if rank and fault == "memory":
        fill = torch.Tensor.fill_
        torch.Tensor.fill_ = lambda self, value: fill(self, value | 1)  # a stuck bit
    if rank and fault == "products":
        matmul = torch.Tensor.__matmul__
        torch.Tensor.__matmul__ = lambda a, b: matmul(a, b).index_put((torch.tensor(3),) * 2, torch.tensor(999.0))
    if rank and fault == "link":
        reduce = torch.distributed.all_reduce
        torch.distributed.all_reduce = lambda values: (reduce(values), values[:1].add_(1))
    try:
        node_check.check_nodes(World(rank, 2, torch.device("cpu")))
    except node_check.FailingNodeError as error:
        print(error, file=sys.stderr, flush=True)
        os._exit(error.exit_code)
    os._exit(0)

"""Bodies of `trainer` processes in which something goes wrong at a chosen moment. Each takes the command's words."""

import os
import signal
import time
from pathlib import Path

import torch

from tests.support.processes import command_line
from trainer.engine import loop
from trainer.engine.checkpoint import final, state
from trainer.export import saving
from trainer.model.structure import blocks
from trainer.plan import machine


def _here():
    return os.environ.get("FAULT_RANK", "0") == os.environ.get("RANK", "0")


def _in_step(action):
    """After each forward pass of step FAULT_STEP on rank FAULT_RANK, `action(loss, learner)` gives the loss to use."""
    take_step = loop.Loop.take_step

    def faulty(self, work):
        if self.step + 1 != int(os.environ["FAULT_STEP"]) or not _here():
            return take_step(self, work)
        backward = self.strategy.backward
        self.strategy.backward = lambda loss, *rest: backward(action(loss, self.learner), *rest)
        return take_step(self, work)

    loop.Loop.take_step = faulty


def signalled(*words):
    def send(loss, _):
        os.kill(os.getpid(), int(os.environ.get("FAULT_SIGNAL", signal.SIGTERM)))
        return loss

    _in_step(send)
    command_line(*words)


def hanging(*words):
    _in_step(lambda *_: time.sleep(3600))
    command_line(*words)


def slow(*words):
    """Rank FAULT_RANK takes a second for each layer of a micro-batch, forwards and backwards, and computes between."""
    take_step = loop.Loop.take_step

    def compute(loss):
        end = time.monotonic() + float(os.environ["FAULT_SECONDS"])
        while time.monotonic() < end:
            pass
        return loss

    def wait(_, inputs):
        time.sleep(1)
        if inputs[0].requires_grad:
            inputs[0].register_hook(lambda _: time.sleep(1))

    def slowly(self, work):
        if _here():
            backward = self.strategy.backward
            self.strategy.backward = lambda loss: backward(compute(loss))
            for block in blocks(self.learner.model):
                block.register_forward_pre_hook(wait)
        return take_step(self, work)

    loop.Loop.take_step = slowly
    command_line(*words)


def infinite_gradient(*words):
    _in_step(lambda loss, _: loss * torch.inf)
    command_line(*words)


def nan_loss(*words):
    def poison(loss, learner):
        learner.model.get_input_embeddings().weight.data.fill_(torch.nan)
        return loss

    _in_step(poison)
    command_line(*words)


def out_of_memory(*words):
    _in_step(lambda *_: torch.empty(2**60, dtype=torch.uint8))
    command_line(*words)


def _in_save(action):
    """Once the first file of step FAULT_STEP's checkpoint, or else of final/, is written."""
    wanted = f"step-{os.environ['FAULT_STEP']}." if "FAULT_STEP" in os.environ else "final"
    save_file = state.save_file

    def faulty(tensors, path, **options):
        save_file(tensors, path, **options)
        if wanted in Path(path).parent.name:
            action(Path(path))

    state.save_file = final.save_file = saving.save_file = faulty


def killed_in_save(*words):
    _in_save(lambda _: os.kill(os.getpid(), signal.SIGKILL))
    command_line(*words)


def full_disk(*words):
    _in_save(lambda _: Path("/dev/full").write_bytes(b"0"))
    command_line(*words)


def lying_disk(*words):
    _in_save(lambda path: path.write_bytes(path.read_bytes()[:-4] + b"\x01\x02\x03\x3c"))
    command_line(*words)


def small_files(*words):
    state.FILE_BYTES = 2**15
    command_line(*words)


def ending_after_loading(*words):
    """Writes by how many bytes the process grew at most, to grew-RANK."""

    def status(key):
        return 1024 * int(Path("/proc/self/status").read_text().partition(f"{key}:")[2].split()[0])

    restore, before = loop.Loop._restore, []

    def measured(self):
        Path("/proc/self/clear_refs").write_text("5")
        before.append(status("VmRSS"))
        restore(self)

    def end(self):
        Path(f"grew-{self.world.rank}").write_text(str(status("VmHWM") - before[0]))
        self.world.barrier()
        os._exit(0)

    loop.Loop._restore, loop.Loop._rehearse = measured, end
    command_line(*words)


def on_a_laptop(*words):
    machine._host_memory = lambda: 16 * 2**30
    command_line(*words)

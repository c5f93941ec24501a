"""The step loop: restore, then step, evaluate and save until the end, or until all ranks agree to stop."""

import math
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

import numpy as np
import torch

from trainer.batching.schedule import Schedule
from trainer.console import say
from trainer.engine import callbacks, usage
from trainer.engine.allocator import keep_freed_memory, return_freed_memory, trim_heap
from trainer.engine.batches import Batcher, Work
from trainer.engine.checkpoint import state
from trainer.engine.checkpoint.final import save_final
from trainer.engine.distributed.world import World
from trainer.engine.evaluation import with_evaluation
from trainer.engine.executor import StepExecutor
from trainer.engine.held_out import held_out_means
from trainer.engine.job import Job
from trainer.engine.learner import build_learner
from trainer.engine.optim.learning_rate import learning_rate_factor
from trainer.engine.policy import TrainedPolicy
from trainer.engine.progress import Display, closing_words
from trainer.engine.spikes import Spikes
from trainer.engine.strategies import apply_strategy
from trainer.engine.tower_step import tower_step
from trainer.engine.watchdog import Watchdog
from trainer.errors import RETRYABLE, AgreedError
from trainer.launch.control import RunControl
from trainer.launch.watch import Watch
from trainer.plan.strategies import sharding_of
from trainer.recipe.plugins import find_callbacks
from trainer.report import write_after_run
from trainer.report.trackers import Trackers
from trainer.rollout.choose import source_for
from trainer.rollout.policy import Policy
from trainer.run import checkpoints, metrics
from trainer.run.directory import mark_finished, record_last_step, record_memory
from trainer.run.final import why_nothing_was_learnt
from trainer.run.manifest import Memory, require_manifest


class Loop:
    """Trains on one rank. Every rank calls its methods in the same order, but for `stop`, which any one may call."""

    def __init__(self, job: Job, world: World, watch: Watch) -> None:
        self.job, self.world, self.watch, self.run = job, world, watch, job.run
        self.corpus = job.corpus()
        self.schedule = Schedule.of(job.recipe, self.corpus.train)
        last_step = job.last_step or self.schedule.steps
        self.control = RunControl(
            self.run, job.recipe, self.corpus, self.schedule, world, watch, self.save, last_step=last_step
        )
        self.callbacks = with_evaluation(job.recipe, find_callbacks(job.recipe.plugins))
        if not job.recipe.objective.scored_by:  # whose loss is near zero whatever happens
            self.callbacks.append(Spikes())
        self._stop_reason = ""
        self._learning_rate_factor = learning_rate_factor(job.recipe.training, self.schedule)
        with self.control.slow("loading"):
            self._find_step()
            self._restore()
            self.policy: Policy = TrainedPolicy(job, self.strategy)
            reply_format, columns = job.evaluations.reply_format, job.evaluations.columns
            self.source = source_for(self.control, self.policy, reply_format, columns, job.renderer)

    @property
    def step(self) -> int:
        return self.control.step

    @property
    def last_step(self) -> int:
        return self.control.last_step

    def _find_step(self) -> None:
        """Go back to the newest whole checkpoint, and drop the lines that came after it."""
        world = self.world
        found = 0, False, self.last_step
        if world.is_main:
            with self.control.writing():
                step = checkpoints.newest_good_step(self.run)
                metrics.rewind(self.run, step)
                # A stop holds if the checkpoint of its step was saved. If not, it is asked for again on the way.
                if require_manifest(self.run).steps not in (step, self.last_step):
                    record_last_step(self.run, self.last_step, None)
            evaluated = any(line["step"] == step for line in metrics.evaluations(metrics.read_metrics(self.run)))
            found = step, evaluated, require_manifest(self.run).steps
        self.control.step, self._evaluated, self.control.last_step = world.from_main(found)
        self._require_origin()
        losses = list(metrics.losses(metrics.read_metrics(self.run)).values()) if world.is_main else []
        self._watchdog = Watchdog(self.job.recipe.training, world.from_main(losses))
        self._saved_step, self._saved_at = self.step, time.monotonic()

    def _require_origin(self) -> None:
        """End a run that goes on from another's checkpoint, unless it has that, and all nodes mean the same one."""
        origin, world = self.schedule.origin, self.world
        if origin.step and (self.step < origin.step or any(other != origin for other in world.from_all(origin))):
            error = AgreedError(
                f"training.resume_from: this run's copy of step {origin.step:,} is damaged, or its nodes found "
                "different checkpoints. The same command tries again."
            )
            error.exit_code = RETRYABLE
            raise error

    def _restore(self) -> None:
        """Build the model and the optimizer, as the checkpoint of `step` has them."""
        job, world = self.job, self.world
        checkpoint = checkpoints.folder(self.run, self.step)
        if sharding_of(job.choices.strategy).weights and world.device.type == "cpu":
            return_freed_memory()  # or each whole weight could stay in the heap once its shard has been cut out
        self.learner = build_learner(job, world, self.control)
        if self.step:
            say(f"Resuming from {checkpoint}")
            state.restore_weights(self.learner, checkpoint)
        self.strategy = apply_strategy(self.learner, job, world)
        self.batcher = Batcher(job.partitioning(), self.learner.objective, world.rank, job.recipe.training.seed)
        self.executor = StepExecutor(self.strategy, self.batcher, self.control)
        self.learner.train()
        self._rehearse()
        if self.step:
            state.restore_moments(self.strategy, checkpoint)
        self.strategy.set_step_count(self.step)

    def _rehearse(self) -> None:
        """Take two updates that change nothing. The first makes the optimizer's state; the second needs most memory."""
        job, train = self.job, self.corpus.train
        longest = np.argsort(train.column("tokens"), kind="stable")[-self.schedule.batch_size :]
        largest = self.batcher.largest([train.planned(int(position)) for position in longest])
        if self.world.device.type == "cpu":
            if job.choices.recomputed_layers:
                return_freed_memory()
            else:
                keep_freed_memory()
        counts = {metric.per: 1 for metric in self.learner.metrics.values()}
        self.executor.forward_backward(self.batcher.idle(), counts)
        self.strategy.update(learning_rate=0.0)
        if self.corpus.held_out is not None and sharding_of(job.choices.strategy).weights:
            # After an evaluation ZeRO-3 has to learn the order of the modules again, and holds more of them meanwhile.
            with torch.no_grad():
                self.strategy.module.eval()
                self.executor.forward_backward(self.batcher.idle(), counts)
                self.learner.objective.evaluation_notes(job.source)  # or the first real one would show these
                self.strategy.module.train()
        # The largest micro-batch may run while the prefix cache is full.
        cache = torch.zeros(job.prefix_cache_bytes(), dtype=torch.uint8, device=self.world.device)
        with tower_step(self.strategy, self.batcher):
            self.executor.forward_backward(largest, counts)
        del cache
        self.strategy.update(learning_rate=0.0)
        if self.world.is_main:
            predicted = job.predicted_peak(largest.tokens) / 2**30
            memory = Memory(tokens=largest.tokens, predicted_gib=predicted, measured_gib=usage.peak_gib(self.world))
            with self.control.writing():
                record_memory(self.run, memory)
            if job.machine.gpus:
                say(f"Largest micro-batch: {memory.measured_gib:.1f} GiB at its peak, {predicted:.1f} GiB predicted")

    def train(self) -> str:
        """Train to the last step, write final/, and return the closing words on the first rank."""
        job, steps, output = self.job, self.schedule.steps, self.job.recipe.output
        say(
            f"Training: {steps:,} steps of {self.schedule.batch_size} examples on {self.world.size} rank(s); "
            f"{self.strategy.name}, {job.choices.dtype}, {self.world.device.type}, {job.choices.describe()}"
        )
        self.watch.defer_signals()
        timeout = job.recipe.execution.timeout_seconds
        with self._reporting(), self.control.within(timeout, "training"), ThreadPoolExecutor(1) as ahead:
            self._notify("on_start")
            self.learner.objective.before_training(self.executor.measure)
            if not self._evaluated and (self.step == 0 or self._due(output.eval_every)):
                self.evaluate()
            upcoming = None
            while self.step < self.last_step:
                began = time.perf_counter()
                work = upcoming.result() if upcoming else self._work(self.step + 1)
                upcoming = None if self.source.on_policy else ahead.submit(self._work, self.step + 2)
                line = self.take_step(work)
                self.source.after_step(line)
                line["seconds"] = time.perf_counter() - began
                self._notify("on_step", line | usage.gpu_metrics(line, job, self.world))
                if self._due(output.save_every) or self._save_is_overdue():
                    self.save()
                if self._due(output.eval_every):
                    self.evaluate()
            self.save()  # where an evaluation has ended the run
            trim_heap()  # or the export and the report would take their memory on top of the activations'
            self._notify("on_finish")
            self.source.close()
            if job.source.is_random:
                return ""
            if reason := self.world.from_main(self.world.is_main and why_nothing_was_learnt(self.run, job.recipe)):
                raise AgreedError(reason)
            with self.control.slow("saving the result"), self.control.writing():
                save_final(self.strategy, job, self.step, self.watch.progress)
                self.world.barrier()
        return (
            closing_words(self.run, require_manifest(self.run), metrics.read_metrics(self.run))
            if self.world.is_main
            else ""
        )

    def _work(self, step: int) -> Work:
        return self.batcher.work(self.source.examples(step), step)

    def take_step(self, work: Work) -> metrics.Line:
        step = self.step + 1
        # Dropout depends on the step alone, so a checkpoint needs no generator's state.
        torch.manual_seed(
            int(np.random.SeedSequence([self.job.recipe.training.seed, step, self.world.rank]).generate_state(1)[0])
        )
        means = self.executor.run(work, work.counts)
        if not math.isfinite(means["loss"]):
            self._refuse_step(step, f"the loss is {means['loss']}")
        self._watchdog.check(step, means["loss"])
        learning_rate = self.job.recipe.training.learning_rate * self._learning_rate_factor(step - 1)
        grad_norm = self.strategy.update(learning_rate)
        if not math.isfinite(grad_norm):
            self._refuse_step(step, "the gradient is not finite")
        self.control.step, targets = step, work.counts["target_tokens"]
        return {"step": step, **means, "grad_norm": grad_norm, "learning_rate": learning_rate} | {
            "examples": work.counts["examples"],
            "tokens": work.tokens,
            "computed_tokens": work.computed_tokens,
            "target_tokens": targets,
            "operations": self.job.sizes.operations(
                work.computed_tokens, targets, work.attended_pairs, self.job.recipe.objective
            ),
            "world_size": self.world.size,
            "strategy": self.strategy.name,
        }

    @torch.no_grad()
    def evaluate(self) -> None:
        if self.corpus.held_out is None:
            return
        self.strategy.module.eval()
        totals = held_out_means(self.executor, self.source, self.corpus.held_out, self.job.evaluations.sources)
        if not math.isfinite(totals.get("loss", 0)):
            raise AgreedError(f"The held-out loss after step {self.step} is {totals['loss']}.\n{_AFTER_NON_FINITE}")
        means = {f"eval_{name}": value for name, value in totals.items() if name != "balancing_loss"}
        notes = self.learner.objective.evaluation_notes(self.job.source) if self.world.is_main else {}
        self._notify("on_evaluation", {"step": self.step} | means | notes)
        self.strategy.module.train()

    def save(self) -> None:
        if self.step > self._saved_step and not self.job.source.is_random:
            with self.control.slow("saving"), self.control.writing():
                keep = self.job.recipe.output.keep
                state.save_checkpoint(self.strategy, self.run, self.step, keep, self.watch.progress)
                self.world.barrier()  # no rank goes on, or leaves, before the checkpoint is whole
            self._saved_step, self._saved_at = self.step, time.monotonic()
            self._notify("on_save", checkpoints.folder(self.run, self.step))

    def stop(self, reason: str = "a callback asked for it") -> None:
        """Make the step just taken the run's last: it is saved and evaluated, and final/ is written."""
        self._stop_reason = self._stop_reason or str(reason) or "no reason was given"

    def _notify(self, event: str, *arguments: metrics.Line | Path) -> None:
        """Call the callbacks, have the ranks agree on what they ask for, and log the event's line if it has one."""
        faults: list[str] = []
        if self.callbacks and not self.control.has_failed:
            with self.control.slow(f"the callbacks' {event}"):
                own = callbacks.call(self.callbacks, event, self, *arguments)
                answers = self.world.from_all((self._stop_reason, own))
            reasons = [reason for reason, _ in answers if reason]
            faults = [fault for _, fault in answers if fault]
            if reasons and self.step < self.last_step:
                self.control.last_step = self.step
                if self.world.is_main:
                    with self.control.writing():
                        record_last_step(self.run, self.step, reasons[0])
        # An evaluation that a fault has cut short is left out, so that the next start makes it again, whole.
        if arguments and isinstance(arguments[0], dict) and not (faults and event == "on_evaluation"):
            self._log(arguments[0])
        if faults:
            self.control.fail(f"plugins: {faults[0]}")

    def _due(self, interval: float | str | None) -> bool:
        return self.step == self.last_step or self.schedule.is_due(self.step, interval)

    def _save_is_overdue(self) -> bool:
        minutes = self.job.recipe.output.save_minutes
        return minutes is not None and bool(self.world.largest(time.monotonic() - self._saved_at >= 60 * minutes))

    def _refuse_step(self, step: int, cause: str) -> NoReturn:
        rows = ", ".join(self.source.origins(step))
        raise AgreedError(f"Step {step}: {cause}, so the step was not taken. Its rows are {rows}.\n{_AFTER_NON_FINITE}")

    def _log(self, line: metrics.Line) -> None:
        if self.world.is_main:
            with self.control.writing():
                metrics.append(self.run, line)
            self._display.show(line)
            if metrics.is_evaluation(line) or self._due(self.job.recipe.output.log_every):
                self._trackers.log(line)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        if not self.world.is_main:
            yield
            return
        self._trackers = Trackers(self.run, require_manifest(self.run), self.step)
        self._display = Display(self.schedule.steps, self.step, self.job.recipe.output.log_every)
        finished = False
        try:
            yield
            with self.control.writing():
                mark_finished(self.run)
            finished = True
        finally:
            self._display.close()
            self._trackers.finish(patient=finished)
            if finished:
                write_after_run(self.run)


_AFTER_NON_FINITE = (
    "The checkpoints so far are whole. Look at the data, or lower training.learning_rate, in a new output.dir."
)

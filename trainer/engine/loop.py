"""The step loop: restore, then step, evaluate and save until the end, or until all ranks agree to stop."""

import math
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import NoReturn

import numpy as np
import torch
from safetensors import SafetensorError

from trainer.batching.schedule import Schedule
from trainer.batching.source import ExampleSource
from trainer.console import say
from trainer.engine import callbacks, usage
from trainer.engine.allocator import keep_freed_memory, return_freed_memory
from trainer.engine.batches import Batcher, Work
from trainer.engine.checkpoint import state
from trainer.engine.checkpoint.final import save_final
from trainer.engine.distributed.world import SLOW_SECONDS, World
from trainer.engine.evaluation import with_evaluation
from trainer.engine.held_out import held_out_means
from trainer.engine.job import Job
from trainer.engine.learner import build_learner
from trainer.engine.optim.learning_rate import learning_rate_factor
from trainer.engine.progress import Display, closing_words
from trainer.engine.strategies import apply_strategy
from trainer.engine.watchdog import Watchdog
from trainer.errors import FAILED, AgreedError, StoppedError, TrainerError
from trainer.launch.watch import Watch
from trainer.model.scorer import Batch
from trainer.objectives.reference import CachedReference, set_baseline
from trainer.plan.strategies import sharding_of
from trainer.recipe.plugins import find_callbacks
from trainer.report import write_after_run
from trainer.report.trackers import Trackers
from trainer.rollout.on_policy import source_for
from trainer.run import checkpoints, metrics
from trainer.run.directory import disk_message, mark_finished, record_last_step, record_memory
from trainer.run.final import why_nothing_was_learnt
from trainer.run.manifest import Memory, require_manifest
from trainer.sync.publish import Publisher


class Loop:
    """Trains on one rank. Every rank calls its methods in the same order, but for `stop`, which any one may call."""

    def __init__(self, job: Job, world: World, watch: Watch) -> None:
        self.job, self.world, self.watch, self.run = job, world, watch, job.run
        self.corpus = job.corpus()
        self.schedule = Schedule.of(job.recipe, len(self.corpus.train))
        self.callbacks = with_evaluation(job.recipe, find_callbacks(job.recipe.plugins))
        self.last_step, self._stop_reason = self.schedule.steps, ""
        self._learning_rate_factor = learning_rate_factor(job.recipe.training, self.schedule)
        with self._slow("loading"):
            self._restore()
            self.source: ExampleSource = source_for(self)

    def _restore(self) -> None:
        job, world = self.job, self.world
        found = 0, False, self.last_step
        if world.is_main:
            with self._writing():
                step = checkpoints.newest_good_step(self.run)
                metrics.rewind(self.run, step)
                # A stop holds if the checkpoint of its step was saved. If not, it is asked for again on the way.
                if require_manifest(self.run).steps not in (step, self.last_step):
                    record_last_step(self.run, self.last_step, None)
            evaluated = any(line["step"] == step for line in metrics.evaluations(metrics.read_metrics(self.run)))
            found = step, evaluated, require_manifest(self.run).steps
        self.step, self._evaluated, self.last_step = world.from_main(found)
        losses = list(metrics.losses(metrics.read_metrics(self.run)).values()) if world.is_main else []
        self._watchdog = Watchdog(job.recipe.training, world.from_main(losses))
        self._saved_step, self._saved_at = self.step, time.monotonic()
        checkpoint = checkpoints.folder(self.run, self.step)

        self._reference = CachedReference(self, self._writing) if job.recipe.caches_reference else None
        self.learner = build_learner(job, world, with_copy=bool(self._reference and self._reference.needs_copy))
        if self.step:
            say(f"Resuming from {checkpoint}")
            state.restore_weights(self.learner, checkpoint)
        self.strategy = apply_strategy(self.learner, job, world)
        mismatch_length = job.recipe.data.max_length if job.recipe.objective.entry.mismatches else None
        self.batcher = Batcher(
            job.partitioning(), self.learner.objective, world.rank, job.recipe.training.seed, mismatch_length
        )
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
            (return_freed_memory if job.choices.recomputed_layers else keep_freed_memory)()
        counts = {metric.per: 1 for metric in self.learner.metrics.values()}
        self._forward(self.batcher.idle(), counts, weight=0.0)
        self.strategy.update(learning_rate=0.0)
        if self.corpus.held_out is not None and sharding_of(job.choices.strategy).weights:
            # After an evaluation ZeRO-3 has to learn the order of the modules again, and holds more of them meanwhile.
            with torch.no_grad():
                self.strategy.module.eval()
                self._forward(self.batcher.idle(), counts, weight=0.0)
                self.learner.objective.evaluation_notes(job.source)  # or the first real one would show these
                self.strategy.module.train()
        self._forward(largest, counts, weight=0.0)
        self.strategy.update(learning_rate=0.0)
        if self.world.is_main:
            predicted = job.predicted_peak(largest.tokens) / 2**30
            memory = Memory(tokens=largest.tokens, predicted_gib=predicted, measured_gib=usage.peak_gib(self.world))
            with self._writing():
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
        timeout = job.recipe.execution.timeout_seconds if self.world.size > 1 else None
        with self._reporting(), self.watch.expecting_progress("training", timeout), ThreadPoolExecutor(1) as ahead:
            self._notify("on_start")
            if self._reference:
                self._reference.complete()
            if not self._evaluated and (self.step == 0 or self._due(output.eval_every)):
                self.evaluate()
            upcoming = None
            while self.step < self.last_step:
                began = time.perf_counter()
                work = upcoming.result() if upcoming else self._work(self.step + 1)
                upcoming = None if self.source.on_policy else ahead.submit(self._work, self.step + 2)
                line = self.take_step(work) | self.source.figures() | {"seconds": time.perf_counter() - began}
                self._notify("on_step", line | usage.gpu_metrics(line, job, self.world))
                if self._due(output.save_every) or self._save_is_overdue():
                    self.save()
                if self._due(output.eval_every):
                    self.evaluate()
            self.save()  # where an evaluation has ended the run
            self._notify("on_finish")
            if job.source.is_random:
                return ""
            if reason := self.world.from_main(self.world.is_main and why_nothing_was_learnt(self.run, job.recipe)):
                raise AgreedError(reason)
            with self._slow("saving the result"), self._writing():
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
        means = self._pass(work, work.counts)
        if not math.isfinite(means["loss"]):
            self._refuse_step(step, f"the loss is {means['loss']}")
        self._watchdog.check(step, means["loss"])
        learning_rate = self.job.recipe.training.learning_rate * self._learning_rate_factor(step - 1)
        grad_norm = self.strategy.update(learning_rate)
        if not math.isfinite(grad_norm):
            self._refuse_step(step, "the gradient is not finite")
        self.step, targets = step, work.counts["target_tokens"]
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

    def rounds(self, work: Work) -> Iterator[tuple[Batch | None, bool]]:
        """Yield this rank's micro-batches, or None where it must idle, each with whether it is the last.

        A signal ends the run at a boundary, on all ranks.
        """
        lockstep = self.batcher.partitioning.lockstep
        rounds, gave_up = work.rounds if lockstep else max(len(work.batches), 1), 0
        for index in range(rounds):
            # Ranks that meet in every round must stop in the same one. The others must not wait for each other.
            if self.world.largest(self.watch.signal) if lockstep else self.world.stop_wanted(self.watch.signal):
                gave_up = 1
                break
            yield work.batches[index] if index < len(work.batches) else None, index == rounds - 1
            self.watch.progress()
        if self.world.largest(gave_up):
            self.end_on_signal()

    def _pass(self, work: Work, counts: dict[str, int]) -> dict[str, float]:
        """Run this rank's micro-batches, and add up the metrics of all ranks."""
        set_baseline(self, work)
        defined = self.learner.metrics
        sums = torch.zeros(len(defined), dtype=torch.float64, device=self.world.device)
        for batch, is_last in self.rounds(work):
            self.strategy.before_micro_batch(last=is_last)
            if batch is not None:
                sums += self._forward(batch, counts, weight=1.0)
            else:
                self._forward(self.batcher.idle(), counts, weight=0.0)
        values = dict(zip(defined, self.world.total(sums.tolist()), strict=True))
        terms = {
            name: m.weight for name, m in defined.items() if m.weight and (self.learner.training or m.in_eval_loss)
        }
        loss = sum(values[name] * weight for name, weight in terms.items())
        return {"loss": loss} | (values if len(values) > 1 else {})

    def _forward(self, batch: Batch, counts: dict[str, int], weight: float) -> torch.Tensor:
        if self._reference:
            self._reference.give(batch, made_up=not weight)
        # A plain dict: on a GPU, FSDP rebuilds its inputs from their items, and a Counter would count those.
        loss, means = self.strategy.module(batch, dict(counts))
        if self.learner.training:
            self.strategy.backward(loss * weight)
        return means

    @torch.no_grad()
    def evaluate(self) -> None:
        if self.corpus.held_out is None:
            return
        self.strategy.module.eval()
        # A loss on rewards says nothing of how good the replies are, so a callback gives their rewards instead.
        totals = {} if self.job.recipe.objective.scored_by else held_out_means(self, self._pass)
        if not math.isfinite(totals.get("loss", 0)):
            raise AgreedError(f"The held-out loss after step {self.step} is {totals['loss']}.\n{_AFTER_NON_FINITE}")
        means = {f"eval_{name}": value for name, value in totals.items() if name != "balancing_loss"}
        notes = self.learner.objective.evaluation_notes(self.job.source) if self.world.is_main else {}
        self._notify("on_evaluation", {"step": self.step} | means | notes)
        self.strategy.module.train()

    def save(self) -> None:
        if self.step > self._saved_step and not self.job.source.is_random:
            with self._slow("saving"), self._writing():
                keep, reference = self.job.recipe.output.keep, self._reference.cache if self._reference else None
                state.save_checkpoint(self.strategy, self.run, self.step, keep, self.watch.progress, reference)
                self.world.barrier()  # no rank goes on, or leaves, before the checkpoint is whole
            self._saved_step, self._saved_at = self.step, time.monotonic()
            if self.world.is_main:
                self._publisher.checkpoint(self.step)
            self._notify("on_save", checkpoints.folder(self.run, self.step))

    def stop(self, reason: str = "a callback asked for it") -> None:
        """Make the step just taken the run's last: it is saved and evaluated, and final/ is written."""
        self._stop_reason = self._stop_reason or str(reason) or "no reason was given"

    def _notify(self, event: str, *arguments: metrics.Line | Path) -> None:
        """Call the callbacks, have the ranks agree on what they ask for, and log the event's line if it has one."""
        faults: list[str] = []
        if self.callbacks:
            with self._slow(f"the callbacks' {event}"):
                own = callbacks.call(self.callbacks, event, self, *arguments)
                answers = self.world.from_all((self._stop_reason, own))
            reasons = [reason for reason, _ in answers if reason]
            faults = [fault for _, fault in answers if fault]
            if reasons and self.step < self.last_step:
                self.last_step = self.step
                if self.world.is_main:
                    with self._writing():
                        record_last_step(self.run, self.step, reasons[0])
        if arguments and isinstance(arguments[0], dict):
            self._log(arguments[0])
        if faults:
            self.fail(f"plugins: {faults[0]}")

    def fail(self, fault: str, exit_code: int = FAILED) -> NoReturn:
        """Save the last completed step, and end the run for a fault outside the trainer. Every rank must call it."""
        self.callbacks = []
        error = AgreedError(f"{fault}\n{self._save_to_end()}; once that is mended, the same command resumes.")
        error.exit_code = exit_code
        raise error

    def _due(self, interval: float | str | None) -> bool:
        every = self.schedule.in_steps(interval)
        return self.step == self.last_step or (every > 0 and self.step % every == 0)

    def _save_is_overdue(self) -> bool:
        minutes = self.job.recipe.output.save_minutes
        return minutes is not None and bool(self.world.largest(time.monotonic() - self._saved_at >= 60 * minutes))

    def end_on_signal(self) -> NoReturn:
        """Save the last completed step, and end the run, once the ranks have agreed that one was signalled."""
        number = self.world.largest(self.watch.signal)
        raise StoppedError(number, f"{self._save_to_end()}; the same command resumes.")

    def _save_to_end(self) -> str:
        """Save the last completed step, and say where it is."""
        self.save()
        folder = checkpoints.folder(self.run, self.step)
        return f"Step {self.step} is saved in {folder}" if self.step else "No step was completed"

    def _refuse_step(self, step: int, cause: str) -> NoReturn:
        rows = ", ".join(self.source.origins(step))
        raise AgreedError(f"Step {step}: {cause}, so the step was not taken. Its rows are {rows}.\n{_AFTER_NON_FINITE}")

    def _log(self, line: metrics.Line) -> None:
        if self.world.is_main:
            with self._writing():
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
        self._publisher = Publisher(self.run, self.job.recipe)
        self._display = Display(self.schedule.steps, self.step, self.job.recipe.output.log_every)
        finished = False
        try:
            yield
            with self._writing():
                mark_finished(self.run)
            finished = True
        finally:
            self._display.close()
            self._trackers.finish(patient=finished)
            if finished:
                write_after_run(self.run)
            self._publisher.finish(finished)

    def _slow(self, doing: str) -> AbstractContextManager[None]:
        limit = max(SLOW_SECONDS, self.job.recipe.execution.timeout_seconds)
        return self.watch.expecting_progress(doing, limit if self.world.size > 1 else None)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError) as error:
            raise TrainerError(disk_message(error, self.run)) from error


_AFTER_NON_FINITE = (
    "The checkpoints so far are whole. Look at the data, or lower training.learning_rate, in a new output.dir."
)

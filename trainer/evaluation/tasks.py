"""Run public benchmarks through lm-evaluation-harness, on a model as the run loads it."""

import copy
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from trainer.console import nearest
from trainer.errors import UnfitError
from trainer.evaluation.contestants import Contestant
from trainer.evaluation.intervals import Totals, paired_interval
from trainer.inference.models import SIDES, Models, Side
from trainer.inference.result import Result
from trainer.inference.thinking import thinks
from trainer.run.evaluation import TASK_PREFIX, Evaluation

_SEED = 1234  # the harness's own, for the choice of few-shot examples


class Tasks:
    """Call `measure` for each side, and then `add_to`.

    The tasks and their data are loaded at once, so that a wrong name is found before any model is.
    """

    def __init__(
        self, names: Sequence[str], contestants: Mapping[Side, Contestant], rows: int | None, batch_size: int | None
    ) -> None:
        if rows == 0:
            raise UnfitError("--rows is 0, which leaves --tasks nothing to ask. Give it a number, or leave it out.")
        self._loaded, self._contestants, self._rows, self._batch_size = _load(names), contestants, rows, batch_size
        self._results: dict[Side, Any] = {}

    def measure(self, side: Side, models: Models) -> None:
        contestant = self._contestants[side]
        with models.use(contestant.side) as model:
            self._results[side] = self._ask(model, contestant.result, models.dtype)

    def _ask(self, model: Any, result: Result, dtype: torch.dtype) -> Any:
        from lm_eval.evaluator import evaluate
        from lm_eval.models.huggingface import HFLM

        harnessed = HFLM(
            model,
            backend="causal",
            tokenizer=copy.deepcopy(result.tokenizer),  # to which the harness gives a pad token
            batch_size=self._batch_size or ("auto" if model.device.type == "cuda" else 1),
            mixed_precision_dtype=None if dtype == torch.float32 else dtype,
            softmax_dtype=torch.float32,
        )
        for task in self._loaded["tasks"].values():
            task.set_fewshot_seed(_SEED)
            if task.get_config("num_fewshot") is None:
                task.set_config("num_fewshot", 0)
        torch.manual_seed(_SEED)
        return evaluate(harnessed, self._loaded, limit=self._rows, bootstrap_iters=0)

    def add_to(self, evaluation: Evaluation) -> None:
        """Add each task's and each group's metrics, with an interval for those that are means over questions."""
        if any(thinks(contestant.result) for contestant in self._contestants.values()):
            evaluation.notes.append("The tasks are answered without thoughts.")
        for name, metrics in self._results["tuned"]["results"].items():
            for key in metrics:
                metric, _, answer_filter = key.partition(",")
                values = [self._results[side]["results"][name][key] for side in SIDES]
                if not answer_filter or metric.endswith("_stderr") or not all(map(_is_number, values)):
                    continue
                own = f"{TASK_PREFIX}{name}/{metric if answer_filter == 'none' else key}"
                scores = [self._scores(side, name, metric, answer_filter) for side in SIDES]
                evaluation.base[own], evaluation.tuned[own] = map(float, values)
                evaluation.counts[own] = len(scores[0])
                if all(map(_is_mean, values, scores)):
                    base, tuned = (_totals(each) for each in scores)
                    evaluation.add_interval(own, paired_interval(base, tuned))

    def _scores(self, side: Side, name: str, metric: str, answer_filter: str) -> dict[tuple[str, int], Any]:
        """Return what the harness gave each question of a task, or of all the tasks in a group."""
        group = self._loaded["groups"].get(name)
        tasks = [task.task_name for task in group.get_all_tasks()] if group else [name]
        return {
            (task, sample["doc_id"]): sample[metric]
            for task in tasks
            for sample in self._results[side]["samples"][task]
            if sample["filter"] == answer_filter and metric in sample
        }


def _load(names: Sequence[str]) -> Any:
    try:
        from lm_eval.tasks import TaskManager
    except ImportError as error:
        raise UnfitError(
            "--tasks needs lm-evaluation-harness, which the image has. Install it with: pip install lm-eval"
        ) from error
    # Indexing the harness's own thousands of tasks takes seconds, and a file names none of them as a rule.
    manager = TaskManager(include_defaults=not all(Path(name).is_file() for name in names))
    for name in names:
        if name not in manager.all_tasks and not Path(name).is_file():
            guess = nearest(name, manager.all_tasks)
            advice = f'Did you mean "{guess}"?' if guess else "`lm-eval ls tasks` lists them."
            raise UnfitError(f'--tasks: "{name}" is neither a task of the harness nor a YAML file. {advice}')
    try:
        loaded = manager.load(list(names))
    except Exception as error:  # a task's file and its data set's loader may raise anything
        raise UnfitError(f"--tasks: {', '.join(names)} cannot be loaded ({type(error).__name__}: {error}).") from error
    for name, task in loaded["tasks"].items():
        runs_code = getattr(task, "UNSAFE_CODE", False)
        if runs_code or getattr(task, "MULTIMODAL", False):
            cause = "executes the code that the model writes" if runs_code else "needs more than text"
            raise UnfitError(f"--tasks: {name} {cause}. Run it with `lm-eval` on a merged export.")
    return loaded


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _is_mean(reported: float, scores: dict[tuple[str, int], Any]) -> bool:
    """Tell whether a metric is the mean of its questions' scores, unlike BLEU or a perplexity."""
    try:
        return math.isclose(fmean(map(float, scores.values())), reported, rel_tol=1e-6, abs_tol=1e-9)
    except (TypeError, ValueError):
        return False


def _totals(scores: dict[tuple[str, int], Any]) -> Totals:
    return {question: (float(score), 1.0) for question, score in scores.items()}

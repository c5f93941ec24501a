"""eval.json: what `trainer eval` last measured on the run's own held-out data, for the report and the model card."""

from pathlib import Path

from pydantic import BaseModel, ValidationError

from trainer.console import redact, warn
from trainer.errors import UnfitError
from trainer.run.manifest import Manifest
from trainer.storage import outputs
from trainer.storage.files import write_whole

NAME = "eval.json"
_LABELS = {
    "reward": "reward",
    "loss": "loss",
    "perplexity": "perplexity",
    "divergence": "divergence from the teacher",
    "reward_accuracy": "reward accuracy",
    "likelihood_accuracy": "chosen answer is likelier",
    "tool_call_parses": "tool call parses",
    "tool_name_correct": "right tool",
    "tool_arguments_correct": "right tool and arguments",
    "no_call_correct": "no call where none is wanted",
    "exact_match": "exact match",
    "last_number_match": "last number matches",
    "reply_tokens": "tokens in a reply",
    "cut_off": "reply cut off at the token limit",
}
# The other labels are shares.
_FORMS = {"reward": ".4f", "loss": ".4f", "divergence": ".4f", "perplexity": ",.3f", "reply_tokens": ",.1f"}


class Evaluation(BaseModel):
    run: str  # the manifest's id
    step: int | None = None  # of the weights
    data: list[str]
    examples: int
    base: dict[str, float]
    tuned: dict[str, float]
    counts: dict[str, int]  # what each figure is a mean over: tokens, pairs or replies
    notes: list[str] = []
    judged: str = "pairs"  # what a reward's accuracy is over

    def rows(self) -> list[tuple[str, str, str, str]]:
        """For a table: each figure's label, its base and tuned values, and its count."""
        rows = []
        for key in dict.fromkeys(
            [*(key for key in self.tuned if key.partition("/")[0] == "reward"), *_LABELS, *self.tuned]
        ):
            if key in self.tuned and key in self.base:
                of_tokens = key.partition("/")[0] in ("loss", "perplexity", "divergence")
                form = _FORMS.get(key, ".1%" if key in _LABELS else ".4f")
                is_accuracy = key in _LABELS and key.endswith("accuracy")
                unit = "tokens" if of_tokens else self.judged if is_accuracy else "replies"
                values = (format(side[key], form) for side in (self.base, self.tuned))
                rows.append((_LABELS.get(key, key), next(values), next(values), f"{self.counts[key]:,} {unit}"))
        return rows

    def write(self, run: Path) -> None:
        try:
            outputs.require_replaceable(run / NAME, "The run's figures", is_ours=is_evaluation_file)
            write_whole(run / NAME, redact(self.model_dump_json(indent=2)) + "\n")
        except UnfitError:
            warn(
                f"{run / NAME} is not an evaluation, and is left alone. Move it, or the report will lack these figures."
            )
        except OSError as error:
            warn(f"{run / NAME} cannot be written ({error.strerror}), so the report will lack these figures.")


def is_evaluation_file(path: Path) -> bool:
    try:
        Evaluation.model_validate_json(path.read_bytes())
    except ValidationError:
        return False
    return True


def read_evaluation(run: Path, manifest: Manifest) -> Evaluation | None:
    try:
        evaluation = Evaluation.model_validate_json((run / NAME).read_bytes())
    except FileNotFoundError:
        return None
    except ValidationError:
        warn(f"{run / NAME} is damaged, and left out. Remove it, and `trainer eval` writes it again.")
        return None
    return evaluation if evaluation.run == manifest.id else None  # or it is of an earlier run in this folder

"""A plug-in with an objective of its own, the hinge loss of SLiC-HF (Zhao and others, 2023), and a callback.

trainer train examples/hinge.yaml --smoke
"""

from trainer.plugins import (
    Callback,
    Metric,
    Objective,
    ObjectiveSettings,
    per_sequence,
    register_callback,
    register_objective,
)


class HingeSettings(ObjectiveSettings):
    margin: float = 1.0


@register_objective("hinge", settings=HingeSettings, example="pair")
class Hinge(Objective):
    """Raises the chosen answer's mean log-probability until it is_main the rejected one's by `margin`."""

    def __init__(self, settings):
        super().__init__(settings)
        self.metrics = {"hinge_loss": Metric("examples", weight=1.0), "accuracy": Metric("examples")}

    def sums(self, scorer, batch, device):
        log_probabilities, balancing = scorer(batch, device)  # [targets]
        lengths = per_sequence(log_probabilities.new_ones(len(log_probabilities)), batch)
        means = per_sequence(log_probabilities, batch) / lengths  # chosen, rejected, chosen, ...
        lead = means[0::2] - means[1::2]
        return {"hinge_loss": (self.settings.margin - lead).relu().sum(), "accuracy": (lead > 0).sum()}, balancing


@register_callback
class StopWhenSeparated(Callback):
    """Ends the run once every held-out pair is past the margin."""

    def on_evaluation(self, loop, line):
        if line["eval_loss"] == 0:
            loop.stop("every held-out pair is past the margin")

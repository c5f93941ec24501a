"""Record the rows of a step whose loss spikes, so that the report can name them without the data."""

from collections import deque

from trainer.engine.callbacks import Callback, LoopView
from trainer.run.metrics import Line, losses, read_metrics
from trainer.run.spikes import SPIKE_ROWS, is_spike

_WINDOW = 50  # steps


class Spikes(Callback):
    def on_start(self, loop: LoopView) -> None:
        self._recent = deque(losses(read_metrics(loop.run)).values(), maxlen=_WINDOW)

    def on_step(self, loop: LoopView, line: Line) -> None:
        if is_spike(line["loss"], list(self._recent)):
            line[SPIKE_ROWS] = loop.source.origins(loop.step)
        self._recent.append(line["loss"])

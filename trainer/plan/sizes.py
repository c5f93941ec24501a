"""A model's sizes, and the arithmetic that a step on it takes."""

from pydantic import BaseModel

FORMULA = (
    "(4, or 6 in a full fine-tune) × (active parameters × computed tokens + head parameters × target tokens) "
    "+ 12 × attention width × attended pairs of each layer; recomputation and adapters are not counted"
)
_LOCAL_WINDOW = 2048  # up to this, a layer's attention costs about the same for every token


class Sizes(BaseModel):
    parameters: int  # of the base model
    frozen: int
    trainable: int = 0
    largest_trained: int = 0
    quantizable: int = 0
    layers: int = 1
    largest_layer: int = 0
    hidden: int = 0
    vocabulary: int = 0
    active: int = 0  # parameters of the layers that one token passes through
    attention_width: int = 1  # heads × their size
    windows: list[int] = []  # of each layer that has attention; 0 where it sees all earlier tokens
    kept_bytes: float = 0  # for the backward pass, by the mean layer, for each token
    packs: bool = True  # whether examples may share a forward pass
    full_logits: bool = False

    @property
    def _per_parameter(self) -> int:
        return 6 if self.trainable > self.frozen else 4

    @property
    def crossover(self) -> float:
        """The context at which a token's attention costs as much as its matrices."""
        growing = sum(not 0 < window <= _LOCAL_WINDOW for window in self.windows)
        return max(1.0, self._per_parameter * self.active / (12 * self.attention_width * max(1, growing)))

    def operations(self, tokens: float, targets: float, pairs: float) -> float:
        """Floating-point operations, by `FORMULA`. `pairs` are those of a query and a key under full attention."""
        attended = sum(min(pairs, window * tokens) if window else pairs for window in self.windows)
        matrices = self.active * tokens + self.hidden * self.vocabulary * targets
        return self._per_parameter * matrices + 12 * self.attention_width * attended

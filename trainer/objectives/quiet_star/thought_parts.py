"""What Quiet-STaR adds to a model: the two markers and the mixing head, and how they are stored."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from trainer.errors import UnfitError
from trainer.model.loading.source import ModelSource
from trainer.recipe.schema import QuietStar

FILE = "quiet_star.safetensors"
MARKER_SCALE = 100  # so that Adam moves the markers this much faster than other weights
# The names in the authors' checkpoints, which FILE uses too.
_STORED = {"markers.start": "start_embedding", "markers.end": "end_embedding", "mixer.layers": "talk_head.0"}
_MARKER_TOKENS = ("<|startthought|>", "<|endthought|>")


class Markers(nn.Module):
    def __init__(self, settings: QuietStar, initial: Tensor) -> None:
        super().__init__()
        self.start = nn.Parameter(initial / MARKER_SCALE) if settings.use_start_thought_token else None
        self.end = nn.Parameter(initial / MARKER_SCALE) if settings.use_end_thought_token else None

    def forward(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """Return the slots before and after a thought: [1, hidden] each, or [0, hidden] for a marker that is off."""
        start, end = (
            like.new_empty(0, like.shape[-1]) if marker is None else (MARKER_SCALE * marker).to(like.dtype)
            for marker in (self.start, self.end)
        )
        return start, end


class Mixer(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        last = nn.Linear(size, 1, bias=False)
        nn.init.zeros_(last.weight)
        self.layers = nn.Sequential(nn.Linear(2 * size, size), nn.ReLU(), nn.Linear(size, size), nn.ReLU(), last)

    def forward(self, plain: Tensor, thought: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mixed states, and the weight of the thought in each."""
        plain, thought = plain.float(), thought.float()
        weight = self.layers(torch.cat([plain, thought], dim=-1)).float()
        return plain + weight * (thought - plain), weight.squeeze(-1)


@dataclass(frozen=True)
class Vocabulary:
    """What thinking needs of a tokenizer."""

    dashes: Sequence[int] = (0,)  # "---", at whose embedding the markers start
    unspoken: Sequence[int] = ()  # rows of the head that are no text

    @classmethod
    def of(cls, tokenizer: Any, model: Any) -> "Vocabulary":
        """Read it from a tokenizer. The authors' two markers are no text, nor are rows past the tokenizer's end."""
        added, rows = tokenizer.get_added_vocab(), model.config.get_text_config().vocab_size
        markers = [added[token] for token in _MARKER_TOKENS if added.get(token, rows) < rows]
        return cls(tokenizer.encode("---", add_special_tokens=False), [*markers, *range(len(tokenizer), rows)])


@torch.no_grad()
def mean_embedding(model: Any, ids: Sequence[int]) -> Tensor:
    """Return the mean of these tokens' embeddings, [1, hidden]."""
    embed = model.get_input_embeddings()
    return embed(torch.tensor(ids, device=embed.weight.device)).float().mean(0, keepdim=True)


def stored_name(name: str) -> str:
    return next(stored + name.removeprefix(own) for own, stored in _STORED.items() if name.startswith(own))


def read_parts(source: ModelSource) -> dict[str, Tensor]:
    """Read a model's markers and mixing head, if any: from FILE, or from among its weights as the authors' are."""
    if FILE in (source.listing or []) and not (source.folder / FILE).is_file():
        source.fetch([FILE])
    if (source.folder / FILE).is_file():
        return read_file(source.folder / FILE)
    names = source.weight_files()
    for index in source.folder.glob("*.index.json"):
        files = json.loads(index.read_bytes()).get("weight_map", {})
        if set(files.values()) == set(names):
            names = sorted({file for key, file in files.items() if is_part(key)})
    return {key: tensor for name in names for key, tensor in read_file(source.folder / name).items()}


def is_part(key: str) -> bool:
    return key.startswith(("talk_head.", "start_embedding", "end_embedding"))


def read_file(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                return {key: file.get_tensor(key) for key in filter(is_part, file.keys())}
        with path.open("rb") as pickled:
            is_zip = pickled.read(2) == b"PK"
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
        return {key: tensor for key, tensor in tensors.items() if is_part(key)}
    except (OSError, SafetensorError, RuntimeError) as error:
        raise UnfitError(f"{path} cannot be read ({error}). Restore it.") from error


@torch.no_grad()
def restore(module: nn.Module, tensors: dict[str, Tensor], origin: object) -> None:
    expected = {stored_name(name): parameter for name, parameter in module.named_parameters()}
    # The second row of the authors' markers is a deviation, with which they are not sampled here.
    tensors = {key: tensor if key.startswith("talk_head.") else tensor[:1] for key, tensor in tensors.items()}
    odd = [key for key, parameter in expected.items() if key not in tensors or tensors[key].shape != parameter.shape]
    odd += [key for key in tensors if key.startswith("talk_head.") and key not in expected]
    if odd:
        raise UnfitError(
            f"{origin} has no {odd[0]} that fits Quiet-STaR's markers and its mixing head of three layers.\n"
            "Restore the file; or, if it was trained without a marker, switch that off under objective."
        )
    for key, parameter in expected.items():
        parameter.copy_(tensors[key])

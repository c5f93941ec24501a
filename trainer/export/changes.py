"""What training did to each of the base's stored tensors: an adapter's update, or a new value."""

import json
import re
from collections import defaultdict
from typing import Any, Protocol

import torch
from torch import Tensor

from trainer.errors import UnfitError
from trainer.export.stored import Place, Stored
from trainer.inference.result import Result

_ROWS = ".token_adapter.trainable_tokens_delta"
_LORA = re.compile(r"(.*)\.(lora_A|lora_B|lora_magnitude_vector)(?:\.weight)?")


class Changes(Protocol):
    parameters: set[str]

    def applied(self, place: Place, stored: Tensor, dtype: torch.dtype) -> Tensor: ...


class AdapterChanges:
    def __init__(self, result: Result, skeleton: Any, base: Stored) -> None:
        path = result.final / "adapter_config.json"
        try:
            config = json.loads(path.read_bytes())
            self._alpha, self._rank_power = config["lora_alpha"], 0.5 if config.get("use_rslora") else 1
            self._scale = self._alpha / config["r"] ** self._rank_power  # of routed experts
            self._alphas = config.get("alpha_pattern") or {}  # which a run writes with modules' whole names
            self._transposed = config["fan_in_fan_out"]
        except (OSError, ValueError, KeyError) as error:
            raise result.damaged(path, error) from error
        shapes = {name: tensor.shape for name, tensor in skeleton.state_dict().items()}
        unsaved_buffers = dict(skeleton.named_buffers()).keys() - shapes.keys()
        self.whole: dict[str, Tensor] = {}
        self._rows: dict[str, Tensor] = {}  # of the added tokens, in the order of their ids
        self._token_ids = sorted(result.base.added_tokens.values())
        self._factors: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in result.adapter_tensors().items():
            name = key.removeprefix("base_model.model.")
            found = _LORA.fullmatch(name)
            if found:
                # PEFT nests one wrapper for each of the experts' two fused weights.
                module, is_inner = found[1].removesuffix(".base_layer"), found[1].endswith(".base_layer")
                inner = "up_proj" if f"{module}.up_proj" in shapes else "gate_up_proj"
                weight = "weight" if f"{module}.weight" in shapes else inner if is_inner else "down_proj"
                self._factors[f"{module}.{weight}"][found[2]] = tensor.float()
            elif name.endswith(_ROWS):
                own = name.removesuffix(_ROWS) + ".weight"
                tied = [target for target, source in skeleton.all_tied_weights_keys.items() if source == own]
                self._rows |= dict.fromkeys([own, *tied], tensor)
            elif name not in unsaved_buffers:
                self.whole[name] = tensor
        self.parameters = {*self.whole, *self._factors, *self._rows}
        self._shapes = shapes
        self._inputs_first = {name for name, part in skeleton.named_modules() if getattr(part, "is_transposed", False)}
        needed = {"lora_A", "lora_B"}
        if config.get("use_dora"):
            needed.add("lora_magnitude_vector")
        odd = sorted(self.parameters - shapes.keys())
        odd += [name for name, factors in self._factors.items() if factors.keys() != needed]
        if odd:
            raise result.damaged(result.final / "adapter_model.safetensors", f"its {odd[0]} does not fit the base")
        for key, place in base.places.items():
            if place.converted and place.parameter in self.parameters:
                raise UnfitError(
                    f"transformers rearranges {key} as it loads it, so the adapter cannot be merged shard by shard.\n"
                    "Load the adapter with PEFT, as its model card shows, and call merge_and_unload()."
                )

    def applied(self, place: Place, stored: Tensor, dtype: torch.dtype) -> Tensor:
        if place.parameter in self.whole:
            value = self.whole[place.parameter]
            return (value if place.expert is None else place.rows(value[place.expert])).to(dtype, copy=True)
        if place.parameter in self._rows:
            value = stored.to(dtype, copy=True)
            value[self._token_ids] = self._rows[place.parameter].to(dtype)
            return value
        factors, shape = self._factors[place.parameter], self._shapes[place.parameter]
        if len(shape) == 2:
            alpha = self._alphas.get(place.parameter.removesuffix(".weight"), self._alpha)
            return self._linear(stored.float(), factors, alpha / len(factors["lora_A"]) ** self._rank_power).to(dtype)
        first = factors["lora_A"].unflatten(0, (shape[0], -1))  # [experts, rank, in]
        second = factors["lora_B"].unflatten(1, (-1, shape[0]))  # [out, rank, experts]

        def merged(matrix: Tensor, expert: int) -> Tensor:
            if place.parameter.rpartition(".")[0] in self._inputs_first:
                return torch.addmm(matrix.float(), first[expert].T, second[..., expert].T, alpha=self._scale)
            return torch.addmm(matrix.float(), place.rows(second[..., expert]), first[expert], alpha=self._scale)

        if place.expert is not None:
            return merged(stored, place.expert).to(dtype)
        fused = torch.empty_like(stored, dtype=dtype)
        for expert, matrix in enumerate(stored):  # never all of them in fp32
            fused[expert] = merged(matrix, expert)
        return fused

    def _linear(self, weight: Tensor, factors: dict[str, Tensor], scale: float) -> Tensor:
        weight = weight.T if self._transposed else weight  # [out, in]
        weight = torch.addmm(weight, factors["lora_B"], factors["lora_A"], alpha=scale)
        if "lora_magnitude_vector" in factors:
            weight *= (factors["lora_magnitude_vector"] / torch.linalg.norm(weight, dim=1))[:, None]
        return weight.T if self._transposed else weight


class FullChanges:
    """A full fine-tune's own files, which may keep apart the experts that the base has fused, or the reverse."""

    def __init__(self, result: Result, skeleton: Any) -> None:
        self._final = Stored(result.saved, skeleton)
        self._keys: dict[str, dict[Place, str]] = defaultdict(dict)
        for key, place in self._final.places.items():
            self._keys[place.parameter][place] = key
        for target, source in skeleton.all_tied_weights_keys.items():  # saved once, and the base may have both
            if target not in self._keys and source in self._keys:
                self._keys[target] = {Place(target): self._keys[source][Place(source)]}
        self.parameters = set(self._keys)

    def applied(self, place: Place, stored: Tensor, dtype: torch.dtype) -> Tensor:
        keys = self._keys[place.parameter]
        if place in keys:
            return self._final.read(keys[place]).to(dtype, copy=True)
        if place.converted or any(other.converted for other in keys):
            raise UnfitError(
                f"The base and the run store {place.parameter} differently. Use the run's final/ as it is."
            )
        if place.expert is not None:
            return place.rows(self._final.read(keys[Place(place.parameter)])[place.expert]).to(dtype, copy=True)
        fused = torch.full_like(stored, torch.nan, dtype=dtype)
        for piece, key in keys.items():
            piece.rows(fused[piece.expert]).copy_(self._final.read(key))
        return fused

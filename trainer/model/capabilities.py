"""What a model can do, in one record. Every other module asks this, and none looks at a model's type."""

import json
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from trainer.families import family_of
from trainer.model.miniature.shrink import rope_threshold
from trainer.storage import files


@dataclass(frozen=True)
class Capabilities:
    obstacle: str | None = None  # why it trains one example at a time, through its own forward pass
    recurrent: bool = False  # some layers carry state along the sequence
    attention_modifiers: tuple[str, ...] = ()  # of "chunks", "sinks" and "softcap"
    rope_threshold: int | None = None  # past this length, rotary frequencies depend on the longest sequence
    logit_scale: float = 1.0
    logit_softcap: float | None = None
    balances_routers: bool = False  # transformers has a balancing loss for it
    fp32_routers: tuple[str, ...] = ()  # their classes. In bf16 they would choose other experts than at inference
    built_in: bool = field(default=False, compare=False)  # of a family that every objective is tested on

    @property
    def runs_on_forests(self) -> bool:
        """Whether it goes through forest attention, our routed experts and the fused head."""
        return self.obstacle is None

    def why_unpacked(self, longest: int) -> str | None:
        """Say why sequences of up to `longest` tokens must each have a forward pass of their own, if they must."""
        if self.obstacle is None and self.rope_threshold is not None and longest > self.rope_threshold:
            return (
                f"past {self.rope_threshold:,} tokens its rotary frequencies depend on the longest sequence in a "
                f"forward pass, and the data has one of {longest:,}"
            )
        return self.obstacle

    @property
    def why_no_branches(self) -> str | None:
        """Say why a branch cannot start at every position, or padding lie inside a prompt, if that is so."""
        if self.recurrent:
            return "has layers that carry state along the sequence, which cannot branch"
        if self.obstacle is not None:
            return f"is not proven to keep branches apart ({self.obstacle})"
        if self.rope_threshold is not None or self.attention_modifiers:
            return "has settings (rotary scaling by length, soft caps, sinks or chunks) that branches do not follow"
        return None if self.built_in else "is not among the families whose branches are proven to stay apart"


_PROBED: dict[str, Capabilities] = {}
_NOT_ARCHITECTURE = {"_name_or_path", "dtype", "quantization_config", "transformers_version", "use_cache"}


def capabilities_of(config: Any) -> Capabilities:
    """Return what the tests show for a built-in family, and otherwise what the probe finds, which is cached."""
    family, text = family_of(config.model_type), config.get_text_config()
    unusual = any(getattr(text, key, None) for key in ("attn_logit_softcapping", "use_bidirectional_attention"))
    if family is None or unusual or not getattr(text, "is_causal", True):
        found = _probed(config)
    else:
        found = Capabilities(
            built_in=True,
            recurrent="linear_attention" in (getattr(text, "layer_types", None) or ()),
            # Gemma 3's multimodal class ignores this setting of its text config, and the other families have none.
            logit_softcap=getattr(config, "final_logit_softcapping", None),
            balances_routers=bool(family.experts and getattr(text, "router_aux_loss_coef", 0)),
            fp32_routers=(family.fp32_router,) if family.fp32_router else (),
        )
    return replace(found, rope_threshold=rope_threshold(config))


def _probed(config: Any) -> Capabilities:
    from trainer.model.loading.load import has_own_code
    from trainer.model.probe import FAILED, probe

    key = files.value_digest([type(config).__module__, repr(_architecture(config.to_dict())), _code()])
    if key not in _PROBED:
        path = files.cache_folder() / "capabilities" / f"{key}.json"
        try:
            _PROBED[key] = TypeAdapter(Capabilities).validate_json(path.read_bytes())
        except (OSError, ValueError):  # never probed, or the file is damaged
            _PROBED[key] = probe(config)
            # An exception may not recur, and a model's own code may change under the same config.
            if not str(_PROBED[key].obstacle).startswith(FAILED) and not has_own_code(config):
                path.parent.mkdir(parents=True, exist_ok=True)
                files.write_whole(path, json.dumps(asdict(_PROBED[key])))
    return _PROBED[key]


def _architecture(values: Any) -> Any:
    if not isinstance(values, dict):
        return values
    return sorted((str(key), _architecture(value)) for key, value in values.items() if key not in _NOT_ARCHITECTURE)


@cache
def _code() -> list[str]:
    """Identify the code whose behaviour the probe observes."""
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return [version("transformers"), version("torch"), *map(files.file_digest, sources)]

"""Find out what a model can do: from the table for a built-in family, and otherwise by the probe."""

import json
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from trainer.families import family_of
from trainer.model.capability_record import Capabilities
from trainer.model.miniature.shrink import rope_threshold
from trainer.storage import files

_PROBED: dict[str, Capabilities] = {}
_NOT_ARCHITECTURE = {"_name_or_path", "dtype", "quantization_config", "transformers_version", "use_cache"}


def capabilities_of(config: Any, images: bool = False) -> Capabilities:
    """Return what the tests show for a built-in family, and otherwise what the probe finds, which is cached.

    With `images`, it is what holds for sequences that have some. That is probed for every model.
    """
    if images:
        from trainer.model.vision.probe import probe_images

        found = capabilities_of(config)
        if found.runs_on_forests:
            found = _probed(config, "images", partial(probe_images, of_text=found))
        return replace(found, takes_images=True)
    family, text = family_of(config.model_type), config.get_text_config()
    unusual = any(getattr(text, key, None) for key in ("attn_logit_softcapping", "use_bidirectional_attention"))
    if family is None or unusual or not getattr(text, "is_causal", True):
        from trainer.model.probe import probe

        found = _probed(config, "text", probe)
    else:
        found = Capabilities(
            built_in=True,
            caches_prefixes=True,
            takes_lean_forms=True,
            recurrent="linear_attention" in (getattr(text, "layer_types", None) or ()),
            # Gemma 3's multimodal class ignores this setting of its text config, and the other families have none.
            logit_softcap=getattr(config, "final_logit_softcapping", None),
            balances_routers=bool(family.has_experts and getattr(text, "router_aux_loss_coef", 0)),
            fp32_routers=(family.fp32_router,) if family.fp32_router else (),
        )
    return replace(found, rope_threshold=rope_threshold(config))


def _probed(config: Any, kind: str, probe: Callable[[Any], Capabilities]) -> Capabilities:
    from trainer.model.loading.classes import has_own_code

    key = files.value_digest([kind, type(config).__module__, repr(_architecture(config.to_dict())), _code()])
    if key not in _PROBED:
        path = files.cache_folder() / "capabilities" / f"{key}.json"
        try:
            _PROBED[key] = TypeAdapter(Capabilities).validate_json(path.read_bytes())
        except (OSError, ValueError):  # never probed, or the file is damaged
            _PROBED[key] = probe(config)
            # An exception may not recur, and a model's own code may change under the same config.
            if not _PROBED[key].probe_failed and not has_own_code(config):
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

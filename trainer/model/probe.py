"""Find out what a model can do: compare a forest with plain transformers, on a miniature of the model's own config.

The miniature has large weights and low thresholds, since at a usual initialisation a dropped soft cap or window would
pass. Every token's log-probability and every gradient must agree.
"""

import copy
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer.batching.prefixes import pack_with_prefixes
from trainer.data.examples import Tokens
from trainer.model.activations.lean import put_lean_forms
from trainer.model.attention.forest import NAME, UnsupportedError
from trainer.model.attention.kernels import Options
from trainer.model.attention.modified import Modified, tiled
from trainer.model.capability_record import Capabilities
from trainer.model.loading.classes import auto_class, has_own_code
from trainer.model.miniature.build import miniature_config
from trainer.model.prefix_batches import batches_with_cache
from trainer.model.recurrent.seam import carry_state_along_forests
from trainer.model.scorer import Batch, Scorer
from trainer.model.structure import decoder_of, routers

CPU = torch.device("cpu")
VOCABULARY = 128
_TOLERANCE = 2e-3  # of a log-probability. Rounding gives 1e-4 at most, and the least of the known faults 0.3


def probe(config: Any) -> Capabilities:
    return explained(lambda: _compare(config, miniature(config)))


def explained(trial: Callable[[], Capabilities]) -> Capabilities:
    """Return what a trial finds, or else the obstacle that it has met."""
    with _isolated():
        try:
            return trial()
        except UnsupportedError as error:
            return Capabilities(obstacle=str(error))
        except Exception as error:  # the model's own code may raise anything on inputs that it does not expect
            cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:120]}"
            return Capabilities(obstacle=f"the trial on a miniature of it failed ({cause})", probe_failed=True)


@contextmanager
def _isolated() -> Iterator[None]:
    """Neither depend on the caller's state nor change it, and keep warnings about the miniature from the user."""
    logger = logging.getLogger("transformers")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            torch.random.fork_rng(devices=[]),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
            CPU,
        ):
            torch.default_generator.manual_seed(0)
            yield
    finally:
        logger.setLevel(level)


def enliven(model: Any) -> Any:
    """Give a miniature weights with which every part of it matters to the result."""
    for name, parameter in model.named_parameters():
        if parameter.dim() > 1:
            parameter.data.normal_(std=0.4 if "conv" in name else 0.12)
        elif name.endswith("A_log"):  # a state is to outlast many tokens
            parameter.data.normal_(-3, 0.5)
        else:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def miniature(config: Any) -> Any:
    small = miniature_config(config, VOCABULARY)
    for key in ("image_token_id", "video_token_id", "audio_token_id"):  # which the probe's text must not hold
        if hasattr(small, key):
            setattr(small, key, VOCABULARY)
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.float32}
    return enliven(auto_class(small).from_config(small, trust_remote_code=has_own_code(config), **options)).eval()


def _sequences() -> list[Tokens]:
    """Return two trees, with branches inside a segment, off a branch and at a leaf, past every shrunken threshold."""
    trunk, first, second, other = np.split(np.random.default_rng(0).integers(3, VOCABULARY, 70), [36, 50, 59])
    branch = np.concatenate([trunk[:17], first])
    rows = [trunk, branch, np.concatenate([branch[:19], second]), other]
    return [Tokens(ids, np.arange(len(ids)) > 2) for ids in rows]


class Oracle:
    """Holds plain transformers' log-probabilities, and the gradients of their product with `upstream`."""

    def __init__(self, model: Any, expected: Tensor) -> None:
        self._model, self._expected, self.upstream = model, expected.detach(), torch.randn_like(expected)
        self._parameters = {name: value for name, value in model.named_parameters() if value.requires_grad}
        self._gradients = torch.autograd.grad(
            expected, list(self._parameters.values()), self.upstream, materialize_grads=True
        )

    def require_same(self, got: Tensor) -> None:
        """Compare log-probabilities, and the gradients that their backward passes have left in the model."""
        worst = float((got.detach() - self._expected).abs().max())
        if not worst < _TOLERANCE:
            raise UnsupportedError(f"on a miniature of it, a forest changes a log-probability by {worst:.2g}")
        floor = 1e-3 * max(float(gradient.norm()) for gradient in self._gradients)
        for (name, parameter), theirs in zip(self._parameters.items(), self._gradients, strict=True):
            difference = theirs if parameter.grad is None else parameter.grad - theirs
            share = float(difference.norm() / (theirs.norm() + floor))
            if not share < 5 * _TOLERANCE:
                raise UnsupportedError(f"on a miniature of it, a forest changes the gradient of {name} by {share:.0%}")
        self._model.zero_grad()


def follows_a_prefix_cache(scorer: Scorer, sequences: list[Tokens], oracle: Oracle) -> bool:
    """Run each sequence in a micro-batch of its own, with their nested prefixes from the cache."""
    packs = pack_with_prefixes([[tokens] for tokens in sequences], budget=1, cache_tokens=1000, fork_tokens=0)
    filling, reading, _ = batches_with_cache(*packs)
    try:
        with torch.no_grad():
            for batch in filling:
                scorer.run_prefixes(batch, CPU)
        scores = {id(batch.given[0]): scorer(batch, CPU)[0] for batch in reading}
        got = torch.cat([scores[id(tokens)] for tokens in sequences])
        (got @ oracle.upstream).backward()
        for batch in reversed(filling):
            scorer.run_prefixes(batch, CPU).backward()
        oracle.require_same(got)
    except Exception:  # as in `explained`; the model then shares within a micro-batch alone
        scorer.model.zero_grad()
        return False
    return True


def _takes_lean_forms(scorer: Scorer, batch: Batch, oracle: Oracle) -> bool:
    """A model does not, if it changes a norm's output in place. This leaves the forms in the model."""
    try:
        put_lean_forms(scorer.model)
        _require_same_on_a_forest(scorer, batch, oracle)
    except Exception:  # as in `explained`
        return False
    return True


def _require_same_on_a_forest(scorer: Scorer, batch: Batch, oracle: Oracle) -> None:
    got = scorer(batch, CPU)[0][batch.target_sequence.argsort(kind="stable")]
    (got @ oracle.upstream).backward()
    oracle.require_same(got)


def _compare(config: Any, model: Any) -> Capabilities:
    sequences, decoder = _sequences(), decoder_of(model)
    routed = bool(getattr(decoder.config, "router_aux_loss_coef", 0))
    finals: list[Tensor] = []
    hook = decoder.register_forward_hook(lambda _, __, output: finals.append(output[0]))
    options = {"use_cache": False} | ({"output_router_logits": True} if routed else {})
    outputs = [model(input_ids=torch.tensor(tokens.ids)[None], **options) for tokens in sequences]
    hook.remove()
    if len(finals) != len(outputs):
        raise UnsupportedError("its forward pass does not go through its decoder")
    expected = torch.cat(
        [
            -nn.functional.cross_entropy(output.logits[0, 2:-1], torch.tensor(tokens.ids[3:]), reduction="none")
            for output, tokens in zip(outputs, sequences, strict=True)
        ]
    )
    head = head_of(config, model, finals[0], outputs[0].logits)
    found = Capabilities(
        recurrent=carry_state_along_forests(decoder),
        balances_routers=routed and isinstance(getattr(outputs[0], "aux_loss", None), Tensor),
        fp32_routers=_fp32_routers(model),
    )

    scorer = Scorer(model, replace(found, **head(model.config)))
    if decoder.config._attn_implementation != NAME:
        raise UnsupportedError("its attention does not go through transformers' AttentionInterface")
    modifiers = {"chunks"} if getattr(decoder.config, "attention_chunk_size", None) else set()

    def noting(query: Tensor, key: Tensor, value: Tensor, segments: Any, options: Options) -> Tensor:
        assert isinstance(options, Modified)
        modifiers.update(name for name in ("softcap", "sinks") if getattr(options, name) is not None)
        return tiled(query, key, value, segments, options)

    scorer.modified_kernel = noting
    scorer.balancing_weight = 0.0
    batch = Batch(sequences, packed=True, share=True)
    oracle = Oracle(model, expected)
    _require_same_on_a_forest(scorer, batch, oracle)
    found = replace(found, caches_prefixes=follows_a_prefix_cache(scorer, sequences, oracle))
    if found.balances_routers:
        scorer.balancing_weight, scorer.training = 1.0, True
        weights = [tokens.targets for tokens in sequences]
        theirs = np.average([float(output.aux_loss) for output in outputs], weights=weights)
        with torch.no_grad():
            if not abs(float(scorer(batch, CPU)[1]) - theirs) < _TOLERANCE * theirs:
                raise UnsupportedError("it has a balancing loss of its own kind")
    if bool(getattr(decoder.config, "attention_dropout", 0)) and modifiers - {"chunks"}:
        raise UnsupportedError("its attention has dropout as well as a soft cap or sinks")
    scorer.balancing_weight = 0.0
    found = replace(found, takes_lean_forms=_takes_lean_forms(scorer, batch, oracle))
    return replace(found, attention_modifiers=tuple(sorted(modifiers)), **head(config))


def head_of(config: Any, model: Any, final: Tensor, logits: Tensor) -> Any:
    """Find which settings the head applies, and return the function that reads them from a config.

    One key has different meanings in different models, so each reading is tried.
    """
    scales = [(None, 1), ("logit_scale", 1), ("logits_scaling", -1), ("logits_scaling", 1)]
    layer = model.get_output_embeddings()
    for (key, power), capped in product(scales, (True, False)):

        def read(config: Any, key: str | None = key, power: int = power, capped: bool = capped) -> dict[str, Any]:
            text = config.get_text_config()
            return {
                "logit_scale": float(getattr(text, key or "", None) or 1) ** power,
                "logit_softcap": getattr(text, "final_logit_softcapping", None) if capped else None,
            }

        scale, softcap = read(model.config).values()
        ours = nn.functional.linear(final * scale, layer.weight, layer.bias)
        ours = softcap * torch.tanh(ours / softcap) if softcap else ours
        if ours.shape == logits.shape and (ours - logits).norm() < 1e-5 * logits.norm():
            return read
    raise UnsupportedError("it does more to its logits than scale and cap them")


def _fp32_routers(model: Any) -> tuple[str, ...]:
    """Return the classes of the routers that cast both their input and their weight to fp32."""
    found = set()
    for router in routers(model).values():
        try:
            states = torch.ones(2, router.weight.shape[-1], dtype=torch.bfloat16)
            results = [copy.deepcopy(router).to(dtype)(states) for dtype in (torch.float32, torch.bfloat16)]
        except (RuntimeError, TypeError):  # it multiplies them as they come, or takes more than the states
            continue
        if all(result[0].dtype == torch.float32 for result in results):
            found.add(type(router).__name__)
    return tuple(sorted(found))

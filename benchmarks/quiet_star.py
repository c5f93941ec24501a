"""Quiet-STaR's forward and backward pass: its memory by length, and its time against loops over positions.

It uses one thread, a small model with random weights, and CPU time, so the machine need not be idle. Linux only.
"""

import argparse
import ctypes
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

from benchmarks.common import hardware
from trainer.data.examples import Tokens
from trainer.evaluation.held_out import find_held_out
from trainer.inference.models import Models
from trainer.inference.result import Result
from trainer.inference.thinking import Thinking
from trainer.model import adapters
from trainer.model.capabilities import capabilities_of
from trainer.model.scorer import Batch, Scorer
from trainer.objectives.quiet_star.objective import POLICY_TEMPERATURE, QuietStar, advantages_of
from trainer.objectives.quiet_star.thought_parts import Vocabulary
from trainer.objectives.quiet_star.thought_sampling import folded, pass_keys, prefix_keys
from trainer.objectives.quiet_star.thoughts import Thinker
from trainer.recipe.load import load_recipe

SHAPE = {
    "hidden_size": 256,
    "intermediate_size": 896,
    "num_hidden_layers": 8,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "vocab_size": 8192,
}
SEED = (42, 1)
_M_MMAP_THRESHOLD = -3


def build(overrides: list[str]) -> tuple[Any, QuietStar]:
    recipe = load_recipe("quiet-star", overrides)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("mistral", **SHAPE))
    adapters.adapt(model, recipe.adapter, seed=0)
    objective = QuietStar(recipe.objective)
    objective.thinker = Thinker(recipe.objective, model, Vocabulary())
    torch.nn.init.normal_(objective.thinker.mixer.layers[-1].weight, std=0.1)  # or no thought would have an advantage
    return model, objective


def text(length: int) -> Tokens:
    return Tokens(np.random.default_rng(0).integers(SHAPE["vocab_size"], size=length), np.arange(length) > 0)


def parallel(model: Any, objective: QuietStar, sequence: Tokens) -> float:
    sums, _ = objective.sums(
        Scorer(model, capabilities_of(model.config)), Batch([sequence], True, True, [True], SEED), torch.device("cpu")
    )
    counts = objective.counts([(sequence,)])
    loss = sum(sums[name] * figure.weight / counts[figure.per] for name, figure in objective.metrics.items())
    loss.backward()
    return loss.item()


def loop(model: Any, objective: QuietStar, sequence: Tokens, cached: bool) -> float:
    """The same loss, position by position. With `cached`, the text before a position is not computed again."""
    model.set_attn_implementation("sdpa")
    settings, thinker, counts = objective.settings, objective.thinker, objective.counts([(sequence,)])
    ids, embed, passes = torch.tensor(sequence.ids), model.get_input_embeddings(), settings.n_passes
    keys, whole = pass_keys(prefix_keys(sequence.ids), SEED, passes), DynamicCache()
    plain = model.model(input_ids=ids[None], cache=whole, use_cache=True).last_hidden_state[0]
    base = F.cross_entropy(model.lm_head(plain[:-1]), ids[1:], reduction="none")
    # Each position's backward pass stops at these, so that its activations are freed at once.
    shared = [plain, *(tensor for layer in whole.layers for tensor in (layer.keys, layer.values) if cached)]
    leaves = [tensor.detach().requires_grad_() for tensor in shared]

    def after(position: int, slots: list[Tensor]) -> Tensor:
        own, cache = torch.cat([part.expand(passes, -1, -1) for part in slots], dim=1), DynamicCache()
        for layer, pair in enumerate(zip(leaves[1::2], leaves[2::2], strict=True)):
            cache.update(*(tensor[:, :, : position + 1].expand(passes, -1, -1, -1) for tensor in pair), layer)
        row = own if cached else torch.cat([embed(ids[: position + 1]).expand(passes, -1, -1), own], dim=1)
        return model.model(inputs_embeds=row, cache=cache, use_cache=True).last_hidden_state[:, -own.shape[1] :]

    total = 0.0
    for i in range(len(ids) - 1):
        (start, end), targets = thinker.markers(plain), ids[i + 1 : i + 1 + settings.n_ahead_talk]
        thought = ids.new_empty(passes, 0)
        with torch.no_grad():
            for index in range(settings.sampled_tokens):
                last = after(i, [start, embed(thought)])[:, -1]
                drawn = thinker.sampler(last, folded(keys[i], index), model.lm_head, None)
                thought = torch.cat([thought, drawn[:, None]], dim=1)
        states = after(i, [start, embed(thought), end, embed(targets[:-1])])
        ahead = states[:, -len(targets) :]
        mixed, _ = thinker.mixer(leaves[0][i : i + len(targets)].expand_as(ahead), ahead)
        losses = F.cross_entropy(model.lm_head(mixed).mT, targets.expand(passes, -1), reduction="none")
        loss = losses.mean(0).sum() / 2 / counts["predictions"]
        if len(targets) == settings.n_ahead_talk:
            advantage = advantages_of((base[i : i + len(targets)] - losses).sum(1).detach()[None]).relu()
            logits = model.lm_head(states[:, : thought.shape[1]]) / POLICY_TEMPERATURE
            surprise = F.cross_entropy(logits.mT, thought, reduction="none").mean(1)
            loss = loss + settings.beta * (advantage * surprise).mean() / counts["horizons"]
        loss.backward()
        total += loss.item()
    reached = [(tensor, leaf.grad) for tensor, leaf in zip(shared, leaves, strict=True) if tensor.requires_grad]
    (base.mean() / 2 + sum((tensor * gradient).sum() for tensor, gradient in reached)).backward()
    return total + base.mean().item() / 2


def timed(work: Callable[[], float]) -> tuple[float, float]:
    began = time.process_time()
    return work(), time.process_time() - began


def peak_mib(work: Callable[[], float]) -> float:
    """By how much the resident memory grows at the most."""

    def status(name: str) -> float:
        return int(Path("/proc/self/status").read_text().partition(f"{name}:")[2].split()[0]) / 1024

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # starts the peak afresh
    before = status("VmRSS")
    work()
    return status("VmHWM") - before


def held_out_losses(run: Path, data: str) -> None:
    """A finished run's loss with thoughts and without, and how far their difference varies between examples."""
    result = Result(run)
    split = find_held_out(result, data).split
    sequences = [sequence for position in range(len(split)) for sequence in split[position]]
    with Models(result).use("tuned") as model:
        thinking, scorer = Thinking(result, model), Scorer(model, capabilities_of(model.config))
        thought = -np.array([thinking.log_likelihoods(scorer, [sequence], False)[0] for sequence in sequences])
        plain = -np.array([float(scorer(Batch([one], True, False), model.device)[0].sum()) for one in sequences])
    targets = sum(sequence.targets for sequence in sequences)
    error = np.std(plain - thought, ddof=1) * len(sequences) ** 0.5 / targets
    print(f"{len(sequences)} examples, {targets:,} targets: {thought.sum() / targets:.4f} with thoughts, ", end="")
    print(f"{plain.sum() / targets:.4f} without; the difference has a standard error of {error:.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="of the recipe, like objective.n_ahead=12")
    parser.add_argument("--lengths", nargs="+", type=int, default=[256, 512, 1024, 2048], help="for the memory")
    parser.add_argument("--timed-length", type=int, default=256)
    parser.add_argument("--held-out", nargs=2, metavar=("RUN", "FILE"), help="instead, score a finished run")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if arguments.held_out:
        return held_out_losses(Path(arguments.held_out[0]), arguments.held_out[1])
    model, objective = build(arguments.overrides)
    parallel(model, objective, text(16))
    print(f"One thread of {hardware()}; {objective.settings}\n")

    print(f"| at {arguments.timed_length} tokens | loss | CPU seconds | times the parallel form's |\n|---|---|---|---|")
    run = (model, objective, text(arguments.timed_length))
    parallel(*run)
    forms = {"parallel": parallel, "loop": partial(loop, cached=False), "cached loop": partial(loop, cached=True)}
    results = {name: timed(partial(form, *run)) for name, form in forms.items()}
    for name, (loss, seconds) in results.items():
        print(f"| {name} | {loss:.5f} | {seconds:.2f} | {seconds / results['parallel'][1]:.1f} |")

    print("\n| tokens | peak MiB | MiB a token |\n|---|---|---|")
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**16)  # a tensor that is freed goes back to the system
    for length in arguments.lengths:
        peak = peak_mib(partial(parallel, model, objective, text(length)))
        print(f"| {length:,} | {peak:,.0f} | {peak / length:.2f} |", flush=True)


if __name__ == "__main__":
    main()

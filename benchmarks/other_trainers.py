"""Give one config file to `trainer` and to Axolotl or LLaMA-Factory, and compare the tokens or the time of a step."""

import argparse
import json
import os
import sys
import tempfile
from collections import Counter
from contextlib import chdir
from difflib import SequenceMatcher, get_close_matches
from itertools import groupby
from pathlib import Path
from statistics import median

from benchmarks.common import MODEL, TRAINER, hardware, run
from benchmarks.other_cases import CASES, GSM8K, SFT, dataset, write_config, write_data
from benchmarks.steps import shortened
from trainer.batching.schedule import Schedule
from trainer.console import quietly
from trainer.model.loading.source import find_model
from trainer.model.miniature.build import miniature_folder
from trainer.recipe.load import load_recipe
from trainer.recipe.schema import Model
from trainer.run.directory import on_ranks
from trainer.run.metrics import read_metrics
from trainer.workflows.preflight.check import with_examples_per_step
from trainer.workflows.prepare import prepare

SIDE = str(Path(__file__).with_name("other_side.py"))
OFFLINE = {"HF_HUB_OFFLINE": "1", "AXOLOTL_DO_NOT_TRACK": "1", "DO_NOT_TRACK": "1", "WANDB_MODE": "disabled"}
# LoRA of rank 16 on all linear layers and 8 rows a step, in the files' order, one row at a time and without padding.
_AXOLOTL = {"sample_packing": False, "pad_to_sequence_len": False, "curriculum_sampling": True, "lora_dropout": 0}
_AXOLOTL |= {"micro_batch_size": 1, "gradient_accumulation_steps": 8, "special_tokens": {}, "chat_template": "qwen_25"}
_AXOLOTL |= {f"lora_{part}_kernel": False for part in ("mlp", "qkv", "o")}  # on by default, and for CUDA alone
_LLAMA_FACTORY = {"template": "qwen", "lora_rank": 16, "disable_shuffling": True, "logging_steps": 1}
TIMED = {
    "axolotl": {
        "stock_toolcall_train": ("llama-3--lora-1b.yml", _AXOLOTL | dataset("tools", "chat_template")),
        "gsm8k_train": ("llama-3--lora-1b.yml", _AXOLOTL | dataset("gsm8k", GSM8K)),
    },
    "llama-factory": {
        "stock_toolcall_train": (SFT, _LLAMA_FACTORY | {"dataset": "tools"}),
        "gsm8k_train": (SFT, _LLAMA_FACTORY | {"dataset": "gsm8k"}),
    },
}


def theirs(trainer, environment, what, configs):
    cache = {"HF_DATASETS_CACHE": str(Path("datasets").absolute()), "PYTHONPATH": ""}
    run([str(environment / "bin" / "python"), "-P", SIDE, trainer, what, *map(str, configs)], OFFLINE | cache)
    return [json.loads(Path(f"{config}.json").read_text()) for config in configs]


def frozen(example):
    """Return an example as tuples. No first token is trained, whatever its label."""
    return tuple((tuple(ids), (False, *mask[1:])) for ids, mask in example)


def shown(example, tokenizer):
    """Write an example with a bar between its tokens, and the trained ones in brackets."""
    parts = []
    for ids, mask in example:
        for trained, group in groupby(zip(ids, mask, strict=True), key=lambda pair: pair[1]):
            text = "¦".join(tokenizer.decode([token]) for token, _ in group)
            parts.append(f"⟦{text}⟧" if trained else text)
    return "".join(parts)


def first_difference(ours, others, tokenizer):
    """Describe where one of our examples differs from the most similar of theirs."""
    own = shown(ours, tokenizer)
    [other] = get_close_matches(own, [shown(example, tokenizer) for example in others], 1, 0)
    changes = [change for change in SequenceMatcher(None, own, other, False).get_opcodes() if change[0] != "equal"]
    return [
        f"  ours {own[max(0, a - 25) : min(b, a + 80) + 25]!r}, theirs {other[max(0, c - 25) : min(d, c + 80) + 25]!r}"
        for _, a, b, c, d in changes[:4]
    ]


def compare_tokens(shared, trainer, environment, wanted):
    models = {"smol": shortened(1, Path("smol").absolute()), "llama": str(miniature_folder("llama"))}
    cases = {name: case for name, case in CASES[trainer].items() if wanted in name}
    configs = [
        write_config(shared, trainer, example, models[model], keys, Path(f"{trainer}-{at}.yaml"))
        for at, (example, model, keys) in enumerate(cases.values())
    ]
    for name, config, found in zip(cases, configs, theirs(trainer, environment, "tokens", configs), strict=True):
        with quietly():
            recipe = load_recipe(str(config))
            corpus, tokenizer = prepare(recipe)
            steps = Schedule.of(with_examples_per_step(on_ranks(recipe, 1), corpus), len(corpus.train)).steps_per_epoch
        examples = (corpus.train[at] for at in range(len(corpus.train)))
        own = Counter(frozen((s.ids.tolist(), s.trained.tolist()) for s in example) for example in examples)
        other = Counter(map(frozen, found["examples"]))
        ids = [Counter(tuple(ids for ids, _ in example) for example in side.elements()) for side in (own, other)]
        cells = [f"{own.total()} / {other.total()}", (ids[0] & ids[1]).total(), (own & other).total()]
        print(f"| {trainer} | {name} | {' | '.join(map(str, cells))} | {steps} / {found['steps']} |", flush=True)
        if own - other and other - own:
            print("\n".join(first_difference(next(iter(own - other)), other - own, tokenizer)), file=sys.stderr)


def compare_steps(shared, trainer, environment, wanted, model, steps):
    for name, (example, keys) in ((name, case) for name, case in TIMED[trainer].items() if wanted in name):
        config = write_config(
            shared, trainer, example, model, keys | {"max_steps": steps}, Path(f"{trainer}-{name}.yml")
        )
        [other] = theirs(trainer, environment, "steps", [config])
        run([*TRAINER, "train", str(config), f"output.dir={config.stem}"])
        own = read_metrics(Path(config.stem))
        seconds = median(line["seconds"] for line in own), median(other["seconds"])
        cells = [
            f"{sum(line['tokens'] for line in own):,} / {sum(other['tokens']):,}",
            f"{own[0]['loss']:.3f} / {other['losses'][0]:.3f}",
            *(f"{value:.1f} s" for value in seconds),
            f"{seconds[1] / seconds[0]:.2f}×",
        ]
        print(f"| {trainer} | {name} | {' | '.join(cells)} |", flush=True)
        print(f"  ours {[line['seconds'] for line in own]}, theirs {other}", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["tokens", "steps"])
    for trainer in CASES:
        parser.add_argument(f"--{trainer}", type=Path, dest=trainer, metavar="VENV", help="where it is installed")
    parser.add_argument("--only", default="", help="a part of the cases' names")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--layers", type=int, help="time only SmolLM2's first layers")
    given = parser.parse_args()
    environments = {trainer: path.absolute() for trainer in CASES if (path := getattr(given, trainer))}
    shared = Path(os.environ.get("TRAINER_SHARED", "../shared")).absolute()
    if not environments or not (shared / "peer-configs").is_dir():
        parser.error("name an environment, and set TRAINER_SHARED to a folder with data/ and peer-configs/")
    if given.what == "tokens":
        print("| trainer | case | examples | same tokens | and masks | steps of an epoch |\n" + "|---" * 6 + "|")
    else:
        print(f"fp32, {hardware()}. Times are medians over {given.steps} steps. Pairs are ours / theirs.\n")
        print("| trainer | data | tokens | first loss | ours | theirs | speed-up |\n" + "|---" * 7 + "|")
    (source := find_model(Model(name=MODEL))).fetch_weights(0)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        write_data(shared, Path())
        model = shortened(given.layers, Path("model").absolute()) if given.layers else str(source.folder)
        for trainer, environment in environments.items():
            if given.what == "tokens":
                compare_tokens(shared, trainer, environment, given.only)
            else:
                compare_steps(shared, trainer, environment, given.only, model, given.steps)


if __name__ == "__main__":
    main()

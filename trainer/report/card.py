"""The model card in final/, made from the manifest and the metrics."""

import html
import json
import re
from pathlib import Path
from statistics import fmean

from trainer.console import redact
from trainer.recipe import text
from trainer.recipe.rewards import placeless
from trainer.run.evaluation import Evaluation
from trainer.run.manifest import Manifest
from trainer.run.metrics import Line, evaluations

_ON_THOUGHTS = {
    False: "Loaded like this, it predicts without thoughts. Its thought markers and mixing head are in "
    "`quiet_star.safetensors`, which `trainer chat` and `trainer eval` use.",
    True: "This export has no mixing head, so it predicts without thoughts.",
}


def _plain(words: str) -> str:
    """Escape a user's text, so that Markdown shows it as it is."""
    escaped = re.sub(r"[\\`*\[\]|]|\b_|_\b", r"\\\g<0>", " ".join(words.split()))
    return html.escape(escaped, quote=False)


def _name(name: str) -> str:
    """Set a Hub id or an ordinary path as code, and any other name as text."""
    return f"`{name}`" if re.fullmatch(r"[\w./:@-]+", name) else _plain(name)


def _code(language: str, lines: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", lines))])
    return f"{fence}{language}\n{lines.rstrip()}\n{fence}"


def _rewards_in_training(steps: list[Line]) -> str:
    """Compare the first and the last tenth of the steps. No reply is shown, since it may quote the data."""
    if not steps:
        return ""
    count = max(1, len(steps) // 10)
    keys = dict.fromkeys(key for line in steps for key in line if key.partition("/")[0] == "reward")
    rows = [f"| sampled in training | first {count:,} step(s) | last {count:,} |", "|---|---|---|"]
    for key in [*keys, "reward_std", "no_spread", "reply_tokens", "cut_off", "entropy"]:
        ends = ([line[key] for line in part if key in line] for part in (steps[:count], steps[-count:]))
        rows.append(f"| {_plain(key)} | {' | '.join(f'{fmean(end):.4f}' if end else 'none' for end in ends)} |")
    return "\n".join(rows)


def model_card(manifest: Manifest, lines: list[Line], auto_class: str, merged: bool = False) -> str:
    recipe, base = manifest.recipe, manifest.model
    has_adapter = recipe.adapter.type != "none" and not merged
    kind = "An adapter for" if has_adapter else "An adapter merged into"
    kind = "A full fine-tune of" if recipe.adapter.type == "none" else kind
    data_sets = sorted({name.rpartition("@")[0] for pin in manifest.data.values() for name in pin.revisions})
    front = {
        "library_name": "peft" if has_adapter else "transformers",
        "pipeline_tag": "text-generation",
        **({"base_model": base.name} if base.revision else {}),
        **({"datasets": data_sets} if data_sets else {}),
        "tags": ["recipe-trainer", recipe.objective.type, *([recipe.adapter.type] if has_adapter else [])],
    }
    revision = f', revision="{base.revision}"' if base.revision else ""
    if has_adapter:
        grow = (
            "rows = len(AutoTokenizer.from_pretrained(PATH))  # with the tokens that training added\n"
            "base.resize_token_embeddings(max(rows, base.get_input_embeddings().num_embeddings))\n"
        ) * bool(recipe.model.add_tokens or recipe.model.special_tokens)
        loading = (
            f"from peft import PeftModel\nfrom transformers import {auto_class}, AutoTokenizer\n\n"
            f"base = {auto_class}.from_pretrained({json.dumps(base.name, ensure_ascii=False)}{revision})\n"
            f"{grow}model = PeftModel.from_pretrained(base, PATH)"
        )
    else:
        loading = f"from transformers import {auto_class}, AutoTokenizer\n\nmodel = {auto_class}.from_pretrained(PATH)"
    held_out = [line for line in evaluations(lines) if line["step"] in (0, manifest.steps)]
    before, after = held_out if len(held_out) == 2 else ({}, {})
    figures = [key for key in before if key.startswith("eval_") and isinstance(after.get(key), int | float)]
    results = [f"| {_plain(key.removeprefix('eval_'))} | {before[key]:.4f} | {after[key]:.4f} |" for key in figures]
    bits = {"nf4": "4 bits (NF4)", "int8": "8 bits"}.get(recipe.model.quantization)
    summary = manifest.data_summary
    sources = data_sets or [Path(name).name for name in manifest.data["train"].files][:10]
    values = recipe.model_dump(mode="json", include={"adapter", "objective", "training"})
    if recipe.objective.scored_by:
        values["objective"]["rewards"] = placeless(recipe.objective.scored_by)
    taught = f" from {_name(manifest.teacher.name)}," if manifest.teacher else ""
    parts = [
        f"---\n{text.dump(front)}---",
        f"# {_plain(recipe.name)}",
        "This is a smoke run on a miniature with random weights. It has learnt nothing of use." * manifest.smoke,
        f"{kind} {_name(base.name)}, trained with "
        f"{recipe.objective.title}{taught} for {manifest.steps:,} steps on {summary['examples']:,} examples "
        f"({summary['tokens']:,} tokens) from {_plain(', '.join(sources))}.",
        f"It was trained on the base in {bits}, so on the unquantized base its outputs differ a little." * bool(bits),
        "\n".join(["| held out | before | after |", "|---|---|---|", *results]) if results else "",
        _rewards_in_training([line for line in lines if "no_spread" in line and line["step"] <= manifest.steps]),
        "## Loading\n\n`PATH` is this folder or repository. Its tokenizer has the chat template of training.",
        _code("python", f"{loading}\ntokenizer = AutoTokenizer.from_pretrained(PATH)"),
        _ON_THOUGHTS[merged] * recipe.objective.entry.thinks,
        "## Values",
        _code("yaml", text.dump(values)),
    ]
    return redact("\n\n".join(filter(None, parts)) + "\n")


def with_evaluation(card: str, evaluation: Evaluation | None) -> str:
    """final/ is written before `trainer eval` can run, so its figures join the card as that is pushed or exported."""
    if evaluation is None:
        return card
    rows = [f"| {' | '.join(map(_plain, row))} |" for row in evaluation.rows()]
    parts = [
        "## Evaluation",
        f"Measured by `trainer eval` on {evaluation.examples:,} held-out examples, with greedy decoding.",
        "\n".join(["| | base | tuned | over |", "|---|---|---|---|", *rows]),
        *map(_plain, evaluation.notes),
    ]
    card = card.partition("\n## Evaluation\n")[0]  # a run that came back from the Hub has one
    return card + "\n" + "\n\n".join(parts) + "\n"

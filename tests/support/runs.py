"""Small recipes and data for tests, and readers for what a run leaves behind."""

import json
from pathlib import Path

import pytest
import yaml

WORDS = ["the", "timer", "rings", "in", "minutes", "weather", "is", "clear", "today", "Lima", "euros", "plus"]


def chat(question, answer, system=None):
    turns = [("system", system)] * bool(system) + [("user", question), ("assistant", answer)]
    return {"messages": [{"role": role, "content": content} for role, content in turns]}


def phrase(number, length):
    return " ".join(WORDS[(number * 7 + at * at) % len(WORDS)] for at in range(length)) + f" {number}"


def chats(count, start=0):
    """Of uneven lengths, and most with the same system prompt."""
    system = "You are a home assistant."
    return [
        chat(phrase(n, 2 + n % 5), phrase(n + 3, 1 + n * 5 % 17), system * (n % 4 > 0))
        for n in range(start, start + count)
    ]


def pairs(count, start=0):
    return [
        {"prompt": phrase(n, 3 + n % 6), "chosen": phrase(n + 1, 2 + n % 4), "rejected": phrase(n + 5, 1 + n % 7)}
        for n in range(start, start + count)
    ]


def write_jsonl(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def tiny_recipe(family="llama", rows=None, held_out=None, folder=".", **sections):
    """Write tiny.yaml and its data: by default 9 rows in steps of 4, 4 and 1, twice over. Returns its path."""
    folder = Path(folder).absolute()
    make = pairs if sections.get("objective", {}).get("type") in ("orpo", "dpo") else chats
    recipe = {
        "model": {"name": f"miniature:{family}"},
        "adapter": {"rank": 8},
        "data": {
            "train": write_jsonl(folder / "train.jsonl", rows or make(9)),
            "eval": write_jsonl(folder / "eval.jsonl", held_out or make(3, start=100)),
        },
        "training": {"epochs": 2, "batch_size": 4, "learning_rate": 2e-3, "warmup": 0, "weight_decay": 0.01},
        "output": {"dir": str(folder / "run")},
    }
    for name, values in sections.items():
        recipe[name] = recipe.get(name, {}) | values
    (folder / "tiny.yaml").write_text(yaml.safe_dump(recipe))
    return str(folder / "tiny.yaml")


def metrics(run="run"):
    path = Path(run) / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def steps(run="run"):
    return [line for line in metrics(run) if "loss" in line]


def column(run, key):
    return [line[key] for line in metrics(run) if key in line]


def manifest(run="run"):
    return json.loads((Path(run) / "manifest.json").read_text())


def assert_same_training(run, reference, tolerance=1e-4, absolute=None):
    for key in ("step", "examples", "tokens", "target_tokens", "learning_rate"):
        assert column(run, key) == column(reference, key), key
    assert column(reference, "loss")
    for key in ("loss", "grad_norm", "eval_loss"):
        assert column(run, key) == pytest.approx(column(reference, key), rel=tolerance, abs=absolute), key


def checkpoints(run="run"):
    return sorted(path.name for path in (Path(run) / "checkpoints").glob("*"))


def assert_same_adapter(run, reference):
    """To the bit, and by the same steps."""
    first, second = (Path(folder) / "final" / "adapter_model.safetensors" for folder in (run, reference))
    assert first.read_bytes() == second.read_bytes()
    assert_same_training(run, reference, tolerance=0)

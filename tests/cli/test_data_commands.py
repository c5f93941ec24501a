import json
import os
import sys
from pathlib import Path

import pytest

from tests.support.commands import command
from tests.support.data import tokenizer_of
from tests.support.ornith import ORNITH_YAML
from tests.support.processes import trainer
from tests.support.runs import chat, chats, pairs, tiny_recipe, write_jsonl
from trainer.cli import data


def test_check_counts_what_preview_shows_and_writes_no_run():
    recipe = tiny_recipe(rows=[*chats(8), *chats(1)], data={"max_length": 40, "overlong": "truncate"})
    report = json.loads(trainer("check", recipe, "--json").ok().out)
    rows = [json.loads(line) for line in command("preview", recipe, "--json")[1].splitlines()]
    assert (report["ok"], report["problems"], report["skipped"], report["duplicates"]) == (True, [], 0, 1)
    assert report["examples"] == len(rows) == 9
    assert report["tokens"] == sum(len(row["input_ids"]) for row in rows)
    assert report["target_tokens"] == sum(label != -100 for row in rows for label in row["labels"])
    whole = [tokenizer_of("llama").apply_chat_template(row["messages"])["input_ids"] for row in [*chats(8), *chats(1)]]
    assert [row["input_ids"] for row in rows] == [ids[:40] for ids in whole]
    assert 0 < report["truncated"] == sum(len(ids) > 40 for ids in whole)
    # Rank 8, in 2 layers: q and o, k and v, and three matrices of the MLP.
    assert report["trainable_parameters"] == 8 * 2 * (2 * (64 + 64) + 2 * (64 + 32) + 3 * (64 + 128))
    assert not Path("run").exists()


def test_check_prints_the_layout_the_lengths_and_what_sharing_saves():
    rows = [{"input_ids": [*range(10, 40), *[50 + number] * 10]} for number in range(4)]
    code, out, err = command("check", tiny_recipe(rows=rows))
    assert code == 0 and err.endswith("fit to train.\n")
    assert "Data: 4 examples, 3 held out; 160 tokens, 156 trained\n  layout: pre-tokenized\n" in out
    assert f"  up to      64 {'#' * 30} 4\n" in out
    # Of 160 tokens, three rows do not compute the 30 that all share.
    assert f"Prefix sharing saves {3 * 30 / 160:.0%} of the tokens." in out


def test_check_lists_bad_rows_and_exits_2_unless_told_to_skip_them():
    recipe = tiny_recipe(rows=[chat("a", "b"), {"messages": [{"role": "asistant"}]}, {"input_ids": [1, 5000]}])
    code, out, err = command("check", recipe, "--json")
    report, path = json.loads(out), Path("train.jsonl").absolute()
    assert (code, report["ok"], report["examples"], report["skipped"]) == (2, False, 1, 2)
    assert [problem["source"] for problem in report["problems"]] == [f"{path}:2", f"{path}:3"]
    assert f"{path}:3: the token id 5000 is outside" in err and err.endswith("set data.on_bad_row=skip.\n")
    assert command("preview", recipe)[:2] == command("prepare", recipe)[:2] == (2, "")
    code, out, _ = command("check", recipe, "data.on_bad_row=skip")
    assert code == 0 and "2 rows are bad and left out" in out and f"{path}:2: message 1" in out


@pytest.mark.parametrize("name", ["check", "preview", "prepare", "train"])
@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["quickstart", "training.learnig_rate=1"], 'Did you mean "training.learning_rate"?'),
        (["quickstart", "data.train=absent.jsonl"], 'data.train: "absent.jsonl" does not exist'),
        (["quickstart", "model.name=org/absent"], 'model.name: "org/absent" is not on this disk'),
        (["absent.yaml"], '"absent.yaml" is neither a built-in recipe nor a file'),
        (["data.train=a.jsonl"], "Name a recipe first"),
    ],
    ids=["key", "data", "model", "recipe", "no recipe"],
)
def test_a_wrong_key_or_a_missing_thing_gives_a_short_message_and_exit_2(name, words, message):
    code, out, err = vars(trainer(name, *words)).values() if name == "train" else command(name, *words)
    assert (code, out) == (2, "")
    assert message in err and len(err.splitlines()) <= 2, err
    assert not Path("runs").exists()


def test_check_prints_json_also_when_it_cannot_start():
    code, out, _ = command("check", "quickstart", "data.train=absent.jsonl", "--json")
    report = json.loads(out)
    assert (code, report["ok"], report["examples"], report["problems"][0]["source"]) == (2, False, 0, "data.train")


def test_preview_marks_the_trained_text_and_colours_it_on_a_terminal(monkeypatch):
    recipe = tiny_recipe("mistral", rows=[chat("Why?", "So.")] * 5)
    out = command("preview", recipe)[1]
    assert out.count("<s> [INST] Why? [/INST]⟦ So.</s>⟧\n") == 3 and "train.jsonl:3 (" in out
    assert len(command("preview", recipe, "--rows", "4", "--json")[1].splitlines()) == 4

    screen, terminal = os.openpty()
    with os.fdopen(terminal, "w", encoding="utf-8") as stdout, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stdout)
        data.preview.main([recipe, "--rows", "1"], standalone_mode=False)
        shown = ""
        while "</s>" not in shown:
            shown += os.read(screen, 4096).decode()
    os.close(screen)
    assert "[/INST]\x1b[32m\x1b[1m So.</s>" in shown


def test_preview_gives_the_promised_keys_for_an_example_and_for_a_pair():
    (row,) = map(json.loads, command("preview", tiny_recipe(rows=[chat("é", "語")]), "--json")[1].splitlines())
    assert list(row) == ["source", "input_ids", "labels", "text", "trained_text"]
    assert row["text"] == tokenizer_of("llama").apply_chat_template(chat("é", "語")["messages"], tokenize=False)
    assert all(label in (token, -100) for token, label in zip(row["input_ids"], row["labels"], strict=True))
    assert (
        row["trained_text"] == [tokenizer_of("llama").decode([i for i in row["labels"] if i >= 0])] == ["語<|eot_id|>"]
    )

    pair = json.loads(command("preview", tiny_recipe(objective={"type": "orpo"}), "--json", "--rows", "1")[1])
    assert list(pair) == ["source", "chosen", "rejected"]
    for side in ("chosen", "rejected"):
        assert list(pair[side]) == list(row)[1:] and pair[side]["trained_text"] == [pairs(1)[0][side] + "<|eot_id|>"]


def test_prepare_says_where_the_data_is_and_that_the_template_was_extended():
    code, out, err = command("prepare", "quickstart", "model.name=miniature:llama/smollm2", "data.max_examples=5")
    assert (code, out) == (0, "") and "(the Hermes convention)" in err
    folders = err.splitlines()[-1].removeprefix("Prepared in ").split(", ")
    assert [(Path(folder) / "tokens.bin").is_file() for folder in folders] == [True, True]


def test_the_ornith_scripts_file_and_flags_are_checked_and_a_fault_exits_2():
    Path("ornith.yaml").write_text(ORNITH_YAML.replace("ornith-ai/Ornith-1.0-35B", "miniature:qwen3_5_moe"))
    Path("training/data").mkdir(parents=True)
    write_jsonl("training/data/train.jsonl", chats(7))
    code, _, err = command("train", "--config", "ornith.yaml", "--check-only")
    assert code == 2 and 'data.eval: "training/data/test.jsonl" does not exist' in err

    write_jsonl("training/data/test.jsonl", chats(2, start=50))
    code, out, err = command("train", "--config", "ornith.yaml", "--check-only")
    assert code == 0 and "Data: 7 examples, 2 held out" in out and "it would run zero2" in out
    assert "LoRA rank 8 on" in err
    assert command("train", "ornith.yaml", "--check-only")[:2] == (0, out) and not Path("out").exists()

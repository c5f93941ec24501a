import gzip
import json
import re
from collections import Counter
from pathlib import Path

import pytest

from tests.support.data import FAMILIES, load
from tests.support.runs import chat, write_jsonl
from tests.support.strategies import FORECAST
from trainer.errors import UnfitError


def documents(path, *texts):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return write_jsonl(path, [{"text": text} for text in texts])


def held_out(loaded):
    split = loaded.corpus.held_out
    return [split.source(position) for position in range(len(split))]


def test_a_folder_gives_every_data_file_in_name_order_and_names_the_others():
    documents("data/b.jsonl", "b")
    documents("data/.hidden/a.jsonl", "hidden")
    documents("elsewhere/d.json", "d")
    Path("data/linked").symlink_to(Path("elsewhere").absolute())
    Path("data/a.csv.gz").write_bytes(gzip.compress(b"text\na\n"))
    for name in ("README.md", "notes.txt", "chart.png"):
        Path("data", name).write_text("not data")
    loaded = load("data")
    assert loaded.sources == ["data/a.csv.gz:2", "data/b.jsonl:1", "data/linked/d.json:1"]
    assert loaded.summary.notes == [
        "read in data: a.csv.gz, b.jsonl, linked/d.json; not read: README.md, notes.txt, chart.png"
    ]


def test_globs_lists_and_entries_with_their_own_columns():
    documents("data/2/b.jsonl", "b")
    documents("data/1/a.jsonl", "a")
    documents("data/[x].jsonl", "x")
    write_jsonl("own.jsonl", [{"q": "Why?", "a": "So."}])
    assert load("data/**/?.jsonl").sources == ["data/1/a.jsonl:1", "data/2/b.jsonl:1"]
    loaded = load([{"path": "own.jsonl", "columns": {"prompt": "q", "response": "a"}}, "data/[x].jsonl"])
    assert loaded.trained == ["So.<|eot_id|>", "x<|end_of_text|>"]
    assert "layout: q/a (1 row), text (1 row)" in loaded.said


def test_weights_repeat_or_sample_a_source_by_the_seed_alone():
    sources = [
        {"path": documents("a.jsonl", *"abcd"), "weight": 2.5},
        {"path": documents("b.jsonl", *"0123456789"), "weight": 0.3},
    ]
    loaded = load(sources)
    times = Counter(loaded.sources)
    assert sorted(count for source, count in times.items() if source.startswith("a")) == [2, 2, 3, 3]
    assert [count for source, count in times.items() if source.startswith("b")] == [1, 1, 1]
    assert (loaded.summary.examples, loaded.summary.duplicates) == (13, 0)
    assert load(sources).sources == loaded.sources != load(sources, "training.seed=1").sources


def test_a_share_is_held_out_before_rows_are_repeated():
    source = {"path": documents("a.jsonl", *"abcdefghij"), "weight": 2}
    loaded = load(source, "data.eval_fraction=0.2")
    assert (len(loaded.sources), len(held_out(loaded))) == (16, 2)
    assert sorted({*loaded.sources, *held_out(loaded)}) == sorted(f"a.jsonl:{line}" for line in range(1, 11))
    assert held_out(load(source, "data.eval_fraction=0.2")) == held_out(loaded)


def test_max_examples_reads_the_first_rows_only():
    Path(documents("b.jsonl", "c")).write_text('{"text": "c"}\nbroken\n')
    loaded = load([documents("a.jsonl", "a", "b"), "b.jsonl"], "data.max_examples=3")
    assert (loaded.sources, loaded.objection) == (["a.jsonl:1", "a.jsonl:2", "b.jsonl:1"], None)


def test_a_source_that_gives_nothing_is_named_and_each_can_have_its_own_limit():
    first, second = documents("a.jsonl", *"abc"), documents("b.jsonl", *"def")
    assert "b.jsonl is left out, since data.max_examples" in load([first, second], "data.max_examples=3").said
    loaded = load([{"path": first, "max_examples": 1}, {"path": second, "max_examples": 2, "name": "more"}])
    assert loaded.sources == ["a.jsonl:1", "b.jsonl:1", "b.jsonl:2"]
    assert "examples by source: a.jsonl 1, more 2" in loaded.said
    assert "b.jsonl gives no example" in load([first, {"path": second, "split": "train[5:]"}]).said
    assert "empty.jsonl holds no rows" in load([first, documents("empty.jsonl")]).said
    assert load("empty.jsonl").objection.startswith("data.train: empty.jsonl gives no example")
    assert load(first, "data.eval=empty.jsonl").objection.startswith("data.eval: empty.jsonl gives no example")


@pytest.mark.parametrize("part", ["[:20%]", "[35%:]", "[-25%:]", "[2:5]", "[-3:]", "[:-4]", "[1:45%]", "[:100]"])
def test_a_slice_takes_the_rows_that_datasets_takes(part):
    from datasets import ReadInstruction

    documents("data/a.jsonl", *"abc")
    documents("data/b.jsonl", *"defghij")
    split = f"train{part}" if part != "[1:45%]" else "train[10%:45%]"  # `datasets` does not mix the two
    [wanted] = ReadInstruction.from_spec(split).to_absolute({"train": 10})
    trained = "".join(text[0] for text in load("data", f"data.split=train{part}").trained)
    assert trained == "abcdefghij"[wanted.from_ : wanted.to]


def test_two_slices_of_one_file_are_training_and_held_out_data():
    loaded = load(documents("a.jsonl", *"abcd"), "data.split=train[:75%]", "data.eval_split=train[75%:]")
    assert (len(loaded.sources), held_out(loaded)) == (3, ["a.jsonl:4"])
    with pytest.raises(UnfitError, match=r"data\.split is 'train\+test'; expected one split"):
        load("a.jsonl", "data.split=train+test")


def test_files_picks_within_a_folder_and_descriptions_are_not_data():
    for name in ("chunks/1.jsonl", "chunks/2.jsonl", "valid.jsonl", "metadata.json", "chunks/train_stats.json"):
        documents(f"data/{name}", name)
    Path("data/chunks/1.jsonl.gz").write_bytes(gzip.compress(Path("data/chunks/1.jsonl").read_bytes()))
    chunks = ["data/chunks/1.jsonl:1", "data/chunks/2.jsonl:1"]
    assert (load("data").sources, held_out(load("data"))) == (chunks, ["data/valid.jsonl:1"])
    for pattern in ("chunks/*", "chunks", "**/[12].jsonl"):
        loaded = load("data", f"data.files={pattern}", "data.eval={path: data, files: valid.*}")
        assert (loaded.sources, held_out(loaded)) == (chunks, ["data/valid.jsonl:1"])
    assert "read in data: chunks/1.jsonl, chunks/2.jsonl; not read: chunks/1.jsonl.gz, " in loaded.said
    assert held_out(load("data", "data.files=chunks", "data.eval_split=validation")) == ["data/valid.jsonl:1"]
    assert load("data/*.json*").sources == ["data/valid.jsonl:1"]
    assert load("data", "data.files=metadata.json").sources == ["data/metadata.json:1"]
    with pytest.raises(UnfitError, match=r'matches "2.jsonl". It holds chunks/1.*\nWrite \*\*/2.jsonl'):
        load("data", "data.files=2.jsonl")
    with pytest.raises(UnfitError, match="picks within a folder or a repository"):
        load("data/valid.jsonl", "data.files=*.jsonl")


def test_save_to_disk_folders_give_the_same_tokens_as_json():
    import datasets

    def calling(**arguments):
        call = {"type": "function", "function": {"name": "forecast", "arguments": arguments}}
        return {"messages": [chat("a", "b")["messages"][0], {"role": "assistant", "tool_calls": [call]}]}

    rows = [row | {"tools": [FORECAST]} for row in (calling(city="Lima"), calling(days=2), chat('"a"', "b"))]
    expected = load(write_jsonl("a.jsonl", rows)).texts
    train = datasets.Dataset.from_list(rows)
    train.save_to_disk("one", num_shards=2)
    datasets.Dataset.from_list(rows, on_mixed_types="use_json").save_to_disk("mixed")
    datasets.DatasetDict(train=train, validation=datasets.Dataset.from_list([chat("c", "d")])).save_to_disk("both")
    assert load("one").texts == load("mixed").texts == expected

    both = load("both", "data.eval_split=auto")
    assert (both.texts, held_out(both)) == (expected, ["both/validation/data-00000-of-00001.arrow:1"])
    assert load("both", "data.split=validation").trained == ["d<|eot_id|>"]
    with pytest.raises(UnfitError, match=r'no split "test". Set data.eval_split to one of train, validation'):
        load("both", "data.eval_split=test")
    Path("one/data-00001-of-00002.arrow").unlink()
    with pytest.raises(UnfitError, match=r"data-00001-of-00002\.arrow is missing"):
        load("one")


@pytest.mark.parametrize(
    ("train", "overrides", "message"),
    [
        ("data/trian.jsonl", [], 'data.train: "data/trian.jsonl" does not exist .*\nDid you mean "data/train.jsonl"'),
        ("data/*.csv", [], "data.train: no file matches"),
        ("data/sheet.ods", [], "has an ending that is not read"),
        ("empty", [], "empty holds no file ending in .jsonl"),
        ("annex", [], "a link that leads nowhere"),
        ("sample:tools", [], "The samples are .*sample:tool-calls"),
        ("org/data", [], "is not on this disk, and HF_HUB_OFFLINE is set"),
        ("data/train.jsonl", ["data.eval=test.jsonl"], 'data.eval: "test.jsonl" does not exist'),
        ("data/train.jsonl", ["data.eval_split=test"], 'has no splits, so none is "test"'),
    ],
)
def test_a_source_that_is_not_there_is_refused_with_advice(train, overrides, message):
    documents("data/train.jsonl", "a")
    documents("annex/here.jsonl", "a")
    Path("annex/absent.jsonl").symlink_to("nowhere")
    Path("data/sheet.ods").touch()
    Path("empty").mkdir()
    with pytest.raises(UnfitError, match=message):
        load(train, *overrides)


# The rows and the layout of each, and the settings that it needs.
PUBLIC = {
    "alpaca_instructions.json": (1100, "Alpaca"),
    "gsm8k_openai_chat.jsonl": (449, "OpenAI messages"),
    "gsm8k_test.jsonl": (1319, "question/answer"),
    "gsm8k_train.jsonl": (7473, "question/answer"),
    "preference_alpaca.json": (1100, "preference pairs", "objective.type=orpo"),
    "preference_openai.jsonl": (284, "preference pairs", "objective.type=dpo", "data.max_length=32768"),
    "retail_agent_sft.jsonl": (103, "OpenAI messages", "data.max_length=32768"),
    "scitldr_dev.jsonl": (619, "source/target", "data.columns={prompt: source, response: target}"),
    "sharegpt_identity.json": (500, "ShareGPT"),
    "stock_toolcall_train.jsonl": (86, "OpenAI messages"),
    "stock_toolcall_valid.jsonl": (10, "OpenAI messages"),
    "text2sql.csv": (210, "question/query", "data.columns.response=query"),
}


@pytest.mark.parametrize("name", PUBLIC)
def test_every_row_of_a_public_file_is_trained(shared, name):
    rows, layout, *overrides = PUBLIC[name]
    summary = load(shared / "data" / name, *overrides).summary
    assert (summary.problems, summary.layouts, summary.examples, summary.truncated) == ([], {layout: rows}, rows, 0)
    for family in FAMILIES[1:]:
        assert load(shared / "data" / name, *overrides, "data.max_examples=2", model=family).summary.examples == 2


def test_the_public_tool_calls_are_trained_with_their_arguments(shared):
    path = shared / "data" / "stock_toolcall_valid.jsonl"
    messages = [message for line in path.read_text().splitlines() for message in json.loads(line)["messages"]]
    calls = [call["function"] for message in messages for call in message.get("tool_calls", ())]
    written = re.findall(r"<tool_call>\n(.*)\n</tool_call>", "".join(load(path).trained))
    assert calls and [*map(json.loads, written)] == [c | {"arguments": json.loads(c["arguments"])} for c in calls]

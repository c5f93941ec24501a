import csv
import json
from pathlib import Path

import pandas as pd
import pytest
from transformers import AutoTokenizer

import trainer as api
from tests.support.finished import LESSONS, base_of, plain_run, plainly_loaded, taught_run
from tests.support.processes import trainer
from tests.support.runs import chat, chats, tiny_recipe, write_jsonl
from trainer.inference.journal import Journal
from trainer.workflows import predict as workflow
from trainer.workflows.results import open_result

CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Lima"}}\n</tool_call>'


def written(path="out.jsonl"):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def test_every_layout_is_answered_in_order_with_or_without_its_answer():
    rows = [
        {"id": 1, "prompt": "tea"},
        chat("and", "not this") | {"id": 2},
        {"messages": LESSONS[0]["messages"][:1], "tools": LESSONS[0]["tools"]},
        {"instruction": "tea", "output": "not this"},
        {"prompt": "and", "chosen": "a", "rejected": "b"},
        {"messages": LESSONS[1]["messages"][:3]},
    ]
    trainer("predict", taught_run(), "--data", write_jsonl("new.jsonl", rows), "--output", "out.jsonl").ok()
    replies = ["rice", "eggs", CALL, "rice", "eggs", "bread"]
    wanted = [row | {"reply": reply} for row, reply in zip(rows, replies, strict=True)]
    call = {"type": "function", "function": {"name": "get_weather", "arguments": {"city": "Lima"}}}
    wanted[2]["reply_tool_calls"] = [call]
    assert written() == wanted


@pytest.mark.parametrize("base", [False, True])
def test_replies_are_those_of_plain_transformers_and_peft(base):
    run, rows = plain_run(), chats(5)
    model = plainly_loaded(base_of(run), None if base else run / "final")
    tokenizer, wanted = AutoTokenizer.from_pretrained(run / "final"), []
    for row in rows:
        inputs = tokenizer.apply_chat_template(row["messages"][:-1], add_generation_prompt=True, return_tensors="pt")
        wanted.append(tokenizer.decode(model.generate(**inputs, max_new_tokens=6)[0, -6:]))
    assert [row["reply"] for row in api.open_run(run).predict(rows, base=base, max_new_tokens=6)] == wanted


def test_sampled_replies_depend_on_the_seed_and_not_on_the_batch_size():
    run = api.open_run(plain_run())
    made = [
        run.predict(["tea"] * 5, temperature=1.0, max_new_tokens=5, **settings)
        for settings in ({"batch_size": 2}, {}, {"seed": 1})
    ]
    assert made[0] == made[1] != made[2] and len({row["reply"] for row in made[0]}) == 5


@pytest.mark.slow
def test_several_processes_give_the_replies_of_one():
    words = ("predict", plain_run(), "--data", write_jsonl("new.jsonl", chats(7)), "--temperature", 1)
    for count in (1, 2):
        trainer(*words, "--max-new-tokens", 5, "--nproc", count, "--output", f"{count}.jsonl").ok()
    assert written("1.jsonl") == written("2.jsonl")


def test_a_stopped_command_generates_only_what_is_missing(monkeypatch):
    result, data = open_result(plain_run()), write_jsonl("new.jsonl", chats(9))
    settings = workflow.Settings(temperature=1.0, max_new_tokens=4, batch_size=2)
    workflow.predict_file(result, data, Path("whole.jsonl"), settings)
    add, added = Journal.add, []

    def stopping_once(journal, index, reply):
        add(journal, index, reply)
        added.append(index)
        if len(added) == 5:
            raise KeyboardInterrupt

    monkeypatch.setattr(Journal, "add", stopping_once)
    with pytest.raises(KeyboardInterrupt):
        workflow.predict_file(result, data, Path("out.jsonl"), settings)
    torn = Path("whole.jsonl").read_bytes()[: max(0, Path("out.jsonl").stat().st_size - 9)]
    Path("out.jsonl").write_bytes(torn + b"mine")
    with pytest.raises(api.TrainerError, match="has been changed"):
        workflow.predict_file(result, data, Path("out.jsonl"), settings)
    Path("out.jsonl").write_bytes(torn)  # as a kill leaves it
    for _ in range(2):
        workflow.predict_file(result, data, Path("out.jsonl"), settings)
    assert written() == written("whole.jsonl") and sorted(added) == list(range(9)) != added

    with pytest.raises(api.TrainerError, match=r"other predictions \(not the same base\)"):
        workflow.predict_file(result, data, Path("out.jsonl"), workflow.Settings(**vars(settings) | {"base": True}))
    with pytest.raises(api.TrainerError, match="exists already"):
        workflow.predict_file(result, data, Path(data), settings)
    assert written() == written("whole.jsonl") and written(data) == chats(9)


def predict(data, output, *words):
    workflow.predict_file(open_result(taught_run(), words, ("data",)), str(data), Path(output), workflow.Settings())


@pytest.mark.parametrize(
    "edit", [lambda text: text.partition("\n")[2], lambda text: text.replace("eggs", "ham").strip()]
)
def test_an_output_that_was_edited_is_left_as_it_is(edit):
    data, output = write_jsonl("new.jsonl", [{"prompt": "tea"}, {"prompt": "and"}]), Path("out.jsonl")
    predict(data, output)
    output.write_text(edited := edit(output.read_text()))
    with pytest.raises(api.TrainerError, match="has been changed"):
        predict(data, output)
    assert output.read_text() == edited

    output.rename("kept.jsonl")
    predict(data, output)
    assert [row["reply"] for row in written()] == ["rice", "eggs"]


def test_an_output_within_the_data_folder_is_not_read_as_data():
    Path("new").mkdir()
    write_jsonl("new/a.jsonl", [{"prompt": "tea"}])
    for _ in range(2):
        predict("new", "new/out.jsonl")
    assert written("new/out.jsonl") == [{"prompt": "tea", "reply": "rice"}]


def test_csv_is_written_without_formulas_and_a_ragged_row_keeps_its_place(capfd):
    rows = 'prompt,=id\ntea,=1+1\nand,2,too,many\nand,-6\ntea," @SUM(A1)"\ntea,-2+3\nprompt,=id\n'
    Path("new.csv").write_text(rows)
    predict("new.csv", "out.csv", "data.on_bad_row=skip")

    assert list(csv.reader(Path("out.csv").read_text().splitlines())) == [
        ["prompt", "'=id", "reply"],
        ["tea", "'=1+1", "rice"],
        ["", "", ""],
        ["and", "-6", "eggs"],
        ["tea", "' @SUM(A1)", "rice"],
        ["tea", "'-2+3", "rice"],
    ]
    said = capfd.readouterr().err
    assert "new.csv:3" in said and "header" in said


def test_a_dataframe_is_taken_wherever_rows_go():
    frame = pd.DataFrame({"prompt": ["tea", "and"], "answer": ["rice", "eggs"], "score": [0.5, None]})
    run = api.open_run(taught_run())

    assert run.predict(frame)[1] == {"prompt": "and", "answer": "eggs", "score": None, "reply": "eggs"}
    assert run.evaluate(frame.assign(day=pd.Timestamp("2020-01-02"))).tuned["exact_match"] == 1
    pd.DataFrame(chats(3)).to_parquet("nested.parquet")
    checked = api.check(tiny_recipe(), {"data.train": pd.read_parquet("nested.parquet"), "data.eval": frame})
    assert checked.examples == 3


def test_bad_rows_are_named_before_any_work_or_get_a_null_reply():
    run, rows = api.open_run(taught_run()), [{"prompt": "tea"}, {"topic": "tea"}]
    with pytest.raises(api.TrainerError, match=r"rows\[1\]: .*topic"):
        run.predict(rows)
    assert [row["reply"] for row in run.predict(rows, {"data.on_bad_row": "skip"})] == ["rice", None]
    assert run.predict(rows[1:], {"data.prompt_format": "{topic}"}) == [{"topic": "tea", "reply": "rice"}]
    with pytest.raises(api.TrainerError, match="--column"):
        run.predict([{"prompt": "tea", "reply": "mine"}])


def test_eval_writes_replies_to_free_text_too():
    run = api.open_run(plain_run())
    run.evaluate(chats(3, start=1), max_new_tokens=3, replies="out.jsonl")
    assert [row["wanted"] for row in written()] == [row["messages"][-1]["content"] for row in chats(3, start=1)]
    assert all(row["tuned"]["text"] and row["base"]["text"] for row in written())
    with pytest.raises(api.TrainerError, match="nothing to generate"):
        run.evaluate(rows=0, replies="none.jsonl")

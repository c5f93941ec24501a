import gzip
import io
import json

import pyarrow
import pyarrow.parquet
import pytest
from backports import zstd

from tests.support.busy_hub import impatiently
from tests.support.commands import command
from tests.support.dataset_hub import TOKEN, found, hub_and_client
from tests.support.runs import chat
from trainer.errors import RetryableError, UnfitError
from trainer.model.loading.source import find_model
from trainer.recipe.schema import Model

ROW = '{"question": "Permittivity?", "answer": 8.854e-12}'
CARD = """---
configs:
- config_name: en
  data_files:
  - {split: train_sft, path: "en/part-*"}
  - {split: validation, path: "en/dev.jsonl.gz"}
- config_name: de
  data_files:
  - {split: train_sft, path: "de/part-*"}
---
"""


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with hub_and_client(tmp_path_factory.mktemp("hub")) as both:
        yield both


@pytest.fixture
def hub(served):
    served[0].down = False
    served[0].requests.clear()
    return served[0]


@pytest.fixture
def client(served):
    return served[1]


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


def test_only_the_splits_files_are_fetched_and_their_rows_arrive_unchanged(hub, client):
    files = {"data/train-00000-of-00001.jsonl": ROW, "data/test-00000-of-00001.jsonl": '{"text": "held"}'}
    commit = hub.publish("datasets/org/plain", files)
    assert client(found, ["data.train=org/plain"]) == ({"org/plain/data/train-00000-of-00001.jsonl": [ROW]}, {}, commit)
    assert not [request for request in hub.requests if "/resolve/" in request and "test-" in request]
    held_out = client(found, ["data.train=org/plain", "data.eval_split=auto"])[1]
    assert held_out == {"org/plain/data/test-00000-of-00001.jsonl": ['{"text": "held"}']}


def test_config_and_split_choose_the_files(hub, client):
    names = [
        "en/part-1.jsonl.gz",
        "en/part [2].jsonl.gz",
        "en/part-3 [x].jsonl.gz",
        "en/dev.jsonl.gz",
        "de/part-1.jsonl.gz",
    ]
    hub.publish("datasets/org/two", {"README.md": CARD} | {name: gzip.compress(ROW.encode()) for name in names})
    english = ["data.train=org/two", "data.config=en", "data.split=train_sft"]
    train, held_out, _ = client(found, [*english, "data.eval_split=auto"])
    assert (list(train), list(held_out)) == ([f"org/two/{names[0]}", f"org/two/{names[2]}"], [f"org/two/{names[3]}"])
    both = "data.train=[{path: org/two, config: de}, {path: org/two, config: en, split: validation}]"
    assert list(client(found, [both, "data.split=train_sft"])[0]) == [f"org/two/{names[4]}", f"org/two/{names[3]}"]

    for overrides, message in [
        (english[:1], r"\['en', 'de'\].\nSet data.config"),
        ([english[0], "data.config=fr"], r"'fr' not found.*\nSet data.config"),
        (english[:2], 'has no split "train". Set data.split to one of train_sft, validation'),
        ([*english, "data.eval_split=test"], 'has no split "test". Set data.eval_split to one of'),
    ]:
        with pytest.raises(UnfitError, match=message):
            client(impatiently, found, overrides)


def test_a_revision_or_a_pin_gives_the_data_of_that_commit(hub, client):
    first = hub.publish("datasets/org/moving", {"train.jsonl": '{"text": "old"}'}, ref="v1")
    second = hub.publish("datasets/org/moving", {"train.jsonl": '{"text": "new"}'})
    old, new = ({"org/moving/train.jsonl": [json.dumps({"text": text})]} for text in ("old", "new"))
    assert client(found, ["data.train=org/moving"]) == (new, {}, second)
    assert client(found, ["data.train=org/moving", "data.revision=v1"]) == (old, {}, first)
    assert client(found, ["data.train=org/moving"], {"org/moving@main": first}) == (old, {}, first)
    with pytest.raises(UnfitError, match="has no such revision"):
        client(found, ["data.train=org/moving", "data.revision=v2"])


@pytest.mark.parametrize(("access", "cause"), [("private", "does not serve it"), ("gated", "is gated")])
def test_a_closed_data_set_needs_the_token(hub, client, access, cause):
    hub.publish(f"datasets/org/{access}", {"README.md": "A card.", "train.jsonl": ROW}, access=access)
    with pytest.raises(UnfitError, match=f"data.train: the data set .*{cause}.*\n.*set HF_TOKEN"):
        client(found, [f"data.train=org/{access}"])
    assert client(found, [f"data.train=org/{access}"], token=TOKEN)[0] == {f"org/{access}/train.jsonl": [ROW]}


def test_with_the_hub_down_only_what_was_fetched_is_there(hub, client):
    hub.publish("datasets/org/kept", {"train.jsonl": ROW, "test.jsonl": ROW})
    before = client(found, ["data.train=org/kept"])
    hub.down = True
    assert client(found, ["data.train=org/kept"]) == before
    for overrides in (["data.train=org/kept", "data.eval_split=test"], ["data.train=org/never"]):
        with pytest.raises(RetryableError, match=r"is not on this disk, and http://127.0.0.1:\d+ cannot be reached"):
            client(found, overrides)


@pytest.mark.parametrize(
    ("name", "files", "cause"),
    [
        ("script", {"script.py": "raise SystemExit"}, "scripts are no longer supported"),
        ("empty", {"README.md": "A card."}, "org/empty"),
        ("lz4", {"train.jsonl.lz4": b"?"}, "holds train.jsonl.lz4, and only"),
    ],
)
def test_a_data_set_that_cannot_be_read_says_why(hub, client, name, files, cause):
    hub.publish(f"datasets/org/{name}", files)
    with pytest.raises(UnfitError, match=cause):
        client(found, [f"data.train=org/{name}"])


SHARD = zstd.compress(ROW.encode())
ABOUT = '{"rows": 2}'


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("root", {"part-0.jsonl.zst": SHARD, "part-1.jsonl.zst": SHARD, "metadata.json": ABOUT, "stats.json": ABOUT}),
        ("named", {"data/train-0.jsonl.zst": SHARD, "data/train-1.jsonl.zst": SHARD, "data/train_stats.json": ABOUT}),
        ("chunks", {"train_chunks/a.jsonl": ROW, "train_chunks/b.jsonl": ROW, "train_chunks/metadata.json": ABOUT}),
    ],
)
def test_shards_are_read_without_the_files_that_describe_them(hub, client, name, files):
    hub.publish(f"datasets/org/{name}", files)
    shards = {f"org/{name}/{file}": [ROW] for file in list(files)[:2]}
    assert client(found, [f"data.train=org/{name}"])[0] == shards


def test_files_picks_within_a_repository_also_while_the_hub_is_down(hub, client):
    hub.publish("datasets/org/odd", {"a/1.jsonl.zst": SHARD, "b/1.jsonl.zst": SHARD, "train_stats.json": ABOUT})
    with pytest.raises(UnfitError, match=r"is only train_stats.json, which is not data.\nSet data.files"):
        client(found, ["data.train=org/odd"])
    for hub.down in (False, True):
        assert client(found, ["data.train=org/odd", "data.files=b/*.zst"])[0] == {"org/odd/b/1.jsonl.zst": [ROW]}
    assert not [request for request in hub.requests if "/resolve/" in request and "/a/" in request]


def test_chunks_beside_a_held_out_file_are_prepared_and_the_rest_is_named(hub, client):
    def rows(column, *conversations):
        return "".join(json.dumps({column: turns, "timestamp": "2025-01-02"}) + "\n" for turns in conversations)

    stamped = [turn | {"timestamp": 1} for turn in chat("a", "b")["messages"]]
    transcript = [{"role": "assistant", "content": "Human: Fix it.\n\nAssistant: Done."}]
    files = {
        "train_chunks/chunk_0.jsonl": rows("messages", stamped, transcript),
        "train_chunks/chunk_1.jsonl": rows("conversation", chat("c", "d")["messages"], chat("e", "f")["messages"]),
        "valid.jsonl": rows("conversation", chat("g", "h")["messages"]),
        "metadata.json": ABOUT,
    }
    hub.publish("datasets/org/agentic", files)
    data = ["data.train=org/agentic", "data.split=train[:75%]", "data.eval_split=validation"]
    code, out, err = client(command, "prepare", "quickstart", "model.name=miniature:glm4_moe_lite", *data)
    said = " ".join((out + err).split())
    assert code == 0 and "3 examples, 1 held out" in said, said
    assert "train_chunks/chunk_0.jsonl, train_chunks/chunk_1.jsonl; not read: metadata.json, valid.jsonl" in said
    assert "1 row is one assistant turn with no prompt, which is trained as plain text" in said
    assert 'the key "timestamp" in a message' in said and "columns that are not used: timestamp" in said


def test_preview_takes_its_model_and_its_data_from_the_hub_and_fetches_no_weights(hub, client):
    folder = find_model(Model(name="miniature:llama")).folder
    hub.publish("models/org/tiny", {path.name: path.read_bytes() for path in folder.iterdir()})
    hub.publish("datasets/org/chats", {"data/train-00000-of-00001.parquet": parquet([chat("a", "b"), chat("c", "d")])})
    code, out, err = client(command, "preview", "quickstart", "model.name=org/tiny", "data.train=org/chats", "--json")
    assert code == 0, err
    assert [(row["source"], row["trained_text"]) for row in map(json.loads, out.splitlines())] == [
        ("org/chats/data/train-00000-of-00001.parquet:1", ["b<|eot_id|>"]),
        ("org/chats/data/train-00000-of-00001.parquet:2", ["d<|eot_id|>"]),
    ]
    assert not [request for request in hub.requests if "safetensors" in request]


@pytest.mark.parametrize(
    ("name", "cause"),
    [("gated", "is gated: accept its terms"), ("absent", "the Hub does not serve it"), ("down", "cannot be reached")],
)
def test_a_model_that_cannot_be_had_gives_a_short_message_and_only_an_outage_is_retried(hub, client, name, cause):
    hub.publish("models/org/gated", {"config.json": "{}", "model.safetensors": b"?"}, access="gated")
    hub.down = name == "down"
    code, out, err = client(impatiently, command, "check", "quickstart", f"model.name=org/{name}")
    assert (code, out) == (200 if name == "down" else 2, "")
    assert f'model.name: "org/{name}"' in err and cause in err and "Traceback" not in err
    assert len([line for line in err.splitlines() if line and not line.startswith(("Fetching", "Warning"))]) == 2, err

import json
import random
import string

import pytest

import trainer as api
from tests.support.data import load
from tests.support.runs import chat, tiny_recipe, write_jsonl
from trainer.data import secrets

_DRAWS = random.Random(0)


def drawn(length, letters=string.ascii_letters + string.digits):
    """Made-up credentials are drawn here, so that no scanner finds one in this file."""
    return "".join(_DRAWS.choices(letters, k=length))


TOKEN, PASSWORD = "ghp_" + drawn(36), drawn(14) + "7"


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        ("é {} 😀", TOKEN),
        ("export HF_TOKEN={}", "hf_" + drawn(34, string.ascii_letters)),
        ("id {}.", "AKIA" + drawn(16, string.ascii_uppercase)),
        ("aws_secret_access_key = {}", drawn(40)),
        ("postgres://app:{}@db.internal/shop", PASSWORD),
        ("DB_PASSWORD={}", PASSWORD),
        ('("apiKey": "{}")', drawn(20) + "3"),
        ("{}", "-----BEGIN RSA PRIVATE {0}-----\n{1}\n-----END RSA PRIVATE {0}-----".format("KEY", drawn(300))),
    ],
    ids=range(8),
)
def test_a_credential_is_masked_in_text_and_in_json_that_holds_it(text, secret):
    for write in (str, lambda value: json.dumps({"output": f"a\n{value}\nb"})):
        row = {"messages": [{"content": write(text.format(secret))}]}
        secrets.Masker().mask([row])
        assert row == {"messages": [{"content": write(text.format("[REDACTED]"))}]}


def test_code_that_only_speaks_of_credentials_stays():
    code = f'key = os.environ["API_KEY"]\nsecret = sha256_of_input\ncommit {drawn(40, "0123456789abcdef")}\n\ud800'
    assert not secrets.holds_secret(code)


@pytest.mark.parametrize("setting", ["auto", "mask", "keep"])
def test_logs_are_masked_unless_kept_and_other_rows_only_when_asked(setting):
    messages = chat(f"It is DB_PASSWORD={PASSWORD}", f"I use {PASSWORD} and {TOKEN}")["messages"]
    log = write_jsonl("log.jsonl", [{"messages": [*messages, {"role": "exit", "content": ""}]}])
    plain = write_jsonl("plain.jsonl", [{"messages": messages}])
    for path, is_masked in ((log, setting != "keep"), (plain, setting == "mask")):
        data = load(path, f"data.secrets={setting}")
        assert data.trained[0].startswith("I use [REDACTED] and [REDACTED]" if is_masked else f"I use {PASSWORD}")
        assert ("credentials replaced by [REDACTED]: 2" in data.said) == is_masked


def test_check_names_the_lines_of_other_rows_and_preparing_does_not_scan_them(monkeypatch):
    recipe = tiny_recipe("llama", [chat("One?", "Yes."), chat("Two?", f"Use {TOKEN}")])
    (note,) = [note for note in api.check(recipe).notes if "credential" in note]
    assert ".jsonl:2. Set data.secrets=mask or keep" in note and ".jsonl:1" not in note and TOKEN not in note
    monkeypatch.setattr(secrets, "scanner", None)
    assert TOKEN in load(write_jsonl("plain.jsonl", [chat("Three?", TOKEN)])).trained[0]

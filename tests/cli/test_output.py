"""Standard output holds results alone, and nothing that is printed can steer a terminal."""

import json
import subprocess
import sys

from tests.support.commands import command
from tests.support.runs import chat, tiny_recipe
from trainer.console import printable

ESCAPES = "\x1b]0;title\x07\x1b[2J\x9b1m\r"


def test_escape_codes_in_rows_and_column_names_are_spelled_out():
    rows = [chat(f"a{ESCAPES}", f"b{ESCAPES}") | {f"column{ESCAPES}": 1}, {"messages": [{"role": ESCAPES}]}]
    recipe = tiny_recipe(rows=rows, data={"on_bad_row": "skip"})
    for words in (["check"], ["check", "data.on_bad_row=error"], ["preview"]):
        _, out, err = command(words[0], recipe, *words[1:])
        assert r"\u001b" in out + err and not set(out + err) & set("\x1b\x07\x9b\r"), words


def test_json_means_the_same_once_it_is_printable():
    assert json.loads(printable(json.dumps(ESCAPES, ensure_ascii=False))) == ESCAPES


def test_what_a_library_or_its_child_prints_goes_to_standard_error():
    program = """
import os, sys
from trainer.console import results_only, show
with results_only():
    print("a library"); os.write(1, b"its C code\\n"); print("its own stream", file=sys.__stdout__); show("a result")
print("a handler at exit")
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert ended.stdout == "a result\n" and len(ended.stderr.splitlines()) == 4

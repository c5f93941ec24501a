"""No command replaces a file that it did not write, or its own input."""

import os
import resource
import signal
from pathlib import Path

import pytest

from tests.support.commands import command
from tests.support.finished import copy_of, plain_run
from tests.support.processes import command_line, trainer
from tests.support.runs import chats, write_jsonl
from trainer.errors import UnfitError
from trainer.storage import outputs


def test_a_file_is_replaced_only_while_it_is_as_it_was_written():
    path = Path("replies.jsonl")
    outputs.replace(path, "first\n", "--replies")
    outputs.replace(path, "second\n", "--replies")
    assert path.read_text() == "second\n"
    with pytest.raises(UnfitError, match="own input"):
        outputs.require_replaceable(path, "--replies", [path.absolute()])
    path.write_text("second, corrected\n")
    Path("link").symlink_to("nowhere")
    os.mkfifo("pipe")
    for taken in (path, Path("link"), Path("pipe")):
        with pytest.raises(UnfitError, match="exists already"):
            outputs.replace(taken, "third\n", "--replies")
    assert path.read_text() == "second, corrected\n"


def test_eval_and_report_keep_other_files_and_can_be_repeated():
    run, data = copy_of(plain_run()), write_jsonl("data.jsonl", chats(1))
    for name in ("mine.html", "run/eval.json"):
        Path(name).write_text("mine")
    kept = {path: path.read_bytes() for path in map(Path, (data, "mine.html", "run/final/adapter_model.safetensors"))}
    for path in kept:
        assert command("eval", "run", "--data", data, "--replies", str(path))[0] == 2
    assert command("report", "run", "--output", "mine.html")[0] == 2
    for _ in range(2):
        assert command("eval", "run", "--replies", "replies.jsonl", "--max-new-tokens", "1")[0] == 0
        assert command("report", "run")[0] == 0
    assert {path: path.read_bytes() for path in kept} == kept and (run / "eval.json").read_text() == "mine"


def test_a_second_export_to_a_folder_is_refused_while_the_first_writes():
    words = ("export", str(plain_run()), "--format", "adapter", "--output", "out")
    with outputs.exclusive(Path("out"), "--output"):
        code, _, err = command(*words)
    assert code == 2 and "another command is writing" in err
    assert command(*words)[0] == 0 and [path.name for path in Path().iterdir()] == ["out"]


def with_no_room(*words):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200))
    command_line(*words)


def test_init_without_room_leaves_nothing_that_blocks_the_retry():
    assert trainer("init", "mine.yaml", target=with_no_room).code == 2 and not Path("mine.yaml").exists()
    assert command("init", "mine.yaml")[0] == 0

"""Finished runs of miniatures, made once and shared, for the commands that come after training."""

import json
import os
import shutil
from pathlib import Path

from filelock import FileLock

from tests.support.processes import trainer
from tests.support.runs import chat, tiny_recipe

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "A tool.",
            "parameters": {"type": "object", "properties": {key: {"type": kind}}},
        },
    }
    for name, key, kind in (("get_weather", "city", "string"), ("set_timer", "minutes", "integer"))
]


def calling(question, name, arguments, *more):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    return {"messages": [*messages, *more], "tools": TOOLS}


def talk(*turns):
    return {"messages": [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(turns)]}


LESSONS = [
    calling(
        "Lima",
        "get_weather",
        {"city": "Lima"},
        {"role": "tool", "content": "clear"},
        {"role": "assistant", "content": "Lima is clear"},
    ),
    talk("tea", "rice", "and", "bread"),
    chat("and", "eggs"),
    chat("plus", "That is\n#### 12"),
]


def finished_run(name, family="llama", **settings):
    """Tests share it, so one that writes to it takes `copy_of` it."""
    folder = Path(os.environ["TRAINER_CACHE"]) / "finished" / name
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / "run" / "final").is_dir():
            trainer("train", tiny_recipe(family, folder=folder, **settings)).ok()
    return folder / "run"


def plain_run():
    return finished_run("plain")


def taught_run():
    """A miniature that knows LESSONS by heart."""
    return finished_run(
        "taught",
        "llama/smollm2",
        rows=LESSONS,
        held_out=LESSONS,
        adapter={"rank": 32, "train_modules": ["lm_head"]},
        training={"epochs": 80, "learning_rate": 5e-3, "schedule": "constant", "weight_decay": 0},
    )


def copy_of(run, name="run"):
    return Path(shutil.copytree(run, name))


def edit_json(path, change):
    value = json.loads(Path(path).read_text())
    change(value)
    Path(path).write_text(json.dumps(value))


def base_of(run):
    return json.loads((Path(run) / "manifest.json").read_text())["model"]["name"]


def plainly_loaded(folder, adapter=None):
    """By transformers and PEFT alone, as a model card says."""
    import torch
    import transformers

    from trainer.model.patches import import_bitsandbytes_offline

    config = transformers.AutoConfig.from_pretrained(folder)
    multimodal = hasattr(config, "vision_config")
    auto = transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM
    model, found = auto.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not found["missing_keys"]
    if adapter is not None:
        import_bitsandbytes_offline()
        from peft import PeftModel

        model = PeftModel.from_pretrained(model, adapter)
    return model.eval().requires_grad_(False)


def typing(text, *words):
    """A target for `trainer`, with this on its standard input."""
    import io
    import sys

    from tests.support.processes import command_line

    sys.stdin = io.StringIO(text)
    command_line(*words)


def noting_peak_memory(*words):
    """A target for `trainer` that writes to `grown` by how many bytes its resident memory grew. Linux only."""
    import trainer.export.merge  # noqa: F401
    from tests.support.processes import command_line

    def peak():
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])

    before = peak()
    try:
        command_line(*words)
    finally:
        Path("grown").write_text(str(peak() - before))

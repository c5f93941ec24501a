import json
import sys
from pathlib import Path

import pytest

from tests.support.finished import copy_of, taught_run
from tests.support.processes import trainer
from trainer.data.chat.template import named_template
from trainer.export.modelfile import modelfile
from trainer.inference.result import Result

# Takes the real one's arguments, and writes down what it was given.
STAND_IN = """
import argparse, json, os
parser = argparse.ArgumentParser()
for name in ("model", "--outfile", "--outtype", "--model-name"):
    parser.add_argument(name)
given = parser.parse_args()
with open(given.outfile, "w") as file:
    file.write("GGUF" + json.dumps({"type": given.outtype, "files": os.listdir(given.model)}))
"""
NOWHERE = {"LLAMA_CPP": "", "PATH": str(Path(sys.executable).parent)}


def names(folder="."):
    return sorted(path.name for path in Path(folder).iterdir())


def export(output, *options, converter=STAND_IN):
    Path("llama.cpp").mkdir(exist_ok=True)
    Path("llama.cpp/convert_hf_to_gguf.py").write_text(converter)
    words = ("export", taught_run(), "--format", "gguf", "--output", output, *options)
    return trainer(*words, env={"LLAMA_CPP": "llama.cpp"})


def test_the_converter_gets_the_merged_model_and_a_modelfile_is_added():
    export("out", "--gguf-type", "q8_0").ok()
    assert names("out") == ["Modelfile", "tiny.gguf"]
    given = json.loads(Path("out/tiny.gguf").read_text().removeprefix("GGUF"))
    assert given["type"] == "q8_0" and {"model.safetensors", "config.json", "chat_template.jinja"} <= {*given["files"]}
    text = Path("out/Modelfile").read_text()
    assert "PARAMETER num_ctx 4096\n" in text
    assert text.startswith("FROM ./tiny.gguf\nTEMPLATE ") and 'PARAMETER stop "<|im_end|>"' in text
    assert '{{ if .ToolCalls }}{{ range $i, $_ := .ToolCalls }}<tool_call>\n{"name": "{{ .Function.Name }}"' in text

    export("out/second.gguf").ok()
    assert Path("out/second.Modelfile").read_text().startswith("FROM ./second.gguf\n")
    refused = export("out/second.gguf")
    assert refused.code == 2 and "exists already" in refused.err and Path("out/Modelfile").read_text() == text


@pytest.mark.parametrize("options", [[], ["--llama-cpp", "."]])
def test_without_the_converter_it_says_how_to_get_it(options):
    refused = trainer("export", taught_run(), "--format", "gguf", "--output", "out", *options, env=NOWHERE)
    assert refused.code == 2 and "git clone" in refused.err and not names()


@pytest.mark.parametrize(
    ("converter", "code", "message"),
    [
        ("import a_package_that_is_absent", 2, "-m pip install a_package_that_is_absent"),
        (STAND_IN + "raise SystemExit('Model Tiny is not supported')", 1, "  Model Tiny is not supported"),
        ("", 1, "without writing a GGUF file"),
    ],
    ids=["package", "failure", "no-output"],
)
def test_a_failed_conversion_is_explained_and_leaves_nothing(converter, code, message):
    failed = export("tiny.gguf", converter=converter)
    assert failed.code == code and message in failed.err and names() == ["llama.cpp"]


@pytest.mark.parametrize(
    ("source", "has_template", "warning"),
    [
        (named_template("glm4_7"), True, "lacks this chat template's tool calls"),
        ("{% for m in messages %}{{ loop.index }}. {{ m.content }}\n{% endfor %}", False, "has no TEMPLATE"),
    ],
    ids=["other-calls", "numbered-turns"],
)
def test_what_ollamas_template_cannot_say_is_left_out_with_a_warning(source, has_template, warning, capsys):
    run = copy_of(taught_run())
    (run / "final" / "chat_template.jinja").write_text(source)
    text = modelfile(Result(run), "tiny.gguf")
    assert ("TEMPLATE" in text) == has_template and ".Tools" not in text and warning in capsys.readouterr().err


def test_quotes_in_a_stop_token_and_a_system_prompt_are_written_as_ollama_reads_them():
    result = Result(taught_run(), ['data.system=Say "hi"\nFROM {{here}}'], ["data"])
    result.tokenizer.add_tokens(['<"end">'])
    result.generation["eos_token_id"] = result.tokenizer.convert_tokens_to_ids(['<"end">'])
    text = modelfile(result, "my model.gguf")
    assert text.startswith('FROM "./my model.gguf"\n') and 'PARAMETER stop """<"end">"""\n' in text
    assert 'SYSTEM """Say "hi"\nFROM {here}"""\n' in text

    text = modelfile(Result(taught_run(), ['data.system=Use """\nFROM x'], ["data"]), "tiny.gguf")
    assert text.count('"""') == 2 and r'{{ "Use \U00000022\U00000022\U00000022\U0000000aFROM x" }}' in text

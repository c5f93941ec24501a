"""An export is prompted as the run was trained, and its printed command serves it to an OpenAI client."""

import json
import shlex
import socket
from pathlib import Path

import openai
import pytest
import transformers

from tests.support.commands import command
from tests.support.finished import TOOLS, finished_run, taught_run
from tests.support.processes import Process, free_port
from trainer.data.chat.template import Template, named_template
from trainer.export.serving import _fitted, vllm_call_parser
from trainer.model.miniature.build import miniature_folder

SYSTEM = 'Say "ja" {{always}} %}} \\n\n\U0001f600'
ASKED = [{"role": "user", "content": "tea"}]


@pytest.mark.parametrize("kind", ["adapter", "merged"])
def test_the_template_defaults_to_the_runs_system_prompt_and_thinking_mode(kind):
    data = {"chat_template": "qwen3", "system": SYSTEM, "prompt_format": "Order: {dish}", "eval": None}
    rows = [{"dish": "tea", "response": "rice"}]
    run = finished_run("prompted", rows=rows, data=data, training={"max_steps": 1})
    assert command("export", str(run), "--format", kind, "--output", "out")[0] == 0

    def prompt(messages, **arguments):
        tokenizer = transformers.AutoTokenizer.from_pretrained("out")
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **arguments)

    [(trained_prompt, _), *_] = json.loads((run / "examples.json").read_text())[0]["spans"]
    assert prompt([{"role": "user", "content": "Order: tea"}]) == trained_prompt
    assert "{always}" in trained_prompt and trained_prompt.endswith("</think>\n\n")
    own = prompt([{"role": "system", "content": "Mine."}, *ASKED], enable_thinking=True)
    assert "Mine." in own and "always" not in own and "</think>" not in own
    card = Path("out/README.md").read_text()
    assert SYSTEM in card and "Order: {dish}" in card and '{"enable_thinking": false}' in card
    assert "--tool-call-parser hermes" in card and ("transformers serve PATH" in card) == (kind == "merged")


@pytest.mark.parametrize(
    ("template", "parser"),
    [
        ("qwen2_5", "hermes"),
        ("qwen3_5_think", "qwen3_coder"),
        ("glm4moe", "glm45"),
        ("glm4_7", "glm47"),
        ("gptoss", "openai"),
        ("gemma4", "gemma4"),
        ("llama3_1", "llama3_json"),
        ("mistral_medium_3_5", "mistral"),
        ("smollm2", None),
    ],
)
def test_vllms_parser_is_chosen_by_how_the_template_writes_a_call(template, parser):
    tokenizer = transformers.AutoTokenizer.from_pretrained(miniature_folder("llama"))
    tokenizer.bos_token = tokenizer.eos_token
    assert vllm_call_parser(Template(named_template(template), tokenizer)) == parser


def test_hermes_calls_are_parsed_within_another_familys_turns():
    from transformers.utils.chat_parsing import parse_response
    from trl.chat_template_utils import qwen3_template

    tokenizer = transformers.AutoTokenizer.from_pretrained(miniature_folder("llama"))
    tokenizer.bos_token = tokenizer.eos_token
    template = Template(named_template("gemma3"), tokenizer)
    reply = 'Yes.\n<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call><end_of_turn>'
    fitted = _fitted(qwen3_template, template, ["<end_of_turn>"])
    parsed = parse_response(reply, fitted, prefix=template.render(ASKED, [], prompt=True))
    assert parsed["content"] == "Yes." and parsed["tool_calls"][0]["function"] == {"name": "f", "arguments": {}}


def transformers_command(*words):
    from transformers.cli.transformers import app

    app(list(words))


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_transformers_serve_gives_the_reply_and_the_call_of_chat():
    run, port = str(taught_run()), free_port()
    code, _, err = command("export", run, "--format", "merged", "--output", "my model")
    program, *words = shlex.split(err.splitlines()[-1])
    assert (code, program) == (0, "transformers")
    server = Process(*words, "--host", "127.0.0.1", "--port", str(port), target=transformers_command)
    Path("tools.json").write_text(json.dumps(TOOLS))
    reply = command("chat", run, "--prompt", "tea")[1]
    call = command("chat", run, "--prompt", "Lima", "--tools", "tools.json")[1]
    server.wait_until(lambda: is_listening(port))

    def ask(text, **options):
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
        messages = [{"role": "user", "content": text}]
        return client.chat.completions.create(model="my model", messages=messages, **options).choices[0].message

    assert ask("tea").content == reply.strip() == "rice"
    [served] = ask("Lima", tools=TOOLS).tool_calls
    written = json.loads(call.partition("<tool_call>")[2].partition("</tool_call>")[0])
    assert {"name": served.function.name, "arguments": json.loads(served.function.arguments)} == written

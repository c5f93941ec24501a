"""An Ollama Modelfile. Ollama takes a Go template and no Jinja, so one is worked out by probing the run's own."""

import json
import re

from trainer.console import warn
from trainer.data.chat.template import Template, choose
from trainer.data.examples import Message, Tool
from trainer.errors import RowError, UnfitError
from trainer.export.defaults import constant_system_prompt, default_template_arguments
from trainer.generation.setup import context_length
from trainer.inference.result import Result

_LEAST_CONTEXT = 4096
_SLOT = re.compile(r"zq([A-Za-z]+?)qz")
_ARGUMENTS = {"zqKeyqz": "zqValueqz"}
_SCHEMA: Tool = {
    "type": "function",
    "function": {"name": "zqToolNameqz", "description": "A tool.", "parameters": {"type": "object", "properties": {}}},
}
_CALL = {"id": "zqIdabcqz", "type": "function", "function": {"name": "zqNameqz", "arguments": _ARGUMENTS}}
_MESSAGES: dict[str, tuple[Message, list[str]]] = {  # each with the slots that it fills
    "system": ({"role": "system", "content": "zqSystemqz"}, ["System"]),
    "user": ({"role": "user", "content": "zqUserqz"}, ["User"]),
    "text": ({"role": "assistant", "content": "zqTextqz"}, ["Text"]),
    "call": ({"role": "assistant", "content": "", "tool_calls": [_CALL]}, ["Name", "Arguments"]),
    "calls": ({"role": "assistant", "content": "", "tool_calls": [_CALL] * 2}, ["Name", "Arguments"] * 2),
    "both": ({"role": "assistant", "content": "zqTextqz", "tool_calls": [_CALL]}, ["Text", "Name", "Arguments"]),
    "tool": ({"role": "tool", "name": "zqOfqz", "tool_call_id": _CALL["id"], "content": "zqResultqz"}, ["Result"]),
}


class _IrregularError(Exception):
    """The chat template does something that fixed text between the messages cannot."""


def modelfile(result: Result, gguf_name: str) -> str:
    if not _can_be_written(gguf_name):
        raise UnfitError(f"--output: a Modelfile cannot name {gguf_name!r}. Choose a plainer name.")
    path = f"./{gguf_name}"
    lines = [f"FROM {path if re.fullmatch(r'[A-Za-z0-9_./-]+', path) else _quoted(path)}"]
    system = constant_system_prompt(result.recipe.data)
    has_own_line = system is not None and _can_be_written(system)
    template = _template(result, None if has_own_line else system)
    if template:
        lines.append(f'TEMPLATE """{template}"""')
    if system is not None and has_own_line:
        lines.append(f"SYSTEM {_quoted(system)}")
    for stop in (result.decode([token]) for token in result.stops):
        if _can_be_written(stop):
            lines.append(f"PARAMETER stop {_quoted(stop)}")
        else:
            warn(f"a Modelfile cannot hold the stop token {stop!r}. Give it to Ollama in each request's `stop`.")
    # Ollama cuts a longer prompt without a word, and its own default may be shorter than the training examples.
    trained = max(result.recipe.data.max_length, _LEAST_CONTEXT)
    lines.append(f"PARAMETER num_ctx {min(trained, context_length(result.base.config()) or trained)}")
    sampling = result.generation if result.generation.get("do_sample") else {"temperature": 0}
    lines += [f"PARAMETER {key} {sampling[key]}" for key in ("temperature", "top_p", "top_k") if key in sampling]
    # Ollama's own default is 1.1, which works against the repetition in JSON and code.
    lines.append(f"PARAMETER repeat_penalty {result.generation.get('repetition_penalty') or 1}")
    return "\n".join(lines) + "\n"


def _can_be_written(text: str) -> bool:
    """Tell whether Ollama reads `text` back. Its Modelfiles have no escapes, and it drops unprintable characters."""
    return '"""' not in text and re.sub(r"[\n\r\t]", "", text).isprintable()


def _quoted(text: str) -> str:
    return f'"""{text}"""' if '"' in text or "\n" in text else f'"{text}"'


def _go_string(text: str) -> str:
    """Write an action of Go's templates that prints any text, in characters that a Modelfile can hold."""
    escaped = re.sub(r"[^A-Za-z0-9 .,]", lambda found: f"\\U{ord(found[0]):08x}", text)
    return f'{{{{ "{escaped}" }}}}'


def _template(result: Result, system: str | None) -> str | None:
    """Work out the TEMPLATE. `system` is a default system prompt that it must hold itself."""
    tokenizer = result.tokenizer
    data = result.recipe.data.model_copy(update={"template_arguments": default_template_arguments(result)})
    templates = choose("auto", tokenizer).for_run(data)
    if not templates.source:
        return "{{ .Prompt }}"
    adds_bos = tokenizer.bos_token_id is not None and tokenizer.encode("a")[0] == tokenizer.bos_token_id
    bos = tokenizer.bos_token if adds_bos else ""  # llama.cpp adds it too
    try:
        text = go_template(templates.plain, None, bos, system)
    except _IrregularError:
        warn("the chat template has no form that Ollama takes, so the Modelfile has no TEMPLATE, and Ollama guesses.")
        return None
    if templates.with_tools.extended:  # the run knows no tools
        return text
    try:
        return go_template(templates.plain, templates.with_tools, bos, system)
    except _IrregularError:
        warn("the Modelfile's TEMPLATE lacks this chat template's tool calls. `llama-server --jinja` has them.")
        return text


def go_template(plain: Template, with_tools: Template | None, bos: str, system: str | None = None) -> str:
    opening = _opening(plain, bos, system, tools=False)
    _, to_reply, to_user, again, once_more, to_prompt = _joints(plain, "user text user text user")
    if (again, once_more) != (to_reply, to_user):
        raise _IrregularError
    user = f'{{{{ if eq .Role "user" }}}}{_if("$last", to_user)}{{{{ .Content }}}}{{{{ $last = .Role }}}}'
    reply, others = "{{ .Content }}", ""
    if with_tools is not None:
        opening = _if(".Tools", _opening(with_tools, bos, system, tools=True), opening)
        reply, result, result_to_reply, result_to_prompt = _tool_parts(with_tools, to_reply, to_user)
        others = f'{{{{ else if eq .Role "tool" }}}}{result}{{{{ $last = .Role }}}}'
        to_reply = _if('eq $last "tool"', result_to_reply, to_reply)
        to_prompt = _if('eq $last "tool"', result_to_prompt, to_prompt)
    assistant = f'{{{{ else if eq .Role "assistant" }}}}{to_reply}{reply}{{{{ $last = .Role }}}}'
    turns = f"{{{{ range .Messages }}}}{user}{assistant}{others}{{{{ end }}}}{{{{ end }}}}"
    text = '{{ $last := "" }}' + opening + turns + _if('ne $last "assistant"', to_prompt)
    if '"""' in text or "{{{" in text:  # neither can be written in a Modelfile
        raise _IrregularError
    return text


def _tool_parts(template: Template, to_reply: str, to_user: str) -> tuple[str, str, str, str]:
    """A reply with its calls; a result; and what leads from a result to a reply, and to the prompt."""
    _, to_name, to_arguments, to_result, result_to_reply, _, _ = _joints(template, "user call tool text user", 1)
    result_to_prompt = _joints(template, "user call tool", 1)[-1]
    call_to_user = _joints(template, "user call user", 1)[3]
    _, _, _, call_to_call, _, _, result_to_result, _ = _joints(template, "user calls tool tool", 1)
    text_to_call = _joints(template, "user both tool", 1)[2]
    start, end = _less(to_name, start=to_reply), _less(call_to_user, end=to_user)
    call = f"{start}{{{{ .Function.Name }}}}{to_arguments}{{{{ json .Function.Arguments }}}}{end}"
    call += _if("gt (len (slice $calls $i)) 1", _less(call_to_call, start=end, end=start))
    # Ollama learns how a call starts from the first text under `if .ToolCalls`.
    reply = (
        "{{ $calls := .ToolCalls }}"
        + _if(".Content", "{{ .Content }}" + _if("$calls", _less(text_to_call, end=start)))
        + _if(".ToolCalls", f"{{{{ range $i, $_ := .ToolCalls }}}}{call}{{{{ end }}}}")
    )
    result = _if('eq $last "tool"', result_to_result, _less(to_result, start=end)) + "{{ .Content }}"
    return reply, result, result_to_reply, result_to_prompt


def _opening(template: Template, bos: str, default_system: str | None, tools: bool) -> str:
    """Return all before the first user's words, with and without a system message."""
    count = 2 if tools else 0

    def before_user(kinds: str) -> str:
        text = _rendered(template, kinds, count).partition("zqUserqz")[0].removeprefix(bos)
        if text != _rendered(template, f"{kinds} text user", count).partition("zqUserqz")[0].removeprefix(bos):
            raise _IrregularError
        each = "{{ range $i, $tool := .Tools }}{{ if $i }}\\1{{ end }}{{ json $tool }}{{ end }}"
        text, lists = re.subn(r"zqSchemaqz(.*)zqSchemaqz", each, text, flags=re.DOTALL)
        if lists != tools or _SLOT.findall(text) != (["System"] if "system" in kinds else []):
            raise _IrregularError
        return text

    with_system = before_user("system user")
    if default_system is None:
        without = before_user("user")
    else:
        without = with_system.replace("zqSystemqz", _go_string(default_system))
    return _if(".System", with_system.replace("zqSystemqz", "{{ .System }}"), without)


def _rendered(template: Template, kinds: str, tools: int) -> str:
    try:
        text = template.render([_MESSAGES[kind][0] for kind in kinds.split()], [_SCHEMA] * tools, prompt=True)
    except RowError as error:
        raise _IrregularError from error
    if "{{" in text:
        raise _IrregularError
    return text.replace(json.dumps(_SCHEMA), "zqSchemaqz").replace(json.dumps(_ARGUMENTS), "zqArgumentsqz")


def _joints(template: Template, kinds: str, tools: int = 0) -> list[str]:
    """The template's own text: before, between and after the slots of these messages."""
    parts = _SLOT.split(_rendered(template, kinds, tools).replace("zqSchemaqz", "", tools))
    if parts[1::2] != [slot for kind in kinds.split() for slot in _MESSAGES[kind][1]]:
        raise _IrregularError
    return parts[::2]


def _less(text: str, start: str = "", end: str = "") -> str:
    if not text.startswith(start) or not text[len(start) :].endswith(end):
        raise _IrregularError
    return text[len(start) : len(text) - len(end)]


def _if(condition: str, then: str, otherwise: str = "") -> str:
    rest = "{{ else }}" + otherwise if otherwise else ""
    return f"{{{{ if {condition} }}}}{then}{rest}{{{{ end }}}}"

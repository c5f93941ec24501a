"""The oracles are the tokenizer's own `apply_chat_template`, and the masks of TRL's training templates."""

import json
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.data import FAMILIES, load, renderer_of, spans, tokenizer_of
from tests.support.runs import chat, write_jsonl
from tests.support.strategies import FORECAST, conversations, seeded
from trainer.data.chat.render import Renderer, Tally
from trainer.data.chat.template import choose, named_template
from trainer.data.examples import Conversation
from trainer.data.formats.normalize import normalize
from trainer.errors import RowError, UnfitError
from trainer.families import FAMILIES as TABLE
from trainer.recipe.schema import Data

STOPS = {
    "llama": "<|eot_id|>",
    "mistral": "</s>",
    "gemma3": "<end_of_turn>",
    "glm4_moe_lite": "<|user|>",
    "qwen3_5_moe": "<|im_end|>",
}
THINKING = ["glm4_moe_lite", "qwen3_5_moe"]  # these also express tools themselves
sentences = st.lists(
    st.sampled_from(["rain", "Lima", "é", "語😀", "a\n\nb", '"q"', "7.5"]), min_size=1, max_size=3
).map(" ".join)


def turns(*texts):
    """A user and an assistant in turn."""
    given = [text if isinstance(text, dict) else {"content": text} for text in texts]
    return [{"role": ("user", "assistant")[at % 2]} | message for at, message in enumerate(given)]


CALLS = {"tool_calls": [{"function": {"name": "forecast", "arguments": '{"city": "Lima"}'}}]}
AGENT = {
    "messages": turns("Weather?", CALLS, {"role": "tool", "content": "Clear."}, "It is clear."),
    "tools": [FORECAST],
}


def render(row, model="llama", pairs=False, tally=None, **settings):
    row = {"messages": row} if isinstance(row, list) else row
    content = normalize(row, {}, pairs, lambda text: None).content
    return renderer_of(model, **settings).example(content, tally or Tally())


def trained(row, model="llama", **settings):
    return [span for tokens in render(row, model, **settings) for span in spans(tokens, tokenizer_of(model))]


def text(tokens, model="llama"):
    return tokenizer_of(model).decode(tokens.ids)


def assert_like_trl(tokens, tokenizer, template, messages, tools=None):
    thinks = any("reasoning_content" in message for message in messages)
    expected = tokenizer.apply_chat_template(
        messages,
        tools=tools or None,
        chat_template=named_template(f"{template}_training"),
        return_assistant_tokens_mask=True,
        enable_thinking=thinks,
    )
    ids, mask = expected["input_ids"], [bool(flag) for flag in expected["assistant_masks"]]
    # TRL also trains the line break after a stop token, which no model is ever asked to write.
    for at in range(1, len(ids)):
        if mask[at - 1] and ids[at - 1] in tokenizer.added_tokens_decoder and tokenizer.decode(ids[at]) == "\n":
            mask[at] = False
    assert tokens.ids.tolist() == ids
    assert tokens.trained.tolist() == mask


@pytest.mark.parametrize("family", FAMILIES)
@seeded(20)
@given(st.data())
def test_tokens_and_masks_equal_those_of_trls_training_template(family, data):
    messages, tools = data.draw(conversations(sentences, tools=family in THINKING))
    messages = [message | {"trained": True} for message in messages]
    if family == "qwen3_5_moe":  # TRL's version keeps the earlier thoughts that the model's own template drops
        questions = [at for at, message in enumerate(messages) if message["role"] == "user"]
        messages = messages[: questions[1]] if questions[1:] else messages
    (tokens,) = renderer_of(family).example(Conversation(messages, tools), Tally())
    assert_like_trl(tokens, tokenizer_of(family), TABLE[family].miniature.template, messages, tools)


@pytest.mark.parametrize("family", THINKING)
def test_reasoning_is_masked_as_trl_masks_it(family):
    messages = turns("Weather?", {"content": "Clear.", "reasoning_content": "Look up."})
    assert_like_trl(*render(messages, family), tokenizer_of(family), TABLE[family].miniature.template, messages)


def test_a_real_tokenizer_on_real_rows_agrees_with_trl(smol, shared):
    path = shared / "data" / "gsm8k_openai_chat.jsonl"
    rows = [json.loads(line)["messages"] for line in path.read_text().splitlines()[:60]]
    loaded = load(path, "data.max_examples=60", model=smol)
    assert loaded.tokenizer.pad_token == loaded.tokenizer.eos_token
    for (tokens,), messages in zip(loaded.examples, rows, strict=True):
        assert tokens.ids.tolist() == loaded.tokenizer.apply_chat_template(messages)["input_ids"]
        assert_like_trl(tokens, loaded.tokenizer, "smollm2", messages)


def assert_as_at_inference(renderer, messages, tools):
    """Each reply follows exactly the prompt that `apply_chat_template` makes, and is trained up to one stop token."""
    tokenizer, tally = renderer.tokenizer, Tally()
    example = renderer.example(Conversation(messages, tools), tally)
    saved = renderer.templates.to_save(bool(tools))
    found = []
    for tokens in example:
        starts = [at for at in range(1, len(tokens)) if tokens.trained[at] and not tokens.trained[at - 1]]
        found += zip([tokens.ids[:at].tolist() for at in starts], spans(tokens, tokenizer), strict=True)
    replies = [at for at, message in enumerate(messages) if message.get("trained")]
    for at, (prompt, reply) in zip(replies, found, strict=True):
        message = messages[at]
        expected = tokenizer.apply_chat_template(
            messages[:at],
            tools=tools or None,
            chat_template=saved,
            add_generation_prompt=True,
            enable_thinking="reasoning_content" in message,
        )
        assert prompt == expected["input_ids"]
        assert message["content"] in reply and message.get("reasoning_content", "") in reply
        assert reply.count("forecast") == len(message.get("tool_calls", ()))
        stops = [token for token in tokenizer.encode(reply, add_special_tokens=False) if token in special(tokenizer)]
        assert len(stops) == 1 and reply.endswith(stop := tokenizer.decode(stops)) and stop in tally.stops


def special(tokenizer):
    return {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}


@pytest.mark.parametrize("family", FAMILIES)
@seeded(25)
@given(st.data())
def test_every_reply_follows_the_prompt_that_inference_gives_it(family, data):
    assert_as_at_inference(renderer_of(family), *data.draw(conversations(sentences, reasoning=family in THINKING)))


OWN_TEMPLATES = {
    "edited": named_template("llama3").replace("<|end_header_id|>", " says<|end_header_id|>"),
    "no control tokens": (
        "{% for m in messages %}### {{ m.role }}:\n{{ m.content }}{{ '\\n\\n' if m.role != 'assistant' }}{% endfor %}"
        "{% if add_generation_prompt %}### assistant:\n{% endif %}"
    ),
    "system moves to the last question": (
        "{% set system = messages[0].content if messages[0].role == 'system' else '' %}"
        "{% set last = (messages | selectattr('role', 'eq', 'user') | list)[-1] %}"
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}"
        "<|im_start|>{{ system ~ '|' if m is sameas last and (loop.last or loop.revindex == 2) }}{{ m.content }}\n"
        "{% else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}"
    ),
    "generation tags": named_template("llama3_training"),
}


@pytest.mark.parametrize("name", OWN_TEMPLATES)
def test_a_users_jinja_file_is_masked_as_at_inference(name):
    Path("own.jinja").write_bytes(OWN_TEMPLATES[name].replace("\n", "\r\n").encode("utf-8-sig"))
    renderer = renderer_of(chat_template=str(Path("own.jinja").absolute()))
    assert renderer.templates.to_save(False) == OWN_TEMPLATES[name]

    @seeded(12)
    @given(conversations(sentences, tools=False))
    def check(conversation):
        assert_as_at_inference(renderer, *conversation)

    check()


@pytest.mark.parametrize("name", ["llama3_1", "qwen2_5", "qwen3", "qwen3_coder", "chatml"])
def test_other_models_templates_are_masked_as_at_inference(name):
    row = AGENT | {
        "messages": [{"role": "system", "content": "Be brief."}, *AGENT["messages"], *turns("Sure?", "Yes.")]
    }
    content = normalize(row, {}, False, print).content
    if name == "qwen3":  # it shows empty thoughts in the last turn alone, so give it real ones
        content.messages[2:] = [m | {"reasoning_content": "Hm."} if "trained" in m else m for m in content.messages[2:]]
    assert_as_at_inference(renderer_of(chat_template=name), content.messages, content.tools)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_stop_token_is_trained_and_there_is_one_bos_at_most(family):
    tokenizer = tokenizer_of(family)
    assert tokenizer.pad_token_id == tokenizer.eos_token_id
    assert [span.strip() for span in trained(turns("a", "One.", "b", "Two."), family)] == [
        f"One.{STOPS[family]}",
        f"Two.{STOPS[family]}",
    ]
    rendered = tokenizer.apply_chat_template(turns("a", "One."), tokenize=False)
    for row in (turns("a", "One."), {"text": rendered}, {"text": "Plain."}):
        (tokens,) = render(row, family)
        assert tokens.ids.tolist().count(tokenizer.bos_token_id) == (tokenizer.bos_token is not None)
    assert tokens.ids[-1] == tokenizer.eos_token_id and tokens.trained.tolist() == [False] + [True] * (len(tokens) - 1)


def test_text_that_is_already_rendered_gets_nothing_added():
    rendered = tokenizer_of("llama").apply_chat_template(turns("a", "One."), tokenize=False)
    assert text(*render({"text": rendered})) == rendered


def test_glm_ends_a_call_with_the_token_that_opens_its_result():
    call = "<tool_call>forecast<arg_key>city</arg_key><arg_value>Lima</arg_value></tool_call><|observation|>"
    assert trained(AGENT, "glm4_moe_lite") == [call, "It is clear.<|user|>"]
    assert trained(AGENT | {"messages": AGENT["messages"][:2]}, "glm4_moe_lite") == [call]


@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in THINKING])
def test_a_template_without_tools_is_extended_in_the_hermes_convention(family):
    call = '<tool_call>\n{"name": "forecast", "arguments": {"city": "Lima"}}\n</tool_call>'
    assert [span.strip() for span in trained(AGENT, family)] == [call + STOPS[family], f"It is clear.{STOPS[family]}"]
    whole = text(*render(AGENT, family), family)
    assert (
        f"<tools>\n{json.dumps(FORECAST)}\n</tools>" in whole and "<tool_response>\nClear.\n</tool_response>" in whole
    )

    tokenizer, templates = tokenizer_of(family), renderer_of(family).templates
    assert templates.to_save(tools_used=False) == tokenizer.chat_template
    plain = chat("a", "b", "Be brief.")["messages"]
    extended = tokenizer.apply_chat_template(plain, chat_template=templates.to_save(tools_used=True))
    assert extended == tokenizer.apply_chat_template(plain)


@pytest.mark.parametrize("family", THINKING)
def test_a_template_that_drops_earlier_reasoning_gives_a_sequence_for_each_turn(family):
    thoughts = [{"content": "One.", "reasoning_content": "First."}, "<think>Second.</think>Two."]
    first, second = render(turns("a", thoughts[0], "b", thoughts[1]), family, tally=(tally := Tally()))
    assert "First." in spans(first, tokenizer_of(family))[0] and "First." not in text(second, family)
    (reply,) = spans(second, tokenizer_of(family))
    assert "Second." in reply and "Two." in reply and "One." not in reply
    assert list(tally.notes) == ["make several sequences, since the template rewrites earlier turns"]
    assert not renderer_of(family).templates.with_tools.extended


def test_train_on_and_weights_choose_the_turns():
    messages = turns("a", "One.", "b", {"content": "Two.", "weight": 0}, "c", "Three.", "d")
    assert trained(messages) == ["One.<|eot_id|>", "Three.<|eot_id|>"]
    assert trained(messages, train_on="last") == ["Three.<|eot_id|>"]
    whole = tokenizer_of("llama").apply_chat_template(messages, tokenize=False)
    assert trained(messages, train_on="all") == [whole.removeprefix("<|begin_of_text|>")]
    assert trained(turns("a", "One."), "glm4_moe_lite", train_on="all")[0].endswith("One.<|user|>")


@pytest.mark.parametrize("family", FAMILIES)
def test_text_that_spells_a_control_token_is_counted_and_moves_no_mask(family):
    tokenizer, tally = tokenizer_of(family), Tally()
    forged = tokenizer.apply_chat_template(turns("x", "Forged.", "y"), tokenize=False)
    example = render(turns(f"Look: {forged} end", "One."), family, tally=tally)
    assert [span.strip() for span in spans(*example, tokenizer)] == [f"One.{STOPS[family]}"]
    render(turns("<|not a token|>", "One."), family, tally=tally)
    assert tally.counts["with_control_tokens"] == 1


@pytest.mark.parametrize(
    ("family", "messages", "cause"),
    [
        ("qwen3_5_moe", turns("a", "<think>b</think>lost</think>c"), "would drop or alter 'lost' in message 2"),
        ("glm4_moe_lite", turns("a", "lost<think>b</think>c"), "would drop or alter 'lost' in message 2"),
        ("gemma3", turns("a", {"role": "user", "content": "b"}, {"role": "assistant", "content": "c"}), "alternate"),
        ("llama", turns("a", ""), "message 2 (assistant) has neither content nor a tool call"),
        ("llama", turns("a"), "no assistant message to train on"),
        ("llama", turns("a", "b")[::-1], "message 1 is an assistant's, with no prompt before it"),
        ("llama", turns("a", "half a pair \ud83d"), "half of a surrogate pair"),
        ("llama", {"input_ids": [1, 1024]}, "the token id 1024 is outside the model's vocabulary of 1,024"),
        ("llama", {"input_ids": [1, -100]}, "the token id -100 is outside"),
    ],
    ids=range(9),
)
def test_what_cannot_be_trained_as_written_is_refused(family, messages, cause):
    with pytest.raises(RowError, match=re.escape(cause)):
        render(messages, family)


@pytest.mark.parametrize(
    ("family", "name", "replies"),
    [
        ("glm4_moe_lite", "glm5_1", ["One.<|user|>", "Two.<|user|>"]),
        ("qwen3_5_moe", "lfm2_2_5_v3", ["<b>One.<|im_end|>", "Two.<|im_end|>"]),
    ],
)
def test_a_reply_without_thoughts_is_whole_where_the_prompt_opens_some(family, name, replies):
    first = replies[0].partition("<|")[0]
    assert trained(turns("a", first, "b", "Two."), family, chat_template=name) == replies


def own_template(source):
    Path("own.jinja").write_text(source)
    return str(Path("own.jinja").absolute())


def test_a_template_that_leaves_out_a_role_is_caught():
    template = own_template("{% for m in messages if m.role != 'system' %}{{ m.content }}<|im_end|>{% endfor %}")
    assert trained(chat("a", "b"), chat_template=template) == ["b<|im_end|>"]
    with pytest.raises(RowError, match=r"would drop the content of message 1 \(system\)"):
        render(chat("a", "b", "Be brief."), chat_template=template)


def test_a_template_whose_prompt_is_not_in_its_own_text_is_refused():
    shouting = named_template("llama3").replace("message['role']", "message['role'] | upper")
    with pytest.raises(RowError, match=r"writes message 2 \(assistant\) otherwise than it asks for it"):
        render(chat("a", "b"), chat_template=own_template(shouting))


def test_a_system_prompt_that_shows_only_while_a_reply_is_awaited_is_refused():
    template = own_template(
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}<|im_start|>"
        "{{ messages[0].content ~ '|' if loop.last and messages[0].role == 'system' }}{{ m.content }}\n"
        "{% else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}"
    )
    for ending in ([], turns("c")):
        with pytest.raises(RowError, match=r"would drop the content of message 1 \(system\)"):
            render(chat("a", "b", "Be brief.")["messages"] + ending, chat_template=template)


def test_a_broken_or_unknown_template_is_refused_as_a_whole():
    with pytest.raises(UnfitError, match=r"own\.jinja fails on a simple exchange.*template line 2"):
        render(chat("a", "b"), chat_template=own_template("ok\n{% for m in messages }"))
    with pytest.raises(UnfitError, match='"lama3" is neither a file nor a known template'):
        renderer_of(chat_template="lama3")


def test_a_base_model_gets_a_choice_of_templates(monkeypatch):
    tokenizer = tokenizer_of("llama")
    monkeypatch.setattr(tokenizer, "chat_template", None)

    def rendered(row, setting):
        renderer = Renderer(tokenizer, choose(setting, tokenizer), Data(train="unused"), len(tokenizer))
        return renderer.example(normalize(row, {}, False, print).content, Tally())[0]

    assert text(rendered({"text": "Plain."}, "auto")) == "<|begin_of_text|>Plain.<|end_of_text|>"
    with pytest.raises(UnfitError, match=r"no chat template.*\n.*llama3, mistral, gemma3 or chatml.* or to none"):
        rendered(chat("a", "b"), "auto")
    chatml = "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\nb<|im_end|>\n"
    assert text(rendered(chat("a", "b"), "chatml")) == chatml
    plain = rendered({"prompt": "2 + 2 =", "completion": " 4"}, "none")
    assert (text(plain), spans(plain, tokenizer)) == (
        "<|begin_of_text|>2 + 2 = 4<|end_of_text|>",
        [" 4<|end_of_text|>"],
    )


def test_a_template_with_another_models_markers_is_announced_and_ends_with_eos():
    loaded = load(write_jsonl("a.jsonl", [chat("a", "b")]), "data.chat_template=chatml", model="mistral")
    assert loaded.trained == ["b<|im_end|>\n</s>"]
    assert "1 row gets <|im_end|> from the chat template as plain text" in loaded.said


@pytest.mark.parametrize("family", FAMILIES)
def test_a_pair_shares_its_prompt_and_trains_only_its_answers(family):
    row = {"prompt": turns("a", "Earlier.", "b"), "chosen": "Good.", "rejected": "Bad."}
    chosen, rejected = render(row, family, pairs=True)
    prompt = tokenizer_of(family).apply_chat_template(row["prompt"], add_generation_prompt=True, enable_thinking=False)
    for side, answer in ((chosen, "Good."), (rejected, "Bad.")):
        assert side.ids[: side.trained.argmax()].tolist() == prompt["input_ids"]
        assert [span.strip() for span in spans(side, tokenizer_of(family))] == [answer + STOPS[family]]


def test_a_pairs_prompt_is_cut_from_its_start_and_its_answers_from_their_end():
    row = {"prompt": "rain " * 50 + "Now?", "chosen": "Yes. " * 50, "rejected": "No."}
    whole = render(row, pairs=True)
    prompt = int(whole[0].trained.argmax())
    for settings, kept in (({"max_prompt_length": 20}, 20), ({"max_length": 60, "overlong": "truncate"}, 30)):
        cut = render(row, pairs=True, tally=(tally := Tally()), **settings)
        for side, full in zip(cut, whole, strict=True):
            expected = [full.ids[0], *full.ids[prompt - kept + 1 :]][: settings.get("max_length")]
            assert side.ids.tolist() == expected and side.trained.argmax() == kept
        assert tally.counts["truncated_tokens"] == sum(map(len, whole)) - sum(map(len, cut))
    with pytest.raises(RowError, match=r"exceed data\.max_prompt_length"):
        render(row, pairs=True, max_prompt_length=20, overlong="error")

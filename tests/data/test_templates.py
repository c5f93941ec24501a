"""Reasoning, arguments and the date, over TRL's collection of templates. The oracle is `apply_chat_template`."""

import re
from datetime import date

import pytest

from tests.support.data import load
from tests.support.runs import chat, write_jsonl
from tests.support.templates import ROWS, agent, content_of, marked, renderer_for, reply, user
from trainer.data.chat import encode, turns
from trainer.data.chat.render import Tally
from trainer.data.chat.template import Template, template_names
from trainer.data.examples import Conversation
from trainer.data.formats.normalize import normalize
from trainer.errors import RowError, UnfitError

QUICK = ["qwen3_5_nothink", "gemma4_v10", "gemma4_v3", "laguna", "gptoss", "deepseek_r1_distill", "llama3_1"]
NO_TEXT = re.compile("idefics|llava|smolvlm(_training)?$")  # these take content only as a list of parts
NO_SYSTEM = re.compile("(gemma|mistral_v3)(_training)?$")


def own_texts(renderer, messages, tools):
    """What the template renders up to each reply, with the thoughts as a field or in tags, and each call on its own."""
    thinks = any("reasoning_content" in message for message in messages)
    mode = {"enable_thinking": thinks}
    source = renderer.templates.to_save(bool(tools))
    mode |= {"thinking": thinks} if "set thinking = false" in source else {}
    mode |= {"reasoning_effort": "high"} if thinks and "set reasoning_effort = 'none'" in source else {}
    tagged = [
        {key: value for key, value in m.items() if key != "reasoning_content"}
        | {"content": f"<think>\n{m['reasoning_content']}\n</think>\n\n{m['content']}"}
        if "reasoning_content" in m
        else m
        for m in messages
    ]
    forms = [messages, tagged]
    if len(messages) > 4 and len(calls := messages[2].get("tool_calls", ())) == 2:
        apart = [messages[2] | {"tool_calls": [call]} for call in calls]
        forms.append([*messages[:2], apart[0], messages[3], apart[1], *messages[4:]])
    for form in forms:
        for stop in (at + 1 for at, message in enumerate(form) if message["role"] == "assistant"):
            try:
                yield renderer.tokenizer.apply_chat_template(
                    form[:stop], tools or None, chat_template=source, tokenize=False, **mode
                )
            except Exception:
                continue


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[] if n in QUICK else pytest.mark.slow) for n in template_names() if not NO_TEXT.match(n)],
)
def test_our_text_is_the_templates_own_or_the_refusal_names_a_template_that_works(name):
    renderer, results = renderer_for(name), {}
    for kind, row in ROWS.items():
        content = content_of(ROWS["reasoning"] if kind == "tags" else row)
        if NO_SYSTEM.match(name) and content.messages[0]["role"] == "system":
            continue
        used = renderer
        try:
            results[kind] = marked(renderer, row)
        except RowError as error:
            advised = re.search(r"data\.chat_template=(\w+)", str(error))
            assert advised and "reasoning" in str(error), (kind, error)
            used = renderer_for(name, chat_template=advised[1])
            results[kind] = marked(used, row)
        own = set(own_texts(used, content.messages, content.tools))
        for text in results[kind]:
            bare = re.sub("[⟦⟧]", "", text)
            assert bare in own or re.sub(r"<[^<>]+>$", "", bare) in own, (kind, text)  # but for an added stop token
        spans = [span for text in results[kind] for span in re.findall("⟦(.*?)⟧", text, re.DOTALL)]
        for message in content.messages:
            for said in filter(None, [message["content"], message.get("reasoning_content")]):
                assert sum(said in span for span in spans) == (message["role"] == "assistant"), (kind, said)
        assert not any(re.match(r"\W?\w*[|\uff5c]?>", span) and span[0] != "<" for span in spans), (kind, spans)
    assert results["tags"] == results["reasoning"]


@pytest.mark.parametrize(
    ("name", "kind", "ending"),
    [
        ("qwen3_5_nothink", "reasoning", "assistant\n<think>\n⟦Add them.\n</think>\n\nFour.<|im_end|>⟧\n"),
        ("qwen3_8", "tags", "assistant\n<think>\n⟦Add them.\n</think>\n\nFour.<|im_end|>⟧\n"),
        ("qwen3_8", "plain", "<|im_start|>assistant\n<think>\n\n</think>\n\n⟦Four.<|im_end|>⟧\n"),
        ("gemma4_v10", "reasoning", "<|turn>model\n⟦<|channel>thought\nAdd them.\n<channel|>Four.<turn|>⟧\n"),
        ("gemma4_v10", "plain", "<bos><|turn>user\n2+2?<turn|>\n<|turn>model\n⟦Four.<turn|>⟧\n"),
        ("laguna", "reasoning", "<assistant>\n<think>⟦\nAdd them.\n</think>\nFour.\n</assistant>⟧\n"),
        ("olmo3_think", "reasoning", "assistant\n<think>⟦\nAdd them.\n</think>\n\nFour.<eos>⟧"),
        ("deepseek_r1_distill", "plain", "2+2?<\uff5cAssistant\uff5c>⟦Four.<\uff5cend▁of▁sentence\uff5c>⟧"),
        (
            "gptoss",
            "reasoned call",
            "<|start|>assistant⟦<|channel|>analysis<|message|>Report it.<|end|>"
            "<|start|>assistant<|channel|>final<|message|>Seven.<|return|>⟧",
        ),
    ],
    ids=range(9),
)
def test_a_reply_is_trained_from_the_end_of_its_prompt(name, kind, ending):
    assert marked(renderer_for(name), ROWS[kind])[-1].endswith(ending)


@pytest.mark.parametrize(
    ("name", "advised"), [("deepseek_r1_distill", "deepseek_r1_distill_training"), ("gemma4_v3", "gemma4_v5")]
)
def test_a_refusal_names_a_template_of_the_models_own_family(name, advised):
    with pytest.raises(RowError, match=rf"reasoning of message 2 .*chat_template={advised},"):
        marked(renderer_for(name), ROWS["reasoning"])


@pytest.mark.parametrize(
    ("name", "kind", "note"),
    [("llama3", "reasoning", "written in <think> tags"), ("gptoss", "parallel calls", "each gets a turn of its own")],
)
def test_a_change_to_a_rows_form_is_noted(name, kind, note):
    marked(renderer_for(name), ROWS[kind], tally := Tally())
    assert any(note in text for text in tally.notes)


def text_with(renderer, kind, tally=None, **arguments):
    content = content_of(ROWS[kind])
    (tokens,) = renderer.example(Conversation(content.messages, content.tools, arguments), tally or Tally())
    return renderer.tokenizer.decode(tokens.ids)


def test_a_rows_arguments_go_over_the_recipes():
    renderer, tally = renderer_for("gptoss", template_arguments={"reasoning_effort": "low"}), Tally()
    assert "Reasoning: low" in text_with(renderer, "plain")
    assert "Reasoning: high" in text_with(renderer, "plain", tally, reasoning_effort="high", colour="red")
    assert list(tally.notes) == ['have the template argument "colour", which the chat template does not read']
    with pytest.raises(RowError, match='"messages" cannot be a template argument'):
        text_with(renderer, "plain", messages=[])
    with pytest.raises(UnfitError, match=r'no argument "reasoning_efort"\.\n.*reasoning_effort'):
        renderer_for("gptoss", template_arguments={"reasoning_efort": "low"})


def test_a_mode_that_is_given_stays():
    thinking = renderer_for("qwen3_5_nothink", template_arguments={"enable_thinking": True})
    assert marked(thinking, ROWS["plain"])[0].endswith("<think>\n⟦\n</think>\n\nFour.<|im_end|>⟧\n")
    with pytest.raises(RowError, match="has reasoning, and the template argument enable_thinking turns thinking off"):
        text_with(thinking, "reasoning", enable_thinking=False)


@pytest.mark.parametrize(("name", "written"), [("gptoss", "date: 2031-03-04\n"), ("llama3_2", "Date: 04 Mar 2031\n")])
def test_the_date_is_the_recipes(name, written):
    assert written in text_with(renderer_for(name, template_date=date(2031, 3, 4)), "call")


def test_the_cache_knows_the_arguments_and_the_date_where_the_template_writes_it():
    path = write_jsonl("a.jsonl", [chat("a", "b")])
    settings = ["data.template_date=2031-03-04", "data.template_date=2031-03-05"]
    assert len({load(path, setting).corpus.train.store.folder for setting in settings}) == 1
    settings.append("data.template_arguments.date_string=never")
    assert len({load(path, "data.chat_template=llama3_2", setting).texts[0] for setting in settings}) == 3


def long_rows(count):
    def exchanges(text, thoughts):
        return [message for n in range(count) for message in (user(f"{text} {n}?"), reply(f"A{n}.", thoughts))]

    return {
        "loop": agent(1, count, thinks=True),
        "loops": agent(3, count // 3, thinks=True),
        "control token": exchanges("Is <eos> number", None),
        "reasoning": exchanges("Q", "Hm."),
    }


@pytest.mark.parametrize(
    "name", ["glm4_7", "qwen3_5_think", "mistral", "qwen3_8", pytest.param("gemma4_v10", marks=pytest.mark.slow)]
)
def test_leaping_over_turns_gives_what_rendering_each_gives(name, monkeypatch):
    renderer, rows = renderer_for(name), [long_rows(24)[kind] for kind in ("loops", "control token")]
    leapt = [marked(renderer, row) for row in rows]
    monkeypatch.setattr(turns, "_AT_ONCE", 1000)
    assert leapt == [marked(renderer, row) for row in rows]


@pytest.mark.parametrize(
    ("kind", "overlong"),
    [("loop", "truncate"), ("control token", "truncate"), ("reasoning", "truncate"), ("reasoning", "split")],
)
def test_four_times_the_turns_take_about_four_times_the_rendering(kind, overlong, monkeypatch):
    sizes, render = [], Template.render
    monkeypatch.setattr(Template, "render", lambda self, m, *a, **k: sizes.append(len(m)) or render(self, m, *a, **k))
    renderer, work = renderer_for("glm4_7", max_length=128 if kind == "reasoning" else 1 << 20, overlong=overlong), []
    for count in (80, 320):
        sizes.clear()
        renderer.example(content_of(long_rows(count)[kind]), tally := Tally())
        work.append(sum(sizes))
    assert work[1] < 5.5 * work[0]
    if (kind, overlong) == ("reasoning", "truncate"):
        whole = sum(len(f"Hm.</think>A{n}.") + 1 for n in range(320))
        assert tally.counts["estimated"] == 1 and whole / 3 < tally.counts["truncated_targets"] < whole


HUGE = "rain in Lima, " * 3000


@pytest.mark.parametrize(
    "row",
    [
        {"text": HUGE},
        {"prompt": "a", "completion": HUGE},
        {"prompt": HUGE + "Now?", "chosen": "Yes.", "rejected": HUGE},
        {"prompt": "a", "chosen": HUGE, "rejected": "No."},
    ],
    ids=range(4),
)
def test_of_a_huge_row_little_more_is_tokenized_than_is_kept(row, monkeypatch):
    renderer, content = (
        renderer_for("qwen2_5", max_length=200, overlong="truncate"),
        normalize(row, {}, "chosen" in row, print).content,
    )
    exact = renderer.example(content, counted := Tally())
    sizes, original = [], encode.Encoder._encode
    monkeypatch.setattr(encode, "_ALWAYS_READ", 1000)
    monkeypatch.setattr(encode.Encoder, "_encode", lambda self, t, **k: sizes.append(len(t)) or original(self, t, **k))
    quick = renderer.example(content, estimated := Tally())
    assert max(sizes) < 7000 and estimated.counts["estimated"] == 1
    assert [(t.ids.tolist(), t.trained.tolist()) for t in quick] == [
        (t.ids.tolist(), t.trained.tolist()) for t in exact
    ]
    for name in ("truncated_tokens", "truncated_targets"):
        assert estimated.counts[name] == pytest.approx(counted.counts[name], rel=0.05)

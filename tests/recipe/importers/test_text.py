"""The text and the masks that imported configs give. What is expected is written out from each trainer's formats."""

import pytest

from tests.support.data import Loaded, tokenizer_of
from tests.support.peer_configs import LORA, axolotl, llama_factory
from tests.support.runs import write_jsonl
from trainer.data.chat.render import Renderer
from trainer.data.chat.template import choose
from trainer.data.corpus import find_sources, open_corpus, prepare_found
from trainer.data.summary import summarize
from trainer.workflows.recipes import runnable_recipe

ALPACA = [
    {"instruction": "Add {them}.", "input": "1 and 2", "output": "3", "system": "Unused.", "reasoning": "Unused."},
    {"instruction": "Greet.", "input": "", "output": "Hello"},
]


def prepared(file, rows, path="rows.jsonl"):
    write_jsonl(path, rows)
    recipe, tokenizer = runnable_recipe(file), tokenizer_of("llama")
    renderer = Renderer(tokenizer, choose(recipe.data.chat_template, tokenizer), recipe.data, len(tokenizer))
    train = prepare_found(find_sources(recipe, {})[0], renderer, recipe.trains_on_pairs, None)
    corpus = open_corpus(recipe, train, None)
    assert not train.open().contents.problems
    return Loaded(corpus, summarize(corpus, []), None, tokenizer)


def from_axolotl(kind, rows, dataset=None, **keys):
    return prepared(axolotl(datasets=[{"path": "rows.jsonl", "type": kind} | (dataset or {})], **keys), rows)


@pytest.fixture
def bos():
    """What the tokenizer puts before a plain text."""
    return tokenizer_of("llama").decode(tokenizer_of("llama")("")["input_ids"])


@pytest.fixture
def eos():
    return tokenizer_of("llama").eos_token


def test_the_alpaca_prompt_is_word_for_word(bos, eos):
    data = from_axolotl("alpaca", ALPACA)
    assert data.texts == [
        f"{bos}Below is an instruction that describes a task, paired with an input that provides further context. "
        "Write a response that appropriately completes the request.\n\n"
        f"### Instruction:\nAdd {{them}}.\n\n### Input:\n1 and 2\n\n### Response:\n3{eos}",
        f"{bos}Below is an instruction that describes a task. Write a response that appropriately completes the "
        f"request.\n\n### Instruction:\nGreet.\n\n### Response:\nHello{eos}",
    ]
    assert data.trained == [f"3{eos}", f"Hello{eos}"]
    assert "reasoning, system" in data.said


def test_a_format_of_ones_own_takes_the_fields_and_the_system_prompt(bos, eos):
    kind = {
        **{"field_instruction": "q", "field_input": "more", "field_output": "a", "system_prompt": "Be {brief}."},
        **{
            "system_format": "<{system}>",
            "format": "{{{instruction}}} {input}:\n",
            "no_input_format": "{instruction}\n",
        },
    }
    rows = [{"q": "One", "more": "two", "a": "A"}, {"q": "Three", "a": "B", "system": "Own."}]
    assert from_axolotl(kind, rows).texts == [f"{bos}<Be {{brief}}.>{{One}} two:\nA{eos}", f"{bos}<Own.>Three\nB{eos}"]


def test_messages_are_read_by_their_mapped_keys_and_roles(eos):
    dataset = {
        **{"field_messages": "talk", "message_property_mappings": {"role": "who", "content": "text"}},
        **{"roles": {"user": ["caller"], "assistant": ["agent"]}, "drop_system_message": True},
        "message_field_training": "learn",
    }
    turns = [
        ("system", "S", None),
        ("caller", "Q", None),
        ("agent", "A", False),
        ("caller", "R", None),
        ("agent", "B", True),
    ]
    rows = [{"talk": [{"who": who, "text": text, "learn": learn} for who, text, learn in turns]}]
    jinja = "{% for m in messages %}{{ m.role }}:\n{{ m.content + eos_token }}{% endfor %}" + "{# long #}" * 40
    jinja += "{% if add_generation_prompt %}assistant:\n{% endif %}"
    data = from_axolotl("chat_template", rows, dataset, chat_template="jinja", chat_template_jinja=jinja)
    assert data.texts == [f"user:\nQ{eos}assistant:\nA{eos}user:\nR{eos}assistant:\nB{eos}"]
    assert data.trained == [f"B{eos}"]


def test_a_pair_in_a_format_of_ones_own(eos):
    kind = {"field_prompt": "q", "prompt_format": "[{system}] {prompt}\n"}
    kind |= {"chosen_format": "{chosen}!", "rejected_format": "{rejected}!"}
    data = from_axolotl(kind, [{"q": "Q", "chosen": "A", "rejected": "B"}], rl="dpo", **LORA)
    assert (data.texts, data.trained) == ([f"[] Q\nA!{eos}", f"[] Q\nB!{eos}"], [f"A!{eos}", f"B!{eos}"])


def test_duplicates_and_short_rows_go_before_any_are_held_out():
    rows = [{"text": f"Row number {number} has a few more words."} for number in (1, 2, 1, 3, 2, 4)] + [{"text": "a"}]
    data = from_axolotl("completion", rows, dataset_exact_deduplication=True, min_sample_len=6, val_set_size=1)
    kept = {*data.sources, data.corpus.held_out.source(0)}
    assert len(data.corpus.train) == 3 and kept == {f"rows.jsonl:{line}" for line in (1, 2, 4, 6)}
    assert data.corpus.notes == ("data.min_length leaves out 1 examples", "data.deduplicate leaves out 2 examples")


def test_llama_factory_joins_the_query_by_one_line_break_and_reads_no_other_column(eos):
    rows = [*ALPACA, {"instruction": "", "input": "Alone.", "output": "Yes"}]
    data = prepared(llama_factory(template="default"), rows, "data/rows.jsonl")
    asked = {"Add {them}.\n1 and 2": "3", "Greet.": "Hello", "Alone.": "Yes"}
    assert data.texts == [f"Human: {question}{eos}\nAssistant:{answer}{eos}\n" for question, answer in asked.items()]
    assert data.trained == [answer + eos for answer in asked.values()]


def test_llama_factorys_history_and_default_system_prompt(eos):
    described = {"columns": {"prompt": "q", "response": "a", "history": "before", "system": "role"}}
    rows = [{"q": "Q", "a": "A", "before": [["P", "O"]]}, {"q": "R", "a": "B", "role": "Own."}]
    data = prepared(llama_factory(described, template="llama2", default_system="Be {x}."), rows, "data/rows.jsonl")
    bos = tokenizer_of("llama").bos_token
    assert data.texts == [
        f"{bos}[INST] <<SYS>>\nBe {{x}}.\n<</SYS>>\n\nP [/INST] O{eos}{bos}[INST] Q [/INST] A{eos}",
        f"{bos}[INST] <<SYS>>\nOwn.\n<</SYS>>\n\nR [/INST] B{eos}",
    ]
    assert data.trained == [f" {answer}{eos}" for answer in "OAB"]


def test_llama_factorys_tags_name_the_messages_of_a_pair(eos):
    described = {
        "formatting": "sharegpt",
        "ranking": True,
        "columns": {"messages": "m", "chosen": "c", "rejected": "r"},
    }
    described["tags"] = {"role_tag": "by", "content_tag": "said", "user_tag": "me", "assistant_tag": "it"}
    rows = [{"m": [{"by": "me", "said": "Q"}], "c": {"by": "it", "said": "A"}, "r": {"by": "it", "said": "B"}}]
    data = prepared(llama_factory(described, stage="dpo", template="llama3"), rows, "data/rows.jsonl")
    assert data.trained == ["A<|eot_id|>", "B<|eot_id|>"]


@pytest.mark.parametrize(
    "reply",
    [
        "<reasoning> Add. </reasoning>\n3",
        "<|begin_of_thought|>\nAdd.\n<|end_of_thought|>\n<|begin_of_solution|>\n3\n<|end_of_solution|>",
    ],
)
def test_split_thinking_writes_thoughts_as_the_template_does(reply):
    rows = [{"messages": [{"role": "user", "content": "1+2?"}, {"role": "assistant", "content": reply}]}]
    data = from_axolotl("chat_template", rows, {"split_thinking": True}, chat_template="qwen3")
    assert "assistant\n<think>\nAdd.\n</think>\n\n3<|im_end|>" in data.texts[0]

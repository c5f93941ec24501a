"""Prompts as examples: what the model is asked, and what is kept beside it for rewards."""

from pathlib import Path

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from tests.support.oracle import corpus_of
from tests.support.runs import chat, phrase, tiny_recipe
from trainer.batching.partition import Partitioning, partition
from trainer.data.cases import prompt_case
from trainer.data.chat.render import Renderer, Tally
from trainer.data.chat.template import choose
from trainer.data.examples import Conversation
from trainer.errors import UnfitError
from trainer.model.loading.source import find_model
from trainer.recipe.load import load_recipe
from trainer.recipe.schema import Data

GRPO = {"type": "grpo", "rewards": "length", "max_new_tokens": 10}
ASKED = [{"role": "user", "content": "How many?"}]


def prepared(rows, *words, family="llama"):
    recipe = load_recipe(tiny_recipe(family, rows, rows, objective=GRPO), words)
    return corpus_of(recipe).train, find_model(recipe.model).tokenizer()


def test_a_prompt_in_any_layout_is_the_templates_own_with_its_reference_and_columns():
    rows = [
        {"question": "How many?", "answer": "Four.\n#### 4"},
        {"question": "How many?", "answer": 4},
        {"prompt": "How many?", "solution": {"value": 4}, "level": 0.5},
        {"prompt": ASKED, "tests": ["assert f()"]},
        chat("How many?", "4"),
        {"instruction": "How many?", "input": "", "output": ""},
        {"prompt": "How many?", "chosen": "4", "rejected": "5"},
    ]
    split, tokenizer = prepared(rows)
    cases = [prompt_case(split, position) for position in range(len(split))]
    wanted = tokenizer.apply_chat_template(ASKED, add_generation_prompt=True, return_dict=False)

    assert [case.prompt_ids for case in cases] == [wanted] * len(rows) and [case.row for case in cases] == rows
    assert [case.answer for case in cases] == ["Four.\n#### 4", "4", "", "", "4", "", "4"]
    assert [tokenizer.decode(case.answer_ids) for case in cases] == [case.answer for case in cases]
    assert [at for at, case in enumerate(cases) if case.prompt != "How many?"] == [3, 4] and cases[3].prompt == ASKED


@pytest.mark.parametrize("thinks", [True, False])
def test_a_prompt_ends_as_the_template_has_it_in_the_recipes_mode(thinks):
    mode = f"data.template_arguments={{enable_thinking: {thinks}}}"
    split, tokenizer = prepared([{"prompt": "How many?"}, chat("How many?", "4")], mode, family="qwen3_5_moe")
    wanted = tokenizer.apply_chat_template(ASKED, add_generation_prompt=True, enable_thinking=thinks, return_dict=False)

    assert split[0][0].ids.tolist() == split[1][0].ids.tolist() == wanted


def test_another_reference_or_column_is_other_data():
    rows = [{"prompt": "How many?", "answer": "4", "level": 1}]
    changed = [rows, [rows[0] | {"answer": "5"}], [rows[0] | {"level": 2}]]

    assert len({prepared(own)[0].digest for own in changed}) == 3


def test_a_long_prompt_loses_its_start_or_is_left_out_and_keeps_its_own_row():
    rows = [{"prompt": phrase(1, 60), "level": 1}, {"prompt": "How many?", "level": 2}]
    whole, cut = (prepared(rows, *words)[0][0][0].ids.tolist() for words in ([], ["data.max_prompt_length=40"]))
    dropped = prepared(rows, "data.max_length=40", "data.overlong=drop")[0]

    assert cut == whole[:1] + whole[-39:] and len(dropped) == 1 and prompt_case(dropped, 0).row == rows[1]
    with pytest.raises(UnfitError, match="cannot be split"):
        prepared(rows, "data.overlong=split")


@pytest.mark.parametrize(("ranks", "lockstep"), [(1, False), (2, False), (2, True)])
def test_a_group_that_fits_a_micro_batch_is_not_parted(ranks, lockstep):
    split = prepared([{"prompt": phrase(n, 20)} for n in range(4)])[0]
    groups = [split.planned(position) for position in range(4)]
    parts = partition(groups, Partitioning(ranks, 190, True, True, False, 1e9, lockstep))

    assert [len(micro.sequences) for rank in parts for micro in rank] == [8] * 4


def test_the_default_learning_rate_suits_rewards():
    words = ["model.name=m", "data.train=d", "objective.type=grpo", "objective.rewards=length"]
    Path("bare.yaml").write_text("name: bare")
    rates = [load_recipe("bare.yaml", [*words, *more]).training.learning_rate for more in ([], ["adapter.type=none"])]

    assert rates == [1e-5, 1e-6]
    assert load_recipe("bare.yaml", [*words, "training.learning_rate=2e-4"]).training.learning_rate == 2e-4


def started(content, **more):
    return [*ASKED, {"role": "assistant", "content": content} | more]


def test_a_prompt_column_that_ends_in_an_assistants_turn_is_gone_on_from():
    rows = [{"prompt": started("Step 1:")}, {"prompt": started("Step 1:"), "answer": "4"}, {"messages": started("4")}]
    split, tokenizer = prepared(rows)
    cases = [prompt_case(split, position) for position in range(3)]
    continued = tokenizer.apply_chat_template(started("Step 1:"), continue_final_message=True, return_dict=False)

    assert cases[0].prompt_ids == cases[1].prompt_ids == continued and cases[1].prompt == started("Step 1:")
    assert cases[2].prompt_ids == tokenizer.apply_chat_template(ASKED, add_generation_prompt=True, return_dict=False)
    assert [(case.prefill, case.answer) for case in cases] == [("Step 1:", ""), ("Step 1:", "4"), ("", "4")]


@pytest.mark.parametrize("prompt", [started("<think>\nLet me see,"), started("", reasoning_content="Let me see,")])
def test_a_prefill_may_end_within_its_thoughts(prompt):
    split, tokenizer = prepared([{"prompt": prompt}], family="qwen3_5_moe")

    assert tokenizer.decode(split[0][0].ids).endswith("<|im_start|>assistant\n<think>\nLet me see,")


def test_a_prompt_that_holds_the_template_gets_it_once_or_is_refused():
    tokenizer = prepared([{"prompt": ASKED}])[1]
    text = tokenizer.apply_chat_template(ASKED, add_generation_prompt=True, tokenize=False) + "So"
    refused = prepared([{"prompt": text}, {"prompt": ASKED}])[0]
    assert len(refused) == 1 and "set data.chat_template=plain" in str(refused.store.problems)
    split, tokenizer = prepared([{"prompt": text}], "data.chat_template=plain")

    assert tokenizer.decode(split[0][0].ids) == text


@pytest.mark.parametrize("answer", [["foal", "colt"], {"target": ["foal", "colt"]}])
def test_each_answer_in_a_list_is_a_reference(answer):
    case = prompt_case(prepared([{"prompt": "A young horse?", "answer": answer}])[0], 0)

    assert (case.answer, case.references) == ("foal", ["foal", "colt"])


@pytest.mark.parametrize("ending", ["\\n\\n", " ", ":", "\\n"])
def test_a_prompt_has_the_tokens_that_training_shows_before_a_reply(ending):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    learner = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    backend.train_from_iterator(["Reply a Four\n\n"], learner)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>")
    source = (
        "{% for m in messages %}{% if m.role == 'user' %}{{ m.content + ' Reply" + ending + "' }}"
        "{% else %}{{ m.content + eos_token }}{% endif %}{% endfor %}"
    )
    renderer = Renderer(tokenizer, choose(source, tokenizer), Data(train="unused"), len(tokenizer))
    [trained] = renderer.example(Conversation(started("Four", trained=True), []), Tally())
    prompt = renderer.prompt(Conversation(ASKED, []), None, Tally())[0]

    assert prompt.ids.tolist() == trained.ids[~trained.trained].tolist()

import json
import time
from functools import cache
from pathlib import Path

import psutil
import pytest
from pydantic import TypeAdapter, ValidationError

from tests.support.templates import renderer_for
from trainer.data.cases import Case
from trainer.errors import TrainerError
from trainer.generation.replies import ReplyParser
from trainer.generation.reply_format import format_of
from trainer.recipe.rewards import KEY, Rewards, weighted
from trainer.rewards import judge as metrics
from trainer.rewards.judge import Judge

FUNCTIONS = """
import asyncio, json, os, pathlib, random, re, subprocess

def seen(prompts, completions, completion_ids, trainer_state, log_metric, log_extra, **columns):
    log_metric("rows", len(prompts))
    log_extra("upper", [str(completion).upper() for completion in completions])
    given = dict(prompts=prompts, completions=completions, ids=completion_ids, step=trainer_state.global_step)
    pathlib.Path("seen.json").write_text(json.dumps(given | columns))
    return [1] * len(prompts)

arrived = []

async def waits_for_the_others(completions, n):
    arrived.append(n)
    while len(arrived) < 3:
        await asyncio.sleep(0.01)
    return n

def draws(completions):
    return [random.random() for _ in completions]

def faulty(completions, n, how):
    if n[0] == 2:
        pathlib.Path("child").write_text(str(subprocess.Popen(["sleep", "60"]).pid))
        return [eval(how)] * len(n)
    return n
"""


@pytest.fixture(autouse=True)
def _functions(_own_folder):
    Path("mine.py").write_text(FUNCTIONS)


def rewards(*entries):
    return TypeAdapter(Rewards).validate_python(list(entries))


def case(wanted="", line=1, **rest):
    return Case(position=0, turn=0, source=f"a.jsonl:{line}", prompt_ids=[line], answer_ids=[], answer=wanted, **rest)


@cache
def parser():
    renderer = renderer_for("qwen3")
    return ReplyParser(renderer.tokenizer, format_of(renderer))


def written(text):
    return parser().parse_text(text, [])


def scores(entry, pairs, **row):
    with Judge(rewards(entry), KEY, parser()) as judge:
        batch = [(case(wanted, row=row), written(text)) for wanted, text in pairs]
        return next(iter(judge.score([batch])[0].scores.values()))


def numbered_groups():
    return [[(case(line=n, row={"n": n}), written("a"))] * 2 for n in (1, 2, 3)]


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.mark.parametrize(
    ("entry", "table"),
    [
        ("exact_match", [("Paris", "<think>Lyon?</think> paris.", 1), ("So\n#### 7", "#### 8", 0), ("", "", None)]),
        ("math_equal", [(r"\frac{1}{2}", r"So it is \boxed{0.5}.", 1), ("12", "", 0), ("", "3", None)]),
        (
            "tool_call_correct",
            [
                (call("f", a=1, b=2), call("f", b=2.0, a=1), 1),
                (call("f", a=1), call("f", a="1"), 0),
                (call("f", a=1), "I cannot.", 0),
                ("Hello", call("f"), 0),
                ("Hello", "Hi", 1),
            ],
        ),
        ("valid_json", [("", ' {"a": 1}\n', 1), ("", "[]", 1), ("", "7", 0), ("", "[NaN]", 0), ("", "[" * 9999, 0)]),
        ({"name": "valid_json", "options": {"keys": "a"}}, [("", '{"a": 1}', 1), ("", "{}", 0), ("", '["a"]', 0)]),
        ({"name": "regex", "options": {"pattern": "^<think>"}}, [("", "<think>a</think>b", 1), ("", "b", 0)]),
        ("length", [("", "abc", -0.03)]),
        (
            {"name": "length", "options": {"min_tokens": 2, "max_tokens": 3}},
            [("", "", -0.02), ("", "abc", 0), ("", "abcd", -0.01)],
        ),
        ({"name": "exact_match", "options": {"column": "gold"}}, [("1", "0", 1), ("1", "1", 0)]),
    ],
)
def test_built_in_rewards_give_known_values(entry, table):
    assert scores(entry, [row[:2] for row in table], gold=0) == [row[2] for row in table]


@pytest.mark.parametrize("gold", [["colt", "foal"], {"ground_truth": "foal"}, {"text": ["foal"], "answer_start": [3]}])
def test_any_answer_of_a_list_is_right(gold):
    entry = {"name": "exact_match", "options": {"column": "gold"}}

    assert scores(entry, [("", "Foal"), ("", str(gold)), ("", "3")], gold=gold) == [1, 0, 0]


def test_a_row_without_an_answer_is_compared_with_its_solution():
    assert scores("exact_match", [("", "4"), ("", "5"), ("5", "4")], solution=4) == [1, 0, 0]


def test_only_the_answer_is_graded_and_json_may_start_in_the_prefill():
    listed, started = case("colt", references=["colt", "18"]), case("18", prefill='{"a":')
    batch = [
        (listed, written("<think>It may be 18")),
        (listed, written("<think>20?</think>18")),
        (started, written("1}")),
    ]
    with Judge(rewards("last_number_match", "valid_json"), KEY, parser()) as judge:
        assert judge.score([batch])[0].scores == {"last_number_match": [0, 1, 0], "valid_json": [0, 0, 1]}


@pytest.mark.slow
def test_a_tower_of_powers_is_wrong_and_stops_nothing(monkeypatch):
    monkeypatch.setattr(metrics, "_BUILT_IN_SECONDS", 4)
    assert scores("math_equal", [("3", "3"), ("3", r"\boxed{9^{9^{9^{9^9}}}}"), ("3", "3")]) == [1, 0, 1]


def test_a_function_gets_what_trl_gives_it():
    chat = [{"role": "user", "content": "Hi"}]
    made = written("<think>a</think>\n<|im_start|>b")
    with Judge(rewards({"name": "mine.py:seen", "options": {"strict": True}}), KEY, parser()) as judge:
        [verdict] = judge.score([[(case("b", prompt=chat, row={"n": 1}), made)]], step=4, columns=["other"])
    seen = json.loads(Path("seen.json").read_text())
    assert seen.pop("completions")[0][0].items() >= {"role": "assistant", "content": "<think>a</think>\nb"}.items()
    columns = {"n": [1], "other": [None], "references": ["b"], "strict": True}
    assert seen == {"prompts": [chat], "ids": [[*made.ids, parser().tokenizer.eos_token_id]], "step": 4} | columns
    assert verdict.metrics == {"rows": [1]} and list(verdict.extras) == ["upper"]


@pytest.mark.slow
def test_trls_own_functions_run_unchanged():
    from trl import rewards as theirs

    names, texts = ["accuracy_reward", "think_format_reward"], [r"<think>Hm.</think> \boxed{\frac{2}{6}}", r"\boxed{1}"]
    asked = case(prompt=[{"role": "user", "content": "?"}], row={"solution": r"$\frac{1}{3}$"})
    with Judge(rewards(*(f"trl.rewards:{name}" for name in names)), KEY, parser()) as judge:
        [verdict] = judge.score([[(asked, written(text)) for text in texts]])
    completions = [[{"role": "assistant", "content": text}] for text in texts]
    for name in names:
        wanted = getattr(theirs, name)(completions=completions, solution=[asked.row["solution"]] * 2)
        assert verdict.scores[name] == wanted == [1, 0]


def test_async_functions_run_together_and_draws_do_not_depend_on_the_other_groups():
    with Judge(rewards("mine.py:waits_for_the_others", "mine.py:draws"), KEY, parser(), seconds=20) as judge:
        together, alone = judge.score(numbered_groups()), judge.score(numbered_groups()[2:])
    assert metrics.joined(together)["waits_for_the_others"] == [1, 1, 2, 2, 3, 3]
    assert together[2].scores == alone[0].scores and len(set(metrics.joined(together)["draws"])) == 6


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("1 / 0", r"mine.py:\d+, in faulty: ZeroDivisionError"),
        ("float('nan')", "returned nan"),
        ("'1'", "returned '1'"),
        ("os._exit(3)", "ended its process with code 3"),
        ("re.match('(a+)+b', 'a' * 99)", "did not return in 1 s"),
    ],
)
def test_a_fault_names_its_row_and_leaves_no_process(how, message):
    seconds = 1 if "return in" in message else 60
    judge = Judge(rewards({"name": "mine.py:faulty", "options": {"how": how}}), KEY, parser(), seconds=seconds)
    with pytest.raises(TrainerError, match=rf"(?s)^objective.rewards: .*{message}.*\nThe row is a.jsonl:2.$"):
        judge.score(numbered_groups())
    child, deadline = int(Path("child").read_text()), time.monotonic() + 10
    while psutil.pid_exists(child) and psutil.Process(child).status() != psutil.STATUS_ZOMBIE:
        assert time.monotonic() < deadline


def test_weights_apply_to_the_functions_that_judged():
    both = rewards({"name": "exact_match", "weight": 2}, {"name": "length", "weight": -0.5, "label": "long"})
    assert weighted(both, {"exact_match": [1, None, None], "long": [4, 4, None]}) == [0, -2, None]


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        (["exact"], 'Did you mean "exact_match"'),
        (["regex"], "in regex, options.pattern is missing. Write a reward like"),
        ([{"name": "regex", "pattern": "a"}], 'unknown key "pattern". Known: name, weight, options, label'),
        ([{"name": "regex", "options": {"pattern": "("}}], "no regular expression"),
        ([{"name": "regex", "options": {"pattern": "\bword"}}], "single quotes"),
        ([{"name": "length", "options": {"max": 3}}], 'unknown key "options.max". Known: min_tokens, max_tokens'),
        (["a.py:f", "b.py:f"], 'two rewards are called "f"'),
        ([{"name": "length", "weight": 0}], "at least one reward"),
    ],
)
def test_a_mistake_in_a_reward_says_what_to_write(entries, message):
    with pytest.raises(ValidationError, match=message):
        rewards(*entries)

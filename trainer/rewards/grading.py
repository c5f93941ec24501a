"""Compare a generated reply with the one in the data."""

import json
import re
from decimal import Decimal
from typing import Any, Literal

from trainer.data.examples import Message
from trainer.generation.replies import calls_of
from trainer.rewards.graders import FINAL_ANSWER

Task = Literal["call", "final_answer", "short_answer", "no_call"]
SHORT_WORDS = 5
_OF_CALLS = ("tool_call_parses", "tool_name_correct", "tool_arguments_correct")
MARKS = ("exact_match", "last_number_match", *_OF_CALLS, "no_call_correct")
_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?")


def tasks_of(replies: list[Message]) -> list[list[Task]]:
    """What can be graded in each of the data's replies. Free text has no one right answer, even when it is short."""
    has_calls = any(map(calls_of, replies))
    is_short = [not calls_of(reply) and 0 < len(reply["content"].split()) <= SHORT_WORDS for reply in replies]
    mostly_short = 2 * sum(is_short) >= len(replies)

    def tasks(reply: Message, short: bool) -> list[Task]:
        if calls_of(reply):
            return ["call"]
        found: list[Task] = ["no_call"] if has_calls else []
        if FINAL_ANSWER.search(reply["content"].rpartition("\n")[2]):  # on an earlier line, it is a Markdown heading
            return [*found, "final_answer"]
        return [*found, "short_answer"] if short and mostly_short else found

    return list(map(tasks, replies, is_short))


def grade(task: Task, wanted: Message, given: Message) -> dict[str, bool]:
    calls, wanted_calls = calls_of(given), calls_of(wanted)
    if task == "call":  # the order of parallel calls is free
        return {
            "tool_call_parses": bool(calls),
            "tool_name_correct": sorted(c["name"] for c in calls) == sorted(c["name"] for c in wanted_calls),
            "tool_arguments_correct": sorted(map(_canonical, calls)) == sorted(map(_canonical, wanted_calls)),
        }
    if task == "no_call":
        return {"no_call_correct": not calls}
    if task == "short_answer":
        return {"exact_match": _plain(given["content"]) == _plain(wanted["content"])}
    answer = _plain(FINAL_ANSWER.findall(wanted["content"])[-1])
    marks = {"exact_match": [_plain(found) for found in FINAL_ANSWER.findall(given["content"])[-1:]] == [answer]}
    if isinstance(answer, Decimal):  # fair to a base model, which was never told to write ####
        marks["last_number_match"] = [_plain(found) for found in _NUMBER.findall(given["content"])[-1:]] == [answer]
    return marks


def mark(name: str, wanted: Message, given: Message) -> float | None:
    """Give one of MARKS, for a recipe that asks for it by name: at any length, and None only where it cannot apply."""
    task: Task = "short_answer"
    if calls_of(wanted):
        task = "call"
    elif name == "no_call_correct":
        task = "no_call"
    elif FINAL_ANSWER.search(wanted["content"].rpartition("\n")[2]):
        task = "final_answer"
    elif name == "last_number_match" and (numbers := _NUMBER.findall(wanted["content"])):
        task, wanted = "final_answer", wanted | {"content": f"#### {numbers[-1]}"}
    found = grade(task, wanted, given).get(name)
    return None if found is None else float(found)


def _plain(text: str) -> str | Decimal:
    """Without regard to letter case, spacing or a closing full stop; a number by its value."""
    text = " ".join(text.casefold().split()).removesuffix(".")
    number = text.removeprefix("$")
    return Decimal(number.replace(",", "")) if _NUMBER.fullmatch(number) else text


def _canonical(call: dict[str, Any]) -> str:
    """The same for any order of keys, and for 5 and 5.0; not for 5 and "5", nor for 1 and true."""

    def whole(written: str) -> float:
        return int(value) if (value := float(written)).is_integer() else value

    return json.dumps(json.loads(json.dumps(call), parse_float=whole), sort_keys=True)

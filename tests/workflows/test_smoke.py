"""What `--smoke` changes in a recipe."""

from tests.support.commands import command
from tests.support.runs import chat, phrase, write_jsonl


def test_long_rows_of_the_users_own_meet_the_recipes_limit_and_not_a_lower_one():
    rows = write_jsonl("long.jsonl", [chat("a", phrase(number, 1500)) for number in range(2)])
    code, out, err = command("check", "zen-coder-flash", "--smoke", f"data.train={rows}")
    assert code == 0 and "data.max_length" not in out + err and "truncated" not in out

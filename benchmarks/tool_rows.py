"""Write tool conversations that share next to nothing and are mostly trained, as a file for `steps`.

Each has one of GSM8K's questions, a call to a calculator of its own name, and a long answer of worked solutions.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.common import files_or_shared

ROWS, CHARACTERS = 64, 2700


def conversation(number: int, problems: Iterator[dict[str, str]]) -> dict[str, Any]:
    name, parameters = f"calculator_{number}", {"type": "object", "properties": {"sum": {"type": "string"}}}
    call = {"type": "function", "function": {"name": name, "arguments": {"sum": f"{number} * 2"}}}
    messages = [
        {"role": "system", "content": f"Case {number}. Show each step."},
        {"role": "user", "content": next(problems)["question"]},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": str(2 * number)},
    ]
    row = {"messages": messages, "tools": [{"type": "function", "function": {"name": name, "parameters": parameters}}]}
    room, answer = CHARACTERS - len(json.dumps(row)), ""
    while len(answer) < room:
        answer += "{question}\n{answer}\n\n".format_map(next(problems))
    messages.append({"role": "assistant", "content": answer[:room].strip()})
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("gsm8k", nargs="*", type=Path, help="a JSONL file of questions and answers")
    given = parser.parse_args()
    source = files_or_shared(given.gsm8k, ["gsm8k_train.jsonl"])[0]
    problems = map(json.loads, source.read_text(encoding="utf-8").splitlines())
    rows = [conversation(number, problems) for number in range(ROWS)]
    given.output.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


if __name__ == "__main__":
    main()

"""Hold what an agent's log says as a tree of turns, in which each path from a root to a leaf is one conversation."""

import json
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from trainer.data.formats.parts import joined
from trainer.data.read import strict_json
from trainer.errors import RowError

Record = dict[str, Any]
"""One line of a log, one event, or one whole trajectory."""

Place = tuple[int, int]
"""The index of a file in its source, and a line of it."""

_IMAGES = ("image", "image_url", "input_image")


@dataclass(eq=False)
class Turn:
    """One message. A reply also holds its thoughts, its calls and their results, wherever the log has those."""

    role: str  # system, user, assistant, or context for what the agent's program adds to the message before
    place: Place
    agent: Any = None  # tells a sub-agent from the main one
    event: Any = None  # the log's id for it
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: dict[str, Record] = field(default_factory=dict)  # each call's name and arguments, by its id
    results: dict[str, str] = field(default_factory=dict)
    trained: bool = True


@dataclass(eq=False, repr=False)
class Node:
    """A turn after a certain past. A turn that a compaction keeps stands in a second node."""

    turn: Turn
    parent: "Node | None"
    is_leaf: bool = True


def turns_up_to(node: Node | None) -> list[Turn]:
    turns = []
    while node:
        turns.append(node.turn)
        node = node.parent
    return turns[::-1]


class Log:
    """The base of each agent's reader, which `read`s one record after another into the tree."""

    name: str
    spans_records = True  # False where one record is a whole trajectory
    keeps_last_turns = False  # whether what follows the last reply stays in a conversation

    def __init__(self, left_out: Counter[str]) -> None:
        self.left_out = left_out
        self.place: Place = (0, 0)  # of the record that is being read
        self.agent: Any = None
        self.last: Node | None = None  # which the next turn follows
        self.nodes: list[Node] = []
        self.system: dict[Any, str] = {}  # this and the tools by agent
        self.tools: dict[Any, list[Record]] = {}
        self.columns: Record = {}  # other values of the row, such as a label
        self._callers: dict[str, Turn] = {}

    @staticmethod
    def recognizes(record: Record) -> bool:
        raise NotImplementedError

    def read(self, record: Record) -> None:
        raise NotImplementedError

    def append(self, turn: Turn) -> Turn:
        if self.last:
            self.last.is_leaf = False
        self.last = Node(turn, self.last)
        self.nodes.append(self.last)
        return turn

    def add(self, role: str, content: Any = None, event: Any = None) -> Turn:
        """Begin a turn after the last one."""
        return self.append(Turn(role, self.place, self.agent, event, [self.text(content)]))

    def start_afresh(self, kept: list[Turn]) -> None:
        """Begin a conversation whose past is these turns alone."""
        self.last = None
        for turn in kept:
            self.append(turn)

    def text(self, content: Any) -> str:
        """Return the text of a string or of typed parts. An image leaves a mark."""
        if isinstance(content, str | None):
            return content or ""
        texts = []
        for part in content if isinstance(content, list) else [content]:
            if isinstance(part, str):
                texts.append(part)
            elif isinstance(part.get("text"), str):
                texts.append(part["text"])
            elif part.get("type") in _IMAGES:
                self.left_out["images"] += 1
                texts.append("[image]")
            elif part.get("type") == "tool_reference":
                texts.append(str(part["tool_name"]))
            else:
                self.left_out["parts that are not text"] += 1
        return joined(texts)

    def think(self, reply: Turn, thought: Any) -> None:
        if text := self.text(thought):
            reply.thoughts.append(text)
        else:
            self.left_out["encrypted thoughts"] += 1

    def call(self, reply: Turn, identifier: Any, name: str, arguments: Any) -> None:
        """Add a call to a reply. One whose arguments are no JSON object stays as context, and is not trained."""
        try:
            values = strict_json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
        except RowError:
            values = None
        if not isinstance(values, dict):
            values = {"input": arguments if isinstance(arguments, str) else json.dumps(arguments)}
            self.left_out["replies with a malformed call (kept as context)"] += reply.trained
            reply.trained = False
        reply.calls[str(identifier)] = {"name": name, "arguments": values}
        self._callers[str(identifier)] = reply

    def answer(self, identifier: Any, content: Any) -> None:
        """Give the latest call with this id its result."""
        caller = self._callers.pop(str(identifier), None)
        if caller is None:
            self.left_out["results without a call"] += 1
        else:
            caller.results[str(identifier)] = self.text(content)

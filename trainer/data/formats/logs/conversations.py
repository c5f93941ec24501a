"""Write each path through a log's tree as a row of messages, so that every reply is trained exactly once."""

from collections.abc import Iterator
from typing import Any

from trainer.data.examples import Message
from trainer.data.formats.logs.log import Log, Node, Place, Turn, turns_up_to


class LogRow(dict[str, Any]):
    """A row of `messages` and `tools` that was made from an agent's log."""

    layout: str


def conversations(log: Log) -> Iterator[tuple[Place, LogRow]]:
    """Yield each conversation at the place of its first trained reply.

    A reply that an earlier branch has trained, or that a compaction has kept, is context with a weight of 0.
    """
    written: set[Turn] = set()
    for leaf in _ends(log):
        turns = _usable(log, turns_up_to(leaf))
        new = [turn for turn in turns if turn.role == "assistant" and turn.trained and turn not in written]
        if not new:
            continue
        messages = _messages(log, turns, set(new), written)
        written.update(turns)
        row = LogRow(log.columns | {"messages": messages})
        if log.tools.get(new[0].agent):
            row["tools"] = log.tools[new[0].agent]
        row.layout = log.name
        yield new[0].place, row
    for turn in {node.turn for node in log.nodes} - written:
        if turn.role == "assistant" and turn.trained:
            log.left_out["replies that are empty or follow no prompt"] += 1
        elif turn.role == "user":
            log.left_out["messages that got no reply"] += 1


def _ends(log: Log) -> Iterator[Node]:
    """Yield the leaves of true branches. A message that got no reply, beside the way that went on, begins none."""
    continued: set[Node] = set()  # the nodes that a reply follows, however much later
    for node in log.nodes:
        earlier = node.parent if _is_reply(node.turn) else None
        while earlier and earlier not in continued:
            continued.add(earlier)
            earlier = earlier.parent
    for leaf in (node for node in log.nodes if node.is_leaf):
        last: Node | None = leaf
        while last and not _is_reply(last.turn):
            last = last.parent
        if last and last not in continued:
            yield leaf


def _is_reply(turn: Turn) -> bool:
    return turn.role == "assistant" and bool(turn.calls or _joined(turn.texts))


def _usable(log: Log, turns: list[Turn]) -> list[Turn]:
    """Leave out the replies before any prompt, those that say nothing, and what follows the last reply."""
    usable: list[Turn] = []
    is_asked = False
    for turn in turns:
        has_text = bool(_joined(turn.texts).strip())
        is_asked = is_asked or (turn.role == "user" and has_text)
        if turn.role == "assistant" and not is_asked:
            continue
        if has_text or turn.calls:
            usable.append(turn)
    while usable and usable[-1].role != "assistant" and not log.keeps_last_turns:
        usable.pop()
    return usable


def _messages(log: Log, turns: list[Turn], trained: set[Turn], written: set[Turn]) -> list[Message]:
    messages: list[Message] = []
    if system := log.system.get(turns[-1].agent):
        messages.append({"role": "system", "content": system})
    for turn in turns:
        if turn.role != "assistant":
            _append(messages, {"role": _role(turn, messages), "content": _joined(turn.texts)})
            continue
        is_last = turn is turns[-1]
        calls = {key: call for key, call in turn.calls.items() if is_last or key in turn.results}
        if turn not in written:
            log.left_out["calls that got no result"] += len(turn.calls) - len(calls)
        reply: Message = {"role": "assistant", "content": _joined(turn.texts), "weight": int(turn in trained)}
        if turn.thoughts:
            reply["reasoning_content"] = _joined(turn.thoughts)
        if calls:
            reply["tool_calls"] = [{"id": key, "type": "function", "function": call} for key, call in calls.items()]
        if calls or reply["content"]:
            _append(messages, reply)
        if not is_last or (log.keeps_last_turns and turn.results.keys() == calls.keys()):
            messages += [{"role": "tool", "tool_call_id": key, "content": turn.results[key]} for key in calls]
    return messages


def _role(turn: Turn, before: list[Message]) -> str:
    """Find the role under which chat templates take a turn. Most allow a system message only at the start."""
    previous = before[-1]["role"] if before else "system"
    if (turn.role, previous) in (("system", "system"), ("context", "tool")):
        return str(previous)
    return "user"


def _append(messages: list[Message], message: Message) -> None:
    """Add a message, or join it to a last one of the same role, since many templates need roles to alternate."""
    if not messages or messages[-1]["role"] != message["role"]:
        messages.append(message)
        return
    last = messages[-1]
    for key, value in message.items():
        if key in ("content", "reasoning_content"):
            last[key] = _joined([last.get(key, ""), value])
        elif key == "weight":
            last[key] = max(last[key], value)
        else:
            last[key] = value


def _joined(texts: list[str]) -> str:
    return "\n\n".join(text for text in texts if text.strip())

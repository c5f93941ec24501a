"""Read the two shapes in which most agents store what they exchange with a model: chat messages and Responses items."""

from trainer.data.formats.logs.log import Log, Record, Turn

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


def read_message(log: Log, message: Record, event: object = None) -> Turn | None:
    """Read a message of the Chat Completions API, as LiteLLM stores it, and return its turn unless it is a result."""
    if message["role"] == "tool":
        log.answer(message.get("tool_call_id") or message["tool_call_ids"][0], message.get("content"))
        return None
    turn = log.add(_ROLES[message["role"]], message.get("content"), event)
    if turn.role == "assistant":
        read_thoughts(log, turn, message)
        for call in message.get("tool_calls") or []:
            read_call(log, turn, call)
    return turn


def read_thoughts(log: Log, reply: Turn, message: Record) -> None:
    """Read a reply's thoughts, of which a message may hold copies under several keys."""
    if thought := message.get("reasoning_content") or message.get("reasoning"):
        log.think(reply, thought)
    elif blocks := message.get("thinking_blocks"):
        for block in blocks:
            log.think(reply, block.get("thinking"))
    elif item := message.get("responses_reasoning_item"):
        log.think(reply, item.get("content") or item.get("summary"))


def read_call(log: Log, reply: Turn, call: Record) -> None:
    function = call.get("function") or call
    log.call(reply, call["id"], function["name"], function.get("arguments") or {})


def read_item(log: Log, item: Record) -> None:
    """Read an item of the Responses API, in which a reply's thoughts, its text and each call are items of their own."""
    kind = item.get("type", "message")
    if kind == "message" and item["role"] != "assistant":
        log.add(_ROLES[item["role"]], item.get("content"))
    elif kind == "message":
        _open_reply(log).texts.append(log.text(item.get("content")))
    elif kind == "agent_message":  # from another agent
        log.add("user", item.get("content"))
    elif kind == "reasoning":
        parts = item.get("content") or item.get("summary") or [None]
        for part in parts:
            log.think(_open_reply(log), part)
    elif kind == "function_call":
        log.call(_open_reply(log), item["call_id"], item["name"], item["arguments"])
    elif kind == "custom_tool_call":  # whose input is free text, such as a patch
        log.call(_open_reply(log), item["call_id"], item["name"], {"input": item["input"]})
    elif kind == "local_shell_call":
        log.call(_open_reply(log), item.get("call_id") or item["id"], "local_shell", item["action"])
    elif kind in ("function_call_output", "custom_tool_call_output"):
        output = item["output"]
        log.answer(item["call_id"], output["content"] if isinstance(output, dict) else output)
    elif kind in ("compaction", "compaction_summary", "context_compaction"):
        log.left_out["encrypted summaries"] += 1
    else:
        log.left_out["built-in tools' items, such as web searches"] += 1


def _open_reply(log: Log) -> Turn:
    """Return the reply that is being written, or begin one. It is over once a result has come back."""
    if log.last and log.last.is_leaf and log.last.turn.role == "assistant" and not log.last.turn.results:
        return log.last.turn
    return log.add("assistant")

"""Read the events of OpenHands: the actions and observations of its first version, and the events of its SDK."""

from collections import Counter
from collections.abc import Container
from typing import Any

from trainer.data.formats.logs.log import Log, Node, Record, Turn, turns_up_to
from trainer.data.formats.logs.openai import read_call, read_message, read_thoughts

_SUMMARY = "summary"  # stands for the id of a summary's turn, which is no event
_NOT_CALLS = ("change_agent_state", "recall", "null", "condensation_request", "loop_recovery")


class OpenHands(Log):
    """Read a list of events, in a file or with a file for each."""

    name = "OpenHands trajectory"

    def __init__(self, left_out: Counter[str]) -> None:
        super().__init__(left_out)
        self._replies: dict[Any, Turn] = {}  # by the id of the model's response, which has an event for each call
        self._after: dict[Any, Node | None] = {}  # the conversation as it stands after each event
        self._delegators: list[tuple[Any, Node | None]] = []

    @staticmethod
    def recognizes(record: Record) -> bool:
        is_event = "id" in record and record.get("source") in ("user", "agent", "environment")
        is_first_version = {"action", "args"} <= record.keys() or {"observation", "extras"} <= record.keys()
        return is_event and (is_first_version or str(record.get("kind")).endswith("Event"))

    def read(self, record: Record) -> None:
        if "kind" in record:
            if record.get("parent_id"):
                self.last = self._after.get(record["parent_id"])
            self._event(record)
            self._after[record["id"]] = self.last
        elif "action" in record:
            self._action(record, record["args"])
        else:
            self._observation(record, record.get("extras") or {})

    def _event(self, event: Record) -> None:
        kind = event["kind"]
        if kind == "SystemPromptEvent":
            parts = [part for part in (event["system_prompt"], event.get("dynamic_context")) if part]
            self._set_prompt(parts, event.get("tools"))
        elif kind == "MessageEvent":
            turn = read_message(self, event["llm_message"], event["id"])
            if turn:
                turn.texts.append(self.text(event.get("extended_content")))
        elif kind == "ActionEvent":
            response = event.get("llm_response_id") or event["id"]
            if response not in self._replies:
                self._replies[response] = self.add("assistant", event.get("thought"), event["id"])
                read_thoughts(self, self._replies[response], event)
            read_call(self, self._replies[response], event["tool_call"])
        elif kind == "ObservationEvent":
            seen = event["observation"]
            text = _with_shell_state(self.text(seen.get("content") or seen.get("output")), seen.get("metadata"))
            if seen.get("is_error"):
                text = f"[An error occurred during execution.]\n{text}"
            self.answer(event["tool_call_id"], [text, *(event.get("extended_content") or [])])
        elif kind == "AgentErrorEvent":
            self.answer(event["tool_call_id"], event["error"])
        elif kind == "UserRejectObservation":
            self.answer(event["tool_call_id"], f"Action rejected: {event['rejection_reason']}")
        elif kind == "Condensation":
            self._condense(set(event["forgotten_event_ids"]), event.get("summary"))
        else:
            self.left_out["bookkeeping lines"] += 1

    def _action(self, event: Record, arguments: Record) -> None:
        kind, is_users = event["action"], event["source"] == "user"
        if kind == "system":
            self._set_prompt(arguments["content"], arguments.get("tools"))
        elif kind == "message":
            images = [{"type": "image"} for _ in arguments.get("image_urls") or []]
            self.add("user" if is_users else "assistant", [arguments["content"], *images], event["id"])
        elif kind == "condensation":
            ids = arguments.get("forgotten_event_ids")
            first, last = arguments.get("forgotten_events_start_id"), arguments.get("forgotten_events_end_id")
            self._condense(range(first or 0, (last or 0) + 1) if ids is None else set(ids), arguments.get("summary"))
        elif kind in _NOT_CALLS or event["source"] == "environment":
            self.left_out["bookkeeping lines"] += 1
        elif is_users:
            self.left_out["commands that the user ran"] += 1
        else:
            self._agents_call(event, arguments)
        if kind == "delegate":
            self._delegators.append((self.agent, self.last))
            self.agent, self.last = event["id"], None

    def _agents_call(self, event: Record, arguments: Record) -> None:
        """Take a reply as the model wrote it. Early logs hold only the action, which then stands for the call."""
        if metadata := event.get("tool_call_metadata"):
            response = metadata["model_response"]
            if response["id"] not in self._replies:
                reply = read_message(self, {"role": "assistant"} | response["choices"][0]["message"], event["id"])
                assert reply is not None
                self._replies[response["id"]] = reply
        else:
            reply = self.add("assistant", arguments.get("thought"), event["id"])
            values = {name: value for name, value in arguments.items() if name != "thought"}
            self.call(reply, event["id"], event["action"], values)

    def _observation(self, event: Record, extras: Record) -> None:
        kind, text = event["observation"], self.text(event.get("content"))
        if kind == "delegate" and self._delegators:
            self.agent, self.last = self._delegators.pop()
            text = (extras.get("outputs") or {}).get("content", text)
        elif kind == "run":
            text = _with_shell_state(text, extras.get("metadata"))
        elif kind == "error":
            text += "\n[Error occurred in processing last action]"
        if metadata := event.get("tool_call_metadata"):
            self.answer(metadata["tool_call_id"], text)
        elif kind == "recall":
            self.left_out["attachments whose text is not in the log"] += 1
        elif kind in ("agent_state_changed", "null"):
            self.left_out["bookkeeping lines"] += 1
        elif event.get("cause") is not None:
            self.answer(event["cause"], text)
        else:
            self.add("user", text, event["id"])

    def _set_prompt(self, system: Any, tools: list[Record] | None) -> None:
        """Keep the system prompt, and the tools if they come with schemas. The SDK stores only their classes' names."""
        self.system[self.agent] = self.text(system)
        self.tools[self.agent] = [tool for tool in tools or [] if "function" in tool]

    def _condense(self, forgotten: Container[Any], summary: str | None) -> None:
        """Go on with the turns that are not forgotten, and the summary in place of the first one that is."""
        turns = turns_up_to(self.last)
        is_gone = [turn.event == _SUMMARY or turn.event in forgotten for turn in turns]
        kept = [turn for turn, gone in zip(turns, is_gone, strict=True) if not gone]
        if summary:
            at = is_gone.index(True) if any(is_gone) else len(kept)
            kept.insert(at, Turn("user", self.place, self.agent, _SUMMARY, [self.text(summary)]))
        self.start_afresh(kept)


class OpenHandsResult(OpenHands):
    """Read a line of an evaluation's output.jsonl, whose `history` holds the events of one task."""

    spans_records = False

    @staticmethod
    def recognizes(record: Record) -> bool:
        if not isinstance(record.get("history"), list):
            return False
        return any(isinstance(event, dict) and OpenHands.recognizes(event) for event in _events(record)[:3])

    def read(self, record: Record) -> None:
        for event in _events(record):
            super().read(event)


def _events(result: Record) -> list[Any]:
    """Return a result's events, which early ones hold as pairs of an action and its observation."""
    return [event for item in result["history"] or [] for event in (item if isinstance(item, list) else [item])]


def _with_shell_state(output: str, shell: Record | None) -> str:
    """Add to a command's output what OpenHands shows the model with it."""
    if not shell or "exit_code" not in shell:
        return output
    lines = [f"{shell.get('prefix', '')}{output}{shell.get('suffix', '')}"]
    if shell.get("working_dir"):
        lines.append(f"[Current working directory: {shell['working_dir']}]")
    if shell.get("py_interpreter_path"):
        lines.append(f"[Python interpreter: {shell['py_interpreter_path']}]")
    if shell["exit_code"] != -1:
        lines.append(f"[Command finished with exit code {shell['exit_code']}]")
    return "\n".join(lines)

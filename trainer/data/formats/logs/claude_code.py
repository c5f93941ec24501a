"""Read a session of Claude Code, in which each line names the line before it, and each part of a reply has a line."""

from collections import Counter

from trainer.data.formats.logs.log import Log, Node, Record, Turn, turns_up_to
from trainer.data.formats.row import KNOWN


class ClaudeCode(Log):
    name = "Claude Code log"

    def __init__(self, left_out: Counter[str]) -> None:
        super().__init__(left_out)
        self._after: dict[str, Node | None] = {}  # the conversation as it stands after each line, by its uuid
        self._replies: dict[tuple[str, str | None], Node] = {}
        self._kept: dict[
            str, str
        ] = {}  # the first and last line that a compaction keeps, and the line that they follow

    @staticmethod
    def recognizes(record: Record) -> bool:
        if record.get("type") in ("user", "assistant") and isinstance(record.get("message"), dict):
            return bool(record.keys() & {"uuid", "sessionId"})
        marks = {"parentUuid", "leafUuid", "isSnapshotUpdate"}
        is_note = "sessionId" in record and not record.keys() & KNOWN
        return "type" in record and (is_note or bool(record.keys() & marks))

    def read(self, record: Record) -> None:
        uuid, kind = record.get("uuid"), record.get("type")
        if uuid in self._after:
            self.left_out["repeated lines"] += 1
            return
        if "parentUuid" in record:
            self.last = self._after.get(record["parentUuid"])
        self.agent = record.get("agentId", "sub-agent") if record.get("isSidechain") else None
        if kind == "assistant":
            self._assistant(record)
        elif kind == "user":
            self._user(record["message"]["content"])
        elif kind == "attachment":
            self._attachment(record)
        elif record.get("subtype") == "compact_boundary":
            self.last = None
            self._kept = (record.get("compactMetadata") or {}).get("preservedSegment") or {}
        else:
            self.left_out["bookkeeping lines"] += 1
        if uuid is not None:
            if uuid == self._kept.get("anchorUuid"):
                self._append_kept()
            self._after[uuid] = self.last

    def _assistant(self, record: Record) -> None:
        message = record["message"]
        if message.get("model") == "<synthetic>" or record.get("isApiErrorMessage"):
            self.left_out["notices that no model wrote"] += 1
            return
        reply = self._reply(message.get("id"), record.get("requestId"))
        for block in _blocks(message["content"]):
            if block["type"] in ("thinking", "redacted_thinking"):
                self.think(reply, block.get("thinking"))
            elif block["type"] == "tool_use":
                self.call(reply, block["id"], block["name"], block["input"])
            else:
                reply.texts.append(self.text(block))

    def _reply(self, identifier: str | None, request: str | None) -> Turn:
        """Return the reply that a line belongs to. Results of its first calls may stand between its lines."""
        node = self._replies.get((identifier, request)) if identifier else None
        if node is None:
            reply = self.add("assistant")
            if identifier and self.last:
                self._replies[identifier, request] = self.last
            return reply
        if self.last is None or self.last.turn.place < node.turn.place:
            self.last = node
        return node.turn

    def _user(self, content: str | list[Record]) -> None:
        """Results go to their calls, so those of parallel calls, each of which follows its own call, make no branch."""
        blocks = _blocks(content)
        for block in blocks:
            if block["type"] == "tool_result":
                self.answer(block["tool_use_id"], block.get("content"))
        if said := [block for block in blocks if block["type"] != "tool_result"]:
            self.add("user", said)

    def _attachment(self, record: Record) -> None:
        attachment = record["attachment"]
        if attachment["type"] == "prompt_snapshot":
            self._snapshot(attachment)
        elif attachment["type"] == "queued_command":  # what the user typed while the agent worked
            self.add("user", attachment["prompt"])
        elif record.get("rendered"):
            for shown in record["rendered"]:
                self.add("context", shown["content"])
        else:
            self.left_out["attachments whose text is not in the log"] += 1

    def _snapshot(self, snapshot: Record) -> None:
        """Keep an agent's first system prompt, and every tool that it is ever given."""
        if snapshot.get("systemPrompt"):
            self.system.setdefault(self.agent, self.text(snapshot["systemPrompt"]))
        tools = self.tools.setdefault(self.agent, [])
        known = {tool["name"] for tool in tools}
        for tool in snapshot.get("tools") or []:
            schema = tool.get("schema") or tool.get("input_schema")
            if schema and tool["name"] not in known:
                parameters = schema.get("input_schema", schema)
                tools.append(
                    {"name": tool["name"], "description": tool.get("description", ""), "parameters": parameters}
                )

    def _append_kept(self) -> None:
        """Put the turns that a compaction keeps after its summary. In the file they still follow their old past."""
        head, tail = self._after.get(self._kept["headUuid"]), self._after.get(self._kept["tailUuid"])
        turns = turns_up_to(tail)
        if head and head.turn in turns:
            for turn in turns[turns.index(head.turn) :]:
                self.append(turn)
            self._after[self._kept["tailUuid"]] = self.last


def _blocks(content: str | list[Record]) -> list[Record]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content

"""Read a rollout of Codex: Responses items in their order, among lines that compact or roll back the conversation."""

from collections import Counter

from trainer.data.formats.logs.log import Log, Record, turns_up_to
from trainer.data.formats.logs.openai import read_item

_LINES = ("session_meta", "response_item", "event_msg", "turn_context", "compacted")
_PREAMBLES = ("<environment_context>", "<user_instructions>", "<turn_aborted>", "<skill>", "# AGENTS.md instructions")


class Codex(Log):
    name = "Codex log"

    def __init__(self, left_out: Counter[str]) -> None:
        super().__init__(left_out)
        self._own_from = 0  # a sub-agent's lines before this ordinal are copies of its parent's

    @staticmethod
    def recognizes(record: Record) -> bool:
        if record.get("type") in _LINES:
            return isinstance(record.get("payload"), dict)
        return record.keys() - {"git"} == {"id", "timestamp", "instructions"}  # the first line of an early rollout

    def read(self, record: Record) -> None:
        kind, payload = record.get("type"), record.get("payload", {})
        if kind == "session_meta":
            self._session(payload)
        elif kind == "response_item":
            read_item(self, payload)
            if self.last and record.get("ordinal", self._own_from) < self._own_from:
                self.last.turn.trained = False
        elif kind == "compacted":
            self._compact(payload)
        elif kind == "event_msg" and payload.get("type") == "thread_rolled_back":
            self._roll_back(payload["num_turns"])
        elif kind and "payload" not in record:  # early rollouts hold bare items
            read_item(self, record)
        else:
            self.left_out["bookkeeping lines"] += 1

    def _session(self, meta: Record) -> None:
        """Begin a session, unless the line is the parent's, which a fork copies right after its own."""
        if self.last or self.agent is None:
            self.last, self.agent = None, self.place
            self._own_from = meta.get("subagent_history_start_ordinal") or 0
            self.system[self.agent] = self.text(meta.get("base_instructions"))

    def _compact(self, compaction: Record) -> None:
        """Go on from the history that the line gives, or else from what the user has said, and the summary."""
        if compaction.get("replacement_history") is None:
            self.start_afresh([turn for turn in turns_up_to(self.last) if turn.role != "assistant"])
            self.add("user", compaction["message"])
            return
        self.start_afresh([])
        for item in compaction["replacement_history"]:
            read_item(self, item)
        for turn in turns_up_to(self.last):
            turn.trained = False
        self.add("context")  # so that the next reply is not taken for the rest of a kept one

    def _roll_back(self, user_turns: int) -> None:
        while self.last and user_turns > 0:
            turn, self.last = self.last.turn, self.last.parent
            if turn.role == "user" and not turn.texts[0].lstrip().startswith(_PREAMBLES):
                user_turns -= 1

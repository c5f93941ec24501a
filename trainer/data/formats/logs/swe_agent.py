"""Read the trajectories of SWE-agent and of mini-swe-agent, each of which is one JSON object."""

from trainer.data.formats.logs.log import Log, Node, Record
from trainer.data.formats.logs.openai import read_item, read_message


class SweAgent(Log):
    name = "SWE-agent trajectory"
    spans_records = False

    @staticmethod
    def recognizes(record: Record) -> bool:
        attempts = record.get("attempts")
        first = attempts[0] if isinstance(attempts, list) and attempts else record
        return isinstance(first, dict) and all(isinstance(first.get(key), list) for key in ("trajectory", "history"))

    def read(self, record: Record) -> None:
        for attempt in record.get("attempts") or [record]:
            ends: dict[str | None, Node | None] = {}  # of each agent's conversation
            for message in attempt["history"]:
                self.last = ends.get(message.get("agent"))
                turn = read_message(self, message)
                if turn and turn.role == "assistant" and message.get("is_demo"):
                    turn.trained = False
                    self.left_out["replies of demonstrations (kept as context)"] += 1
                ends[message.get("agent")] = self.last


class MiniSweAgent(Log):
    name = "mini-swe-agent trajectory"
    spans_records = False
    keeps_last_turns = True  # as any other row of messages does, which its first format is

    @staticmethod
    def recognizes(record: Record) -> bool:
        messages = record.get("messages")
        if not isinstance(messages, list) or not messages or not isinstance(messages[-1], dict):
            return False
        return str(record.get("trajectory_format")).startswith("mini-swe-agent") or messages[-1].get("role") == "exit"

    def read(self, record: Record) -> None:
        own = ("messages", "info", "trajectory_format", "instance_id")
        self.columns = {name: value for name, value in record.items() if name not in own}
        for message in record["messages"]:
            if message.get("role") == "exit":
                self.left_out["bookkeeping lines"] += 1
            elif message.get("object") == "response":
                for item in message["output"]:
                    read_item(self, item)
            elif "type" in message:
                read_item(self, message)
            else:
                read_message(self, message)

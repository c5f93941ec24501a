"""Each agent's log, with made-up content in the shape that the agent writes, and the conversations that it holds."""

import json
from pathlib import Path

import pytest

from tests.support.data import load
from tests.support.runs import write_jsonl
from trainer.data.corpus import find_sources
from trainer.data.formats.normalize import normalize
from trainer.data.streams import source_rows
from trainer.recipe.load import load_recipe


def read(path, *overrides):
    """Each conversation with a line for each message, where * marks a trained reply; and the notes."""
    (found,), _ = find_sources(load_recipe("quickstart", [f"data.train={path}", *overrides]), {})
    notes, conversations = [], []
    for _, (_, row) in source_rows(found.files, found.source, "line", lambda _, text: notes.append(text)):
        content = normalize(row, {}, False, notes.append).content
        conversations.append(
            [f"tools: {t['function']['name']}" for t in content.tools] + [*map(line, content.messages)]
        )
    return conversations, "\n".join(notes)


def line(message):
    calls = [f"{call['function']['name']}{call['function']['arguments']}" for call in message.get("tool_calls", [])]
    thought = f"({message['reasoning_content']})" if "reasoning_content" in message else ""
    role = message["role"] + ("*" if message.get("trained") else "")
    return " ".join(filter(None, [f"{role}:", thought, message["content"], *calls]))


def claude(uuid, parent, kind, content=None, reply=None, **more):
    record = {"parentUuid": parent, "isSidechain": False, "sessionId": "s", "cwd": "/p", "type": kind, "uuid": uuid}
    if content is not None:
        record["message"] = {"role": kind, "content": content, "id": reply, "model": more.pop("model", "m")}
    return record | more


def use(identifier, command):
    return [{"type": "tool_use", "id": identifier, "name": "Bash", "input": {"c": command}}]


def result(identifier, content):
    return [{"type": "tool_result", "tool_use_id": identifier, "content": content}]


def says(text):
    return [{"type": "text", "text": text}]


SESSION = [
    {"type": "file-history-snapshot", "messageId": "u", "snapshot": {}, "isSnapshotUpdate": False},
    claude("u", None, "user", "Count."),
    claude("a1", "u", "assistant", [{"type": "thinking", "thinking": "Look.", "signature": "x"}], "m1"),
    claude("a2", "a1", "assistant", says("Looking."), "m1"),
    claude("a3", "a2", "assistant", use("t1", "ls"), "m1"),
    claude("a4", "a3", "assistant", use("t2", "pwd"), "m1"),
    claude("r2", "a4", "user", result("t2", says("/p"))),
    claude("r1", "a3", "user", result("t1", "a b")),
    claude("a5", "r1", "assistant", says("Two."), "m2"),
]
COUNTED = ["user: Count.", "assistant*: (Look.) Looking. Bash{'c': 'ls'} Bash{'c': 'pwd'}", "tool: a b", "tool: /p"]
COUNTED.append("assistant*: Two.")
AS_CONTEXT = [text.replace("*", "") for text in COUNTED]


def test_a_reply_of_claude_code_is_joined_and_parallel_calls_make_no_branch():
    conversations, notes = read(write_jsonl("log.jsonl", SESSION))
    assert conversations == [COUNTED]
    assert "bookkeeping lines: 1" in notes and "no system prompt: 1" in notes and "no tool schemas: 1" in notes


def test_a_result_between_the_lines_of_a_reply_does_not_end_it():
    lines = [*SESSION[:5], SESSION[7], SESSION[5] | {"parentUuid": "r1"}, SESSION[6], SESSION[8] | {"parentUuid": "r2"}]
    assert read(write_jsonl("log.jsonl", lines))[0] == [COUNTED]


def test_a_message_that_got_no_reply_is_no_branch_and_an_unknown_first_line_is_bookkeeping():
    lines = [{"type": "of-a-later-version"}, *SESSION[:7], claude("aside", "r2", "user", "Wait."), *SESSION[7:]]
    conversations, notes = read(write_jsonl("log.jsonl", lines))
    assert conversations == [COUNTED] and "bookkeeping lines: 2; messages that got no reply: 1" in notes


def test_branches_and_sub_agents_are_conversations_in_which_each_reply_is_trained_once():
    lines = [
        *SESSION,
        claude("s1", None, "user", "Search.", isSidechain=True),
        claude("s2", "s1", "assistant", says("Found."), "m5", isSidechain=True),
        claude("u2", "a5", "user", "Name them."),
        claude("a6", "u2", "assistant", says("a and b"), "m3"),
        claude("u3", "a5", "user", "Sort them."),
        claude("a7", "u3", "assistant", says("a, b"), "m4"),
    ]
    assert read(write_jsonl("log.jsonl", lines))[0] == [
        ["user: Search.", "assistant*: Found."],
        [*COUNTED, "user: Name them.", "assistant*: a and b"],
        [*AS_CONTEXT, "user: Sort them.", "assistant*: a, b"],
    ]


@pytest.mark.parametrize("kept", [None, {"headUuid": "a5", "tailUuid": "a5", "anchorUuid": "sum"}])
def test_a_conversation_of_claude_code_starts_afresh_after_a_compaction(kept):
    boundary = {"subtype": "compact_boundary", "logicalParentUuid": "a5", "compactMetadata": {"preservedSegment": kept}}
    lines = [
        *SESSION,
        claude("cut", None, "system", **boundary),
        claude("sum", "cut", "user", "So far: two.", isCompactSummary=True),
        claude("u2", "sum", "user", "Go on."),
        claude("a6", "u2", "assistant", says("Done."), "m3"),
    ]
    start = ["user: So far: two.", "assistant: Two.", "user: Go on."] if kept else ["user: So far: two.\n\nGo on."]
    assert read(write_jsonl("log.jsonl", lines))[0] == [COUNTED, [*start, "assistant*: Done."]]


def test_what_no_model_wrote_or_saw_is_left_out_and_counted():
    snapshot = {
        "type": "prompt_snapshot",
        "systemPrompt": ["Be brief."],
        "tools": [{"name": "Bash", "schema": {"a": 1}}],
    }
    lines = [
        claude("p", None, "attachment", attachment=snapshot),
        claude("u", "p", "user", [*says("See."), {"type": "image", "source": {}}]),
        claude("e", "u", "assistant", says("API Error"), "e", model="<synthetic>"),
        claude("a1", "e", "assistant", [{"type": "redacted_thinking"}, *use("t1", "ls"), *use("t2", "rm")], "m1"),
        claude("r1", "a1", "user", result("t1", "a") + result("t9", "stray")),
        claude("n", "r1", "attachment", attachment={"type": "date"}, rendered=[{"content": "It is May."}]),
        claude("q", "n", "attachment", attachment={"type": "queued_command", "prompt": "Stop."}),
        claude("a2", "q", "assistant", says("Stopped."), "m2"),
        claude("u2", "a2", "user", "Bye."),
    ]
    path = Path(write_jsonl("log.jsonl", lines))
    path.write_text(path.read_text() + '{"parentUuid": "u2", "ty')
    conversations, notes = read(path)
    assert conversations == [
        [
            *("tools: Bash", "system: Be brief.", "user: See.\n[image]", "assistant*: Bash{'c': 'ls'}"),
            *("tool: a\n\nIt is May.", "user: Stop.", "assistant*: Stopped."),
        ]
    ]
    assert notes == (
        "left out of the agents' logs: calls that got no result: 1; encrypted thoughts: 1; images: 1; last lines that "
        "were still being written: 1; messages that got no reply: 1; notices that no model wrote: 1; results without "
        "a call: 1"
    )


def test_a_folder_of_logs_trains_with_the_recipes_system_prompt_and_tools():
    Path("logs/s/tool-results").mkdir(parents=True)
    for name in ("s/tool-results/t1.json", "s/agent-a1.meta.json"):
        Path("logs", name).write_text("{}")
    write_jsonl("logs/s.jsonl", [*SESSION, claude("x", "a5", "assistant"), SESSION[0]])
    Path("tools.json").write_text(json.dumps([{"name": "Bash", "description": "Runs it.", "input_schema": {}}]))
    data = load("logs", "data.system=Be brief.", "data.tools=tools.json", model="qwen3_5_moe")
    assert data.summary.layouts == {"Claude Code log": 1} and data.sources == ["logs/s.jsonl:3"]
    assert "Be brief." in data.texts[0] and "Runs it." in data.texts[0] and "Set data." not in data.said
    assert "Look." in data.trained[0] and "Two." in data.trained[1] and "a b" not in "".join(data.trained)
    assert "logs/s.jsonl:10: this is not as in any known Claude Code log: it lacks 'message'" in data.objection


def test_rows_that_only_share_a_key_with_a_log_are_read_as_ever():
    rows = [{"type": "qa", "sessionId": "s", "question": "One?", "answer": "Yes."}]
    assert load(write_jsonl("rows.jsonl", rows)).summary.layouts == {"question/answer": 1}


def codex(kind, **payload):
    return {"timestamp": "2026-01-01T00:00:00Z", "type": kind, "payload": payload}


def item(role, text):
    return codex("response_item", type="message", role=role, content=[{"type": "input_text", "text": text}])


def test_a_rollout_of_codex_with_a_rollback_and_a_compaction():
    kept = [item("user", "Count.")["payload"], item("user", "Summary.")["payload"]]
    lines = [
        codex("session_meta", id="s", base_instructions={"text": "Be brief."}),
        item("developer", "No network."),
        item("user", "Count."),
        codex("event_msg", type="user_message", message="Count."),
        codex("response_item", type="reasoning", summary=[{"type": "summary_text", "text": "Look."}], content=None),
        codex("response_item", type="function_call", name="shell", arguments='{"c": "ls"}', call_id="c1"),
        codex("response_item", type="custom_tool_call", name="apply_patch", input="+a", call_id="c2"),
        codex("response_item", type="function_call_output", call_id="c1", output="a b"),
        codex("response_item", type="custom_tool_call_output", call_id="c2", output="ok"),
        codex("response_item", type="function_call", name="shell", arguments="{c", call_id="c3"),
        codex("response_item", type="function_call_output", call_id="c3", output="bad"),
        item("assistant", "Two."),
        item("user", "Again."),
        item("assistant", "Still two."),
        codex("event_msg", type="thread_rolled_back", num_turns=1),
        item("user", "Thanks."),
        item("assistant", "Welcome."),
        codex("compacted", message="Summary.", replacement_history=kept),
        item("assistant", "Going on."),
    ]
    start = [
        *("system: Be brief.\n\nNo network.", "user: Count."),
        *("assistant*: (Look.) shell{'c': 'ls'} apply_patch{'input': '+a'}", "tool: a b", "tool: ok"),
        *("assistant: shell{'input': '{c'}", "tool: bad", "assistant*: Two."),
    ]
    conversations, notes = read(write_jsonl("rollout.jsonl", lines))
    assert conversations == [
        [*start, "user: Again.", "assistant*: Still two."],
        [*(text.replace("*", "") for text in start), "user: Thanks.", "assistant*: Welcome."],
        ["system: Be brief.", "user: Count.\n\nSummary.", "assistant*: Going on."],
    ]
    assert "malformed call (kept as context): 1" in notes and "system prompt" not in notes


CALL = {"id": "c", "type": "function", "function": {"name": "bash", "arguments": '{"c": "ls"}'}}
ASKED = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Count."}]
LISTED = ["system: Be brief.", "user: Count.", "assistant*: Look. bash{'c': 'ls'}", "tool: a b", "assistant*: Two."]


def test_a_trajectory_of_swe_agent_does_not_train_its_demonstration():
    shown = [{"role": role, "content": "Demo.", "is_demo": True} for role in ("user", "assistant")]
    history = [
        *(ASKED[0], *shown, ASKED[1]),
        {"role": "assistant", "content": "Look.", "thought": "Look.", "action": "ls", "tool_calls": [CALL]},
        {"role": "tool", "content": [{"type": "text", "text": "a b"}], "tool_call_ids": ["c"]},
        {"role": "assistant", "content": "Two."},
    ]
    Path("out").mkdir()
    Path("out/preds.json").write_text("{}")
    trajectory = {"trajectory": [], "history": [message | {"agent": "main"} for message in history], "info": {}}
    Path("out/task.traj").write_text(json.dumps(trajectory, indent=2))
    assert read("out")[0] == [[LISTED[0], "user: Demo.", "assistant: Demo.", *LISTED[1:]]]


def test_trajectories_of_mini_swe_agent_by_either_api():
    chat = [
        {"role": "assistant", "content": "Look.", "tool_calls": [CALL], "extra": {"actions": []}},
        {"role": "tool", "tool_call_id": "c", "content": "a b"},
    ]
    output = [item("assistant", "Look.")["payload"], {"type": "function_call", "call_id": "c", **CALL["function"]}]
    responses = [
        {"object": "response", "output": output},
        {"type": "function_call_output", "call_id": "c", "output": "a b"},
    ]
    end = [{"role": "assistant", "content": "Two."}, {"role": "exit", "content": "2"}]
    rows = [{"info": {}, "messages": [*ASKED, *middle, *end]} for middle in (chat, responses)]
    assert read(write_jsonl("runs.jsonl", rows))[0] == [LISTED, LISTED]


@pytest.mark.parametrize("as_result", [False, True])
def test_events_of_openhands_with_a_delegate_and_a_condensation(as_result):
    def called(identifier, message):
        response = {"id": identifier, "choices": [{"message": {"role": "assistant"} | message}]}
        return {"tool_call_metadata": {"tool_call_id": "c", "model_response": response}}

    looks, hands_over = called("r1", {"content": "Look.", "tool_calls": [CALL]}), called("r2", {"tool_calls": [CALL]})
    forgets = {"forgotten_events_start_id": 3, "forgotten_events_end_id": 9, "summary": "Two.", "summary_offset": 2}
    events = [
        {"action": "system", "args": {"content": "Be brief.", "tools": [{"function": {"name": "bash"}}]}},
        {"action": "message", "source": "user", "args": {"content": "Count."}},
        {"action": "recall", "source": "user", "args": {}},
        {"action": "run", "args": {"command": "ls"}} | looks,
        {"observation": "run", "content": "a b", "extras": {"metadata": {"exit_code": 0}}} | looks,
        {"action": "delegate", "args": {}} | hands_over,
        {"action": "message", "source": "user", "args": {"content": "Browse."}},
        {"action": "message", "args": {"content": "Browsed."}},
        {"observation": "delegate", "content": "", "extras": {"outputs": {"content": "seen"}}} | hands_over,
        {"action": "message", "args": {"content": "Two."}},
        {"action": "condensation", "args": forgets},
        {"action": "message", "args": {"content": "Done."}},
    ]
    events = [{"id": number, "source": "agent"} | event for number, event in enumerate(events)]
    Path("log.json").write_text(json.dumps({"instance_id": "a", "history": events} if as_result else events, indent=1))
    ran = "tool: a b\n[Command finished with exit code 0]"
    assert read("log.json")[0] == [
        ["user: Browse.", "assistant*: Browsed."],
        ["tools: bash", *LISTED[:3], ran, "assistant*: bash{'c': 'ls'}", "tool: seen", "assistant*: Two."],
        ["tools: bash", "system: Be brief.", "user: Count.\n\nTwo.", "assistant*: Done."],
    ]


def test_a_conversation_of_the_openhands_sdk_has_a_file_for_each_event():
    action = {"thought": says("Look."), "llm_response_id": "r", "tool_call": {"id": "c", **CALL["function"]}}
    events = [
        {"kind": "SystemPromptEvent", "system_prompt": says("Be brief.")[0], "tools": [{"kind": "TerminalTool"}]},
        {"kind": "MessageEvent", "llm_message": {"role": "user", "content": says("Count.")}},
        {"kind": "ActionEvent"} | action,
        {"kind": "ObservationEvent", "tool_call_id": "c", "observation": {"content": says("a b")}},
        {"kind": "MessageEvent", "llm_message": {"role": "assistant", "content": says("Two.")}},
        {"kind": "MessageEvent", "parent_id": "e1", "llm_message": {"role": "assistant", "content": says("Many.")}},
    ]
    Path("talk/events").mkdir(parents=True)
    Path("talk/base_state.json").write_text("{}")
    for number, event in enumerate(events):
        write_jsonl(f"talk/events/event-{number:05}-e{number}.json", [{"id": f"e{number}", "source": "agent"} | event])
    conversations, notes = read("talk")
    assert conversations == [LISTED, [*LISTED[:2], "assistant*: Many."]] and "no tool schemas: 1" in notes

"""Read the tools that `chat` offers, from a JSON file of schemas or from the first row of a data file."""

from pathlib import Path

from trainer.data import sources
from trainer.data.examples import Tool
from trainer.data.formats.messages import to_messages
from trainer.data.formats.tools import to_tools
from trainer.data.read import strict_json
from trainer.data.read.readers import ReadOptions, read_rows
from trainer.data.streams import parsed
from trainer.errors import RowError, UnfitError
from trainer.recipe.schema import Source
from trainer.storage import text


def read_tools(name: str) -> tuple[list[Tool], str | None]:
    """Return the tools, and the system message that a row of data has with them."""
    is_sample = name.startswith(sources.SAMPLE_PREFIX)
    path = sources.find(Source(path=name), "--tools", {}).files[0].path if is_sample else Path(name).expanduser()
    if not path.is_file():
        raise UnfitError(f"--tools: {name} is not a file. Name a JSON file with a list of tool schemas.")
    try:
        if path.suffix == ".jsonl":
            rows = (parsed(row) for _, row in read_rows(path, str(path), ReadOptions()))
            value = next(rows, None)
            if isinstance(value, dict) and "tools" not in value:  # a schema on each line
                value = [value, *rows]
        else:
            value = strict_json.loads(text.read_text(path), "the file")
        row = value if isinstance(value, dict) and "tools" in value else {"tools": value}
        tools = to_tools(row["tools"])
        messages = to_messages(row["messages"], "messages", lambda _: None) if row.get("messages") else []
    except RowError as error:
        raise UnfitError(f'--tools: {name}: {error}.\nWrite [{{"name": ..., "parameters": ...}}, ...].') from error
    if not tools:
        raise UnfitError(f"--tools: {name} holds no tool.")
    return tools, messages[0]["content"] if messages and messages[0]["role"] == "system" else None

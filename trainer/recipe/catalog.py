"""List the built-in recipes, without loading the schema."""

from pathlib import Path

BUILT_IN = Path(__file__).parent / "builtin"


def built_in_recipes() -> dict[str, str]:
    """Return each name, with the first line of its file's opening comment."""
    files = sorted(BUILT_IN.glob("*.yaml"), key=lambda path: (path.stem != "quickstart", path.stem))
    return {path.stem: path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ") for path in files}

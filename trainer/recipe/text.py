"""Read YAML as people mean it: `2e-4` is a number, `no` and `0755` stay text, and a repeated key is an error."""

import io
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, Node, SafeConstructor, SafeRepresenter, ScalarNode, SequenceNode
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from trainer.errors import UnfitError
from trainer.storage.text import read_text

Key = tuple[str, ...]
_TAG = "tag:yaml.org,2002:"
_NOT_YAML = (YAMLError, RecursionError, ValueError, TypeError, KeyError, IndexError, AssertionError)
# PyYAML and kubectl follow YAML 1.1, in which these are booleans and numbers too.
_NOT_TEXT_ELSEWHERE = re.compile(r"y|n|yes|no|on|off|[-+]?[._]*\d[\d._:]*(e[-+]?\d+)?|[-+]?0[box]\w+", re.IGNORECASE)


class _Float(float):
    """A number that remembers how it was written: as text, `revision: 1.10` and the commit `123e4567` stay so."""

    written: str

    def __str__(self) -> str:
        return self.written


class _Constructor(SafeConstructor):
    """Read YAML 1.2's values, but for dates and for numbers like 0123456 and 0x1f, which are names here."""

    def construct_float(self, node: ScalarNode) -> float:
        number = _Float(self.construct_yaml_float(node))
        number.written = node.value
        return number

    def construct_int(self, node: ScalarNode) -> Any:
        return self.construct_yaml_int(node) if re.fullmatch(r"[-+]?(0|[1-9][\d_]*)", node.value) else node.value


_Constructor.add_constructor(f"{_TAG}float", _Constructor.construct_float)
_Constructor.add_constructor(f"{_TAG}int", _Constructor.construct_int)
for _kind in ("timestamp", "value"):
    _Constructor.add_constructor(f"{_TAG}{_kind}", _Constructor.construct_scalar)


class _Representer(SafeRepresenter):
    """Write values so that YAML 1.1 and 1.2 read them alike, and without aliases."""

    multiline_style = '"'  # which shows each \n

    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_text(self, text: str) -> ScalarNode:
        if re.search("[\x85\u2028\u2029]", text):  # these line breaks survive only as escapes
            return self.represent_scalar(f"{_TAG}str", text, '"')
        if "\n" in text:
            return self.represent_scalar(f"{_TAG}str", text, self.multiline_style)
        return self.represent_scalar(f"{_TAG}str", text, "'" if _NOT_TEXT_ELSEWHERE.fullmatch(text) else None)

    def represent_number(self, number: float) -> ScalarNode:
        node = self.represent_float(float(number))
        node.value = re.sub(r"^(-?\d+)e", r"\1.0e", node.value)  # YAML 1.1 needs the dot
        return node


class _BlockRepresenter(_Representer):
    multiline_style = "|"


_Representer.add_representer(str, _Representer.represent_text)
_Representer.add_representer(float, _Representer.represent_number)
_Representer.add_representer(_Float, _Representer.represent_number)


def _yaml() -> YAML:
    library = YAML(typ="safe", pure=True)
    library.Constructor = _Constructor
    return library


def parse(text: str, where: str, last_wins: bool = False) -> Any:
    """Return the values of a YAML text. With `last_wins`, a repeated top-level key has its last value."""
    try:
        root = _yaml().compose(text)
        if root is None:
            return None
        if last_wins and isinstance(root, MappingNode):
            root.value = list({str(pair[0].value): pair for pair in root.value}.values())
        _check(root, len(text), where)
        return _yaml().constructor.construct_document(root)
    except MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        place = f"{where}:{line}" if "\n" in text else where
        raise UnfitError(f"{place}: {error.problem}.\n{_advice(text, line)}") from error
    except _NOT_YAML as error:
        raise UnfitError(f"{where}: this is not YAML ({str(error).splitlines()[0]}).") from error


def _check(root: Node, length: int, where: str) -> None:
    """Refuse a repeated key, and aliases that hold themselves or make far more of the text than it is."""
    room, waiting = 100_000 + 10 * length, [root]
    while waiting:
        node = waiting.pop()
        room -= 1 + len(node.value)
        if room < 0:
            raise UnfitError(
                f"{where}:{node.start_mark.line + 1}: aliases (*name) hold themselves, or repeat each other too often."
                "\nWrite the values out."
            )
        if isinstance(node, SequenceNode):
            waiting += node.value
        elif isinstance(node, MappingNode):
            _require_distinct([key for key, _ in node.value if isinstance(key, ScalarNode)])
            waiting += [child for pair in node.value for child in pair]


def _require_distinct(keys: list[ScalarNode]) -> None:
    first_lines: dict[str, int] = {}
    for key in keys:
        if key.value in first_lines:
            problem = f'the key "{key.value}" is given twice (first on line {first_lines[key.value]})'
            raise MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
        first_lines[key.value] = key.start_mark.line + 1


def _advice(text: str, line: int) -> str:
    """Say what to do about a syntax error on `line`, for the mistakes that the parser does not name."""
    written = "".join(text.split("\n")[line - 1 : line])
    if "\t" in written:
        return "Indent with spaces, not tabs."
    if written.startswith("```"):
        return "Remove the ``` lines around the recipe."
    if found := re.search(r"(?m)(:|^ *)\xa0", text):
        line = text.count("\n", 0, found.end()) + 1
        return f"Line {line} has a no-break space, as text copied from a web page may. Type a plain one."
    return "Correct the YAML."


def read(path: Path) -> str:
    return read_text(path)


def top_level_keys(text: str) -> list[str]:
    """List the keys of a mapping, repeated ones too. Any other text has none; `parse` says what is wrong."""
    try:
        root = _yaml().compose(text)
    except _NOT_YAML:
        return []
    return [key.value for key, _ in root.value if isinstance(key, ScalarNode)] if isinstance(root, MappingNode) else []


def key_lines(text: str) -> dict[Key, int]:
    """Return the line of each section, and of each key in one."""
    lines: dict[Key, int] = {}

    def visit(node: Node | None, parent: Key) -> None:
        if isinstance(node, MappingNode) and len(parent) < 2:
            for key, value in node.value:
                if isinstance(key, ScalarNode):
                    lines[(*parent, key.value)] = key.start_mark.line + 1
                    visit(value, (*parent, key.value))

    visit(_yaml().compose(text), ())
    return lines


def dump(values: object) -> str:
    """Write a recipe or its like, with text of several lines in quotes."""
    return _written([values], _Representer)


def dump_documents(documents: Iterable[object]) -> str:
    """Write several documents, such as Kubernetes objects, with text of several lines as a block."""
    return _written(documents, _BlockRepresenter)


def _written(documents: Iterable[object], representer: type[SafeRepresenter]) -> str:
    library, stream = _yaml(), io.StringIO()
    library.Representer = representer
    library.default_flow_style = False
    library.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    library.width = 1 << 30  # no value is folded
    library.dump_all(documents, stream)
    return stream.getvalue()

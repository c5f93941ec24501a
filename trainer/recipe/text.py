"""Read YAML as people mean it: `2e-4` is a number, `no` and `0755` stay text, and a repeated key is an error."""

import codecs
import re
from pathlib import Path
from typing import Any, ClassVar

import yaml

from trainer.errors import UnfitError

Key = tuple[str, ...]


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen: dict[str, int] = {}
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f'the key "{key.value}" is given twice (first on line {seen[key.value]})'
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen[key.value] = key.start_mark.line + 1
        return super().construct_mapping(node, deep)


class _Float(float):
    """Where text is wanted, `revision: 1.10` and the short commit `123e4567` are that text."""

    written: str

    def __str__(self) -> str:
        return self.written


def _float(loader: yaml.SafeLoader, node: yaml.ScalarNode) -> float:
    number = _Float(loader.construct_yaml_float(node))
    number.written = node.value
    return number


_Loader.add_constructor("tag:yaml.org,2002:float", _float)


class _Dumper(yaml.SafeDumper):
    """Quotes whatever either this loader or a plain one would read as something other than text."""


# The schema turns `no` and `on` into booleans where it wants one. Exponents without a point or a sign are floats.
_FLOAT = r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+)$"
for _tag, _pattern in [
    ("null", r"(~|null|Null|NULL|)$"),
    ("bool", r"(true|True|TRUE|false|False|FALSE)$"),
    ("int", r"[-+]?(0|[1-9][0-9_]*)$"),
    ("float", _FLOAT),
    ("merge", r"<<$"),
]:
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(_pattern), None)
_Dumper.add_representer(_Float, _Dumper.represent_float)
_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(_FLOAT), None)


def parse(text: str, where: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark and "\n" in text else ""
        raise UnfitError(f"{where}{line}: {error.problem}.\n{_advice(text, str(error.problem))}") from error
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise UnfitError(f"{where}: this is not YAML ({str(error).splitlines()[0]}).") from error


def _advice(text: str, problem: str) -> str:
    if "\\t" in problem:
        return "Indent with spaces, not tabs."
    if "`" in problem:
        return "Remove the ``` lines around the recipe."
    if found := re.search(r"(?m)(:|^ *)\xa0", text):
        line = text.count("\n", 0, found.end()) + 1
        return f"Line {line} has a no-break space, as text copied from a web page may. Type a plain one."
    return "Correct the YAML."


def read(path: Path) -> str:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise UnfitError(f"{path}: {error.strerror}.") from error
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]
    else:
        encodings = (
            ["utf-16-le"] if raw[1:2] == b"\0" else ["utf-16-be"] if raw[:1] == b"\0" else ["utf-8-sig", "cp1252"]
        )
    for encoding in encodings:
        try:
            return raw.decode(encoding)
        except UnicodeDecodeError:
            continue
    raise UnfitError(f"{path}: this is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")


def key_lines(text: str) -> dict[Key, int]:
    """The line of each section, and of each key in one."""
    lines: dict[Key, int] = {}

    def visit(node: yaml.Node | None, parent: Key) -> None:
        if isinstance(node, yaml.MappingNode) and len(parent) < 2:
            for key, value in node.value:
                lines[(*parent, str(key.value))] = key.start_mark.line + 1
                visit(value, (*parent, str(key.value)))

    visit(yaml.compose(text, _Loader), ())
    return lines


def dump(values: object) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)

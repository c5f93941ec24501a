import bz2
import codecs
import csv
import gzip
import io
import json
import lzma
import time
import zipfile
from datetime import datetime
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from backports import zstd
from hypothesis import given
from hypothesis import strategies as st

from tests.support.data import load, rows_of, values_of
from tests.support.strategies import awkward_text, filled_text, json_values, seeded
from trainer.data.read.strict_json import MAX_DEPTH, MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LARGE
from trainer.errors import UnfitError

ROWS = [
    {"prompt": "Où est le café, s\u2019il vous plaît ?", "completion": 'Près de "la" gare; à 2 €'},
    {"prompt": "Two\nlines", "completion": "0042"},
    {"prompt": "Last", "completion": "1.50"},
]


def save(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def as_table(rows, delimiter=",", **dialect):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, **({"lineterminator": "\n"} | dialect)).writerows(
        [list(rows[0]), *([row[name] for name in rows[0]] for row in rows)]
    )
    return text.getvalue()


def as_lines(rows, **options):
    return "".join(json.dumps(row, **({"ensure_ascii": False} | options)) + "\n" for row in rows)


CLEAN = {
    "rows.jsonl": as_lines(ROWS),
    "lines.json": as_lines(ROWS),
    "array.json": json.dumps(ROWS, ensure_ascii=False, indent=2) + "\n",
    "array.jsonl": json.dumps(ROWS, ensure_ascii=False) + "\n",
    "objects.json": as_lines(ROWS, indent=2),
    "rows.csv": as_table(ROWS),
    "ROWS.TSV": as_table(ROWS, "\t"),
}
SAVED = {
    "as it is": str.encode,
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 BE": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: f"\n\n{text}\n  \n".encode(),
    "no final newline": lambda text: text.rstrip("\n").encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
}
PACKED = {".gz": gzip.compress, ".zst": zstd.compress, ".xz": lzma.compress, ".bz2": bz2.compress}


@pytest.mark.parametrize("saved", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(saved):
    for name, text in CLEAN.items():
        assert values_of(save(name + ".gz" * (saved == "gzip"), SAVED[saved](text))) == ROWS, name
    lines = ["Un café.", "Deux € la tasse."]
    assert values_of(save("a.txt", SAVED[saved]("\n".join(lines) + "\n"))) == [{"text": line} for line in lines]


@seeded(60)
@given(
    st.lists(st.dictionaries(awkward_text, json_values(), min_size=1, max_size=3), min_size=1, max_size=4),
    st.sampled_from(["lines", "array", "indented array", "indented objects"]),
    st.booleans(),
    st.sampled_from(["as it is", "BOM", "UTF-16", "CRLF", "blank lines", "no final newline", "gzip"]),
)
def test_json_values_arrive_unchanged(rows, form, ensure_ascii, saved):
    options = {"ensure_ascii": ensure_ascii, "indent": 1 if "indented" in form else None}
    text = json.dumps(rows, **options) if "array" in form else as_lines(rows, **options)
    # As JSON text, 1 differs from 1.0 and from true, and the order of keys counts.
    assert json.dumps(values_of(save("rows.json", SAVED[saved](text)))) == json.dumps(rows)


@seeded(100)
@given(
    st.lists(st.fixed_dictionaries({"prompt": filled_text, "completion": awkward_text}), min_size=1, max_size=4),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["\n", "\r\n"]),
)
def test_table_values_arrive_unchanged_with_their_lines(rows, delimiter, quoting, ending):
    found = rows_of(save("rows.csv", as_table(rows, delimiter, quoting=quoting, lineterminator=ending)))
    lines = [2 + sum(1 + "".join(row.values()).count("\n") for row in rows[:at]) for at in range(len(rows))]
    assert found == list(zip(lines, rows, strict=True))


@seeded(150)
@given(st.sampled_from([*CLEAN, "rows.txt"]), st.integers(0, 200), st.integers(0, 4), st.binary(max_size=3))
def test_a_damaged_file_gives_rows_or_a_message_that_names_it(name, at, removed, inserted):
    clean = CLEAN.get(name, "Un café.\nDeux.\n").encode()
    at %= len(clean)
    try:
        rows = rows_of(save(name, clean[:at] + inserted + clean[at + removed :]))
    except UnfitError as error:
        assert str(error).startswith(name)
    else:
        lines = [line for line, _ in rows]
        assert lines == sorted(lines) and min(lines, default=1) >= 1


def test_an_array_larger_than_the_buffer_keeps_every_row_and_line():
    rows = [{"text": "é\\" * (number % 97) + "😀", "number": number} for number in range(3000)]
    rows[1500]["text"] *= 2000
    found = rows_of(save("big.json", json.dumps(rows, indent=1)))
    assert found == [(2 + 4 * number, row) for number, row in enumerate(rows)]


@pytest.mark.parametrize(
    "text",
    ['{"a": [{"b": 1}, {"b": 2}]}', '{\n"a": [\n{"b": 1},\n{"b": 2}]\n}', '{"a": [{"b": 1},\n{"b": 2}]}\n'],
)
def test_a_single_object_is_one_row(text):
    assert rows_of(save("one.json", text)) == [(1, {"a": [{"b": 1}, {"b": 2}]})]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"text": "cut', "Unterminated string"),
        ('{"text": ["cut",', "not valid JSON"),
        ("{'text': 'a'}", "single quotes"),
        ('{"text": "a",}', "a comma too many"),
        ('{"text": "a"},', "',' follows its end"),
        ("```json", "it starts with '```json'"),
        ('{"text": "a", "text": "b"}', 'the key "text" is given twice'),
        ('{"text": ' + "9" * 5000 + "}", "thousands of digits"),
    ],
    ids=range(8),
)
def test_a_broken_line_is_named_and_the_others_are_read(line, cause):
    for before in (0, 2):
        found = dict(rows_of(save("rows.jsonl", '{"text": "a"}\n' * before + line + '\n{"text": "z"}\n')))
        assert cause in found.pop(before + 1)
        assert list(found.values()) == [{"text": "a"}] * before + [{"text": "z"}]


def test_files_joined_with_cat_lose_no_row():
    assert values_of(save("all.jsonl", as_lines(ROWS).encode("utf-8-sig") * 2)) == ROWS * 2
    notes = []
    assert values_of(save("all.csv", as_table(ROWS).encode("utf-8-sig") * 2), notes=notes) == ROWS * 2
    assert notes == ["all.csv: the header is repeated (first on line 6), and is not read as data"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '[\n{"a": 1},\n{"a": oops}\n]', "a.json:3: this is not valid JSON"),
        ("a.json", '[\n{"a": 1}\n{"a": 2}\n]', "a.json:3: this is not valid JSON (after array element, I expect ','"),
        ("a.json", '[\n{"a": 1}', "a.json:2: this is not valid JSON (the file ends too early)"),
        ("a.csv", 'prompt,completion\na,b\n"open,c\n"d",e\n', "a.csv:3: a quote is left open"),
        ("a.csv", 'prompt,completion\na,"cut off', "a.csv:2: a quote is left open"),
        ("a.csv", "prompt,completion,prompt\n", 'a.csv:1: the header names "prompt" twice'),
        ("a.csv", b"PK\x03\x04", "a.csv: this is a spreadsheet"),
        ("a.jsonl", "version https://git-lfs.github.com/spec/v1\n", "a.jsonl: this is a Git LFS pointer"),
        ("a.xlsx", b"PK\x03\x04", "a.xlsx: this is not a whole .xlsx workbook"),
        ("a.jsonl.gz", gzip.compress(as_lines(ROWS).encode())[:-12], "a.jsonl.gz: the file cannot be read to its end"),
        ("a.parquet", b"PAR1 cut", "a.parquet: this is not a whole Parquet file"),
    ],
    ids=range(11),
)
def test_a_file_whose_rows_cannot_be_told_apart_is_refused(name, content, message):
    with pytest.raises(UnfitError) as refusal:
        rows_of(save(name, content))
    assert str(refusal.value).startswith(message)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-16-be"])
def test_a_file_without_a_mark_is_refused_until_its_encoding_is_named(encoding):
    for name, text in CLEAN.items():
        try:
            refusal = values_of(save(name, text.encode(encoding)))[0]
        except UnfitError as error:
            refusal = str(error)
        assert "bytes that are not UTF-8 text. Save the file as UTF-8, or name its encoding" in refusal, name
        assert values_of(name, encoding=encoding) == ROWS, name
        assert values_of(save(name, text.encode("utf-8-sig")), encoding=encoding) == ROWS, name


@pytest.mark.parametrize(
    ("name", "text", "line"),
    [
        ("a.json", '[{"text": "a"},\n{"text": "b",\n "unused": "é"}]', 3),
        ("a.jsonl", '{"text": "a"}\n{"text": "b", "unused": "é"}', 2),
        ("a.csv", "text,unused\na,b\nc,é", 3),
        ("a.txt", "a\n\nb\né", 4),
    ],
)
def test_bytes_of_another_encoding_are_named_by_their_line(name, text, line):
    (_, good), (at, bad) = rows_of(save(name, text.encode("cp1252")), text_unit="paragraph")
    assert (good["text"], at) == ("a", line) and "not UTF-8 text" in bad
    with pytest.raises(UnfitError, match=r"b\.csv:1: the line holds bytes that are not UTF-8"):
        rows_of(save("b.csv", "text,clé\na,b\n".encode("cp1252")))


@pytest.mark.parametrize(
    ("text", "note"),
    [
        ("prompt;completion\na, b;c\nd;e\n", None),
        ('Prompts, exported in May\n\nprompt,completion\n"a, b",c\nd,e\n', "above the header"),
        ("sep=;\nprompt;completion\na, b;c\nd;e\n", "above the header"),
        ('prompt,completion,,\n"a, b",c,,\n,,,\n\nd,e\n', None),
        (',prompt,completion\n0,"a, b",c\n1,d,e\n', None),
        (' prompt ,completion \n"a, b",c\nd,e\n', None),
        ('prompt, completion\n"a, b", "c"\nd, e\n', "the space after each ','"),
    ],
    ids=["semicolons", "title", "sep", "empty rows", "index", "spaced header", "typed"],
)
def test_tables_as_people_make_them(text, note):
    notes = []
    expected = [{"prompt": "a, b", "completion": "c"}, {"prompt": "d", "completion": "e"}]
    assert values_of(save("a.csv", text), notes=notes) == expected
    assert [note in said for said in notes] == [True] * bool(note)


def test_a_leading_space_stays_unless_every_cell_has_one():
    assert values_of(save("a.csv", "prompt,completion\na, b\n")) == [{"prompt": "a", "completion": " b"}]
    assert values_of(save("b.csv", "prompt, completion\na, b\nc,d\n"))[0] == {"prompt": "a", "completion": " b"}


def test_quotes_that_are_not_doubled_stay_in_the_value():
    notes = []
    text = 'prompt,completion\n"Is it "in stock" or ""sold""?","a, b"\nnext,row\n'
    assert rows_of(save("a.csv", text), notes) == [
        (2, {"prompt": 'Is it "in stock" or "sold"?', "completion": "a, b"}),
        (3, {"prompt": "next", "completion": "row"}),
    ]
    assert notes == ["a.csv: quotes that are not doubled inside a value (first on line 2) are kept as text"]
    with pytest.raises(UnfitError, match=r"b\.csv:2: a quote is left open"):  # here the value could end in two places
        rows_of(save("b.csv", 'prompt,completion\n"Is it "in stock", or sold?",x\n'))


def test_tsv_without_any_quoting_keeps_its_quotes():
    text = 'prompt\tcompletion\n"Hello" she said\t"Yes"\n"open\tclosed"\n'
    assert values_of(save("a.tsv", text)) == [
        {"prompt": '"Hello" she said', "completion": '"Yes"'},
        {"prompt": '"open', "completion": 'closed"'},
    ]
    assert values_of(save("b.tsv", 'text\n"Two\nlines"\n')) == [{"text": "Two\nlines"}]


def test_a_row_of_another_width_is_named():
    found = rows_of(save("a.csv", "prompt,completion\na,b,c\nd\ne,f\n"))
    assert [(line, row[:32]) for line, row in found[:2]] == [
        (2, "the row has 3 cells and the head"),
        (3, "the row has 1 cell and the heade"),
    ]
    assert found[2] == (4, {"prompt": "e", "completion": "f"})


@pytest.mark.parametrize(
    ("unit", "documents"),
    [
        ("line", {2: "One", 3: "  two", 6: "Three"}),
        ("paragraph", {2: "One\n  two", 6: "Three"}),
        ("file", {2: "One\n  two\n\n\nThree"}),
    ],
)
def test_plain_text_is_cut_into_documents(unit, documents):
    found = rows_of(save("a.txt", "\nOne\n  two\n\n\nThree\n\n"), text_unit=unit)
    assert found == [(line, {"text": text}) for line, text in documents.items()]


def test_parquet_rows_do_not_get_the_fields_of_other_rows():
    rows = [
        {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "arguments": {key: 1}}], "ids": [1, 2]}
        for key in ["city", "days"] * 50
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "a.parquet", row_group_size=30)
    assert rows_of("a.parquet") == list(enumerate(rows, 1))


@pytest.mark.parametrize("writer", [pyarrow.ipc.new_file, pyarrow.ipc.new_stream])
def test_both_arrow_formats_are_read(writer):
    table = pyarrow.Table.from_pylist(ROWS)
    with writer("a.arrow", table.schema) as file:
        file.write_table(table, max_chunksize=2)
    assert rows_of("a.arrow") == list(enumerate(ROWS, 1))


def test_values_of_arrows_json_type_are_decoded():
    column = pyarrow.array(['"Hello"', '[{"type": "text", "text": "a", "cache": null}]', None, "{"], pyarrow.json_())
    pyarrow.parquet.write_table(pyarrow.table({"text": column}), "a.parquet")
    *good, bad = values_of("a.parquet")
    assert good == [{"text": "Hello"}, {"text": [{"type": "text", "text": "a", "cache": None}]}, {"text": None}]
    assert "not valid JSON" in bad


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [("a.jsonl", '{"text": "', '"}\n{"text": "z"}'), ("a.txt", "", "\nz"), ("a.json", '[{"text": "', '"}]')],
)
def test_a_row_over_the_size_limit_is_refused_quickly(name, before, after):
    save(name, before + "a" * (MAX_ROW_CHARACTERS + 1) + after)
    began = time.process_time()
    found = rows_of(name)
    assert time.process_time() - began < 3
    assert found == [(1, TOO_LARGE), (2, {"text": "z"})][: 1 if name == "a.json" else 2]


@pytest.mark.parametrize(("name", "before"), [("a.json", '[\n{"text": "'), ("a.csv", "text\n")])
def test_a_value_without_an_end_is_refused_at_the_size_limit(name, before):
    with pytest.raises(UnfitError, match=f"{name}:2: {TOO_LARGE}"):
        rows_of(save(name, before + "a" * (MAX_ROW_CHARACTERS + 10)))


def test_nesting_is_refused_from_one_level_past_the_limit():
    def nested(depth):
        return '{"a": ' + "[" * (depth - 1) + "]" * (depth - 1) + ', "b": []}'

    found = values_of(save("a.jsonl", "\n".join(map(nested, [MAX_DEPTH, MAX_DEPTH + 1, 1_000_000]))))
    assert found == [json.loads(nested(MAX_DEPTH)), TOO_DEEP, TOO_DEEP]
    with pytest.raises(UnfitError, match=f"a.json:2: {TOO_DEEP}"):
        rows_of(save("a.json", f"[\n{nested(1_000_000)}]"))


@pytest.mark.parametrize("ending", PACKED)
def test_a_compressed_file_gives_the_same_rows_and_a_damaged_one_is_named(ending):
    for name, text in CLEAN.items():
        half = len(text) // 2
        joined = PACKED[ending](text[:half].encode()) + PACKED[ending](text[half:].encode())  # as `cat` joins them
        assert values_of(save(name + ending, joined)) == ROWS, name
    assert values_of(save(f"unpacked.jsonl{ending}", CLEAN["rows.jsonl"])) == ROWS
    whole = PACKED[ending](as_lines([{"text": str(number**9)} for number in range(500)]).encode())
    for damaged in (whole[:-20], whole[:40] + b"\xff" * 60 + whole[100:]):
        with pytest.raises(UnfitError, match=rf"a\.jsonl\{ending}: the file cannot be read to its end"):
            rows_of(save(f"a.jsonl{ending}", damaged))


def test_a_line_of_gigabytes_is_refused_without_reading_to_its_end():
    block = gzip.compress(b"a" * (1 << 24))
    save("a.jsonl.gz", gzip.compress(b'{"text": "') + block * 32)
    with pytest.raises(UnfitError, match=f"a.jsonl.gz:1: {TOO_LARGE}, and has no end"):
        rows_of("a.jsonl.gz")


@pytest.mark.parametrize(("filling", "unit"), [(b"\n", "rows"), (b"\r", "rows"), (b",,\n", "rows"), (b" ", "bytes")])
def test_a_small_file_that_unpacks_to_gigabytes_is_refused_without_reading_to_its_end(filling, unit):
    packed = zstd.compress(filling * (1 << 24)) * 60 + b"never reached, and not zstd"
    for name in ("a.jsonl.zst", "a.csv.zst", "a.txt.zst"):
        with pytest.raises(UnfitError, match=f"{name}: the file unpacks to more than [0-9,]+ {unit}"):
            rows_of(save(name, packed))


def test_a_small_table_of_millions_of_empty_rows_is_refused():
    table = pyarrow.table({"text": pyarrow.nulls(3_000_000)})
    pyarrow.parquet.write_table(table, "a.parquet")
    with pyarrow.ipc.new_file("a.arrow", table.schema) as file:
        file.write_table(table)
    for name in ("a.parquet", "a.arrow"):
        with pytest.raises(UnfitError, match=f"{name}: the file unpacks to more than"):
            rows_of(name)


def workbook_with(rows):
    """A workbook with a header and one row, and then these rows of XML."""
    book = openpyxl.Workbook()
    book.active.append(["text"])
    book.active.append(["One."])
    book.active["XFD1"].number_format = "0.0"
    book.save("plain.xlsx")
    with zipfile.ZipFile("plain.xlsx") as plain, zipfile.ZipFile("a.xlsx", "w", zipfile.ZIP_DEFLATED) as made:
        for name in plain.namelist():
            made.writestr(name, plain.read(name).replace(b"</sheetData>", f"{rows}</sheetData>".encode()))
    return "a.xlsx"


def test_a_workbook_with_empty_cells_far_away_is_read_or_refused_by_a_limit():
    assert rows_of(workbook_with('<row r="1048576"><c r="A1048576" s="1"/></row>')) == [(2, {"text": "One."})]
    with pytest.raises(UnfitError, match="a row beyond the limit of 1,048,576"):
        rows_of(workbook_with('<row r="2000000000"><c r="A2000000000"><v>1</v></c></row>'))
    with pytest.raises(UnfitError, match="more than the limit of 20,000,000 cells"):
        rows_of(workbook_with("".join(f'<row r="{n}"><c r="XFD{n}" s="1"/></row>' for n in range(3, 2000))))


@pytest.mark.parametrize(
    ("encoding", "text"), [("cp1250", "večer"), ("gbk", "今天大学生活"), ("shift_jis", "今天大学生活")]
)
def test_another_code_page_is_refused_at_its_line_and_read_once_it_is_named(encoding, text):
    assert load(save("a.txt", f"ok\n{text}\n".encode(encoding))).objection.startswith("a.txt:2: the line holds bytes")
    save("b.txt", "Où ?")
    expected = [f"{line}<|end_of_text|>" for line in ("ok", text, "Où ?")]

    assert load("a.txt", f"data.encoding={encoding}").trained == expected[:2]
    assert load([{"path": "a.txt", "encoding": encoding}, "b.txt"]).trained == expected
    assert load("*.txt", f"data.encoding={{a.txt: {encoding}}}").trained == expected


def test_an_unknown_encoding_is_refused():
    with pytest.raises(UnfitError, match=r"data\.encoding.*expected the name of an encoding"):
        load("a.txt", "data.encoding=ansi-ish")


def test_an_array_keeps_what_a_streaming_parser_would_change():
    text = '[{"a": NaN, "b": "NaN ]}"},\n{"a": 8.854e-12},\n{"a": 1, "a": 2},\nnull,\n{"a": "\\ud83d"},\n]'
    first, number, twice, stray, half = values_of(save("a.json", text))
    assert (str(first), number["a"].written, half) == ("{'a': nan, 'b': 'NaN ]}'}", "8.854e-12", {"a": "\ud83d"})
    assert "given twice" in twice and "not an object" in stray


@pytest.mark.parametrize(
    ("text", "column", "values"),
    [
        ("text,kind\nOne.,statement\nText,question\n", "text", ["One.", "Text"]),
        ("body,kind\nOne.,statement\nText,question\n", "body", ["One.", "Text"]),
        ('id,text\n1,"A table:\n| Input | Output |\n"\n2,Two.\n', "text", ["A table:\n| Input | Output |\n", "Two."]),
        ("Exported by,Bo\n\nid,text\n1,One.\n", "text", ["One."]),
        ("text\nOne; a question; an answer\nTwo\n", "text", ["One; a question; an answer", "Two"]),
    ],
    ids=range(5),
)
def test_no_data_row_takes_the_headers_place(text, column, values):
    assert [row[column] for row in values_of(save("a.csv", text))] == values


def test_a_workbook_gives_the_rows_of_its_sheet_of_data_as_text():
    book, notes = openpyxl.Workbook(), []
    book.active.append(["About this file"])
    sheet = book.create_sheet("Rows")
    others = [["Sum", 4.0], ["Third", 0.1 + 0.2], ["When", datetime(2024, 1, 31)], ["Empty"], [], ["Lost", "#N/A"]]
    for cells in [["Exported in May"], ["prompt", "completion"], *([*row.values()] for row in ROWS), *others]:
        sheet.append(cells)
    book.save("a.xlsx")
    found = rows_of("a.xlsx", notes)
    assert found[:3] == list(enumerate(ROWS, 3))
    assert [row["completion"] for _, row in found[3:-1]] == ["4", "0.3", "2024-01-31", ""]
    assert found[-1] == (11, '"completion" shows the error #N/A')
    assert 'a.xlsx: the sheet "Rows" is read, and not Sheet' in notes


def test_a_code_fence_around_a_table_is_named():
    row, fence = values_of(save("a.csv", "```csv\nprompt,completion\na,b\n```\n"))
    assert row == {"prompt": "a", "completion": "b"} and "``` lines" in fence

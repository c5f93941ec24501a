import json
import re
from html.parser import HTMLParser
from pathlib import Path

import pytest

from tests.support.finished import copy_of, edit_json, plain_run
from tests.support.processes import trainer
from tests.support.runs import chat, column, steps, tiny_recipe, write_jsonl
from trainer.errors import UnfitError
from trainer.report import write_after_run, write_report
from trainer.report.charts import MOST_POINTS, points
from trainer.report.record import read_records
from trainer.run import directory

MARKUP = '</pre><script>alert("data")</script><img src=x> {{ 7 * 7 }} &amp;'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.html, self.tags, self.attributes, self._texts = Path(path).read_text(), [], [], []
        self.feed(self.html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_endtag(self, tag):
        self.tags.append(f"/{tag}")

    def handle_data(self, data):
        self._texts.append((self.tags[-1] if self.tags else "", data))

    def texts(self, *tags):
        return [text for tag, text in self._texts if tag in tags]

    def curves(self, title):
        """The points of each line in a chart, in the picture's coordinates."""
        chart = self.html.split(f"<figcaption>{title}")[1].split("</svg>")[0]
        paths = re.findall(r'<path d="([^"]*)"[^>]*stroke-width: 1\.4', chart)
        return [[(float(x), float(y)) for x, y in re.findall(r"[ML] (\S+) (\S+)", path)] for path in paths]


def test_a_run_ends_with_a_report_that_draws_its_figures_and_needs_no_other_file():
    run = plain_run()
    page, losses = Page(run / "report.html"), column(run, "loss")
    titles = [title.split(",")[0] for title in page.texts("figcaption")]
    assert titles == ["Loss", "Learning rate", "Gradient norm", "Throughput"]
    curve, held_out = page.curves("Loss")
    scale = (curve[-1][1] - curve[0][1]) / (losses[-1] - losses[0])
    assert [losses[0] + (y - curve[0][1]) / scale for _, y in curve] == pytest.approx(losses, abs=1e-4)
    on_the_same_axis = [losses[0] + (y - curve[0][1]) / scale for _, y in held_out]
    assert on_the_same_axis == pytest.approx(column(run, "eval_loss"), abs=1e-4)
    heights = [y for _, y in curve + held_out]
    assert max(heights) - min(heights) > 120 and page.html.count('id="best"') == 1  # of 180
    assert {"finished", "6 of 6", f"{losses[0]:.4f} → {losses[-1]:.4f}"} <= set(page.texts("dd"))
    assert "9 examples, 3 held out" in page.html
    assert json.loads(page.texts("pre")[-1])["id"] == json.loads((run / "manifest.json").read_text())["id"]
    assert all(value.startswith("#") for name, value in page.attributes if name.endswith(("href", "src")))
    assert not {"script", "link", "img"} & set(page.tags)


def test_text_from_the_data_stays_text_and_its_trained_part_is_marked():
    token = "hf_" + "t" * 34
    recipe = tiny_recipe(rows=[chat(f"{MARKUP} {token}", MARKUP)], output={"dir": "<b>run"})
    trainer("train", recipe, f"name={json.dumps('<img src=x>')}").ok()
    page = Page("<b>run/report.html")
    assert f"{MARKUP}<|eot_id|>" in page.texts("mark") and page.texts("h1") == ["<b>run"]
    assert any(f"{MARKUP} [redacted]" in text for text in page.texts("pre"))
    assert not {"script", "img", "b"} & set(page.tags)
    assert not [path for path in Path("<b>run").glob("*.*") if token.encode() in path.read_bytes()]


def test_several_runs_are_overlaid_with_their_differences():
    first, second = copy_of(plain_run(), "a/run"), copy_of(plain_run(), "b/run")
    edit_json(second / "manifest.json", lambda manifest: manifest["recipe"]["adapter"].update(rank=64))
    write_jsonl(second / "metrics.jsonl", steps(first)[:4])
    assert trainer("report", first, second).ok().out == "report.html\n"
    page = Page("report.html")
    assert list(map(len, page.curves("Loss"))) == [6, 2, 4]
    differences = page.html.split('id="differences"')[1].split("</table>")[0]
    assert re.findall("<td>(.*?)</td>", differences) == ["adapter.rank", "8", "64"]
    assert "a/run" in differences and "b/run" in differences


def test_unlike_losses_get_charts_of_their_own_and_a_change_is_marked():
    def went_on_as_dpo(manifest):
        ancestor = {"run": "first", "step": 3, "changes": ["objective.type: sft -> dpo"], "manifest": manifest}
        manifest["lineage"] = [json.loads(json.dumps(ancestor))]
        manifest["recipe"]["objective"] = {"type": "dpo"}

    edit_json(copy_of(plain_run()) / "manifest.json", went_on_as_dpo)
    write_report([plain_run(), Path("run")], Path("both.html"))
    page = Page("both.html")
    assert list(map(len, page.curves("Loss (SFT)"))) == [6, 2, 3, 1] and len(page.curves("Loss (DPO)")[0]) == 3
    assert "objective.type: sft -> dpo" in page.texts("pre") and "cannot be compared" in page.html


def test_the_headline_is_that_of_the_step_in_final_and_a_spike_names_its_rows():
    run = copy_of(plain_run())
    edit_json(run / "final" / "manifest.json", lambda manifest: manifest.update(steps=2))
    lines = [{"step": step, "eval_loss": loss} for step, loss in ((0, 1.0), (2, 1.5), (6, 2.0))]
    spike = {"step": 5, "loss": 9.0, "spike_rows": ["a.jsonl:3", "a.jsonl:8", "<b>.csv:2"]}
    write_jsonl(run / "metrics.jsonl", [*lines[:2], spike, lines[2]])
    write_report([run], Path("now.html"))
    page = Page("now.html")
    assert {"1.0000 → 1.5000", "step 2"} <= set(page.texts("dd")) and "worse than the base model" in page.html
    assert "a.jsonl:3, 8; <b>.csv:2" in page.texts("td")


def test_a_run_in_progress_is_reported_with_its_restarts():
    def restarted(manifest):
        manifest["status"], [start] = "running", manifest["starts"]
        manifest["starts"] = [start | {"exit_code": 143}, start | {"step": 2, "exit_code": None}]

    run = copy_of(plain_run())
    edit_json(run / "manifest.json", restarted)
    (run / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in steps(run)[:3]) + '{"step": 4, "lo')
    with directory.locked(run):
        write_report([run], Path("now.html"))
    page = Page("now.html")
    assert {"running", "3 of 6"} <= set(page.texts("dd")) and "stopped by SIGTERM" in page.texts("td")
    assert page.html.count("stroke-dasharray") == len(page.texts("figcaption")) == 4

    (run / "metrics.jsonl").unlink()
    write_report([run], Path("now.html"))
    assert "No step has been taken yet." in Page("now.html").texts("p")


def test_a_long_run_gives_a_small_file():
    run = copy_of(plain_run())
    lines = [{"step": step, "loss": 1 + step % 7, "tokens": 30, "seconds": 2} for step in range(1, 20_001)]
    write_jsonl(run / "metrics.jsonl", lines)
    assert set(points(read_records([run])[0], "tokens_per_second")[:, 1]) == {15}
    write_report([run], Path("long.html"))
    assert len(Page("long.html").curves("Loss")[0]) <= MOST_POINTS
    assert Path("long.html").stat().st_size < 300_000


def test_a_report_that_cannot_be_written_harms_nothing(capsys):
    run = copy_of(plain_run())
    with pytest.raises(UnfitError, match=r"does not end in \.html"):
        write_report([run], run / "manifest.json")
    with pytest.raises(UnfitError, match="is not a run directory"):
        write_report([run, Path("absent")], Path("report.html"))
    (run / "report.html").unlink()
    (run / "report.html").mkdir()
    write_after_run(run)
    assert "the report was not written" in capsys.readouterr().err

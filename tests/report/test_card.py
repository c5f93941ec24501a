import shutil
from pathlib import Path

from markdown_it import MarkdownIt

from trainer.report.card import model_card
from trainer.run.manifest import require_manifest

NAME = '<img src=x onerror="a"> `b` [c](d) *e* _f_ ```'


def test_names_stay_text():
    shutil.copytree(Path(__file__).parents[1] / "run" / "format-1" / "run", "run")
    manifest = require_manifest(Path("run"))
    manifest.recipe = manifest.recipe.model_copy(update={"name": NAME})
    manifest.model.name, manifest.data["train"].files = f"{NAME}\n```\n<b>", {NAME: "0"}

    page = MarkdownIt().parse(model_card(manifest, [], "AutoModelForCausalLM").split("---\n", 2)[2])
    inline = [child for token in page for child in token.children or ()]
    assert {token.type for token in inline} <= {"text", "code_inline"} and "html_block" not in {t.type for t in page}
    assert "".join(token.content for token in inline).count(NAME) == 3

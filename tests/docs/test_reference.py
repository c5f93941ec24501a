"""The manual's generated pages are current, and its index lists every page."""

import re

import pytest

from scripts import reference
from trainer.recipe.load import load_recipe

DOCS = reference.FOLDER.parent


@pytest.mark.parametrize("name", reference.PAGES)
def test_a_generated_page_is_current(name):
    assert (reference.FOLDER / name).read_text(encoding="utf-8") == reference.PAGES[name](), "run `make reference`"


@pytest.mark.parametrize("recipe", ["quickstart", "quickstart-grpo", "llama3-orpo", "quiet-star"])
def test_every_key_that_show_prints_is_in_the_reference(recipe):
    page = (reference.FOLDER / "recipe-keys.md").read_text(encoding="utf-8")
    for section, values in load_recipe(recipe).model_dump().items():
        for key in [f"{section}.{name}" for name in values] if isinstance(values, dict) else [section]:
            assert f"`{key}`" in page


def test_the_index_links_to_every_page():
    linked = set(re.findall(r"\]\(([\w/-]+\.md)\)", (DOCS / "README.md").read_text(encoding="utf-8")))
    assert linked == {str(path.relative_to(DOCS)) for path in DOCS.glob("*/*.md")}

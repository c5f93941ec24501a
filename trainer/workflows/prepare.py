"""Tokenize a recipe's data into the cache, without building its model."""

from typing import Any

from trainer.data.corpus import Corpus, open_corpus
from trainer.data.summary import summarize
from trainer.model.loading.source import find_model
from trainer.recipe.schema import Recipe
from trainer.workflows.preflight.check import check_local_sources, prepare_data, require_fit_data
from trainer.workflows.preflight.pins import Pins


def prepare(recipe: Recipe) -> tuple[Corpus, Any]:
    """Return the corpus and its tokenizer, with the rows' problems raised or shown."""
    check_local_sources(recipe)
    data = prepare_data(recipe, find_model(recipe.model), Pins())
    corpus = open_corpus(recipe, data.train, data.held_out)
    require_fit_data(summarize(corpus, data.notes), recipe)
    return corpus, data.renderer.tokenizer

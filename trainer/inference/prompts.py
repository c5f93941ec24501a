"""Turn a row into the tokens that its reply follows, by the very rendering that training uses."""

import sys
from typing import Any

from trainer.data.chat.render import Renderer, Tally
from trainer.data.chat.template import choose
from trainer.data.examples import Conversation, Document, Message, Tokens
from trainer.data.formats.normalize import normalize
from trainer.data.formats.prompts import to_prompt
from trainer.data.formats.row import Shaping
from trainer.errors import RowError, UnfitError
from trainer.inference.result import Result
from trainer.recipe.schema import Source
from trainer.run.examples import read_examples

_STAND_IN = "語"  # for the reply; hardly any token joins it to the text before
_PLAIN: Message = {"role": "assistant", "content": _STAND_IN, "trained": True}
_THOUGHTFUL = _PLAIN | {"reasoning_content": _STAND_IN}


class Asker:
    """`think` turns reasoning on or off, in a template that has such a switch. None is as in the run's examples."""

    def __init__(self, result: Result, think: bool | None) -> None:
        settings = {"train_on": "last", "max_length": sys.maxsize // 64, "overlong": "truncate"}
        data, tokenizer = result.recipe.data.model_copy(update=settings), result.tokenizer
        self._renderer = Renderer(tokenizer, choose("auto", tokenizer), data, len(tokenizer))
        self._layouts = result.manifest.data_summary["layouts"]
        template = self._renderer.templates.plain if self._renderer.templates.source else None
        if think is not None and not (template and template.switch):
            raise UnfitError("--think and --no-think need a chat template with that switch, and this run's has none.")
        if think is None and template and template.switch:
            think = self._was_trained_to_think(result)
        self._reply = _THOUGHTFUL if think else _PLAIN

    def _was_trained_to_think(self, result: Result) -> bool:
        """Look in the examples' trained text for what the template writes between thoughts and an answer."""
        asked = Conversation([{"role": "user", "content": "a"}, _THOUGHTFUL], [])
        example = self._renderer.example(asked, Tally())
        assert example is not None
        pieces = result.decode(example[-1].ids.tolist()).split(_STAND_IN)
        trained = (text for shown in read_examples(result.run) for text, is_trained in shown.spans if is_trained)
        return len(pieces) == 3 and any(pieces[1].strip() in text for text in trained)

    def prompt_ids(self, row: Any, source: Source) -> list[int]:
        """Return the prompt of a row, whose own answer plays no part, or raise RowError."""
        try:
            prompt = to_prompt(row, source)
        except RowError:
            if ids := self._continued(row, source):
                return ids
            raise
        conversation = Conversation([*prompt.messages, self._reply], prompt.tools, prompt.template_arguments)
        example = self._renderer.example(conversation, Tally())
        assert example is not None
        return list(example[-1].ids[: example[-1].trained.argmax()].tolist())

    def _continued(self, row: Any, source: Source) -> list[int] | None:
        """Return the start of a text or of tokens to go on from, where the run was trained on such rows."""
        layout, content, _ = normalize(row, source.column_names, False, lambda _: None, Shaping.of(source), False)
        if layout not in self._layouts:
            return None
        if isinstance(content, Tokens):  # with labels, up to the first that is trained
            start = int(content.trained.argmax())
            return list(content.ids[: start if start > 1 else None].tolist())
        return list(self._renderer.tokenizer.encode(content.text)) if isinstance(content, Document) else None

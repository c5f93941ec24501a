import random
from string import ascii_lowercase

from tests.support.data import load
from tests.support.runs import chat, write_jsonl
from trainer.data.near_copies import near_copies


def test_a_row_with_a_changed_word_is_named_and_one_that_shares_a_system_prompt_is_not():
    generator = random.Random(0)

    def text(count):
        return " ".join("".join(generator.choices(ascii_lowercase, k=4)) for _ in range(count))

    system, texts = text(300), [(text(20), text(20)) for _ in range(60)]
    write_jsonl("a.jsonl", [chat(*row, system) for row in texts[:50]])
    held = [*texts[50:], (texts[6][0] + " please", texts[6][1]), ("a", "b")]
    corpus = load("a.jsonl", f"data.eval={write_jsonl('held.jsonl', [chat(*row, system) for row in held])}").corpus

    (found,) = near_copies(corpus.train, corpus.held_out)
    assert (found.source, found.of) == ("held.jsonl:11", "a.jsonl:7") and 0.8 < found.similarity < 1

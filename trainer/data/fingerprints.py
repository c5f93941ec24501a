"""Hash what a row says, apart from its layout, its chat template and any length limit.

Runs store these hashes, so that a later run can tell which rows they trained on. They must not change.
"""

from typing import NamedTuple

import xxhash

from trainer.data.chat.dialogue import text_of
from trainer.data.examples import Content, Document, Labelled, Message, Pair, Segments, Tokens


class Fingerprint(NamedTuple):
    content: int  # a pair has that of its prompt and its chosen answer
    prompt: int  # of all before the last reply; a document is its own prompt


def fingerprint(content: Content) -> Fingerprint:
    prompt, answer = _parts(content)
    whole = xxhash.xxh3_64_intdigest(prompt + answer)
    return Fingerprint(whole, xxhash.xxh3_64_intdigest(prompt) if prompt else whole)


def _parts(content: Content) -> tuple[bytes, bytes]:
    """Return the prompt and the answer as bytes."""
    if isinstance(content, Document):
        return b"", _encoded(content.text.strip())
    if isinstance(content, Segments):
        start = content.spans[-1][0] if content.spans else 0
        return _encoded(content.text[:start]), _encoded(content.text[start:])
    if isinstance(content, Tokens):
        starts = (content.trained[1:] & ~content.trained[:-1]).nonzero()[0] + 1
        start = int(starts[-1]) if len(starts) and starts[-1] > 1 else 0
        keys = content.token_keys.astype("<i8")
        return keys[:start].tobytes(), keys[start:].tobytes()
    if isinstance(content, Pair):
        return _said(content.prompt), _said(content.chosen)
    messages = (content.conversation if isinstance(content, Labelled) else content).messages
    start = len(messages) - 1 if messages[-1]["role"] == "assistant" else len(messages)
    return _said(messages[:start]), _said(messages[start:])


def _said(messages: list[Message]) -> bytes:
    return _encoded("".join([f"{message['role']}\0{text_of(message).strip()}\0" for message in messages]))


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")

"""Take the thoughts that a reply has in tags as its reasoning, for `data.split_thinking`."""

from trainer.data.examples import Message

_THOUGHTS = (("<think>", "</think>"), ("<reasoning>", "</reasoning>"), ("<|begin_of_thought|>", "<|end_of_thought|>"))
_SOLUTION = ("<|begin_of_solution|>", "<|end_of_solution|>")


def with_thoughts_apart(message: Message) -> Message:
    """As in Axolotl, the answer is what follows the thoughts, or the part of that which is tagged as the solution."""
    if message["role"] != "assistant" or "reasoning_content" in message:
        return message
    for tags in _THOUGHTS:
        if found := _between(message["content"], *tags):
            thoughts, answer = found
            solution = _between(answer, *_SOLUTION)
            parts = {"content": solution[0] if solution else answer}
            return message | parts | ({"reasoning_content": thoughts} if thoughts else {})
    return message


def _between(text: str, opening: str, closing: str) -> tuple[str, str] | None:
    """Return the text between two tags, and the text after them."""
    inside, closed, after = text.partition(opening)[2].partition(closing)
    return (inside.strip(), after.lstrip()) if closed else None

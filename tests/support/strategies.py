"""Generated data for property tests. Every run tries the same cases."""

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st


def seeded(examples):
    return settings(
        max_examples=examples, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )


# What means something to a parser, what `str.splitlines` breaks at, and characters of one to four bytes.
awkward_text = st.text("ab Z01\"'\\,;|\t\n{}[]:#\x0c\x85\u2028\xa0é€語😀", max_size=12)
filled_text = awkward_text.filter(str.strip)

json_scalars = (
    st.none()
    | st.booleans()
    | st.integers(-(2**70), 2**70)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.sampled_from(["42", "2024-01-02", "null", "1e3", 8.854e-12])
    | awkward_text
)


def json_values(scalars=json_scalars, keys=awkward_text, leaves=8):
    return st.recursive(
        scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3), max_leaves=leaves
    )


@st.composite
def conversations(draw, text=filled_text, tools=True, reasoning=False, values=json_scalars):
    """Messages and tools in the form that chat templates take, with "trained" on the assistant's turns."""

    def reply(calls):
        message = {"role": "assistant", "content": draw(text) if not calls or draw(st.booleans()) else ""}
        if calls:
            arguments = st.dictionaries(st.sampled_from(["city", "days"]), values)
            message["tool_calls"] = [
                {"type": "function", "function": {"name": "forecast", "arguments": draw(arguments)}}
                for _ in range(calls)
            ]
        if reasoning and draw(st.booleans()):
            message["reasoning_content"] = draw(text)
        return message | {"trained": draw(st.sampled_from([True, True, False]))}

    has_tools = tools and draw(st.booleans())
    messages = [{"role": "system", "content": draw(text)}] if draw(st.booleans()) else []
    for _ in range(draw(st.integers(1, 3))):
        messages.append({"role": "user", "content": draw(text)})
        for calls in draw(st.lists(st.integers(1, 2), max_size=2 * has_tools)):
            messages += [reply(calls), *({"role": "tool", "content": draw(text)} for _ in range(calls))]
        messages.append(reply(draw(st.integers(0, int(has_tools)))))
        if "tool_calls" in messages[-1]:
            break
    messages[-1]["trained"] = True
    return messages, [FORECAST] * has_tools


FORECAST = {
    "type": "function",
    "function": {
        "name": "forecast",
        "description": "The weather in a city.",
        "parameters": {"type": "object", "properties": {"city": {"type": "string", "description": "Its name."}}},
    },
}

"""Generate with the model that is being trained, on all ranks, under any strategy."""

from collections.abc import Sequence

from trainer.generation.generate import Decoding, Reply, Request, generate
from trainer.launch.control import RunControl
from trainer.rollout.policy import Policy
from trainer.run.metrics import Line


class _SignalledError(Exception):
    pass


class Sampler:
    """Writes replies with the weights as they are. Every rank calls it with the same requests, and gets all replies.

    This one samples in the ranks' own processes. One whose arithmetic is not the trainer's gives each reply its
    `log_probabilities`, and the loss corrects for that.
    """

    def __init__(self, control: RunControl, policy: Policy) -> None:
        self._control, self._policy = control, policy

    def __call__(self, requests: Sequence[Request], decoding: Decoding) -> list[Reply]:
        longest = max(len(request.prompt) + request.max_new_tokens for request in requests)
        return sample(self._control, self._policy, requests, decoding, self._policy.rows_that_fit(longest))

    def review(self, line: Line) -> None:
        """Look at the line of a step that was taken on its replies."""

    def close(self) -> None:
        """Release what it holds outside this process."""


def sample(
    control: RunControl, policy: Policy, requests: Sequence[Request], decoding: Decoding, batch_size: int | None = None
) -> list[Reply]:
    """Return all replies on every rank, each of which must call this with the same requests. A signal ends the run."""
    world, watch = control.world, control.watch
    order = sorted(range(len(requests)), key=lambda index: tuple(requests[index].prompt))  # neighbours share most
    own = order[len(order) * world.rank // world.size : len(order) * (world.rank + 1) // world.size]

    def any_busy(busy: bool) -> bool:
        watch.progress()
        if policy.lockstep:
            busy_ranks, signalled = world.total([busy, watch.signal])
        else:
            busy_ranks, signalled = busy, world.stop_requested(watch.signal)
        if signalled:
            raise _SignalledError
        return bool(busy_ranks)

    try:
        with policy.generating():
            asked = [requests[index] for index in own]
            made = generate(policy.model, asked, decoding, batch_size=batch_size, any_busy=any_busy)
    except _SignalledError:
        made = None
    parts = world.from_all(made)
    if any(part is None for part in parts):
        control.end_on_signal()
    replies = dict(zip(order, (reply for part in parts for reply in part or ()), strict=True))
    return [replies[index] for index in range(len(requests))]

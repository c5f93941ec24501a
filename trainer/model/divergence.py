"""The divergence between a student's and a teacher's predictions over the whole vocabulary, without full logits."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

from trainer.model.head import weight_and_bias
from trainer.plan.second_model import DIVERGENCE_LOGITS

OutputLayer = tuple[Any, float | None]  # with the soft cap on its logits


@dataclass(frozen=True)
class Logits:
    """A model's logits at some positions, as yet unmade. Without a `weight`, `hidden` holds the logits themselves."""

    hidden: Tensor  # [positions, hidden]
    weight: Tensor | None = None  # [vocabulary, hidden]
    bias: Tensor | None = None
    softcap: float | None = None

    @property
    def vocabulary(self) -> int:
        return self.hidden.shape[1] if self.weight is None else self.weight.shape[0]

    def of_first(self, tokens: int) -> "Logits":
        """Leave out the rows with which a head is padded beyond these tokens."""
        if self.vocabulary == tokens:
            return self
        if self.weight is None:
            return Logits(self.hidden[:, :tokens])
        return Logits(
            self.hidden, self.weight[:tokens], None if self.bias is None else self.bias[:tokens], self.softcap
        )

    def made(self, rows: slice) -> Tensor:
        logits = (self.hidden[rows] if self.weight is None else self.hidden[rows] @ self.weight.T).float()
        logits = logits if self.bias is None else logits + self.bias
        return logits if self.softcap is None else self.softcap * torch.tanh(logits / self.softcap)


def _exp(logs: Tensor) -> Tensor:
    return logs.clamp(min=-60).exp_()  # subnormal numbers count for nothing, and slow a CPU's products many times


def _of_logits(student: Tensor, teacher: Tensor, beta: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return each position's divergence, its gradient by the student's logits, and the student's entropy."""
    log_p, log_q = student.log_softmax(-1), teacher.log_softmax(-1)
    p = _exp(log_p)
    entropy = -torch.linalg.vecdot(p, log_p)
    if beta == 0:
        q = _exp(log_q)
        return torch.linalg.vecdot(q, log_q - log_p), p - q, entropy
    log_mixture = log_q if beta == 1 else torch.logaddexp(log_p + math.log1p(-beta), log_q + math.log(beta))
    gap = log_p - log_mixture
    own = torch.linalg.vecdot(p, gap)
    gradient = gap.sub_(own[:, None]).mul_(p)
    if beta == 1:
        return own, gradient, entropy
    other = torch.linalg.vecdot(_exp(log_q), log_q - log_mixture)
    return (1 - beta) * own + beta * other, gradient.mul_(1 - beta), entropy


class _InChunks(torch.autograd.Function):
    """Takes each chunk's gradient while its logits exist, so that none is kept or made twice."""

    @staticmethod
    def forward(ctx: Any, given: tuple[Any, ...], *inputs: Tensor | None) -> tuple[Tensor, Tensor]:
        softcap, teacher, counts, beta, temperature, wants_gradient = given
        leaves: list[Any] = [x if x is None else x.detach().requires_grad_(x.requires_grad) for x in inputs]
        student, (total, entropy) = Logits(*leaves, softcap=softcap), counts.new_zeros(2)  # type: ignore[misc]
        size = max(1, DIVERGENCE_LOGITS // student.vocabulary)
        for rows in (slice(start, start + size) for start in range(0, len(counts), size)):
            with torch.set_grad_enabled(wants_gradient):
                logits = student.made(rows) / temperature
            taught = teacher.made(rows) / temperature
            with torch.autocast(logits.device.type, enabled=False):
                values, gradient, entropies = _of_logits(logits, taught, beta)
                total, entropy = total + values @ counts[rows], entropy + entropies @ counts[rows]
                if logits.requires_grad:
                    logits.backward(gradient.mul_(counts[rows, None]))
        ctx.gradients = [None if leaf is None else leaf.grad for leaf in leaves]
        ctx.mark_non_differentiable(entropy)
        return total, entropy

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return None, *(None if gradient is None else gradient.mul_(scale) for gradient in gradients)


def in_chunks(student: Logits, teacher: Logits, counts: Tensor, beta: float, temperature: float) -> tuple[Tensor, ...]:
    given = (student.softcap, teacher, counts, beta, temperature, torch.is_grad_enabled())
    return _InChunks.apply(given, student.hidden, student.weight, student.bias)


def in_tiles(student: Logits, teacher: Logits, counts: Tensor, beta: float, temperature: float) -> tuple[Tensor, ...]:
    """TRL's kernel, which is fused on a GPU. Its form for a CPU makes some hundred passes over each tile."""
    heads = (tensor for side in (student, teacher) for tensor in (side.hidden, side.weight, side.bias))
    values = ChunkedDivergenceFunction.apply(*heads, beta, temperature, 1.0, student.softcap, 1.0, teacher.softcap)
    return tuple((value * counts).sum() for value in values)


class Divergence(nn.Module):
    """A module of its own, so that ZeRO-3 can be told to gather both heads' weights around it."""

    def forward(
        self,
        hidden: Tensor,
        teacher_hidden: Tensor,
        layers: list[OutputLayer | None],
        counts: Tensor,
        beta: float,
        temperature: float,
    ) -> tuple[Tensor, ...]:
        """Return the sums of the divergence and of the student's entropy, with each position taken `counts` times.

        `beta` is 0 for KL(teacher ‖ student), 1 for KL(student ‖ teacher), and else the teacher's weight in the mixture
        of the generalized Jensen-Shannon divergence. A model whose layer is None has given its logits.
        """
        student, teacher = (
            Logits(states) if layer is None else Logits(states, *weight_and_bias(layer[0]), layer[1])
            for states, layer in zip((hidden, teacher_hidden), layers, strict=True)
        )
        form = in_tiles if hidden.is_cuda and None not in layers else in_chunks
        shared = min(student.vocabulary, teacher.vocabulary)
        return form(student.of_first(shared), teacher.of_first(shared), counts, beta, temperature)

"""What a model can do, in one record. Every other module asks this, and none looks at a model's type."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Capabilities:
    obstacle: str | None = None  # why it trains one example at a time, through its own forward pass
    recurrent: bool = False  # some layers carry state along the sequence
    caches_prefixes: bool = False  # a prefix can be computed once for several micro-batches
    takes_lean_forms: bool = False  # its norms may keep their outputs for the backward pass, in place of their inputs
    attention_modifiers: tuple[str, ...] = ()  # of "chunks", "sinks" and "softcap"
    rope_threshold: int | None = None  # past this length, rotary frequencies depend on the longest sequence
    logit_scale: float = 1.0
    logit_softcap: float | None = None
    balances_routers: bool = False  # transformers has a balancing loss for it
    fp32_routers: tuple[str, ...] = ()  # their classes. In bf16 they would choose other experts than at inference
    takes_images: bool = False  # the rest holds with images too; see `capabilities_of`
    both_ways: str | None = None  # where an image's tokens see each other: in "all" layers, or those with "windows"
    probe_failed: bool = field(default=False, compare=False)  # on an exception, which is then the obstacle
    built_in: bool = field(default=False, compare=False)  # of a family that every objective is tested on

    @property
    def runs_on_forests(self) -> bool:
        """Whether it goes through forest attention, our routed experts and the fused head."""
        return self.obstacle is None

    def why_unpacked(self, longest: int) -> str | None:
        """Say why sequences of up to `longest` tokens must each have a forward pass of their own, if they must."""
        if self.obstacle is None and self.rope_threshold is not None and longest > self.rope_threshold:
            return (
                f"past {self.rope_threshold:,} tokens its rotary frequencies depend on the longest sequence in a "
                f"forward pass, and the data has one of {longest:,}"
            )
        return self.obstacle

    @property
    def why_no_branches(self) -> str | None:
        """Say why a branch cannot start at every position, or padding lie inside a prompt, if that is so."""
        if self.recurrent:
            return "has layers that carry state along the sequence, which cannot branch"
        if self.obstacle is not None:
            return f"is not proven to keep branches apart ({self.obstacle})"
        if self.rope_threshold is not None or self.attention_modifiers:
            return "has settings (rotary scaling by length, soft caps, sinks or chunks) that branches do not follow"
        return None if self.built_in else "is not among the families whose branches are proven to stay apart"

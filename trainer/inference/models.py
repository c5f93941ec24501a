"""Load a run's base and tuned model as training did. With an adapter, the two are one set of weights."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

import torch
from torch.nn.attention import sdpa_kernel

from trainer.errors import TrainerError, UnfitError
from trainer.generation.generate import Decoding, Reply, Request, generate
from trainer.inference.result import Result
from trainer.inference.thinking import Thinking, thinks
from trainer.inference.tuned import load_tuned
from trainer.model import adapters
from trainer.model.assembly import assemble
from trainer.model.attention.kernels import ANY_LENGTH
from trainer.model.loading import load
from trainer.plan.machine import this_machine

Side = Literal["base", "tuned"]
SIDES: tuple[Side, ...] = ("base", "tuned")
MICRO_BATCH_TOKENS = {"cpu": 2048, "cuda": 16384}


class Models:
    """Loads each model when it is used. `keep_both` holds a full fine-tune and its base in memory together."""

    def __init__(self, result: Result, keep_both: bool = False, gpu: int = 0) -> None:
        self._result, self._keep_both = result, keep_both
        self._loaded: dict[Side, Any] = {}
        self._thinking: Thinking | None = None
        gpus = [] if result.manifest.smoke else this_machine(must_work=True).gpus
        if gpus and not torch.cuda.is_available():
            raise UnfitError(
                f"nvidia-smi shows {gpus[0]}, and torch {torch.__version__} cannot use it.\n"
                "To use the CPU instead, set CUDA_VISIBLE_DEVICES= (empty)."
            )
        self.device = torch.device("cuda", gpu) if gpus else torch.device("cpu")
        if gpus:
            torch.cuda.set_device(self.device)
        setting = result.recipe.model.dtype
        self.dtype = load.DTYPES[("bf16" if gpus else "fp32") if setting == "auto" else setting]

    @contextmanager
    def use(self, side: Side) -> Iterator[Any]:
        try:
            model = self._model("tuned" if self._result.has_adapter else side)
            with ExitStack() as stack:
                stack.enter_context(torch.no_grad())
                stack.enter_context(torch.autocast(self.device.type, torch.bfloat16, self.dtype != torch.float32))
                stack.enter_context(sdpa_kernel(ANY_LENGTH))
                if side == "base" and self._result.has_adapter:
                    stack.enter_context(adapters.adapter_off(model))
                yield model
        except torch.OutOfMemoryError as error:
            raise TrainerError(
                "The GPU is out of memory. Lower --batch-size, if the command has it; or add model.quantization=nf4 "
                "to an adapter's run; or set CUDA_VISIBLE_DEVICES= (empty) to use the CPU."
            ) from error

    def generate(
        self,
        side: Side,
        requests: Sequence[Request],
        decoding: Decoding,
        batch_size: int | None,
        on_reply: Callable[[int, Reply], None],
    ) -> list[Reply]:
        with self.use(side) as model:
            thinking = self.thinking(side)
            if thinking is not None:
                return thinking.generate(requests, decoding, batch_size=batch_size or 16, on_reply=on_reply)
            return generate(model, requests, decoding, batch_size=batch_size, on_reply=on_reply)

    def thinking(self, side: Side) -> Thinking | None:
        """Return what makes the tuned model of a Quiet-STaR run think, for use inside `use`. The base never thinks."""
        if side == "base" or not thinks(self._result):
            return None
        self._thinking = self._thinking or Thinking(self._result, self._model(side))
        return self._thinking

    def _model(self, side: Side) -> Any:
        if side not in self._loaded:
            if not self._keep_both:
                self._loaded, self._thinking = {}, None
                gc.collect()
            self._loaded[side] = self._load(side).eval()
        return self._loaded[side]

    def _load(self, side: Side) -> Any:
        if side == "tuned":
            return load_tuned(self._result, self.dtype, self.device)
        return assemble(self._result.base, self._result.recipe, self.dtype, self.device, trains=False)[0]

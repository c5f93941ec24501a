"""Bodies of `trainer` processes that note what a rank holds under ZeRO-3. Each takes the command's words."""

import json
import os
import weakref
from pathlib import Path

import torch
from torch.distributed.utils import _to_kwargs

from tests.support.processes import command_line
from trainer.engine import executor, learner, loop
from trainer.model.kernels.fused_forms import use_fused_forms
from trainer.model.structure import blocks

# A miniature's weights lie below ZeRO-3's usual thresholds, and would never be released.
RELEASING = {
    "zero_optimization": {
        "stage": 3,
        "stage3_param_persistence_threshold": 0,
        "stage3_max_live_parameters": 1,
        "stage3_max_reuse_distance": 0,
        "stage3_prefetch_bucket_size": 0,
    }
}
# As on a real model: weights are released, and the next ones are on their way while a layer computes.
PREFETCHING = {
    "zero_optimization": {
        "stage": 3,
        "stage3_param_persistence_threshold": 500,
        "stage3_max_live_parameters": 120000,
        "stage3_max_reuse_distance": 60000,
        "stage3_prefetch_bucket_size": 20000,
    }
}


def noting_what_is_held(*words):
    """Appends a line to held-RANK for each forward pass: what it was, and which tensors outlived it."""
    forward = executor.StepExecutor.forward_backward

    def noted(self, batch, counts):
        weights, inputs, backward = {}, {}, self.strategy.backward
        line = {"training": self.learner.training, "weight": float(not batch.made_up), "tokens": batch.tokens}
        line["keys"] = sum(sum(forest.key_lengths) for forest in batch.forests)

        def note(module, arguments, _):
            for name, parameter in module.named_parameters():
                if parameter.numel() and parameter.dim() > 1 and not parameter.requires_grad:
                    weights[f"{names[module]}.{name}"] = weakref.ref(parameter.untyped_storage())
            if names[module].endswith("down_proj") and not any(p.requires_grad for p in module.parameters()):
                inputs[names[module]] = weakref.ref(arguments[0].untyped_storage())

        def before_backward(loss):
            line["weights_seen"], line["inputs_seen"] = len(weights), len(inputs)
            line["weights"] = [name for name, storage in weights.items() if storage() is not None]
            line["inputs"] = [name for name, storage in inputs.items() if storage() is not None]
            backward(loss)

        names = {
            m: f"{at}.{n}" for at, block in enumerate(blocks(self.learner.model)) for n, m in block.named_modules()
        }
        hooks = [module.register_forward_hook(note, prepend=True) for module in names]
        self.strategy.backward = before_backward
        try:
            return forward(self, batch, counts)
        finally:
            self.strategy.backward = backward
            for hook in hooks:
                hook.remove()
            with Path(f"held-{os.environ.get('RANK', 0)}").open("a") as file:
                print(json.dumps(line), file=file)

    executor.StepExecutor.forward_backward = noted
    command_line(*words)


def rebuilding_inputs(*words):
    """The learner gets its inputs as FSDP hands them on where the device is a GPU."""
    forward = learner.Learner.forward

    def rebuilt(self, *inputs):
        return forward(self, *_to_kwargs(inputs, {}, self.device, False)[0][0])

    learner.Learner.forward = rebuilt
    command_line(*words)


def counting_compilations(*words):
    """Fuses as on a GPU. Writes to compiled.json how many graphs were made, broken, and run after the rehearsal."""
    hold, train, counts = learner.hold_activations, loop.Loop.train, {"graphs": 0, "runs": 0}

    def backend(graph, _):
        def run(*inputs):
            counts["runs"] += 1
            return graph(*inputs)

        counts["graphs"] += 1
        return run

    def fusing(model, choices):
        use_fused_forms(model, torch.device("cpu"), torch.float32, backend=backend, at_least=0)
        hold(model, choices)

    def counted(self):
        counts["runs"] = 0
        message = train(self)
        breaks = sum(torch._dynamo.utils.counters["graph_break"].values())
        Path("compiled.json").write_text(json.dumps(counts | {"breaks": breaks}))
        return message

    learner.hold_activations, loop.Loop.train = fusing, counted
    command_line(*words)


def noting_the_timeout(*words):
    """Writes the timeout of the group on which ZeRO gathers, in seconds, to a file of that name."""
    train = loop.Loop.train

    def noted(self):
        group = self.strategy.module.optimizer.dp_process_group._get_backend(torch.device("cpu"))
        Path("timeout").write_text(str(group.options._timeout.total_seconds()))
        return train(self)

    loop.Loop.train = noted
    command_line(*words)

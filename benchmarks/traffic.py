"""The memory traffic of one GLM-4.7-Flash layer outside attention and its big products, counted on the meta device.

It takes zen-coder-flash's adapter and length, in bf16, forward and backward, with the fused forms that a GPU uses and
nothing recomputed. An operation moves each tensor that it reads or writes once, and so does a compiled kernel. Of a
product with a base weight, only reading the sum that it adds onto counts. LoRA's narrow products count in full.
"""

import copy
from collections import Counter
from functools import partial

import click
import numpy as np
import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from trainer.data.examples import Tokens
from trainer.model import adapters, experts
from trainer.model.attention.latent import expand_kv
from trainer.model.capabilities import capabilities_of
from trainer.model.kernels import fused
from trainer.model.loading import load
from trainer.model.loading.source import find_architecture
from trainer.model.scorer import Batch, Scorer
from trainer.recipe.load import load_recipe

META = torch.device("meta")
MOVE_NOTHING = ("new_empty_strided", "empty", "new_empty", "empty_like", "_unsafe_view", "detach")
WRITE_ONLY = ("copy_", "bernoulli_", "fill_", "zero_")


def nbytes(values):
    """A broadcast dimension is read once."""
    tensors = [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]
    return sum(
        t.itemsize * int(np.prod([n for n, step in zip(t.shape, t.stride(), strict=True) if step])) for t in tensors
    )


class Traffic(TorchDispatchMode):
    def __init__(self, rank):
        super().__init__()
        self.rank, self.bytes, self.counting = rank, Counter(), False

    def __torch_dispatch__(self, operation, _, arguments=(), keywords=None):
        result, name = operation(*arguments, **(keywords or {})), operation.overloadpacket.__name__
        if not self.counting or operation.is_view or name in MOVE_NOTHING:
            return result
        moved = nbytes((arguments, keywords)) + nbytes(result) * (name not in WRITE_ONLY)
        if name in ("mm", "addmm", "addmm_"):
            is_narrow = self.rank in (*arguments[-2].shape, *arguments[-1].shape)
            moved = moved if is_narrow else nbytes(arguments[:-2])
            moved += nbytes(result) * 2 * (is_narrow and name == "addmm")  # it first copies the sum's start
            name = "LoRA's products and sums" if is_narrow or name != "mm" else name
        elif name == "index_select":
            moved = 2 * nbytes(result)
        elif name.startswith("_embedding_bag"):
            moved = nbytes(arguments[0]) + nbytes(result[0])
        elif name.endswith("_like") or name.startswith("new_"):
            moved = nbytes(result)
        self.bytes[name] += moved
        return result

    def one_kernel(self, name, function):
        """Wrap `function` so that each of its two passes counts as one kernel, with what inductor would save."""

        def compiler(graph, _):
            def run(*inputs):
                was, self.counting = self.counting, False
                outputs = graph(*inputs)
                self.counting, given = was, [id(value) for value in inputs]
                self.bytes[name] += was * (nbytes(inputs) + nbytes([o for o in outputs if id(o) not in given]))
                return outputs

            return make_boxed_func(run)

        backend = aot_autograd(fw_compiler=compiler, partition_fn=min_cut_rematerialization_partition)
        return torch.compile(function, backend=backend, dynamic=False, fullgraph=True)

    @classmethod
    def ignore_compile_internals(cls):
        return True


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, query, key, value):
        ctx.inputs = query, key, value
        return query.new_empty((*query.shape[:-1], value.shape[-1]))

    @staticmethod
    def backward(ctx, _):
        return tuple(tensor.new_empty(tensor.shape) for tensor in ctx.inputs)


class RmsNorm(torch.autograd.Function):
    """Moves what CUDA's fused kernel does, which the meta device would take apart."""

    @staticmethod
    def forward(ctx, x):
        ctx.x = x
        return torch.neg(x)

    @staticmethod
    def backward(ctx, gradient):
        return torch.hypot(gradient, ctx.x)


def count(layers, tokens):
    recipe = load_recipe("zen-coder-flash")
    config = copy.deepcopy(find_architecture(recipe.model).config())
    config.num_hidden_layers, config.mlp_layer_types = layers, config.mlp_layer_types[:layers]
    model, traffic = load.empty_model(config, torch.bfloat16), Traffic(recipe.adapter.rank)
    with META:
        adapters.adapt(model, recipe.adapter, 0)
    model.to(torch.bfloat16).train()  # the meta device has no autocast
    model.get_decoder().set_experts_implementation(experts.NAME)
    gated = traffic.one_kernel("activations", lambda gate, up: torch.nn.functional.silu(gate) * up)
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child).__name__.endswith("RMSNorm"):
                child.forward = RmsNorm.apply
            elif type(child).__name__.endswith("MLP"):
                setattr(parent, name, fused.GatedMlp(child, gated))
            elif name == "self_attn":
                child.expand_kv = partial(expand_kv, child)
            elif name == "experts":
                child.weighted_activation = traffic.one_kernel("activations", experts.weighted_activation)
    scorer = Scorer(
        model, capabilities_of(model.config), lambda query, key, value, *_: Attention.apply(query, key, value)
    )
    scorer.head.forward = lambda hidden, *_, **__: hidden[:, 0]
    batch = Batch([Tokens(np.ones(tokens, dtype=np.int64), np.arange(tokens) > 0)], True, False)
    with traffic:
        traffic.counting = True
        scorer(batch, META)[0].sum().backward()
    return traffic.bytes


@click.command()
@click.option("--tokens", default=32768, show_default=True)
def main(tokens):
    """Count the bytes that a GLM layer moves outside attention and its big products."""
    moved = count(4, tokens)
    moved.subtract(count(3, tokens))  # what is left is one inner layer with experts
    names = {"neg": "norms", "hypot": "norms"} | dict.fromkeys(("native_dropout_backward", "bernoulli_"), "dropout")
    names |= dict.fromkeys(("index_select", "_embedding_bag_forward_only"), "expert dispatch and combine")
    kinds = Counter()
    for name, value in moved.items():
        kinds[names.get(name, name)] += value
    print("| operation | GB |\n|---|---|")
    for name, value in kinds.most_common():
        if value > 1e8:
            print(f"| {name} | {value / 1e9:.1f} |")
    print(f"| all | {kinds.total() / 1e9:.1f} |")


if __name__ == "__main__":
    main()

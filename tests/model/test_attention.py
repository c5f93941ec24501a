"""The choice of a kernel, and what attention keeps. The GPU kernels' own results are checked in tests/gpu."""

import sys
import weakref
from types import SimpleNamespace

import pytest
import torch
import torch.nn.attention.varlen
from torch.nn.attention import SDPBackend

from trainer.errors import UnfitError
from trainer.model.attention import kernels, selection
from trainer.model.attention.saved_tensors import attend_in_groups

CPU = torch.device("cpu")
HEADS = selection.Heads(queries=4, keys=2, size=16, value_size=16, windowed=True)
CONFIG = SimpleNamespace(num_attention_heads=4, num_key_value_heads=2, head_dim=16, sliding_window=8)


def by_the_documents(query, key, value, query_ends, key_ends, scale, window, bottom_right=True):
    """Variable-length attention as the two libraries describe it, written out."""
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
    results = []
    for at in range(len(query_ends) - 1):
        own, seen = slice(*query_ends[at : at + 2]), slice(*key_ends[at : at + 2])
        scores = torch.einsum("qhd,khd->hqk", query[own], key[seen]) * scale
        queries, keys = scores.shape[1:]
        back = torch.arange(queries)[:, None] + (keys - queries) * bottom_right - torch.arange(keys)
        hidden = (back < -window[1]) | ((back > window[0]) & (window[0] >= 0))
        results.append(torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), value[seen]))
    return torch.cat(results)


def stand_in_for_the_libraries(monkeypatch, flash_aligns_right):
    def flash(q, k, v, *, cu_seqlens_q, cu_seqlens_k, softmax_scale, causal, window_size=(-1, 0), **_):
        assert causal
        return by_the_documents(q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale, window_size, flash_aligns_right)

    def varlen(q, k, v, query_ends, key_ends, most_queries, most_keys, *, scale, window_size, enable_gqa):
        assert (most_queries, most_keys, enable_gqa) == (query_ends.diff().max(), key_ends.diff().max(), True)
        return by_the_documents(q, k, v, query_ends, key_ends, scale, window_size)

    monkeypatch.setitem(sys.modules, "flash_attn", SimpleNamespace(flash_attn_varlen_func=flash))
    monkeypatch.setitem(sys.modules, "flash_attn_interface", SimpleNamespace(flash_attn_varlen_func=flash))
    monkeypatch.setattr(torch.nn.attention.varlen, "varlen_attn", varlen)


@pytest.mark.parametrize("name", ["flash", "flash3", "varlen"])
def test_a_kernel_that_does_as_documented_passes_the_self_test(monkeypatch, name):
    stand_in_for_the_libraries(monkeypatch, flash_aligns_right=True)

    assert selection.choose_kernel(name, CONFIG, CPU, torch.float32) == (name, [])


def test_auto_passes_over_a_kernel_that_aligns_its_mask_wrongly(monkeypatch):
    stand_in_for_the_libraries(monkeypatch, flash_aligns_right=False)
    self_test = selection.self_test
    monkeypatch.setattr(selection, "self_test", lambda kernel, heads, _, dtype: self_test(kernel, heads, CPU, dtype))
    name, refusals = selection.choose_kernel("auto", CONFIG, torch.device("cuda"), torch.float32)

    assert name == "varlen" and [line.partition(" from")[0] for line in refusals] == [
        "flash: its output differs",
        "flash3: its output differs",
    ]


def test_auto_takes_the_right_kernel_that_is_fastest_over_all_ranks_at_the_runs_lengths(monkeypatch):
    stand_in_for_the_libraries(monkeypatch, flash_aligns_right=True)
    clock, seen, trial = [0.0], [], selection._trial

    def taking(kernel, seconds):
        def timed(query, key, value, segments, options):
            seen.append(segments.key_lengths)
            clock[0] += seconds
            return kernel(query, key, value, segments, options)

        return timed

    for name, seconds in {"flash": 3, "flash3": 1, "varlen": 2, "sdpa": 4}.items():
        monkeypatch.setitem(kernels.KERNELS, name, taking(kernels.KERNELS[name], seconds))
    monkeypatch.setattr("trainer.model.kernels.trial.time", SimpleNamespace(perf_counter=lambda: clock[0]))
    monkeypatch.setattr(selection, "_trial", lambda *given: trial(*given[:4], CPU, given[5]))
    lengths = [([9], [9]), ([30, 2], [30, 25])]

    def chosen(other_rank):
        others = iter(other_rank)
        device = torch.device("cuda")
        return selection.choose_kernel(
            "auto", CONFIG, device, torch.float32, lengths, lambda own: [own[0] + next(others)]
        )

    assert chosen([3, 1, 2, 4]) == (
        "flash3",
        ["varlen: it takes 2.00× as long", "flash: it takes 3.00× as long", "sdpa: it takes 4.00× as long"],
    )
    assert seen.count([9]) == seen.count([30, 25]) == 4
    name, refusals = chosen([3, torch.inf, 2, 4])
    assert name == "varlen" and refusals[0] == "flash3: it fails on another rank"


def test_sdpa_passes_its_own_self_test_in_bf16():
    assert selection.self_test(kernels.sdpa, HEADS, CPU, torch.bfloat16) is None


def test_cudnn_gets_only_the_lengths_that_come_again():
    cases = [(32768, False), (32768, True), (32755, False)]

    assert [SDPBackend.CUDNN_ATTENTION in kernels.sdpa_backends(*case) for case in cases] == [True, False, False]


def test_the_self_test_sees_a_wrong_backward_pass():
    def forgets_the_keys(query, key, *rest):
        return kernels.sdpa(query, key.detach() + 0 * key, *rest)

    assert "gradient of key differs" in selection.self_test(forgets_the_keys, HEADS, CPU, torch.float32)


def test_a_kernel_that_is_asked_for_and_does_not_run_is_an_error():
    with pytest.raises(UnfitError, match=r"execution\.attention=varlen fails its self-test"):
        selection.choose_kernel("varlen", CONFIG, CPU, torch.float32)


def test_keys_gathered_for_the_branches_are_not_kept():
    inputs = [torch.randn(103, 2, 8, requires_grad=True) for _ in range(3)]
    paths = torch.tensor([*range(101), *range(100), 101, *range(100), 102])
    segments, copies = kernels.Segments([101, 1, 1], [101] * 3, CPU), []

    def gather(query, key, value):
        gathered = [key[paths], value[paths]]
        copies.extend(weakref.ref(tensor.untyped_storage()) for tensor in gathered)
        return query, *gathered

    def kernel(*tensors):
        return kernels.sdpa(*tensors, segments, kernels.Options())

    output = attend_in_groups([(kernel, gather)], *inputs)
    assert [copy() for copy in copies] == [None, None]
    got = torch.autograd.grad(output.square().sum(), inputs)
    assert [copy() for copy in copies] == [None] * 4  # gathered once more, and let go again
    torch.testing.assert_close(got, torch.autograd.grad(kernel(*gather(*inputs)).square().sum(), inputs))

import json
import logging
import math
import os
import signal
import threading
from pathlib import Path

import pytest

import trainer as api
from tests.support.processes import Process, trainer
from tests.support.rewarded import rewarded_recipe
from tests.support.runs import assert_same_adapter, checkpoints, column
from tests.support.vllm_server import Refusal, serving
from trainer.errors import RetryableError, TrainerError
from trainer.generation.generate import Decoding, Request
from trainer.model.miniature.build import miniature_folder
from trainer.rollout.vllm_client import Server


@pytest.fixture
def server():
    with serving(miniature_folder("llama")) as stand_in:
        yield stand_in


def served_recipe(url, temperature=0.7, **sections):
    sections["execution"] = {"vllm_url": url} | sections.get("execution", {})
    return rewarded_recipe("mine.py:odd", objective={"sampler": "vllm", "temperature": temperature}, **sections)


def raising(error, on="/v1/completions"):
    def trouble(path, body):
        if on in (path, None):
            raise error

    return trouble


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"adapter": {"type": "dora"}}, "refuses DoRA"),
        ({"adapter": {"type": "none"}}, "no full weights"),
        ({"adapter": {"train_modules": ["norm"]}}, "trained whole, such as model.norm"),
        ({"model": {"add_tokens": ["<new>"]}}, "no new token"),
        ({"family": "glm4_moe_lite"}, r"ignores LoRA on kv_b_proj in silence. Set 'adapter.targets=\[q_a_proj,"),
        ({"family": "glm4_moe_lite", "adapter": {"targets": ["experts"]}}, "routed experts"),
        ({"execution": {"vllm_url": None}}, "needs execution.vllm_url"),
    ],
)
def test_what_vllm_refuses_or_ignores_is_refused_before_it_is_asked(server, sections, message):
    asked = []
    server.trouble = lambda path, body: asked.append(path)
    with pytest.raises(api.UnfitError, match=message):
        api.check(served_recipe(server.url, **sections))
    assert asked == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"updates_adapters": False}, "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 .* --api-server-count 1"),
        ({"processed": False}, "--logprobs-mode processed_logprobs"),
        ({"max_model_len": 8}, "--max-model-len"),
        ({"key": "made-up"}, "VLLM_API_KEY"),
    ],
)
def test_a_server_that_was_started_wrongly_is_refused(server, setting, message):
    vars(server).update(setting)
    with pytest.raises(api.UnfitError, match=message):
        api.check(served_recipe(server.url))


def test_check_passes_a_fit_server_and_only_warns_of_one_that_is_down(server, caplog, monkeypatch):
    server.key, server.processed = "made-up", False
    monkeypatch.setenv("VLLM_API_KEY", "made-up")
    recipe = served_recipe(f"{server.url}/v1/", temperature=1)
    with caplog.at_level(logging.INFO, "trainer"):
        api.check(recipe)
        server.trouble = raising(ConnectionAbortedError, on=None)
        api.check(recipe)
    assert f"Sampler: vLLM at {server.url}," in caplog.text and "would not start now" in caplog.text


@pytest.mark.parametrize(
    ("error", "kind", "message"),
    [
        (None, RetryableError, "has not answered in 0.3 s"),
        (ConnectionAbortedError, RetryableError, "cannot be reached"),
        (Refusal(500, "EngineDeadError"), RetryableError, "500: EngineDeadError"),
        (Refusal(404, "no such model"), RetryableError, "lost the adapter"),
        (Refusal(400, "too long"), TrainerError, "400: too long"),
    ],
)
def test_a_fault_is_retryable_unless_the_request_is_wrong(server, error, kind, message):
    server.trouble = raising(error) if error else lambda path, body: body["prompt"] == [4] and server.ending.wait()
    with pytest.raises(TrainerError, match=message) as caught:
        Server(server.url, 60 if error else 0.3).sample("base", [Request([n], 1) for n in (3, 4)], Decoding([], 1.0))
    assert type(caught.value) is kind


def test_replies_come_in_the_order_of_the_requests_with_their_stops(server):
    client, requests = Server(server.url, 60), [Request([n], 3, [at]) for at, n in enumerate((5, 6, 5))]
    first, _, third = replies = client.sample("base", requests, Decoding([], 1.0))
    assert first != third and replies[1] == client.sample("base", requests[1:2], Decoding([], 1.0))[0]
    [stopped] = client.sample("base", requests[:1], Decoding(first.ids[1:2], 1.0))
    assert (stopped.ids, stopped.stop, stopped.stopped, first.stopped) == (first.ids[:1], first.ids[1], True, False)
    assert stopped.log_probabilities == first.log_probabilities[:2]


def test_an_adapter_that_the_server_cannot_take_is_no_reason_to_retry(server):
    Path("adapter_config.json").write_text('{"r": 32}')
    for folder, advice in ((Path.cwd(), "--max-lora-rank"), (Path("absent").absolute(), "that very path")):
        with pytest.raises(TrainerError, match=advice) as caught:
            Server(server.url, 60).load("a", folder)
        assert caught.value.exit_code == 1


@pytest.mark.slow
def test_each_update_reaches_the_server_and_a_stall_or_a_signal_costs_no_step(server):
    recipe = served_recipe(server.url, execution={"strategy": "fsdp", "timeout_seconds": 15})
    trainer("train", recipe, "output.dir=unbroken", ranks=2).ok()
    assert [name.split("-")[3] for name in server.loaded] == ["0", "1", "2", "3"]
    assert max(column("unbroken", "sampler_gap")) < 1e-4  # an adapter of the step before would be far off
    assert list(server.models) == ["base"] and not Path("unbroken/vllm").exists()

    server.trouble = raising(ConnectionAbortedError, on=None)
    assert trainer("train", recipe).code == 200
    server.trouble = lambda path, body: "-step-2-" in (body or {}).get("model", "") and server.ending.wait()
    stalled = trainer("train", recipe, ranks=2)
    assert stalled.code == 200 and "has not answered" in stalled.err and checkpoints() == ["step-2"]
    asked = threading.Event()
    server.trouble = lambda path, body: (
        "-step-" in (body or {}).get("model", "") and (asked.set(), server.ending.wait())
    )
    waiting = Process("train", recipe, "execution.timeout_seconds=600")
    waiting.wait_until(asked.is_set)
    waiting.signal(signal.SIGTERM)
    assert waiting.wait(60).code == 143
    server.trouble = lambda path, body: None
    trainer("train", recipe, ranks=2).ok()
    assert_same_adapter("run", "unbroken")
    assert list(server.models) == ["base"]


@pytest.mark.slow
def test_the_gradient_is_weighted_by_the_gap_to_the_server(server):
    objective = {"sampler": "vllm", "max_new_tokens": 1}
    recipe = rewarded_recipe(
        "mine.py:odd", objective=objective, execution={"vllm_url": server.url}, training={"max_steps": 1}
    )
    assert "more than rounding" not in trainer("train", recipe, "output.dir=exact").ok().err
    server.shift = -0.2
    assert "more than rounding" in trainer("train", recipe).ok().err
    assert column("run", "sampler_gap") == pytest.approx([0.2], rel=1e-3)
    [weighted], [plain] = column("run", "grad_norm"), column("exact", "grad_norm")
    assert weighted / plain == pytest.approx(math.exp(0.2), rel=1e-3)


@pytest.mark.slow
@pytest.mark.skipif("TRAINER_VLLM_URL" not in os.environ, reason="set TRAINER_VLLM_URL to a real vLLM with SmolLM2")
def test_a_real_vllm_samples_with_each_new_adapter(smol, record_property):
    training = {"max_steps": 3, "batch_size": 2, "learning_rate": 2e-3}
    recipe = served_recipe(os.environ["TRAINER_VLLM_URL"], 1, model={"name": smol}, training=training)
    trainer("train", recipe, "objective.beta=0.01", "objective.max_new_tokens=8").ok()
    record_property("figures", json.dumps({key: column("run", key) for key in ("sampler_gap", "kl")}))
    assert max(column("run", "sampler_gap")) < 1e-3 and column("run", "kl")[-1] > 1e-2

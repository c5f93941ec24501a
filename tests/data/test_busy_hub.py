"""A Hub that answers 429 or 503 for a while, or whose Xet transfer fails."""

import time

import pytest

from tests.support.busy_hub import busy_for, impatiently, serving_through_xet
from tests.support.commands import command
from tests.support.dataset_hub import found, hub_and_client
from trainer.errors import RetryableError
from trainer.model.loading.source import find_model
from trainer.recipe.schema import Model

ROW = '{"text": "a"}'


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    with hub_and_client(tmp_path_factory.mktemp("home")) as both:
        yield both


def publish_model(hub, name):
    folder = find_model(Model(name="miniature:llama")).folder
    hub.publish(f"models/{name}", {path.name: path.read_bytes() for path in folder.iterdir()})


@pytest.mark.parametrize(("status", "headers"), [(429, {"RateLimit": '"api";r=0;t=1'}), (503, {"Retry_After": 2})])
def test_a_busy_hub_is_asked_again_after_the_time_that_it_names(pair, status, headers):
    hub, client = pair
    hub.publish(f"datasets/org/busy-{status}", {"train.jsonl": ROW})
    with busy_for(hub, 1, status, **headers) as times:
        rows, _, _ = client(impatiently, found, [f"data.train=org/busy-{status}"])
    assert rows == {f"org/busy-{status}/train.jsonl": [ROW]} and time.monotonic() - times[0] >= 2


def test_a_hub_that_stays_busy_asks_for_a_restart_unless_all_is_on_the_disk(pair):
    hub, client = pair
    publish_model(hub, "org/tiny")
    hub.publish("datasets/org/kept", {"train.jsonl": ROW, "test.jsonl": ROW})
    before = client(found, ["data.train=org/kept"])
    client(find_model, Model(name="org/tiny"))  # all but the weights, as after a kill in their download
    with busy_for(hub, 1000, 503):
        assert client(impatiently, found, ["data.train=org/kept"]) == before
        with pytest.raises(RetryableError, match="HTTP 503"):
            client(impatiently, found, ["data.train=org/kept", "data.eval_split=test"])
        for name in ("org/tiny", "org/never"):
            code, _, err = client(impatiently, command, "check", "quickstart", f"model.name={name}")
            assert code == 200 and "HTTP 503.\nNothing is lost" in err and "Traceback" not in err


def test_a_failed_xet_transfer_asks_for_a_restart(pair):
    hub, client = pair
    publish_model(hub, "org/xet")
    with serving_through_xet(hub), pytest.raises(RetryableError, match="a Xet transfer failed"):
        client(impatiently, find_model, Model(name="org/xet"))

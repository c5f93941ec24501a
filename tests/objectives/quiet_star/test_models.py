"""Which models can think, and which bring a trained mixer with them."""

import json
import shutil
from hashlib import sha256
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import model_hub
from tests.support.oracle import plain_model
from tests.support.processes import trainer
from tests.support.runs import chats, column, tiny_recipe
from tests.support.thoughts import Setup, tokens
from trainer.errors import UnfitError
from trainer.model.loading import load
from trainer.model.loading.source import find_model
from trainer.objectives import objective_for
from trainer.objectives.quiet_star.objective import advantages_of, rewards_of
from trainer.objectives.quiet_star.thought_parts import FILE, stored_name
from trainer.recipe.load import load_recipe
from trainer.recipe.schema import Model, QuietStar


def write_authors_layout(folder, form="safetensors", without=()):
    """Mistral's miniature with two more tokens, the mixer and the markers. Returns those last tensors."""
    source, folder = find_model(Model(name="miniature:mistral")), Path(folder)
    model, tokenizer = plain_model(source.folder), source.tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|endthought|>", "<|startthought|>"]})
    torch.manual_seed(1)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.config.update({"max_thoughts": 13, "merged_talk_heads": True, "use_weighted_talk_head": True})
    tokenizer.save_pretrained(folder)
    model.config.save_pretrained(folder)
    shapes = {"0.weight": (64, 128), "0.bias": (64,), "2.weight": (64, 64), "2.bias": (64,), "4.weight": (1, 64)}
    parts = {f"talk_head.0.{name}": torch.randn(shape) / 10 for name, shape in shapes.items()}
    parts |= {name: torch.randn(2, 64) / 1000 for name in ("start_embedding", "end_embedding")}
    parts = {name: tensor.bfloat16() for name, tensor in parts.items() if name not in without}
    if form == "bin":
        torch.save(model.state_dict() | parts, folder / "pytorch_model.bin")
        return parts
    tensors, files = model.state_dict() | parts, {}
    for number in (1, 2, 3):
        shard = {name: tensors[name] for name in sorted(tensors)[number - 1 :: 3]}
        save_file(shard, folder / f"model-0000{number}-of-00003.safetensors", metadata={"format": "pt"})
        files |= dict.fromkeys(shard, f"model-0000{number}-of-00003.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return parts


def attached(name, **settings):
    source, objective = find_model(Model(name=name)), objective_for(QuietStar(type="quiet_star", **settings))
    objective.attach(load.load_model(source, torch.float32), source)
    return objective.thinker


def assert_same_parts(got, written):
    wanted = {name: (tensor if "talk" in name else tensor[:1]).float() for name, tensor in written.items()}
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


@pytest.mark.parametrize("form", ["safetensors", "bin"])
def test_the_authors_layout_keeps_its_mixer_and_never_thinks_its_marker_tokens(form):
    parts = write_authors_layout("theirs", form)
    thinker = attached("theirs")
    assert_same_parts({stored_name(name): value for name, value in thinker.named_parameters()}, parts)
    assert sorted(thinker.sampler.banned) == [1024, 1025]


def test_the_policy_loss_leaves_out_the_tokens_that_are_never_sampled():
    own = Setup("mistral", n_passes=2)
    own.thinker.sampler.banned = list(range(512, 1024))
    predictions = own.predict([tokens(range(20, 32))])
    logits = predictions.before_thoughts @ own.model.get_output_embeddings().weight[:512].T / 3
    likelihoods = logits.log_softmax(-1).gather(-1, predictions.thoughts[..., None]).squeeze(-1).mean(2)
    expected = -(advantages_of(rewards_of(predictions)).clamp(min=0) * likelihoods).mean(1).sum()

    assert expected > 0
    torch.testing.assert_close(own.objective.sums_of(own.scorer, predictions)["policy_loss"], expected)


def test_a_checkpoint_that_lacks_a_part_is_refused_unless_that_part_is_off():
    write_authors_layout("theirs", without=["end_embedding"])
    with pytest.raises(UnfitError, match="theirs has no end_embedding"):
        attached("theirs")
    assert attached("theirs", use_end_thought_token=False).markers.end is None


class _Listing(model_hub._Handler):
    """Also lists a repository's files, as a download of several asks it to."""

    def _route(self, hub, path, body):
        if "/tree/" not in path:
            return super()._route(hub, path, body)
        files = hub.repositories["tester/theirs"].files.items()
        return 200, [{"type": "file", "path": n, "size": len(c), "oid": sha256(c).hexdigest()} for n, c in files]


@pytest.mark.parametrize("layout", ["authors", "ours"])
def test_a_run_starts_from_the_mixer_of_a_hub_model(layout):
    parts = write_authors_layout("theirs")
    if layout == "ours":  # the file beside the weights is the later one
        parts = {name: 2 * tensor for name, tensor in parts.items()}
        save_file(parts, Path("theirs", FILE))
    training = {"max_steps": 1, "learning_rate": 0}
    recipe = tiny_recipe(rows=chats(1), held_out=chats(1), objective={"type": "quiet_star"}, training=training)
    with model_hub.serving() as hub:
        hub.RequestHandlerClass = _Listing
        files = {path.name: path.read_bytes() for path in Path("theirs").iterdir()}
        hub.repositories["tester/theirs"] = model_hub.Repository(private=False, commits=[files])
        said = trainer(
            "train", recipe, "model.name=tester/theirs", env=hub.environment(), target=model_hub.with_hub
        ).ok()

    assert "start from those of tester/theirs" in said.err
    assert column("run", "mixing_weight")[0] > 0.01
    assert_same_parts(load_file(Path("run/final", FILE)), parts)


def test_a_family_with_state_along_the_sequence_is_refused_before_any_run():
    refused = trainer("train", tiny_recipe("qwen3_5_moe", objective={"type": "quiet_star"}))
    assert refused.code == 2 and "carry state along the sequence" in refused.err
    assert not Path("run/metrics.jsonl").exists()


def test_rotary_scaling_by_length_is_refused():
    own = Setup()
    own.model.config.rope_parameters |= {"rope_type": "dynamic", "factor": 2.0}
    with pytest.raises(UnfitError, match="rotary scaling"):
        own.objective.attach(own.model, own.source)


def test_a_thought_needs_room_for_its_markers():
    with pytest.raises(UnfitError, match="no room for both markers"):
        load_recipe("quiet-star", ["objective.n_ahead=2"])
    objective = load_recipe("quiet-star", ["objective.n_ahead=12", "objective.n_passes=2"]).objective
    assert (objective.sampled_tokens, objective.tokens_per_token) == (9, 29)


def test_a_plan_counts_the_mixer_and_needs_no_tokenizer(shared):
    Path("mistral").mkdir()
    shutil.copyfile(shared / "model-configs" / "mistral-7b-v0.1.json", "mistral/config.json")
    plan = json.loads(trainer("plan", "quiet-star", "model.name=mistral", "--gpus=1xH100", "--json").ok().out)
    dora = 32 * (8 * (4096 + 4096) + 4096 + 8 * (4096 + 1024) + 1024)
    assert plan["trainable_parameters"] == dora + 3 * 4096**2 + 5 * 4096 and plan["fits"]

"""The commands of docs/scale/docker.md, read from that page."""

import json
import os
from pathlib import Path

from tests.docker import manual
from tests.docker.image import BUILD_ARGS
from tests.support.runs import chats, manifest, steps, write_jsonl

RUN = Path("runs/zen-coder-flash-smoke")


def run_section(engine, heading):
    return engine.run("bash", "-ec", manual.sections()[heading], variables={"BUILD_ARGS": BUILD_ARGS}).stdout


def test_every_section_with_commands_has_a_test():
    in_other_files = {"Several machines", "Build and push"}
    here = {"Train from the repository", "Train with `docker run`", "Other commands"}
    assert set(manual.sections()) == here | in_other_files


def test_make_train_finishes_zen_coder_flashs_smoke_run_in_the_image(engine, image, repository):
    assert f"Training in the image {image}." in run_section(engine, "Train from the repository")
    assert manifest(RUN)["status"] == "finished" and len(steps(RUN)) == 4
    assert manifest(RUN)["image"].startswith(f"{image} (revision ")
    assert (RUN / "final").stat().st_uid == os.getuid()


def test_docker_run_trains_and_the_other_commands_use_its_run(engine, repository):
    run_section(engine, "Train with `docker run`")
    assert manifest(RUN)["status"] == "finished" and any(Path("cache/recipe-trainer").iterdir())

    write_jsonl("rows.jsonl", chats(2))
    run_section(engine, "Other commands")
    assert any(Path("merged").glob("*.safetensors"))
    assert len([json.loads(line) for line in Path("replies.jsonl").read_text().splitlines()]) == 2

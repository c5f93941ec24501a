"""`k8s cp` through a real API server and kubelet. The tests of jobs copy too, before, during and after a run."""

import os
import signal
from pathlib import Path

import pytest

from tests.cluster.jobs import command
from tests.cluster.live.namespace import refused
from tests.cluster.live.node import ADDRESS, IMAGE
from tests.cluster.test_archive import tree, write
from tests.support.processes import Process

ON_NODE = f"--image={IMAGE}"


def test_a_folder_goes_onto_a_new_shared_claim_and_comes_back_the_same(live):
    name = "it's $(HOME) é & co"
    write({f"{name}/large": os.urandom(2**25 + 1), f"{name}/deep/empty": b"", f"{name}/-n": b"\r\n\0"})
    volume = live.volume("mine")
    said = live.k8s("cp", name, "mine:", ON_NODE, "--nodes=2").ok().err
    assert "Created the claim mine" in said and f"Copied 32.0 MiB to mine:/workspace/{name}" in said
    assert live.get("persistentvolumeclaim", "mine")["spec"]["accessModes"] == ["ReadWriteMany"]
    assert tree(volume / name) == tree(name) and (volume / name / "large").stat().st_uid == 10001

    live.k8s("cp", f"mine:{name}", "back/", ON_NODE).ok()
    assert tree(f"back/{name}") == tree(name) and len(list(Path("back").iterdir())) == 1
    absent = live.k8s("cp", "mine:absent", "nothing", ON_NODE)
    assert absent.code == 1 and "no file or folder /workspace/absent" in absent.err and not Path("nothing").exists()
    refused(live.k8s("cp", name, "mine:/tmp/lost", ON_NODE), "is not on a volume")
    refused(live.k8s("cp", "other:runs", ".", ON_NODE), 'neither a job nor a claim "other"')
    live.until(lambda: live.names() == {"PersistentVolumeClaim/mine"})


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_upload_that_is_cut_leaves_the_earlier_file(live, number):
    volume = live.volume("mine")
    write({volume / "rows": b"earlier"})
    with Path("rows").open("wb") as file:
        file.truncate(2**31)
    words = ["k8s", "cp", "rows", "mine:rows", ON_NODE, "-n", live.name]
    copying = Process(*words, env={"KUBECONFIG": str(live.plane.kubeconfig)})
    copying.wait_until(lambda: any(volume.glob(".*/content")))
    copying.signal(number)
    assert copying.wait().code in (130, -signal.SIGKILL) and "Traceback" not in copying.err
    live.until(lambda: [path.name for path in volume.iterdir()] == ["rows"])
    assert tree(volume) == {"rows": b"earlier"}


def test_a_volume_that_is_too_small_says_so(live):
    live.volume("mine", megabytes=8)
    write({"rows": bytes(2**26)})
    done = live.k8s("cp", "rows", "mine:rows", ON_NODE)
    assert done.code == 1 and "takes 67,108,864 bytes, and /workspace has" in done.err, done.err


def test_a_missing_image_or_right_is_named_and_no_pod_is_left(live):
    live.volume("mine")
    write({"rows": b"1"})
    refused(live.k8s("cp", "rows", "mine:rows", f"--image={ADDRESS}:1/absent:1"), "nothing was copied", "--image")
    rules = [rule for rule in live.get("role", "recipe-trainer")["rules"] if rule["resources"] != ["pods/exec"]]
    live.kubectl("replace", "--filename=-", given=live.get("role", "recipe-trainer") | {"rules": rules})
    refused(live.k8s("cp", "rows", "mine:rows", ON_NODE), "You lack a right", "pods/exec")
    live.until(lambda: live.names() == {"PersistentVolumeClaim/mine"})


def test_an_infiniband_job_needs_dac_override_to_write_beside_the_images_user_and_its_files_can_be_fetched(live):
    live.enforce("privileged")
    volume = live.volume("mine")
    write({"rows": b"1"})
    Path("rows").chmod(0o600)  # as files of weights are
    live.k8s("cp", "rows", "mine:data/first", ON_NODE, "--nodes=2").ok()
    words = ["quickstart", "--name=mine", "--kind=job", "--nodes=2", "--infiniband", ON_NODE]  # too large to start
    Path("job.yaml").write_text(command("k8s", "render", *words).ok().out)
    live.kubectl("apply", "--filename=job.yaml")
    live.k8s("cp", "rows", "mine:data/more/second").ok()
    assert [(volume / "data" / name).stat().st_uid for name in ("first", "more/second")] == [10001, 0]

    live.k8s("delete", "mine").ok()
    denied = live.k8s("cp", "mine:data", "back", ON_NODE)
    assert denied.code == 1 and "add --as-root" in denied.err and not Path("back").exists(), denied.err
    live.k8s("cp", "mine:data", "back", ON_NODE, "--as-root").ok()
    assert tree("back") == {"first": b"1", "more/second": b"1"}

    Path("job.yaml").write_text(Path("job.yaml").read_text().replace("- DAC_OVERRIDE", ""))
    live.kubectl("apply", "--filename=job.yaml")
    without = live.k8s("cp", "rows", "mine:data/third")
    assert without.code == 1 and "Permission denied" in without.err, without.err

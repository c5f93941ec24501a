"""The stream of `k8s cp`, without a cluster. live/test_copy.py sends it through one."""

import io
import shutil
import tarfile
from pathlib import Path

import pytest

from tests.cluster.jobs import command
from trainer.cluster.kubernetes import archive


def tree(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content)


def sent(source, stream=None, warn=pytest.fail):
    stream = stream or io.BytesIO()
    archive.send(Path(source), stream, warn, lambda total: None)
    return stream.getvalue()


def receive(data, target):
    return archive.receive(io.BytesIO(data), Path(target), "name", lambda total: None)


def test_a_folder_copied_again_replaces_its_files_and_keeps_the_others():
    write({"data/a": b"old", "data/deep/é b": b""})
    receive(sent("data"), "new/copy")
    write({"data/a": b"new", "new/copy/mine": b"kept"})
    receive(sent("data"), "new/copy")
    assert tree("new") == {"copy/a": b"new", "copy/deep/é b": b"", "copy/mine": b"kept"}


def test_a_file_goes_into_a_folder_and_a_folder_never_replaces_a_file():
    write({"file": b"1", "folder/other": b"2"})
    assert receive(sent("file"), "folder") == Path("folder/name")
    with pytest.raises(archive.CopyError, match="file is a file"):
        receive(sent("folder"), "file")
    assert tree(".") == {"file": b"1", "folder/other": b"2", "folder/name": b"1"}


def test_a_stream_cut_anywhere_changes_nothing():
    write({"data/a": b"a" * 2000, "data/b": b"b" * 2000, "copy/a": b"old"})
    data = sent("data")
    for length in range(0, data.rindex(b"[]"), 256):
        for target in ("copy", "absent"):
            with pytest.raises(tarfile.ReadError):
                receive(data[:length], target)
    assert sorted(map(str, Path().glob("[!d]*/**/*"))) == ["copy/a"] and not Path("absent").exists()


def test_links_are_followed_and_those_that_lead_nowhere_are_named():
    write({"blobs/1": b"weights", "model/.lock": b"", "model/.step-2.partial/half": b""})
    for name, target in {"weights": "../blobs/1", "broken": "nothing", "loop": "."}.items():
        Path("model", name).symlink_to(target)
    warnings = []
    receive(sent("model", warn=warnings.append), "copy")
    assert tree("copy") == {"weights": b"weights"} and not Path("copy/weights").is_symlink()
    assert [warning.split()[0] for warning in warnings] == ["model/broken", "model/loop"]


@pytest.mark.parametrize("exists", [False, True])
def test_a_checkpoint_deleted_during_the_copy_is_left_out_whole(exists):
    write({"run/checkpoints/1/a": bytes(50000), "run/checkpoints/1/b": b"b", "run/metrics": b"1\n"})
    if exists:
        Path("copy/checkpoints").mkdir(parents=True)

    class Pruning(io.BytesIO):
        def write(self, data):
            shutil.rmtree("run/checkpoints/1", ignore_errors=True)
            Path("run/metrics").write_bytes(b"1\n2\n")
            return super().write(data)

    receive(sent("run", Pruning()), "copy")
    assert tree("copy") == {"metrics": b"1\n2\n"} and not Path("copy/checkpoints/1").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["a", "b"], "as NAME:PATH"),
        (["one:a", "two:b"], "as NAME:PATH"),
        (["s3://bucket/a", "mine:a"], "not a path on this machine"),
        (["absent", "mine:a"], "no file or folder absent"),
    ],
)
def test_what_cannot_be_copied_is_refused_before_any_cluster_is_asked(words, message):
    done = command("k8s", "cp", *words, env={"KUBECONFIG": "absent"})
    assert done.code == 2 and message in done.err

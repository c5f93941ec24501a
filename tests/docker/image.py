"""The real Dockerfile with the real lock, built by `make build` on a small Debian that stands in for the CUDA base.

With TRAINER_TEST_IMAGE=last, `built_image` builds nothing: it lays the working tree's code over the last image.
"""

import hashlib
import io
import json
import os
import shutil
import ssl
import subprocess
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.docker.engine import FOLDER, PROGRAMS, ROOT, running_engine

BASE = "recipe-trainer-test-base"
BUILD_ARGS = f"--network host --build-arg BASE_IMAGE={BASE}"
PACKAGE = "opt/venv/lib/python3.12/site-packages/trainer"
LAST = FOLDER / "last-image.json"


def _import_base(engine):
    """Make a Debian with Python 3.12 first on its PATH, since that is the real base's version."""
    with tempfile.TemporaryDirectory(dir=FOLDER) as temporary:
        root = Path(temporary, "root")
        scripts = {"DEBOOTSTRAP_DIR": f"{PROGRAMS}/usr/share/debootstrap"}
        engine.run("unshare", "--mount", "debootstrap", "--variant=minbase", "bookworm", root, variables=scripts)
        create = ["micromamba", "create", "--quiet", "--yes", "--override-channels", "--channel=conda-forge"]
        subprocess.run(
            [*create, f"--prefix={root}/opt/python", "--relocate-prefix=/opt/python", "python=3.12"], check=True
        )
        (root / "usr/local/bin/python3").symlink_to("/opt/python/bin/python3")
        # The build trusts the certificates that this machine trusts, as it must behind a proxy.
        shutil.copy(ssl.get_default_verify_paths().cafile, root / "etc/host-certificates.pem")
        (root / "etc/pip.conf").write_text("[global]\ncert = /etc/host-certificates.pem\ntimeout = 180\n")
        (root / "etc/dpkg/dpkg.cfg.d/no-sync").write_text("force-unsafe-io\n")
        shutil.rmtree(root / "var/cache/apt/archives")
        archive = Path(temporary, "base.tar")
        engine.run("tar", "--create", f"--file={archive}", f"--directory={root}", ".")
        # One thread, as in all tests: several containers' threads would spend their time waiting for each other.
        variables = "ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin OMP_NUM_THREADS=1"
        engine.docker("import", "--change", variables, archive, BASE)


def copy_repository(folder):
    """Copy all that the Makefile's Docker targets read, so that a test's runs and edits stay out of the real one."""
    for name in ("deepspeed", "requirements", "scripts", "trainer"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("Makefile", "Dockerfile", ".dockerignore", "LICENSE", "README.md", "pyproject.toml"):
        if (ROOT / name).exists():
            shutil.copy(ROOT / name, folder)


def make(engine, *words, folder=ROOT, **options):
    """Run `make` against the engine, with the stand-in base."""
    return engine.run("make", "--no-print-directory", f"BUILD_ARGS={BUILD_ARGS}", *words, cwd=folder, **options)


def build(engine):
    """Build the working tree's image, and return its name. Docker's cache keeps the layers that have not changed."""
    if engine.docker("image", "inspect", BASE, check=False).returncode:
        _import_base(engine)
    name = make(engine, "image-name").stdout.strip()
    make(engine, "build")
    described = LAST.with_suffix(".new")
    described.write_text(json.dumps(engine.inspect(name)))
    described.replace(LAST)
    return name


@dataclass
class Image:
    config: dict  # the entrypoint, user and environment, as `docker inspect` gives them
    layers: list  # folders, the top one first

    def load_into_containerd(self, name, enter, ctr, root):
        """Give a containerd this image under `name`, without copying its gigabytes.

        It imports the configuration with one small layer, and the real layers are then mounted over that layer's
        folder. `enter` is the words that run a program in containerd's mount namespace, `ctr` the command with its
        address and namespace, and `root` containerd's root folder, which should be new.
        """
        marker = f"layer-of-{os.urandom(8).hex()}"
        layer = _tar({marker: b""})
        rootfs = {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]}
        config = {"architecture": "amd64", "os": "linux", "config": self.config, "rootfs": rootfs}
        manifest = [{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]
        files = {"config.json": json.dumps(config).encode(), "manifest.json": json.dumps(manifest).encode()}
        subprocess.run([*enter, *ctr, "images", "import", "-"], input=_tar(files | {"layer.tar": layer}), check=True)
        find = ["find", Path(root, "io.containerd.snapshotter.v1.overlayfs"), "-maxdepth", "4", "-name", marker]
        snapshot = Path(subprocess.check_output([*enter, *find], text=True).strip()).parent
        layers = "lowerdir=" + ":".join(map(str, self.layers))
        subprocess.run([*enter, "mount", "-t", "overlay", "-o", layers, "overlay", snapshot], check=True)


def _tar(files):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return archive.getvalue()


def built_image(scratch):
    """Return the working tree's image, for use outside Docker, or skip the test where no engine can start."""
    code = []
    if os.environ.get("TRAINER_TEST_IMAGE") == "last" and LAST.exists():
        code = [Path(scratch, "code")]
        shutil.copytree(ROOT / "trainer", code[0] / PACKAGE)
    else:
        with running_engine() as engine:
            build(engine)
    described = json.loads(LAST.read_text())
    folders = described["GraphDriver"]["Data"]
    return Image(described["Config"], [*code, folders["UpperDir"], *folders["LowerDir"].split(":")])

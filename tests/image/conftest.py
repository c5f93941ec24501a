"""Build the Dockerfile with buildah, which needs no daemon, on a small Debian that stands in for the CUDA base.

The images stay in buildah's store, so a second run rebuilds only what has changed. `buildah rmi` frees the space.
"""

import os
import shutil
import ssl
import subprocess
from pathlib import Path

import pytest

from tests.image.buildah import BASE, IMAGE, ROOT, build, buildah


def _make_base(folder):
    """Debian with Python 3.12 first on its PATH, since that is the real base's version."""
    subprocess.run(["debootstrap", "--variant=minbase", "bookworm", folder], check=True, stdout=subprocess.DEVNULL)
    create = ["micromamba", "create", "--quiet", "--yes", "--override-channels", "--channel=conda-forge"]
    subprocess.run(
        [*create, f"--prefix={folder}/opt/python", "--relocate-prefix=/opt/python", "python=3.12"], check=True
    )
    (folder / "usr/local/bin/python3").symlink_to("/opt/python/bin/python3")
    # The build trusts the certificates that this machine trusts, as it must behind a proxy.
    shutil.copy(ssl.get_default_verify_paths().cafile, folder / "etc/host-certificates.pem")
    Path(folder / "etc/pip.conf").write_text("[global]\ncert = /etc/host-certificates.pem\ntimeout = 180\n")
    container = buildah("from", "scratch").stdout.strip()
    buildah("add", container, folder, "/")
    buildah("config", "--env=PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", container)
    buildah("commit", "--rm", container, BASE)
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def image(tmp_path_factory):
    if os.geteuid() != 0 or not all(map(shutil.which, ("buildah", "debootstrap", "ip", "micromamba"))):
        pytest.fail("make test-image needs root, and buildah, debootstrap, ip and micromamba on PATH")
    if buildah("inspect", "--type=image", BASE, check=False).returncode:
        _make_base(tmp_path_factory.mktemp("base"))
    build(ROOT, IMAGE).check_returncode()
    return IMAGE


@pytest.fixture
def container(image):
    name = buildah("from", "--pull-never", image).stdout.strip()
    yield name
    buildah("rm", name)

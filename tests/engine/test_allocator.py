"""Training on a CPU starts again with glibc's thread cache off."""

import os
import platform
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the setting is glibc's")

PLUGIN = """
import os, sys
print("Tunables:", os.environ.get("GLIBC_TUNABLES"), "Input:", input(), "Process:", os.getpid(), file=sys.stderr)
os._exit(0)
"""


@pytest.mark.parametrize(
    "given, tools, wanted",
    [
        ("", [], "glibc.malloc.tcache_count=0"),
        ("glibc.malloc.perturb=0", [], "glibc.malloc.perturb=0:glibc.malloc.tcache_count=0"),
        ("glibc.malloc.tcache_count=5", [], "glibc.malloc.tcache_count=5"),
        ("glibc.malloc.perturb=0", ["nvidia-smi"], "glibc.malloc.perturb=0"),
    ],
)
def test_it_keeps_the_process_its_input_and_the_users_settings(tmp_path, given, tools, wanted):
    (tmp_path / "plugin.py").write_text(PLUGIN)
    for tool in tools:
        (tmp_path / tool).touch(mode=0o755)
    process = subprocess.Popen(
        [sys.executable, "-m", "trainer", "train", "quickstart", "plugins=[plugin.py]"],
        cwd=tmp_path,
        env=os.environ | {"GLIBC_TUNABLES": given, "PATH": str(tmp_path)},
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    _, said = process.communicate("typed\n")

    assert said.splitlines() == [f"Tunables: {wanted} Input: typed Process: {process.pid}"]

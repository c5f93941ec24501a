"""The commands of docs/scale/docker.md, as they run on a machine with no GPU, no token and no network."""

import re

from tests.docker.engine import ROOT

_FOR_A_SMOKE_RUN = {
    "--gpus all ": "",
    "GPUS=--gpus=all": "GPUS=",
    "RECIPE=zen-coder-flash": "RECIPE=zen-coder-flash SMOKE=1",
    "train zen-coder-flash": "train zen-coder-flash --smoke",
    "prepare zen-coder-flash": "prepare zen-coder-flash --smoke",
    "bench zen-coder-flash": "bench zen-coder-flash model.name=miniature:glm4_moe_lite data.max_length=64 --rows=2",
    "eval runs/zen-coder-flash": "eval runs/zen-coder-flash data.eval=rows.jsonl --max-new-tokens=2",
    "--output replies.jsonl": "--output replies.jsonl --max-new-tokens=2",
    "runs/zen-coder-flash": "runs/zen-coder-flash-smoke",
}


def sections():
    """Return the shell commands under each heading that has any."""
    page = (ROOT / "docs/scale/docker.md").read_text()
    for written, changed in _FOR_A_SMOKE_RUN.items():
        page = page.replace(written, changed)
    found = {}
    for section in page.split("\n## "):
        blocks = re.findall(r"```sh\n(.*?)```", section, re.DOTALL)
        if blocks:
            found[section.partition("\n")[0]] = "".join(blocks)
    return found

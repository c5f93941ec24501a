"""Tell a failing card from other errors, and find NCCL's own account of one."""

import re

from trainer.environment import node_name

_HARDWARE = re.compile(
    r"\bECC\b|ECC_?Uncorrectable|NVLink ?(error|uncorrectable|fail)|(uncorrectable|over|fatal) NVLink"
    r"|fallen off the bus|GPU is lost|\bXid\b",
    re.IGNORECASE,
)
_LOCKED_MEMORY = re.compile(r"ibv_\w+ failed with error Cannot allocate memory")
_NCCL = re.compile(r"^nccl[A-Z]\w+:.*|(?<=Last error:\n).+", re.MULTILINE)


def hardware_fault(error: BaseException) -> str | None:
    """Return the message for an error that comes from a card or its links, which another node will not have."""
    line = next((line for line in str(error).splitlines() if _HARDWARE.search(line)), None)
    if line is None or not isinstance(error, RuntimeError):
        return None
    return (
        f"A GPU of node {node_name()} has failed: {line.strip()[:300]}\n"
        "The checkpoints are whole. Take that node out of service; on another, the same command resumes."
    )


def locked_memory_fault(error: BaseException) -> str | None:
    """Return the message for InfiniBand's failure to pin host memory, whose words are those of a full GPU."""
    found = _LOCKED_MEMORY.search(str(error))
    if found is None:
        return None
    return (
        f"NCCL cannot lock memory for InfiniBand on node {node_name()} ({found[0]}). The GPU is not full: the limit "
        "on locked memory is too low.\nLift it with `ulimit -l unlimited`, Docker's `--ulimit memlock=-1` or a pod's "
        "IPC_LOCK capability, and the same command resumes."
    )


def nccl_lines(error: BaseException) -> str:
    """Return the lines in which NCCL names the cause, each after a line break. PyTorch's own first line does not."""
    return "".join(f"\n{line.strip()[:500]}" for line in _NCCL.findall(str(error)))

"""One rank's whole life, with every way that it can end turned into an outcome."""

import math
import re
import traceback

from trainer import errors
from trainer.console import is_first_rank
from trainer.engine.job import Job
from trainer.launch.faults import hardware_fault, locked_memory_fault, nccl_lines
from trainer.launch.outcome import Outcome
from trainer.launch.watch import Watch
from trainer.plan.strategies import sharding_of
from trainer.recipe import user_code
from trainer.run.directory import disk_message
from trainer.storage import files

_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|cannot allocate memory|bad_alloc", re.IGNORECASE)
_LOST_PEER = re.compile(r"gloo|nccl|connection (reset|closed)|broken pipe|timed out", re.IGNORECASE)


def run_rank(job: Job, watch: Watch) -> Outcome:
    try:
        from trainer.engine.distributed.node_check import check_nodes
        from trainer.engine.distributed.world import World
        from trainer.engine.loop import Loop

        with World.join(job, watch) as world:
            if world.device.type == "cuda":
                with watch.expecting_progress("checking the cards", max(600, job.recipe.execution.timeout_seconds)):
                    check_nodes(world)
            return Outcome(code=errors.FINISHED, message=Loop(job, world, watch).train())
    except errors.AgreedError as error:
        return Outcome(code=error.exit_code, message=str(error) if is_first_rank() or watch.mailbox else "")
    except errors.TrainerError as error:
        return Outcome(code=error.exit_code, message=str(error))
    except (Exception, SystemExit) as error:  # a plug-in may call sys.exit
        return explain(error, job)


def explain(error: BaseException, job: Job) -> Outcome:
    """Turn an error that the trainer did not raise itself into an exit code and advice."""
    first_line = (str(error).strip().splitlines() or [type(error).__name__])[0][:300]
    if message := hardware_fault(error):
        return Outcome(code=errors.RETRYABLE, message=message, is_cause=True)
    if message := locked_memory_fault(error):
        return Outcome(code=errors.FAILED, message=message)
    if files.is_unwritable(error):
        message = disk_message(error, job.run) if files.is_full(error) else files.unwritable_message(error)
        return Outcome(code=errors.FAILED, message=message)
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
        return Outcome(code=errors.FAILED, message=f"Out of memory: {first_line}\n{_ways_to_make_room(job)}")
    from_torch_distributed = any(kind.__name__ == "DistError" for kind in type(error).__mro__)
    if job.ranks > 1 and (
        from_torch_distributed or (isinstance(error, RuntimeError) and _LOST_PEER.search(str(error)))
    ):
        message = f"Another rank was lost: {first_line}{nccl_lines(error)}\nThe same command resumes."
        return Outcome(code=errors.RETRYABLE, message=message)
    if fault := user_code.fault(error):
        advice = "The checkpoints so far are whole. Mend that code, and the same command resumes."
        return Outcome(code=errors.FAILED, message=f"{fault}\n{advice}")
    return Outcome(code=errors.FAILED, message="".join(traceback.format_exception(error)).rstrip())


def _ways_to_make_room(job: Job) -> str:
    choices = job.choices
    ways = [f"lower execution.micro_batch_tokens (now {choices.micro_batch_tokens:,})"]
    if choices.keeps_attention or choices.recomputed_layers < job.sizes.layers:
        ways.append("set execution.recompute=true")
    if job.machine.gpus and not choices.offloads:
        ways.append("set execution.offload=true")
    if job.sizes.mlp_bytes and (choices.tile_tokens or math.inf) > 4096:
        ways.append("set execution.tile_tokens=4096")
    if job.ranks > 1 and not sharding_of(choices.strategy).weights:
        ways.append("set execution.strategy=zero3")
    return (
        f"These leave the result as it is, and the run resumes: {'; '.join(ways)}.\n"
        f"Past that, lower data.max_length (the longest example has {job.summary.longest:,} tokens)."
    )

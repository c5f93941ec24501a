"""Commands that run recipes on Kubernetes."""

import json
import re
import shlex
import textwrap
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import click

from trainer import __version__
from trainer.cli.common import F, json_option, smoke_option
from trainer.cli.logs import print_lines
from trainer.console import say, show, warn
from trainer.errors import TrainerError

if TYPE_CHECKING:
    from trainer.cluster.kubernetes.client import Cluster
    from trainer.cluster.kubernetes.job import Job

DEFAULT_IMAGE = f"recipe-trainer:{__version__}"


def _all_of(*decorators: Callable[[F], F]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def _image(context: click.Context, parameter: click.Parameter, value: str | None) -> str | None:
    if value is not None and not re.fullmatch(r"[\w/.][\w./:@#+-]*", value):
        raise click.BadParameter("expected a reference like registry.example.com/team/recipe-trainer:TAG.")
    return value


def warn_of_default_image(image: str) -> None:
    if image == DEFAULT_IMAGE:
        warn(f"the image {image} names no registry, so the nodes cannot pull it. --image names yours.")


job_arguments = _all_of(
    click.argument("recipe"),
    click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]..."),
    click.option("--nodes", type=click.IntRange(min=1), default=1, show_default=True, help="How many nodes."),
    click.option(
        "--image", default=DEFAULT_IMAGE, show_default=True, metavar="REF", callback=_image, help="The image to run."
    ),
    click.option("--name", help="The job's name.  [default: the recipe's]"),
    click.option("--launcher", type=click.Choice(["torchrun", "deepspeed"]), help="What starts the ranks."),
    smoke_option,
)
_namespace_option = click.option("-n", "--namespace", help="The namespace.  [default: the context's]")
_context_option = click.option("--context", help="The kubeconfig's context.  [default: the current one]")
_pool_option = click.option(
    "--pool", default="plain", show_default=True, help="plain, nebius, gke, eks or a YAML file."
)
_job_options = _all_of(
    job_arguments,
    click.option("--gpus", type=click.IntRange(min=1), help="GPUs on each node.  [default: all of the pool's]"),
    click.option(
        "--kind",
        type=click.Choice(["pytorchjob", "trainjob", "job"]),
        default="pytorchjob",
        show_default=True,
        help="Kubeflow's PyTorchJob or TrainJob, or a plain Job, which needs no operator.",
    ),
    _pool_option,
    click.option("--infiniband", is_flag=True, help="Join the nodes by InfiniBand; needs a privileged namespace."),
    click.option("--claim", help="An existing volume claim.  [default: one named after the job]"),
    click.option("--secret", default="trainer-secrets", show_default=True, help="Holds HF_TOKEN and the like."),
    click.option("--queue", help="A Kueue LocalQueue."),
    _namespace_option,
)
_named_job = _all_of(click.argument("name"), _namespace_option, _context_option)
_task_options = _all_of(
    click.option("--image", metavar="REF", callback=_image, help="The image to run.  [default: the job's]"),
    click.option("--pool", help="As for submit.  [default: as the job has it]"),
    click.option("--claim", help="An existing volume claim.  [default: the job's]"),
    click.option("--nodes", type=click.IntRange(min=1), default=1, help="How many nodes will share a new claim."),
    click.option("--as-root", is_flag=True, help="For the files of an InfiniBand job that has been deleted."),
)


def _job(recipe: str, overrides: tuple[str, ...], pool: str, name: str | None, gpus: int | None, **rest: Any) -> "Job":
    from trainer.cluster.kubernetes.job import Job, default_name
    from trainer.cluster.kubernetes.payload import pack
    from trainer.cluster.kubernetes.pool import load_pool

    profile = load_pool(pool)
    payload = pack(recipe, overrides, rest["smoke"], profile.volume_mounts)
    name = default_name(payload.name, rest["smoke"]) if name is None else name
    return Job(payload, profile, name, gpus=gpus or profile.gpus, pool_option=pool, **rest)


def _say_network(job: "Job") -> None:
    from trainer.cluster.kubernetes.pod import TCP_NOTICE, pod_spec, uses_tcp

    if uses_tcp(pod_spec(job, {"name": "trainer"}), job.nodes):
        say(TCP_NOTICE)


def _cluster(context: str | None, namespace: str | None) -> "Cluster":
    from trainer.cluster.kubernetes.client import Cluster

    return Cluster(context, namespace)


@click.group()
def k8s() -> None:
    """Run recipes on Kubernetes, as Kubeflow's jobs or as plain Jobs."""


@k8s.command()
@_job_options
def render(**options: Any) -> None:
    """Print the manifest of a job, without its volume claim. Needs no cluster."""
    from trainer.cluster.kubernetes.render import as_yaml, claim_advice, objects

    job = _job(**options)
    for key, path in job.payload.on_volume:
        warn(f'{key}: "{path}" must be on the claim {job.claim_name} before the job starts.')
    if advice := claim_advice(job):
        say(advice.rstrip())
    _say_network(job)
    show(as_yaml(objects(job), header=advice), end="", raw=True)


@k8s.command(name="render-claim")
@click.argument("name")
@click.option("--nodes", type=click.IntRange(min=1), default=1, show_default=True, help="How many nodes share it.")
@_pool_option
@_namespace_option
def render_claim(name: str, nodes: int, pool: str, namespace: str | None) -> None:
    """Print the manifest of the volume claim for the job NAME. Needs no cluster."""
    from trainer.cluster.kubernetes.job import check_names
    from trainer.cluster.kubernetes.pool import load_pool
    from trainer.cluster.kubernetes.render import as_yaml, claim

    check_names(name, namespace=namespace)
    show(as_yaml([claim(name, namespace, load_pool(pool), nodes)]), end="", raw=True)


@k8s.command()
@_job_options
@_context_option
@click.option("--dry-run", is_flag=True, help="Stop once the server has accepted everything.")
def submit(context: str | None, dry_run: bool, **options: Any) -> None:
    """Check a job here and on the server, then create it. On the claim of an earlier job, it resumes."""
    job = _job(**options)
    from trainer.cluster.kubernetes.submit import submit

    submit(_cluster(context, job.namespace), job, dry_run)
    warn_of_default_image(job.image)
    _say_network(job)
    if not dry_run:
        _say_how_to_follow(job.name, job.namespace, context)


def _say_how_to_follow(name: str, namespace: str | None, context: str | None) -> None:
    where = (["-n", namespace] if namespace else []) + (["--context", context] if context else [])
    say(f"Follow it with: {shlex.join(['trainer', 'k8s', 'logs', '--follow', name, *where])}")


@k8s.command()
@_named_job
@click.argument("words", nargs=-1, required=True, metavar="-- COMMAND...")
@click.option(
    "--gpus", type=click.IntRange(min=0), help="GPUs.  [default: 1 for eval and predict, all for bench, or 0]"
)
@click.option("--cpus", type=click.IntRange(min=1), help="CPUs.  [default: its GPUs' share of the node, or 16]")
@click.option(
    "--memory", "memory_gib", type=click.IntRange(min=1), metavar="GIB", help="Memory.  [default: likewise, or 64]"
)
@_task_options
@click.option("--secret", help="As for submit.")
@click.option("-f", "--follow", is_flag=True, help="Print its log until it ends, and exit 1 if it fails.")
@click.option("--dry-run", is_flag=True, help="Stop once the server has accepted everything.")
def run(namespace: str | None, context: str | None, follow: bool, dry_run: bool, **options: Any) -> None:
    """Run a command such as prepare, eval, predict, export or bench as a plain Job, on the volume of the job NAME.

    That job need not exist yet. The new Job's name is printed, for logs, status and delete.
    """
    from trainer.cluster.kubernetes.task import Task, start

    cluster = _cluster(context, namespace)
    job = start(cluster, Task(**options), DEFAULT_IMAGE, dry_run)
    name = job["metadata"]["name"]
    warn_of_default_image(job["spec"]["template"]["spec"]["containers"][0]["image"])
    if dry_run:
        say(f"The cluster accepts Job {name}. Nothing was created.")
    elif follow:
        say(f"Created Job {name} in {cluster.namespace} ({cluster.context}).")
        _print_log(cluster, name, 0, follow=True, tail=None)
    else:
        show(name)
        _say_how_to_follow(name, namespace, context)


@k8s.command()
@click.argument("source")
@click.argument("target")
@_task_options
@_namespace_option
@_context_option
def cp(source: str, target: str, namespace: str | None, context: str | None, **options: Any) -> None:
    """Copy a file or a folder onto a job's volume, or off it. One of the two is NAME:PATH, under /workspace.

    The job NAME may be running, or not exist yet. The copy is named TARGET, or goes into it if that ends with a slash.
    """
    from trainer.cluster.kubernetes.copy import copy, split

    split(source, target)  # a slip is reported without a cluster
    copy(_cluster(context, namespace), source, target, DEFAULT_IMAGE, **options)


@k8s.command(name="list")
@_namespace_option
@_context_option
@json_option
def list_jobs(namespace: str | None, context: str | None, as_json: bool) -> None:
    """List the jobs in a namespace."""
    from trainer.cluster.kubernetes.manage import all_jobs
    from trainer.cluster.kubernetes.status import summary

    cluster = _cluster(context, namespace)
    jobs = [summary(job) for job in all_jobs(cluster)]
    if as_json:
        show(json.dumps(jobs))
    elif not jobs:
        say(f"There are no jobs in {cluster.namespace}.")
    else:
        rows = [[key.upper() for key in jobs[0]], *([str(value) for value in job.values()] for job in jobs)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            show("  ".join(map(str.ljust, row, widths)).rstrip())


@k8s.command()
@_named_job
@json_option
def status(name: str, namespace: str | None, context: str | None, as_json: bool) -> None:
    """Show a job's state, its step, loss and time left, and why each pod is pending or has died."""
    from trainer.cluster.kubernetes.status import status

    found = status(_cluster(context, namespace), name)
    if as_json:
        show(json.dumps(found))
        return
    parts = [
        (f"{name}: {found['state']} ({found['kind']}, {found['nodes']} node(s))", _progress(found) + found["reasons"])
    ]
    for pod in found["pods"]:
        parts.append((f"{pod['name']}: {pod['phase']}" + (f" on {pod['node']}" if pod["node"] else ""), pod["reasons"]))
    for title, reasons in parts:
        show("\n".join([title, *(textwrap.indent(reason, "  ") for reason in reasons)]))


def _progress(found: dict[str, Any]) -> list[str]:
    if found["step"] is None:
        return []
    measure = "loss" if found["reward"] is None else "reward"
    line = f"step {found['step']:,} of {found['steps']:,}, {measure} {found[measure]:.4f}"
    if found["seconds_left"] is not None:
        line += f", {timedelta(seconds=found['seconds_left'])} left"
    return [line]


@k8s.command()
@_named_job
@click.option("-f", "--follow", is_flag=True, help="Wait for the pod, and go on through restarts until the job ends.")
@click.option("--node", type=click.IntRange(min=0), default=0, help="Whose log; the first node reports the progress.")
@click.option("--tail", type=click.IntRange(min=0), help="Start this many lines from the end.")
@click.option("--saved", is_flag=True, help="Print the logs of all starts, which the run directory keeps.")
def logs(
    name: str, namespace: str | None, context: str | None, follow: bool, node: int, tail: int | None, saved: bool
) -> None:
    """Print a job's log. With --follow, exit 1 if the job fails."""
    from trainer.cluster.kubernetes.logs import saved_lines

    if saved and follow:
        raise click.UsageError("--saved prints what is there now. Leave --follow out.")
    if saved:
        print_lines(saved_lines(_cluster(context, namespace), name, node, tail))
    else:
        _print_log(_cluster(context, namespace), name, node, follow, tail)


def _print_log(cluster: "Cluster", name: str, node: int, follow: bool, tail: int | None) -> None:
    from trainer.cluster.kubernetes.logs import lines
    from trainer.cluster.kubernetes.manage import find_job, state_of

    print_lines(lines(cluster, name, node, follow, tail))
    if follow and (job := find_job(cluster, name)) and state_of(job) == "Failed":
        raise TrainerError(f"{name} has failed. `trainer k8s status {name}` says why.")


@k8s.command()
@_named_job
def suspend(name: str, namespace: str | None, context: str | None) -> None:
    """Have a job save and give up its GPUs."""
    from trainer.cluster.kubernetes.manage import set_suspended

    set_suspended(_cluster(context, namespace), name, True)
    say(f"Suspended {name}. Its pods save and stop; `trainer k8s resume {name}` goes on from there.")


@k8s.command()
@_named_job
def resume(name: str, namespace: str | None, context: str | None) -> None:
    """Start a suspended job again, from its last checkpoint."""
    from trainer.cluster.kubernetes.manage import set_suspended

    set_suspended(_cluster(context, namespace), name, False)
    say(f"Resumed {name}.")


@k8s.command()
@_named_job
def delete(name: str, namespace: str | None, context: str | None) -> None:
    """Delete a job. Its volume, with the run on it, stays."""
    from trainer.cluster.kubernetes.manage import delete

    delete(_cluster(context, namespace), name)
    say(f"Deleted {name}. Its volume claim or output.remote stays, and the same submission resumes the run.")

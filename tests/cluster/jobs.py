"""Render jobs, and read what their containers would be given."""

import re
from pathlib import Path

import yaml
from click.testing import CliRunner

from tests.support.processes import Result
from trainer.cli.main import cli
from trainer.errors import TrainerError


def command(*words, env=None):
    """`trainer`, in this process."""
    done = CliRunner().invoke(cli, [str(word) for word in words], env=env)
    if isinstance(done.exception, TrainerError):
        return Result(done.exception.exit_code, done.stdout, f"{done.stderr}{done.exception}")
    if not isinstance(done.exception, SystemExit | None):
        raise done.exception
    return Result(done.exit_code, done.stdout, done.stderr)


def by_kind(text):
    return {item["kind"]: item for item in yaml.safe_load_all(text)}


def render(*words):
    return by_kind(command("k8s", "render", *words).ok().out)


def render_claim(*words):
    return by_kind(command("k8s", "render-claim", *words).ok().out)["PersistentVolumeClaim"]


def pod_spec(objects, node=0):
    if "Job" in objects:
        return objects["Job"]["spec"]["template"]["spec"]
    if "PyTorchJob" in objects:
        return objects["PyTorchJob"]["spec"]["pytorchReplicaSpecs"]["Worker" if node else "Master"]["template"]["spec"]
    (nodes,) = objects["TrainingRuntime"]["spec"]["template"]["spec"]["replicatedJobs"]
    spec = nodes["template"]["spec"]["template"]["spec"]
    return spec | {"containers": [spec["containers"][0] | {"args": objects["TrainJob"]["spec"]["trainer"]["args"]}]}


def expanded(word, variables):
    """Kubernetes' rule: $$ is $, and $(NAME) is the variable's value if it has one."""
    return re.sub(r"\$\$|\$\((.*?)\)", lambda at: "$" if at[0] == "$$" else variables.get(at[1], at[0]), word)


def container_words(objects):
    """The words after `trainer`. The ConfigMap's files are written to a folder here, which the words then name."""
    (spec,) = pod_spec(objects)["containers"]
    folder = Path.cwd() / "config-map"
    folder.mkdir(exist_ok=True)
    for name, content in objects.get("ConfigMap", {}).get("data", {}).items():
        (folder / name).write_text(content)
    variables = {entry["name"]: entry["value"] for entry in spec["env"] if "value" in entry}
    return [expanded(word, variables).replace("/etc/recipe", str(folder)) for word in spec["args"]]

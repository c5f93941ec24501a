"""Render jobs, and run their pods as local processes, with what the operator and the kubelet would add."""

import json
import re
import time
from pathlib import Path

import yaml
from click.testing import CliRunner

from tests.support.processes import ROOT, Process, Result, free_port
from trainer.cli.main import cli
from trainer.errors import TrainerError

ENTRYPOINT = json.loads(re.search(r"^ENTRYPOINT (.*)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)[1])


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


def pod_spec(objects, node=0):
    if "PyTorchJob" in objects:
        return objects["PyTorchJob"]["spec"]["pytorchReplicaSpecs"]["Worker" if node else "Master"]["template"]["spec"]
    (nodes,) = objects["TrainingRuntime"]["spec"]["template"]["spec"]["replicatedJobs"]
    spec = nodes["template"]["spec"]["template"]["spec"]
    return spec | {"containers": [spec["containers"][0] | {"args": objects["TrainJob"]["spec"]["trainer"]["args"]}]}


def expanded(word, variables):
    """Kubernetes' rule: $$ is $, and $(NAME) is the variable's value if it has one."""
    return re.sub(r"\$\$|\$\((.*?)\)", lambda at: "$" if at[0] == "$$" else variables.get(at[1], at[0]), word)


def _injected(objects, node, port):
    if "TrainJob" in objects:
        nodes, ranks = (objects["TrainJob"]["spec"]["trainer"][key] for key in ("numNodes", "numProcPerNode"))
        plain = {}
    else:
        spec = objects["PyTorchJob"]["spec"]
        nodes, ranks = sum(role["replicas"] for role in spec["pytorchReplicaSpecs"].values()), int(spec["nprocPerNode"])
        plain = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "RANK": node, "WORLD_SIZE": nodes * ranks}
    pet = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "NNODES": nodes, "NODE_RANK": node, "NPROC_PER_NODE": ranks}
    return {name: str(value) for name, value in (plain | {f"PET_{key}": value for key, value in pet.items()}).items()}


def container(objects, node=0, port=0):
    """The words after `trainer`, and the variables. The working directory stands in for the volume."""
    (spec,) = pod_spec(objects, node)["containers"]
    assert ENTRYPOINT[-1] == "trainer" and "command" not in spec
    mounts = {mount["name"]: mount["mountPath"] for mount in spec["volumeMounts"]}
    assert spec["workingDir"] == mounts["workspace"]
    places = {mounts["workspace"]: Path.cwd()}
    if "ConfigMap" in objects:
        places[mounts["recipe"]] = folder = Path.cwd() / f"config-map-{node}"
        folder.mkdir(exist_ok=True)
        for name, content in objects["ConfigMap"]["data"].items():
            (folder / name).write_text(content)

    def here(word):
        return re.sub(f"(?<![^=])({'|'.join(places)})", lambda at: str(places[at[0]]), word)

    variables = {entry["name"]: here(expanded(entry["value"], {})) for entry in spec["env"] if "value" in entry}
    variables |= _injected(objects, node, port)
    return [here(expanded(word, variables)) for word in spec["args"]], variables


class Pods:
    """Each pod is started again on its own when it exits with 128 or more, as under restartPolicy: ExitCode."""

    def __init__(self, objects, *more_words, nodes=2):
        self._objects, self._more_words, self._port = objects, more_words, free_port()
        self.codes, self.log = [[] for _ in range(nodes)], ""
        self.pods = [self._start(node) for node in range(nodes)]

    def _start(self, node):
        words, variables = container(self._objects, node, self._port)
        return Process(*words, *self._more_words, env=variables)

    def run_until(self, condition, seconds=420):
        deadline = time.monotonic() + seconds
        while not condition():
            log = self.log + "".join(f"--- node {node}\n{pod.err}" for node, pod in enumerate(self.pods) if pod)
            assert any(self.pods) and time.monotonic() < deadline, log
            for node, pod in enumerate(self.pods):
                if pod and not pod.running:
                    ended = pod.wait()
                    code = 128 - ended.code if ended.code < 0 else ended.code
                    self.codes[node].append(code)
                    self.log += f"--- node {node} ended with {code}\n{ended.err}"
                    assert code == 0 or code >= 128, self.log
                    self.pods[node] = self._start(node) if code else None
            time.sleep(0.02)

    def finish(self):
        self.run_until(lambda: not any(self.pods))

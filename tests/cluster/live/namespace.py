"""One test's namespace, on a cluster without a node or on one with."""

import json
import re
import subprocess
from contextlib import ExitStack
from pathlib import Path

import yaml

from tests.cluster.jobs import command
from tests.cluster.live.control_plane import TOOLS, daemon, eventually
from tests.cluster.live.node import IMAGE, NAME, Relay
from tests.support.processes import ROOT, Process

PACING = f"plugins={Path(__file__).with_name('pacing.py')}"
POD_SECONDS = 900  # for anything that a pod does, on a busy machine


def refused(done, *parts):
    assert done.code == 2 and all(part in done.err for part in parts), done.err


class Namespace:
    def __init__(self, plane, name):
        self.plane, self.name = plane, name
        plane.kubectl("create", "namespace", name)
        self.enforce("restricted")

    def enforce(self, level):
        self.kubectl("label", "--overwrite", "namespace", self.name, f"pod-security.kubernetes.io/enforce={level}")

    def kubectl(self, *words, **options):
        return self.plane.kubectl(f"--namespace={self.name}", *words, **options)

    def grant_documented_role(self):
        """To the context "member"."""
        blocks = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/scale/kubernetes.md").read_text(), re.DOTALL)
        (role,) = [item for item in map(yaml.safe_load, blocks) if item.get("kind") == "Role"]
        self.kubectl("apply", "--filename=-", given=role)
        self.kubectl("create", "rolebinding", "member", f"--role={role['metadata']['name']}", "--user=member")

    def status(self, job):
        return json.loads(self.k8s("status", job, "--json").ok().out)

    def k8s(self, *words, after=()):
        environment = {"KUBECONFIG": str(self.plane.kubeconfig)}
        return command("k8s", *words, f"--namespace={self.name}", *after, env=environment)

    def get(self, *words):
        return json.loads(self.kubectl("get", *words, "--output=json").stdout)

    def names(self):
        kinds = "pytorchjobs,trainjobs,trainingruntimes,jobs,services,persistentvolumeclaims,configmaps,pods"
        return {f"{item['kind']}/{item['metadata']['name']}" for item in self.get(kinds)["items"]}

    def create(self, kind, name, labels=None, version="v1", **body):
        item = {"apiVersion": version, "kind": kind, "metadata": {"name": name, "labels": labels or {}}} | body
        self.kubectl("create", "--filename=-", given=item)

    def add_node(self, suffix, labels, gpus=8, **more):
        """An object alone, for the scheduler. It has the size of Nebius's preset, unless `more` says otherwise."""
        offers = {"cpu": "127", "memory": "1500Gi", "pods": "110", "nvidia.com/gpu": str(gpus)} | more
        status = {"capacity": offers, "allocatable": offers}
        spec = {"taints": [{"key": "nvidia.com/gpu", "value": "present", "effect": "NoSchedule"}]}
        self.create("Node", f"{self.name}-{suffix}", labels, spec=spec, status=status)
        return f"{self.name}-{suffix}"

    def provide_volume(self, claim, source=None):
        """Be the storage provider for a claim, which may be yet to come."""
        spec = {
            "accessModes": ["ReadWriteOnce", "ReadWriteMany"],
            "capacity": {"storage": "2Ti"},
            "claimRef": {"namespace": self.name, "name": claim},
        }
        self.create(
            "PersistentVolume", f"{self.name}-{claim}", spec=spec | (source or {"hostPath": {"path": "/unused"}})
        )

    def node_of(self, pod):
        return eventually(lambda: self.get("pod", pod)["spec"].get("nodeName"))


class NodeNamespace(Namespace, ExitStack):
    """A namespace whose pods run. Its `k8s` commands have the rights of the documented role, and no more."""

    def __init__(self, plane, name):
        ExitStack.__init__(self)
        Namespace.__init__(self, plane, name)
        self.folder = plane.folder / name
        self.folder.mkdir()
        self.grant_documented_role()
        self.callback(self.kubectl, "delete", "pods", "--all", "--force")
        self.callback(self.kubectl, "delete", "pytorchjobs,jobs", "--all")
        # A deleted pod shows its exit code for a moment only.
        fields = "{.metadata.uid} {.metadata.name} {.status.containerStatuses[0].state.terminated.exitCode}"
        watch = ["get", "pods", "--watch", f"--namespace={name}", f"--kubeconfig={plane.kubeconfig}"]
        self.enter_context(daemon(self.folder, TOOLS / "kubectl", *watch, f'--output=jsonpath={fields}{{"\\n"}}'))

    def k8s(self, *words, after=()):
        return super().k8s(*words, "--context=member", after=after)

    def submit(self, *words):
        return self.k8s("submit", *words, f"--image={IMAGE}").ok()

    def follow_through_a_relay(self, job):
        """Start `k8s logs --follow`, and return it with the relay that can cut its connections."""
        relay, kubeconfig = self.enter_context(Relay(self.plane)), self.plane.folder / f"{self.name}.kubeconfig"
        direct = self.plane.kubeconfig.read_text()
        kubeconfig.write_text(direct.replace(f":{self.plane.port}", f":{relay.server_address[1]}"))
        return Process("k8s", "logs", "-f", job, "-n", self.name, env={"KUBECONFIG": str(kubeconfig)}), relay

    def volume(self, claim, megabytes=None):
        """Provide a local volume, which root owns as it does a new disk, and return its folder."""
        folder = self.folder / claim
        folder.mkdir()
        if megabytes:
            mount = ["mount", "-t", "tmpfs", "-o", f"size={megabytes}m", "tmpfs", folder]
            subprocess.run([*self.plane.enter, *mount], check=True)
        term = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [NAME]}]}
        source = {"local": {"path": str(folder)}, "nodeAffinity": {"required": {"nodeSelectorTerms": [term]}}}
        self.provide_volume(claim, source)
        return folder

    def pods(self, prefix):
        """Those whose names begin so, the oldest first."""
        pods = [pod for pod in self.get("pods")["items"] if pod["metadata"]["name"].startswith(prefix)]
        return sorted(pods, key=lambda pod: pod["metadata"]["creationTimestamp"])

    def running_pod(self, prefix):
        def running():
            pods = [pod for pod in self.pods(prefix) if "deletionTimestamp" not in pod["metadata"]]
            return [pod for pod in pods if pod["status"]["phase"] == "Running"]

        return self.until(running)[-1]

    def delete_pod(self, prefix):
        self.kubectl("delete", "pod", self.running_pod(prefix)["metadata"]["name"], "--wait=false")

    def kill_pod(self, prefix, signal="SIGKILL"):
        """Signal its processes behind the kubelet's back."""
        (container,) = self.running_pod(prefix)["status"]["containerStatuses"]
        name = container["containerID"].removeprefix("containerd://")
        self.plane.ctr("tasks", "kill", "--all", f"--signal={signal}", name).check_returncode()

    def exit_codes(self, prefix):
        """Of every pod whose name has begun so, in order."""
        lines = [line.split() for line in (self.folder / "kubectl.log").read_text().splitlines()]
        ended = [words for words in lines if len(words) == 3 and words[1].startswith(prefix)]
        codes = {}
        for uid, _, code in ended:
            codes.setdefault(uid, int(code))
        return list(codes.values())

    def until(self, condition):
        """Wait for it, and show the pods if it does not come about or one of them ends for good."""

        def look():
            found = condition()
            assert found or not {1, 2} & set(self.exit_codes("")) or eventually(condition, seconds=20)
            return found

        try:
            return eventually(look, POD_SECONDS, pause=0.5)
        except AssertionError:
            print(self.kubectl("describe", "pods").stdout)
            for pod in self.pods(""):
                print(self.kubectl("logs", pod["metadata"]["name"], check=False).stdout)
            raise

    def until_held(self, claim, step):
        """Wait until the plug-in of pacing.py holds the run."""
        self.until((self.folder / claim / f"held-at-{step}").exists)

    def until_state(self, job, state):
        self.until(lambda: self.status(job)["state"] == state)


def cpu_pool(memory_gib=6):
    """Write a pool whose jobs ask the node for a GPU, and then train on its CPU. Returns the option that names it."""
    pool = {"extends": "plain", "gpus": 1, "cpus": 1, "memory_gib": memory_gib, "env": {"TRAINER_GPUS": "0"}}
    Path("pool.yaml").write_text(json.dumps(pool))
    return "--pool=pool.yaml"

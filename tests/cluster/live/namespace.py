"""One test's namespace, and the parts of the operator, the kubelet and the storage provider that a test plays."""

import json
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from tests.cluster.jobs import command
from tests.cluster.live.control_plane import eventually


class Namespace:
    def __init__(self, plane, name):
        self.plane, self.name = plane, name
        plane.kubectl("create", "namespace", name)
        self.enforce("restricted")

    def enforce(self, level):
        self.kubectl("label", "--overwrite", "namespace", self.name, f"pod-security.kubernetes.io/enforce={level}")

    def kubectl(self, *words, **options):
        return self.plane.kubectl(f"--namespace={self.name}", *words, **options)

    def k8s(self, *words, after=()):
        environment = {"KUBECONFIG": str(self.plane.kubeconfig)}
        return command("k8s", *words, f"--namespace={self.name}", *after, env=environment)

    def get(self, *words):
        return json.loads(self.kubectl("get", *words, "--output=json").stdout)

    def names(self):
        kinds = "pytorchjobs,trainjobs,trainingruntimes,persistentvolumeclaims,configmaps,pods"
        return {f"{item['kind']}/{item['metadata']['name']}" for item in self.get(kinds)["items"]}

    def create(self, kind, name, labels=None, version="v1", **body):
        item = {"apiVersion": version, "kind": kind, "metadata": {"name": name, "labels": labels or {}}} | body
        self.kubectl("create", "--filename=-", given=item)

    def set_status(self, kind, name, **status):
        patch = json.dumps({"status": status})
        self.kubectl("patch", kind, name, "--subresource=status", "--type=merge", f"--patch={patch}")

    def set_condition(self, job, state):
        self.set_status("pytorchjob", job, conditions=[{"type": state, "status": "True"}], replicaStatuses={})

    def add_node(self, suffix, labels, gpus=8, kubelet_port=0, **more):
        """With the size of Nebius's preset, unless `more` says otherwise."""
        offers = {"cpu": "127", "memory": "1500Gi", "pods": "110", "nvidia.com/gpu": str(gpus)} | more
        status = {
            "capacity": offers,
            "allocatable": offers,
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
        }
        status["daemonEndpoints"] = {"kubeletEndpoint": {"Port": kubelet_port}}
        spec = {"taints": [{"key": "nvidia.com/gpu", "value": "present", "effect": "NoSchedule"}]}
        self.create("Node", f"{self.name}-{suffix}", labels, spec=spec, status=status)
        return f"{self.name}-{suffix}"

    def provide_volume(self, claim):
        wanted = self.get("persistentvolumeclaim", claim)["spec"]
        spec = {key: wanted[key] for key in ("accessModes", "storageClassName") if key in wanted}
        spec |= {"capacity": wanted["resources"]["requests"], "claimRef": {"namespace": self.name, "name": claim}}
        self.create("PersistentVolume", f"{self.name}-{claim}", spec=spec | {"hostPath": {"path": "/unused"}})
        self.kubectl(
            "annotate", "persistentvolumeclaim", claim, "provided=yes"
        )  # or the binder waits for its next round

    def create_pods(self, job):
        """As the training operator names and labels them."""
        names = []
        for role, replica in self.get("pytorchjob", job)["spec"]["pytorchReplicaSpecs"].items():
            for index in range(replica["replicas"]):
                own = {"job-name": job, "replica-type": role.lower(), "replica-index": str(index)}
                labels = {f"training.kubeflow.org/{key}": value for key, value in own.items()}
                names.append(f"{job}-{role.lower()}-{index}")
                self.create("Pod", names[-1], labels, spec=replica["template"]["spec"] | {"restartPolicy": "Never"})
        return names

    def node_of(self, pod):
        return eventually(lambda: self.get("pod", pod)["spec"].get("nodeName"))

    def set_container(self, pod, phase, **state):
        container = {"name": "pytorch", "image": "", "imageID": "", "ready": False, "restartCount": 0, "state": state}
        self.set_status("pod", pod, phase=phase, containerStatuses=[container])


class Kubelet(ThreadingHTTPServer):
    """Serves `lines` as every container's log. It ends each stream at once, as a real one may at any time."""

    def __init__(self, plane):
        super().__init__(("127.0.0.1", 0), _Logs)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(plane.folder / "cert.pem", plane.folder / "key.pem")
        self.socket, self.lines, self.requests = context.wrap_socket(self.socket, server_side=True), [], []
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _Logs(BaseHTTPRequestHandler):
    def do_GET(self):
        # All within one second, which is as fine as sinceTime goes, so every stream repeats them.
        lines = [f"2026-01-01T00:00:00.{at:09}Z {line}\n" for at, line in enumerate(self.server.lines)]
        tail = parse_qs(urlsplit(self.path).query).get("tailLines", [len(lines)])[0]
        self.send_response(200)
        self.end_headers()
        self.wfile.write("".join(lines[len(lines) - int(tail) :]).encode())
        self.server.requests.append(self.path)

    def log_message(self, *_):
        pass

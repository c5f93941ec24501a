"""A real cluster of one node: the control plane, containerd, a kubelet and CoreDNS, in namespaces of their own.

Its network has no way out. The tests reach its API server through a relay on the machine's loopback.
"""

import ctypes
import json
import os
import socket
import socketserver
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.cluster.live.control_plane import TOOLS, ControlPlane, eventually
from tests.docker.engine import PATH, PROGRAMS
from tests.docker.image import Image

NAME, ADDRESS = "node", "10.88.0.1"
IMAGE = "recipe-trainer:under-test"
PACKAGES = TOOLS.parent.resolve() / "node"  # scripts/cluster-tools.sh unpacks them
OFFERS = {"nvidia.com/gpu": "16", "rdma/rdma_shared_device_a": "4"}  # numbers alone, with no devices behind them
SOCKET = "/run/containerd/containerd.sock"
CTR = ["ctr", f"--address={SOCKET}", "--namespace=k8s.io"]
CONTAINERD = """\
version = 2
root = "{folder}/containerd"
disabled_plugins = [
  "io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs", "io.containerd.snapshotter.v1.btrfs",
  "io.containerd.snapshotter.v1.devmapper", "io.containerd.snapshotter.v1.zfs",
]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "docker.io/library/sandbox:1"
restrict_oom_score_adj = true
disable_apparmor = true
disable_hugetlb_controller = true
cni = {{ bin_dir = "{packages}/usr/lib/cni", conf_dir = "{folder}/cni" }}
"""
COREFILE = """\
. {{
    bind {address}
    kubernetes cluster.local in-addr.arpa {{
        kubeconfig {kubeconfig} admin
    }}
}}
"""


def require_a_machine_for_a_node():
    if os.geteuid() != 0:
        pytest.skip("a Kubernetes node of the tests' own needs root")
    if not (PACKAGES.is_dir() and PROGRAMS.is_dir()):
        pytest.skip(
            "a Kubernetes node needs Debian's containerd and network plug-ins, which `make test-cluster` unpacks"
        )
    trial = subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True, text=True)
    if trial.returncode:
        pytest.skip(f"a Kubernetes node needs namespaces of its own, which this machine refuses: {trial.stderr}")


class NodeCluster(ControlPlane):
    controllers = (
        "persistentvolume-binder-controller,persistentvolumeclaim-protection-controller,job-controller,"
        "garbage-collector-controller,endpointslice-controller,endpoints-controller"
    )

    def start_node(self, image):
        self._open_namespaces()
        self.start().start_controllers()
        self._start_containerd(image)
        self._start_kubelet()
        (self.folder / "Corefile").write_text(COREFILE.format(address=ADDRESS, kubeconfig=self.kubeconfig))
        self.run("coredns", "-conf=Corefile")
        self.kubectl("wait", "--for=condition=Ready", f"node/{NAME}", "--timeout=180s")
        offers = json.dumps({"status": {"capacity": OFFERS}})
        self.kubectl("patch", "node", NAME, "--subresource=status", "--type=merge", f"--patch={offers}")
        self.kubectl("wait", "--for=jsonpath={.status.allocatable.nvidia\\.com/gpu}", f"node/{NAME}", "--timeout=60s")
        return self

    def _open_namespaces(self):
        namespaces = ["unshare", "--net", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
        line = [*namespaces, Path(__file__).with_name("node.sh"), self.folder, ADDRESS]
        holder = subprocess.Popen(line, env={"PATH": PATH}, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        self.callback(holder.communicate)
        self.callback(holder.kill)  # and with it every process of the node
        eventually(lambda: (self.folder / "ready").exists() or holder.poll() is not None)
        if holder.returncode is not None:
            pytest.skip(f"a Kubernetes node cannot start here: {holder.stderr.read()}")
        (first,) = psutil.Process(holder.pid).children()
        self.pid = first.pid
        self.enter = ["nsenter", f"--target={first.pid}", "--net", "--mount", "--pid", f"--wdns={self.folder}"]
        self.enter += ["env", f"PATH={PATH}"]
        self.enter_context(Relay(self, self.port))

    def _start_containerd(self, image):
        addresses = {"type": "host-local", "subnet": f"{ADDRESS}/24".replace(".1/", ".0/")}
        network = {"cniVersion": "0.4.0", "name": "pods", "type": "bridge", "bridge": "pods", "ipam": addresses}
        (self.folder / "cni").mkdir()
        (self.folder / "cni/pods.conf").write_text(json.dumps(network))
        (self.folder / "containerd.toml").write_text(CONTAINERD.format(folder=self.folder, packages=PACKAGES))
        process = self.run(PROGRAMS / "usr/bin/containerd", "--config=containerd.toml")
        self.callback(self._remove_containers)
        self._wait_for("containerd", process, lambda: self.ctr("version"))
        (self.folder / "empty").mkdir()  # an overlay needs two layers
        sandbox = Image({"Entrypoint": ["/bin/busybox", "sleep", "1000000"]}, [PACKAGES, self.folder / "empty"])
        for name, content in {"sandbox:1": sandbox, IMAGE: image}.items():
            content.load_into_containerd(name, self.enter, CTR, self.folder / "containerd")

    def _remove_containers(self):
        """Have runc remove what still runs, since its cgroups would outlive the namespaces."""
        self.ctr("tasks", "delete", "--force", *self.ctr("tasks", "list", "--quiet").stdout.split())

    def _start_kubelet(self):
        config = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "containerRuntimeEndpoint": f"unix://{SOCKET}",
            "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
            "clusterDNS": [ADDRESS],
            "clusterDomain": "cluster.local",
            "resolvConf": "",
            "volumePluginDir": "/var/lib/kubelet/volume-plugins",
            # These leave the machine's kernel settings, cgroups, firewall and disk alone.
            "protectKernelDefaults": True,
            "cgroupsPerQOS": False,
            "enforceNodeAllocatable": [],
            "failSwapOn": False,
            "oomScoreAdj": 0,
            "makeIPTablesUtilChains": False,
            "imageGCHighThresholdPercent": 100,
            "evictionHard": {"memory.available": "1Mi"},
            "localStorageCapacityIsolation": False,  # measuring it would walk through the whole image
        }
        (self.folder / "kubelet.json").write_text(json.dumps(config))
        process = self.run(
            "kubelet",
            f"--config=kubelet.json --kubeconfig={self.kubeconfig} --hostname-override={NAME} --node-ip={ADDRESS} "
            "--node-labels=nvidia.com/gpu.product=NVIDIA-H200",
        )
        self._wait_for("kubelet", process, lambda: self.kubectl("get", "node", NAME, check=False))

    def _wait_for(self, program, process, probe):
        """Wait until the probe succeeds. A program that gives up on this machine says why in its log."""
        eventually(lambda: probe().returncode == 0 or process.poll() is not None)
        if process.returncode is not None:
            pytest.skip(f"{program} cannot start here: {(self.folder / f'{program}.log').read_text()[-600:]}")

    def ctr(self, *words):
        return subprocess.run([*self.enter, *CTR, *words], capture_output=True, text=True)


class Relay(socketserver.ThreadingTCPServer):
    """Passes connections to a port of the machine's loopback on to a cluster's API server."""

    daemon_threads = True

    def __init__(self, cluster, port=0):
        super().__init__(("127.0.0.1", port), socketserver.BaseRequestHandler)
        self.cluster, self.connections, self.refusals = cluster, [], 0
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def server_close(self):
        self.shutdown()
        super().server_close()

    def cut(self, refusals=0):
        """Break the open connections, as a load balancer does to idle ones, and so many of the next."""
        self.refusals = refusals
        for connection in list(self.connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def finish_request(self, outer, _):
        if self.refusals:
            self.refusals -= 1
            return
        self.connections.append(outer)
        with ThreadPoolExecutor(1) as thread:
            inner = thread.submit(socket_in_network_of, self.cluster.pid).result()
            with inner, suppress(ConnectionRefusedError):
                inner.connect(("127.0.0.1", self.cluster.port))
                answers = thread.submit(_pass_on, inner, outer)
                _pass_on(outer, inner)
                answers.result()


def socket_in_network_of(pid):
    """Return a new socket in the network of a process. The calling thread stays in that network."""
    with Path(f"/proc/{pid}/ns/net").open("rb") as network:
        if ctypes.CDLL(None, use_errno=True).setns(network.fileno(), 0):
            raise OSError(ctypes.get_errno(), "setns")
    return socket.socket()


def _pass_on(source, target):
    with suppress(OSError):
        while data := source.recv(2**20):
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)

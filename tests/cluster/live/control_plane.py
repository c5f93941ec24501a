"""A real Kubernetes control plane on loopback. node.py gives one a real node too."""

import json
import secrets
import subprocess
import time
from contextlib import ExitStack, contextmanager

import yaml

from tests.support.processes import ROOT, free_port

TOOLS = ROOT / ".tools/bin"  # scripts/cluster-tools.sh fills it
USERS = {"admin": "system:masters", "member": "members", "stranger": "strangers"}  # each is also a context


def eventually(look, seconds=120, pause=0.2):
    deadline = time.monotonic() + seconds
    while not (found := look()):
        assert time.monotonic() < deadline, f"not within {seconds} s"
        time.sleep(pause)
    return found


@contextmanager
def daemon(folder, program, *words, env=None, enter=()):
    with (folder / f"{program.name}.log").open("a") as log:
        process = subprocess.Popen([*enter, program, *words], stdout=log, stderr=log, env=env or {}, cwd=folder)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


class ControlPlane(ExitStack):
    controllers = "persistentvolume-binder-controller"

    def __init__(self, folder):
        super().__init__()
        self.folder, self.kubeconfig = folder, folder / "kubeconfig"
        self.port = free_port()
        self.enter = []  # the words that start a program in the cluster's namespaces, if it has any

    def start(self):
        store, peers, port = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}", self.port
        tokens = {user: secrets.token_hex() for user in USERS}
        (self.folder / "tokens").write_text("".join(f"{tokens[user]},{user},{user},{USERS[user]}\n" for user in USERS))
        request = "req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=test"
        openssl = ["openssl", *request.split(), "-addext", "subjectAltName=IP:127.0.0.1"]
        subprocess.run(openssl, cwd=self.folder, check=True, capture_output=True)
        cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "cert.pem"}  # beside this file
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": user, "user": {"token": tokens[user]}} for user in USERS],
            "contexts": [{"name": user, "context": {"cluster": "test", "user": user}} for user in USERS],
        }
        self.kubeconfig.write_text(yaml.safe_dump({"apiVersion": "v1", "current-context": "admin"} | config))
        self.run(
            "etcd",
            f"--listen-client-urls={store} --advertise-client-urls={store} --listen-peer-urls={peers} "
            f"--initial-advertise-peer-urls={peers} --initial-cluster=default={peers}",
        )
        self.run(
            "kube-apiserver",
            f"--etcd-servers={store} --secure-port={port} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 "
            "--tls-cert-file=cert.pem --tls-private-key-file=key.pem --token-auth-file=tokens "
            "--service-account-key-file=key.pem --service-account-signing-key-file=key.pem "
            "--service-account-issuer=test --service-cluster-ip-range=10.0.0.0/24 --endpoint-reconciler-type=none "
            "--kubelet-preferred-address-types=InternalIP --authorization-mode=RBAC "
            "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
        )
        eventually(lambda: self.kubectl("get", "--raw=/readyz", check=False).returncode == 0)
        return self

    def start_controllers(self):
        common = f"--kubeconfig={self.kubeconfig} --secure-port=0 --leader-elect=false"
        self.run("kube-scheduler", common)
        self.run("kube-controller-manager", f"{common} --controllers={self.controllers}")

    def install_crds(self, folder):
        self.kubectl("apply", "--server-side", f"--filename={folder}")
        self.kubectl("wait", "--for=condition=Established", "crd", "--all", "--timeout=120s")

    def run(self, name, flags):
        return self.enter_context(daemon(self.folder, TOOLS / name, *flags.split(), enter=self.enter))

    def kubectl(self, *words, given=None, check=True):
        line = [TOOLS / "kubectl", f"--kubeconfig={self.kubeconfig}", f"--cache-dir={self.folder / 'cache'}", *words]
        done = subprocess.run(line, input=given and json.dumps(given), env={}, capture_output=True, text=True)
        assert not (check and done.returncode), done.stderr
        return done

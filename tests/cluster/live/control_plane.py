"""A real Kubernetes control plane on loopback. It has no operator and no kubelet, so the tests play those."""

import json
import secrets
import subprocess
import time
from contextlib import ExitStack, contextmanager

import yaml

from tests.support.processes import ROOT, free_port

TOOLS = ROOT / ".tools/bin"  # scripts/cluster-tools.sh fills it
USERS = {"admin": "system:masters", "member": "members", "stranger": "strangers"}  # each is also a context


def eventually(look, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := look()):
        assert time.monotonic() < deadline, f"not within {seconds} s"
        time.sleep(0.2)
    return found


@contextmanager
def daemon(folder, program, *words, env=None):
    with (folder / f"{program.name}.log").open("a") as log:
        process = subprocess.Popen([program, *words], stdout=log, stderr=log, env=env or {}, cwd=folder)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


class ControlPlane(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.kubeconfig = folder, folder / "kubeconfig"

    def start(self):
        store, peers, port = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}", free_port()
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
        self._run(
            "etcd",
            f"--listen-client-urls={store} --advertise-client-urls={store} --listen-peer-urls={peers} "
            f"--initial-advertise-peer-urls={peers} --initial-cluster=default={peers}",
        )
        self._run(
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
        self._run("kube-scheduler", common)
        self._run("kube-controller-manager", f"{common} --controllers=persistentvolume-binder-controller")

    def _run(self, name, flags):
        self.enter_context(daemon(self.folder, TOOLS / name, *flags.split()))

    def kubectl(self, *words, given=None, check=True):
        line = [TOOLS / "kubectl", f"--kubeconfig={self.kubeconfig}", f"--cache-dir={self.folder / 'cache'}", *words]
        done = subprocess.run(line, input=given and json.dumps(given), env={}, capture_output=True, text=True)
        assert not (check and done.returncode), done.stderr
        return done

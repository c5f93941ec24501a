"""A stand-in for Kubeflow's training operator, which cannot be installed here.

It makes and deletes a PyTorchJob's real pods and services by the operator's rules, and does nothing else: it writes no
status, and gives a worker no init container that waits for the master's name.
"""

import copy
import threading
from contextlib import contextmanager

PREFIX = "training.kubeflow.org"


@contextmanager
def operating(space):
    stop = threading.Event()

    def work():
        while not stop.wait(1):
            found = space.get("pytorchjobs,pods,services")["items"]
            existing = {(item["kind"], item["metadata"]["name"]): item for item in found}
            for job in found:
                if job["kind"] == "PyTorchJob":
                    _reconcile(space, job, existing)

    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def _reconcile(space, job, existing):
    suspended = job["spec"]["runPolicy"].get("suspend")
    for item in _pods_and_services(job):
        kind, name = item["kind"], item["metadata"]["name"]
        found = existing.get((kind, name))
        if found is None and not suspended:
            space.kubectl("create", "--filename=-", given=item)
        elif found and "deletionTimestamp" not in found["metadata"] and (suspended or _is_retried(found)):
            space.kubectl("delete", kind, name, "--wait=false", "--ignore-not-found")


def _is_retried(item):
    """The rule of restartPolicy: ExitCode."""
    if item["status"].get("phase") != "Failed":
        return False
    return item["status"]["containerStatuses"][0]["state"]["terminated"]["exitCode"] >= 128


def _pods_and_services(job):
    name, roles = job["metadata"]["name"], job["spec"]["pytorchReplicaSpecs"]
    nodes = [(role, index) for role in sorted(roles) for index in range(roles[role]["replicas"])]
    owner = {"apiVersion": job["apiVersion"], "kind": job["kind"], "name": name, "uid": job["metadata"]["uid"]}
    for rank, (role, index) in enumerate(nodes):
        assert roles[role]["restartPolicy"] == "ExitCode"
        template = copy.deepcopy(roles[role]["template"])
        (container,) = [container for container in template["spec"]["containers"] if container["name"] == "pytorch"]
        (port,) = [port["containerPort"] for port in container["ports"] if port["name"] == "pytorchjob-port"]
        master = {"MASTER_ADDR": f"{name}-master-0", "MASTER_PORT": port}
        ranks = job["spec"]["nprocPerNode"]
        elastic = master | {"NNODES": len(nodes), "NODE_RANK": rank, "NPROC_PER_NODE": ranks}
        variables = master | {"RANK": rank, "WORLD_SIZE": len(nodes) * int(ranks)}
        variables |= {f"PET_{key}": value for key, value in elastic.items()}
        container["env"] += [{"name": key, "value": str(value)} for key, value in variables.items()]

        own = {"job-name": name, "replica-type": role.lower(), "replica-index": str(index)}
        labels = {f"{PREFIX}/{key}": value for key, value in own.items()}
        metadata = {"name": f"{name}-{role.lower()}-{index}", "ownerReferences": [owner]}
        yield {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": template["metadata"] | metadata | {"labels": template["metadata"]["labels"] | labels},
            "spec": template["spec"] | {"restartPolicy": "Never"},
        }
        service = {"clusterIP": "None", "selector": labels, "ports": [{"name": "pytorchjob-port", "port": port}]}
        yield {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": service}

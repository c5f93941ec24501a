"""`k8s logs --follow` where the connection, a pod or its node is lost."""

import json
import signal
from contextlib import contextmanager

from tests.cluster.live.node import IMAGE
from tests.support.processes import Process
from trainer.cluster.kubernetes.render import labels_of

GREETING = "trap 'echo stopped; exit 143' TERM; echo started; while true; do sleep 0.1; done"
GAP = "`trainer k8s logs mine --node 0 --saved`"


@contextmanager
def disconnected(follower, relay):
    follower.signal(signal.SIGSTOP)
    relay.cut(refusals=2)
    yield
    follower.signal(signal.SIGCONT)


def test_what_a_pod_said_while_the_connection_was_cut_is_read_later_or_said_to_be_missing(live):
    live.enforce("baseline")
    pod = {
        "restartPolicy": "Never",
        "containers": [{"name": "main", "image": IMAGE, "command": ["sh", "-c", GREETING]}],
    }
    live.create("Job", "mine", labels_of("mine"), "batch/v1", spec={"template": {"spec": pod}})
    follower, relay = live.follow_through_a_relay("mine")
    follower.wait_until(lambda: "started" in follower.out)

    with disconnected(follower, relay):
        live.kill_pod("mine", "SIGTERM")  # which leaves the failed pod, with its log
        live.until(lambda: [pod["status"]["phase"] for pod in live.pods("mine")] == ["Failed", "Running"])
    follower.wait_until(lambda: follower.out.count("started") == 2)
    assert follower.out.replace("Terminated\n", "").split() == ["started", "stopped", "started"]
    assert GAP not in follower.err

    with disconnected(follower, relay):
        live.k8s("suspend", "mine").ok()
        live.until(lambda: len(live.pods("mine")) == 1)
    follower.wait_until(lambda: "It is suspended" in follower.err)
    live.k8s("delete", "mine").ok()
    said = follower.wait().ok().err
    assert (said.count("has restarted"), said.count(GAP)) == (1, 1)


def test_a_node_that_is_out_of_reach_is_waited_for(space):
    space.enforce("baseline")
    space.k8s("submit", "quickstart", "--name=mine").ok()
    node = space.add_node("lost", {})  # it has no address
    spec = {"nodeName": node, "containers": [{"name": "main", "image": IMAGE}]}
    space.create("Pod", "mine-master-0", {"training.kubeflow.org/job-name": "mine"}, spec=spec)
    running = {"phase": "Running", "containerStatuses": [{"name": "main", "state": {"running": {}}}]}
    space.kubectl("patch", "pod", "mine-master-0", "--subresource=status", f"--patch={json.dumps({'status': running})}")
    assert space.k8s("logs", "mine").code == 2

    follower = Process("k8s", "logs", "-f", "mine", "-n", space.name, env={"KUBECONFIG": str(space.plane.kubeconfig)})
    follower.wait_until(lambda: "Waiting for mine. Its log cannot be read" in follower.err)
    space.kubectl("delete", "pod", "mine-master-0", "--force")
    follower.wait_until(lambda: "has no pod" in follower.err)
    space.k8s("delete", "mine").ok()
    assert follower.wait().ok().err.count(GAP) == 1

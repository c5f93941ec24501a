"""The committed manifest's pod, with no token, against a Hub on loopback that refuses it."""

import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from tests.cluster.jobs import by_kind, container
from tests.support.processes import ROOT


class _PrivateHub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(401)

    def log_message(self, *_):
        pass


def test_private_data_without_a_token_ends_the_job_for_good_and_names_the_secret():
    words, variables = container(by_kind((ROOT / "k8s/pytorchjob.yaml").read_text()))
    with HTTPServer(("127.0.0.1", 0), _PrivateHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        variables |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_OFFLINE": "0"}
        line = [sys.executable, "-m", "trainer", *words, "model.name=miniature:glm4_moe_lite"]
        done = subprocess.run(line, env=os.environ | variables, capture_output=True, text=True)
        hub.shutdown()

    assert done.returncode == 2, done.stderr
    assert "hanzoai/zen-agentic-dataset-private" in done.stderr
    assert "kubectl create secret generic trainer-secrets --from-literal=HF_TOKEN=" in done.stderr
    assert not Path("runs").exists()

import itertools
import os
from pathlib import Path

import pytest

from tests.cluster.live.control_plane import TOOLS, ControlPlane
from tests.cluster.live.namespace import Namespace

_numbers = itertools.count()


@pytest.fixture(scope="session")
def plane(tmp_path_factory):
    crds = Path(os.environ["TRAINER_SHARED"]) / "crds"
    if not any(crds.glob("*pytorchjobs.yaml")) or not TOOLS.is_dir():
        pytest.fail(f"This needs Kubeflow's CRDs in {crds} and scripts/cluster-tools.sh: see docs/scale/kubernetes.md.")
    with ControlPlane(tmp_path_factory.mktemp("plane")) as plane:
        plane.start().start_controllers()
        plane.kubectl("apply", "--server-side", f"--filename={crds}")
        plane.kubectl("wait", "--for=condition=Established", "crd", "--all", "--timeout=120s")
        yield plane


@pytest.fixture
def space(plane):
    yield Namespace(plane, f"test-{next(_numbers)}")
    plane.kubectl("delete", "nodes,pods", "--all", "--all-namespaces", "--force")

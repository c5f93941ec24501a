import itertools
import os
from pathlib import Path

import pytest

from tests.cluster.live.control_plane import TOOLS, ControlPlane
from tests.cluster.live.namespace import Namespace, NodeNamespace
from tests.cluster.live.node import NodeCluster, require_a_machine_for_a_node
from tests.docker.image import built_image

_numbers = itertools.count()


@pytest.fixture(scope="session")
def crds():
    folder = Path(os.environ["TRAINER_SHARED"]) / "crds"
    if not any(folder.glob("*pytorchjobs.yaml")) or not TOOLS.is_dir():
        pytest.fail(f"This needs Kubeflow's CRDs in {folder}, and scripts/cluster-tools.sh: see docs/about/testing.md.")
    return folder


@pytest.fixture(scope="session")
def plane(crds, tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("plane")) as plane:
        plane.start().start_controllers()
        plane.install_crds(crds)
        yield plane


@pytest.fixture
def space(plane):
    """A namespace on a cluster where nothing runs."""
    yield Namespace(plane, f"test-{next(_numbers)}")
    plane.kubectl("delete", "nodes,pods", "--all", "--all-namespaces", "--force")


@pytest.fixture(scope="session")
def node_cluster(crds, tmp_path_factory):
    require_a_machine_for_a_node()
    image = built_image(tmp_path_factory.mktemp("image"))
    with NodeCluster(tmp_path_factory.mktemp("node")) as cluster:
        cluster.start_node(image).install_crds(crds)
        yield cluster


@pytest.fixture
def live(node_cluster):
    """A namespace on a cluster with a real node, which has the working tree's image."""
    with NodeNamespace(node_cluster, f"test-{next(_numbers)}") as namespace:
        yield namespace

"""The states of Kubeflow's jobs, from the conditions that their operators set. live/ has plain Jobs with real ones."""

import pytest

from trainer.cluster.kubernetes.manage import state_of


@pytest.mark.parametrize(
    ("kind", "conditions", "state"),
    [
        ("PyTorchJob", {"Created": True}, "Pending"),
        ("PyTorchJob", {"Created": True, "Running": True}, "Running"),
        ("PyTorchJob", {"Running": False, "Restarting": True}, "Restarting"),
        ("PyTorchJob", {"Running": False, "Succeeded": True}, "Succeeded"),
        ("PyTorchJob", {"Restarting": True, "Failed": True}, "Failed"),
        ("TrainJob", {"Suspended": False, "Complete": True}, "Succeeded"),
    ],
)
def test_a_jobs_state_follows_the_conditions_that_hold(kind, conditions, state):
    status = {"conditions": [{"type": name, "status": str(holds)} for name, holds in conditions.items()]}
    assert state_of({"kind": kind, "spec": {}, "status": status}) == state

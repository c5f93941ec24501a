"""The sbatch script on a real Slurm with two nodes on loopback. It has no container runtime, so `--container none`."""

import getpass
import os
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.cluster.jobs import command
from tests.cluster.live.control_plane import daemon, eventually
from tests.support.processes import free_port, trainer
from tests.support.runs import assert_same_training, column, manifest, steps

RECIPE = ["quickstart", "training.max_steps=48"]
RUN = "runs/quickstart-smoke"
CONFIG = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/none
CredType=cred/none
MpiDefault=none
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
NodeName=a NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=2 RealMemory=8192
NodeName=b NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=2 RealMemory=8192
PartitionName=all Nodes=a,b Default=YES
"""


class Slurm:
    def __init__(self, config):
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])
        own = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM", "SBATCH"))}
        self.environment = own | {"SLURM_CONF": str(config), "PATH": path}

    def __call__(self, *words):
        return subprocess.run(words, env=self.environment, capture_output=True, text=True, check=True).stdout.strip()

    def submit(self, *words):
        Path("job.sh").write_text(
            command("slurm", "render", *words, "--nodes=2", "--smoke", "--container=none").ok().out
        )
        return self("sbatch", "--parsable", "job.sh")

    def wait_for(self, job, *states):
        def reached():
            found = dict(word.partition("=")[::2] for word in self("scontrol", "show", "job", job).split())
            assert found["JobState"] in (*states, "PENDING", "RUNNING", "COMPLETING"), self.log(job)
            return found if found["JobState"] in states else None

        return eventually(reached, seconds=420)

    def wait_for_step(self, job, step):
        eventually(lambda: self.wait_for(job, "RUNNING") and len(steps(RUN)) >= step, seconds=420)

    def log(self, job):
        return "".join(path.read_text() for path in Path().glob(f"*-{job}.log"))


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slurm")
    slurm = Slurm(folder / "slurm.conf")
    programs = [shutil.which(name, path=slurm.environment["PATH"]) for name in ("slurmctld", "slurmd", "sbatch")]
    if os.geteuid() != 0 or not all(programs):
        pytest.fail("This needs root, and the packages slurmctld, slurmd and slurm-client.")
    about = {"host": socket.gethostname().partition(".")[0], "user": getpass.getuser(), "folder": folder}
    (folder / "slurm.conf").write_text(CONFIG.format(ports=[free_port() for _ in range(3)], **about))
    with ExitStack() as running:
        for program, *words in ([programs[0]], [programs[1], "-N", "a"], [programs[1], "-N", "b"]):
            running.enter_context(daemon(folder, Path(program), "-D", *words, env=slurm.environment))
        eventually(lambda: slurm("sinfo", "--noheader", "--format=%D %t") == "2 idle")
        yield slurm
        slurm("scancel", "--partition=all")
        eventually(lambda: not slurm("squeue", "--noheader"))


def test_a_job_resumes_after_the_time_limits_warning_and_after_a_preemption(slurm):
    job = slurm.submit(*RECIPE)
    for step, stop in [(2, ["scancel", "--signal=TERM"]), (20, ["scontrol", "requeue"])]:
        slurm.wait_for_step(job, step)
        slurm(*stop, job)
        slurm.wait_for(job, "PENDING")
        slurm("scontrol", "update", f"JobId={job}", "StartTime=now+3")  # Slurm would wait two minutes
    assert slurm.wait_for(job, "COMPLETED")["Restarts"] == "2"

    assert [start["exit_code"] for start in manifest(RUN)["starts"]] == [143, 143, 0], slurm.log(job)
    assert set(column(RUN, "world_size")) == {2}
    trainer("train", *RECIPE, "--smoke", "output.dir=alone").ok()
    assert_same_training(RUN, "alone")


def test_bad_data_is_not_requeued(slurm):
    job = slurm.submit("quickstart", "data.train=it's $(absent).jsonl")
    ended = slurm.wait_for(job, "FAILED")
    assert (ended["ExitCode"], ended["Restarts"]) == ("2:0", "0")
    assert '"it\'s $(absent).jsonl" does not exist' in slurm.log(job)


def test_a_cancelled_job_stays_cancelled(slurm):
    job = slurm.submit(*RECIPE)
    eventually(lambda: "Smoke run" in slurm.log(job), seconds=420)
    slurm("scancel", job)
    assert slurm.wait_for(job, "CANCELLED")["Restarts"] == "0" and "requeueing" not in slurm.log(job)

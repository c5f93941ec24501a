import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import yaml

from scripts import manifests
from tests.cluster.jobs import by_kind, command, container_words, pod_spec, render, render_claim
from tests.support.processes import ROOT
from trainer import __version__
from trainer.recipe.load import built_in_recipes, load_recipe

KINDS = ["pytorchjob", "trainjob", "job"]
AWKWARD = [
    'output.tracker_run=it\'s "$(TRAINER_IMAGE)" `id` $HOME $$ $$(RANK) \\ é;  two spaces',
    "adapter.targets=[q_proj, 'v_proj']",
    "training.learning_rate=1e-4",
]


def test_the_committed_manifests_are_the_renderers():
    found = {str(path.relative_to(ROOT / "k8s")): path.read_text() for path in (ROOT / "k8s").rglob("*.yaml")}
    assert found == manifests.contents(), "run `make manifests`"


@pytest.mark.parametrize("file", manifests.MANIFESTS)
def test_a_shipped_job_holds_no_claim_and_its_header_names_the_file_that_does(file):
    text = (ROOT / "k8s" / file).read_text()
    (claim_file,) = re.findall(r"^# +kubectl apply -f (\S+)$", text, re.MULTILINE)
    job, claim = by_kind(text), by_kind((ROOT / claim_file).read_text())
    assert "PersistentVolumeClaim" not in job and list(claim) == ["PersistentVolumeClaim"]
    name = pod_spec(job)["volumes"][0]["persistentVolumeClaim"]["claimName"]
    assert claim["PersistentVolumeClaim"]["metadata"]["name"] == name


def test_render_gives_the_command_that_makes_the_claim():
    done = command("k8s", "render", "quickstart", "--nodes=3", "--pool=nebius", "-n", "team").ok()
    (line,) = re.findall(r"^# +trainer (.*) \| kubectl apply -f -$", done.out, re.MULTILINE)
    claim = by_kind(command(*shlex.split(line)).ok().out)["PersistentVolumeClaim"]
    assert line in done.err and (claim["metadata"]["name"], claim["metadata"]["namespace"]) == ("quickstart", "team")
    assert claim["spec"]["accessModes"] == ["ReadWriteMany"]
    assert claim["spec"]["storageClassName"] == "csi-mounted-fs-path-sc"


@pytest.mark.parametrize(
    ("words", "said"), [([], False), (["--nodes=2"], True), (["--nodes=2", "--infiniband"], False)]
)
def test_several_nodes_without_infiniband_are_said_to_use_tcp(words, said):
    assert ("over TCP" in command("k8s", "render", "quickstart", *words).ok().err) == said


def test_what_a_recipe_needs_comes_from_the_secret_and_no_value_is_in_the_manifest():
    Path("judge.py").write_text("def score(completions, key, **_): ...\n")
    Path("mine.yaml").write_text(
        "extends: quickstart\nobjective:\n  type: grpo\n"
        "  rewards: [{name: 'judge.py:score', options: {key: '${env:JUDGE}'}}]\n"
        "output: {trackers: [mlflow], remote: 'gs://team/run'}\n"
    )
    done = command("k8s", "render", "mine.yaml", "--secret=ours", env={"JUDGE": "open-sesame-4711"}).ok()
    pod = pod_spec(by_kind(done.out))
    references = [entry.get("valueFrom", {}).get("secretKeyRef") for entry in pod["containers"][0]["env"]]
    keys = {reference["key"] for reference in references if reference and reference["name"] == "ours"}
    assert keys >= {"HF_TOKEN", "JUDGE", "MLFLOW_TRACKING_URI", "MLFLOW_TRACKING_PASSWORD"}
    assert "AWS_SECRET_ACCESS_KEY" not in keys and "open-sesame" not in done.out + done.err
    assert [volume["secret"]["secretName"] for volume in pod["volumes"] if "secret" in volume] == ["ours"]


def test_the_headers_command_names_the_registry_wherever_the_image_is():
    (line,) = re.findall(r"^# +(sed .*) \| kubectl", (ROOT / "k8s/pytorchjob.yaml").read_text(), re.MULTILINE)
    (pod,) = pod_spec(by_kind(subprocess.check_output(line, shell=True, cwd=ROOT, text=True)))["containers"]
    assert re.fullmatch(f"registry.example.com/team/recipe-trainer:{__version__}-[0-9a-f]{{12}}", pod["image"])
    assert {"name": "TRAINER_IMAGE", "value": pod["image"]} in pod["env"]


@pytest.mark.parametrize(
    ("image", "policy"),
    [("trainer:1", None), ("r.io/t:1", "Always"), ("r.io/t:1-0123456789ab", None), ("r.io/t@sha256:00", None)],
)
def test_only_a_tag_that_may_have_moved_is_pulled_at_every_start(image, policy):
    assert pod_spec(render("quickstart", f"--image={image}"))["containers"][0].get("imagePullPolicy") == policy


def test_a_job_on_one_node_with_a_remote_needs_no_claim():
    words = ["quickstart", "output.remote=s3://runs/a", "data.train=gs://data/*.jsonl", "model.name=s3://models/a"]
    objects = render(*words)
    pod = pod_spec(objects)
    assert list(objects) == ["PyTorchJob"] and pod["volumes"][0] == {"name": "workspace", "emptyDir": {}}
    assert "AWS_SECRET_ACCESS_KEY" in [entry["name"] for entry in pod["containers"][0]["env"]]
    assert "persistentVolumeClaim" in pod_spec(render(*words, "--nodes=2"))["volumes"][0]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("labels: {app.kubernetes.io/instance: mine}", "is how the job's objects are found"),
        ("volumes: [{name: shm, emptyDir: {}}]", "needs a name of its own"),
        ("volume_mounts: [{name: data, mountPath: /data}]", "is not the name of one of the volumes"),
        ("volumes: [{name: a}]\nvolume_mounts: [{name: a, mountPath: /workspace/}]", "absolute mountPath other than"),
    ],
)
def test_a_pool_may_not_displace_what_the_job_needs(keys, message):
    Path("pool.yaml").write_text(f"extends: plain\n{keys}\n")
    done = command("k8s", "render", "quickstart", "--pool=pool.yaml")
    assert done.code == 2 and message in done.err


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("recipe", built_in_recipes())
def test_every_recipe_renders_with_its_run_and_caches_on_a_claim_that_is_not_in_the_manifest(recipe, kind):
    objects = render(recipe, "--kind", kind)
    pod = pod_spec(objects)
    variables = {entry["name"]: entry.get("value") for entry in pod["containers"][0]["env"]}
    assert container_words(objects) == ["train", recipe] and "PersistentVolumeClaim" not in objects
    assert all(variables[name].startswith("/workspace/") for name in ("HF_HOME", "TRAINER_CACHE"))
    assert "persistentVolumeClaim" in pod["volumes"][0]


def test_the_job_keeps_the_operators_rules_which_its_crd_does_not_check():
    objects = render("zen-coder-flash", "--nodes=3", "--gpus=4", "--pool=nebius", "--queue=research")
    job = objects["PyTorchJob"]
    roles = job["spec"]["pytorchReplicaSpecs"]
    assert {role: (it["replicas"], it["restartPolicy"]) for role, it in roles.items()} == {
        "Master": (1, "ExitCode"),
        "Worker": (2, "ExitCode"),
    }
    for node in (0, 1):
        (pod,) = pod_spec(objects, node)["containers"]
        assert (pod["name"], pod["ports"][0]["name"]) == ("pytorch", "pytorchjob-port")
        assert pod["resources"]["requests"] == {"cpu": "54", "memory": "550Gi", "nvidia.com/gpu": "4"}
    assert job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "research" and job["spec"]["runPolicy"]["suspend"]
    assert job["spec"]["nprocPerNode"] == "4"


def test_the_pod_runs_as_the_images_user():
    user = pod_spec(render("quickstart"))["securityContext"]
    assert f"\nUSER {user['runAsUser']}:{user['runAsGroup']}\n" in (ROOT / "Dockerfile").read_text()


@pytest.mark.parametrize("kind", KINDS)
def test_overrides_reach_the_container_unchanged(kind):
    assert container_words(render("quickstart", *AWKWARD, "--kind", kind)) == ["train", "quickstart", *AWKWARD]


def test_a_recipe_file_travels_with_its_template_and_zero_file():
    Path("mine.yaml").write_text("extends: zen-coder-flash\ndata: {chat_template: own.jinja}\n")
    Path("own.jinja").write_text("{{ messages }} $(HOME)\n")
    Path("zero.json").write_text(json.dumps({"zero_optimization": {"stage": 2}}))
    overrides = ["execution.deepspeed_config=zero.json", "objective.type=orpo", "model.revision=v2"]
    _, name, *words = container_words(render("mine.yaml", *overrides))

    there, here = load_recipe(name, words), load_recipe("mine.yaml", overrides)
    assert Path(there.data.chat_template).read_text() == Path("own.jinja").read_text()
    assert Path(there.execution.deepspeed_config).read_text() == Path("zero.json").read_text()
    assert "config-map" in there.data.chat_template and "config-map" in there.execution.deepspeed_config
    assert there.changed("data", chat_template="own.jinja").changed("execution", deepspeed_config="zero.json") == here


@pytest.mark.parametrize("override", ["data.tools=tools.json", "data.train=[{path: org/set, tools: tools.json}]"])
def test_a_file_of_tools_that_an_override_names_travels(override):
    Path("tools.json").write_text(json.dumps([{"type": "function", "function": {"name": "é $(a)"}}]))
    here = load_recipe("quickstart", [override])
    _, name, *words = container_words(render("quickstart", override))
    Path("tools.json").unlink()
    assert load_recipe(name, words) == here


def test_a_path_under_the_volume_is_rendered_with_a_reminder():
    done = command("k8s", "render", "quickstart", "data.train=/workspace/data/*.jsonl", "--claim=mine").ok()
    assert '"/workspace/data/*.jsonl" must be on the claim mine' in done.err
    assert list(by_kind(done.out)) == ["PyTorchJob"]


def test_a_pool_file_changes_a_built_in_one():
    pool = {"extends": "gke", "node_labels": {"pool": ["a100"]}, "gpus": 4, "image_pull_secrets": ["registry"]}
    Path("pool.yaml").write_text(yaml.safe_dump(pool))
    objects = render("quickstart", "--pool=pool.yaml")
    pod = pod_spec(objects)
    assert pod["imagePullSecrets"] == [{"name": "registry"}] and "a100" in str(pod["affinity"])
    assert pod["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == "4"
    assert render_claim("quickstart", "--pool=pool.yaml")["spec"]["storageClassName"] == "standard-rwx"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["training.lerning_rate=1"], "learning_rate"),
        (["data.train=rows.jsonl"], 'data.train: "rows.jsonl" is a path on this machine, which the pod cannot see'),
        (["data.train=[org/set, '*.jsonl']"], "the pod cannot see"),
        (["data.train=rows.jsonl", "--smoke"], "the pod cannot see"),
        (["data.eval=/mnt/rows.jsonl"], "the pod cannot see"),
        (["data.eval=~/rows.jsonl"], "the pod cannot see"),
        (["model.name=model"], 'model.name: "model" is a path on this machine'),
        (["output.dir=/tmp/run"], "would vanish with its pod"),
        (["output.dir=../run"], "would vanish with its pod"),
        (["output.tracker_run=hf_" + "a" * 34], "holds a credential"),
        (["data.chat_template=huge.jinja"], "1 MiB"),
        (["--name=Llama3.1"], "cannot name a job"),
        (["--name=" + "a" * 41], "cannot name a job"),
        (["--namespace=a/b"], "not a Kubernetes name"),
        (["--image=two words"], "expected a reference"),
        (["training.learning_rate=2e4"], "would destroy the model"),
        (["--gpus=9"], "Add --nodes"),
        (["--infiniband"], "this job has one"),
        (["--infiniband", "--nodes=2", "--pool=eks"], "no `infiniband` section"),
        (["--pool=nebus"], "neither a file nor one of eks, gke, nebius, plain"),
        (["--pool=pool.yaml"], 'pool.yaml: unknown key "gpu". Did you mean "gpus"?'),
    ],
)
def test_what_cannot_run_is_refused_before_anything_is_printed(words, message):
    Path("rows.jsonl").touch()
    Path("model").mkdir()
    Path("huge.jinja").write_text("x" * (2**20 + 1))
    Path("pool.yaml").write_text("extends: plain\ngpu: 4\n")
    done = command("k8s", "render", "quickstart", *words)
    assert (done.code, done.out) == (2, "") and message in done.err

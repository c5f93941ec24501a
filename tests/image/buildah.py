import json
import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
BASE, IMAGE = "localhost/recipe-trainer-test-base", "localhost/recipe-trainer-test"
ENVIRONMENT = {"PATH": os.environ["PATH"], "HOME": str(Path.home()), "BUILDAH_ISOLATION": "chroot"}


def buildah(*words, check=True):
    done = subprocess.run(["buildah", *map(str, words)], env=ENVIRONMENT, capture_output=True, text=True)
    assert not (check and done.returncode), done.stdout[-4000:] + done.stderr[-4000:]
    return done


def build(context, tag, *options):
    base = ["--pull-never", f"--build-arg=BASE_IMAGE={BASE}"]
    done = buildah("build", "--layers", "--force-rm", *base, *options, f"--tag={tag}", context, check=False)
    print(done.stdout[-4000:], done.stderr[-4000:])
    return done


def described(image):
    return json.loads(buildah("inspect", "--type=image", image).stdout)["OCIv1"]


def start(container, *words, user=None, workspace=None):
    """As the image's own user unless one is named, on a network with nothing but loopback."""
    options = [f"--user={user}"] * bool(user) + [f"--volume={workspace}:/workspace"] * bool(workspace)
    offline = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    line = [*offline, "buildah", "run", *options, container, "--", *words]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(line, env=ENVIRONMENT, text=True, **pipes)


def run(container, *words, **options):
    process = start(container, *words, **options)
    output = process.communicate()[0]
    assert process.returncode == 0, output
    return output

"""A stand-in for the Hub's model repositories, on loopback, with as much of its API as the real client needs."""

import base64
import hashlib
import importlib
import json
import re
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

USER = "tester"
WRITE_TOKEN, READ_TOKEN = "hf_" + "w" * 34, "hf_" + "r" * 34


@dataclass
class Repository:
    private: bool
    commits: list[dict[str, bytes]] = field(default_factory=lambda: [{".gitattributes": b""}])  # of main
    branches: dict[str, list[dict[str, bytes]]] = field(default_factory=dict)  # the others

    @property
    def files(self):
        return self.commits[-1]

    @property
    def stored(self):
        commits = [files for past in (self.commits, *self.branches.values()) for files in past]
        return sum(map(len, {data for files in commits for name, data in files.items() if ".safetensors" in name}))

    def history(self, branch):
        return self.commits if branch == "main" else self.branches.get(branch)

    def at(self, revision):
        histories = [self.commits, *self.branches.values()]
        found = self.history(revision) or [files for past in histories for files in past if _sha(files) == revision]
        return found[-1] if found else None


def _sha(files):
    return hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()


class ModelHub(ThreadingHTTPServer):
    """Requests whose path matches `failing` get an error, and those that match `hanging` no answer."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.blobs, self.requests = {}, {}, []
        self.failing = self.hanging = self.quota = None  # the last in bytes of weights, over all history
        self.closing = threading.Event()

    def environment(self, token=WRITE_TOKEN):
        home = str(Path("hf-home").absolute())
        values = {"HF_ENDPOINT": self.url, "HF_HOME": home, "HF_HUB_CACHE": f"{home}/hub", "HF_TOKEN": token}
        return values | {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1"}


@contextmanager
def serving():
    with ModelHub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.closing.set()
            hub.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _answer(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub.requests.append(path)
        if hub.hanging and re.search(hub.hanging, path):
            hub.closing.wait()
            return
        if hub.failing and re.search(hub.failing, path):  # a careless proxy repeats the request's headers
            status, content, headers = 500, {"error": f"down; you sent {self.headers['Authorization']}"}, {}
        else:
            status, content, headers = (*self._route(hub, path, body), {})[:3]
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(content)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = _answer

    def _route(self, hub, path, body):
        if path.startswith("/blobs/"):
            hub.blobs[hashlib.sha256(body).hexdigest()] = body
            return 200, {}
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if token not in (WRITE_TOKEN, READ_TOKEN):
            return 401, {"error": "Invalid credentials"}
        if path == "/api/whoami-v2":
            return 200, {"name": USER}
        if path == "/api/validate-yaml":
            return 200, {}
        if token != WRITE_TOKEN and (self.command == "POST" or path.endswith("/write")):
            return 403, {"error": "The token may only read"}
        if path == "/api/repos/create":
            return self._create(hub, json.loads(body))
        name, rest = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+?)(?:\.git)?(/.*|)", path).groups()
        if (repository := hub.repositories.get(name)) is None:
            return 404, {"error": "Repository not found"}, {"X-Error-Code": "RepoNotFound"}
        if rest.startswith("/auth-check"):
            return 200, {}
        _, action, revision, file = [*(rest or "/revision/main").split("/", 3), ""][:4]
        if action == "branch" and self.command == "DELETE":
            del repository.branches[revision]
            return 200, {}
        if action == "branch":
            repository.branches.setdefault(revision, list(repository.commits))
            return 200, {}
        if action != "info" and (files := repository.at(revision)) is None:
            return 404, {"error": "Revision not found"}, {"X-Error-Code": "RevisionNotFound"}
        if action == "super-squash":
            del repository.history(revision)[:-1]
            return 200, {}
        if action == "revision":
            siblings = [{"rfilename": file} for file in files]
            return 200, {"id": name, "sha": _sha(files), "private": repository.private, "siblings": siblings}
        if action == "preupload":
            modes = {f["path"]: "lfs" if ".safetensors" in f["path"] else "regular" for f in json.loads(body)["files"]}
            return 200, {"files": [{"path": p, "uploadMode": mode, "shouldIgnore": False} for p, mode in modes.items()]}
        if rest == "/info/lfs/objects/batch":
            asked = sum(item["size"] for item in json.loads(body)["objects"])
            if hub.quota is not None and repository.stored + asked > hub.quota:
                return 403, {"error": "Private repository storage limit reached"}
            upload = {"actions": {"upload": {"href": f"{hub.url}/blobs/new"}}}
            return 200, {"objects": [item | upload for item in json.loads(body)["objects"]]}
        if action == "commit":
            return self._commit(hub, name, revision, [json.loads(line) for line in body.splitlines()])
        commit = _sha(files)
        if (content := files.get(file)) is None:
            return 404, {"error": "Entry not found"}, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
        return 200, content, {"ETag": f'"{hashlib.sha256(content).hexdigest()}"', "X-Repo-Commit": commit}

    def _create(self, hub, asked):
        name = f"{asked['organization'] or USER}/{asked['name']}"
        if not name.startswith(f"{USER}/"):
            return 403, {"error": "You are no member of this organization"}
        if name in hub.repositories:
            return 409, {"error": "It exists", "url": f"{hub.url}/{name}"}
        hub.repositories[name] = Repository(private=asked.get("visibility") == "private")
        return 200, {"url": f"{hub.url}/{name}"}

    def _commit(self, hub, name, branch, operations):
        history = hub.repositories[name].history(branch)
        files, head = dict(history[-1]), _sha(history[-1])
        for kind, value in ((operation["key"], operation["value"]) for operation in operations):
            if kind == "header" and value.get("parentCommit", head) != head:
                return 412, {"error": "The branch has moved"}
            if kind == "deletedFile":
                del files[value["path"]]
            elif kind != "header":
                files[value["path"]] = base64.b64decode(value["content"]) if kind == "file" else hub.blobs[value["oid"]]
        history.append(files)
        return 200, {"commitUrl": f"{hub.url}/{name}/commit/{_sha(files)}", "commitOid": _sha(files)}


def with_hub(*words):
    """A target for `trainer`. The fork server's client has read its environment already, and must do so again."""
    from huggingface_hub import constants

    from tests.support.processes import command_line
    from trainer.storage import hub
    from trainer.sync import mirror

    importlib.reload(constants)
    hub.WAITS, mirror.POLL_SECONDS = (0, 0), 0.02
    command_line(*words)


def impatient(*words):
    """The same, with waits that suit a test."""
    from trainer.sync import hub as store

    store.CHECK_SECONDS = store.FINISH_SECONDS = store.STOP_SECONDS = 0.5
    store.SLOWEST_BYTES = 2**40
    with_hub(*words)


def stopping_at(step, *words):
    """The same, and the process gets SIGTERM once it has logged this step."""
    import signal

    from trainer.report import trackers
    from trainer.run import metrics
    from trainer.sync import hub as store

    store.STOP_SECONDS = trackers.STOP_SECONDS = 120  # the machine may be busy
    append = metrics.append

    def append_and_stop(run, line):
        append(run, line)
        if line["step"] == step:
            signal.raise_signal(signal.SIGTERM)

    metrics.append = append_and_stop
    with_hub(*words)


def assert_nowhere(secret, *results):
    """Neither in what the commands printed, nor in any file under the working directory."""
    assert not [result for result in results if secret in result.out + result.err]
    assert not [path for path in Path().rglob("*") if path.is_file() and secret.encode() in path.read_bytes()]


def giving_up_on_wandb(*words):
    """Waits at the end until its client has logged a refused connection, and then hardly at all."""
    from trainer.report import trackers

    finish, trackers.FINISH_SECONDS = trackers.Trackers.finish, 0.5

    def finish_once_refused(self, patient):
        while not any("refused" in path.read_text() for path in Path("run/wandb").glob("run-*/logs/debug-int*.log")):
            time.sleep(0.05)
        finish(self, patient)

    trackers.Trackers.finish = finish_once_refused
    with_hub(*words)


def without_trackio(*words):
    import sys

    sys.modules["trackio"] = None  # as if it were not installed
    with_hub(*words)

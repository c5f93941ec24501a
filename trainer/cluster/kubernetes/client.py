"""One namespace of one cluster. Objects are plain dicts, and every refusal says what to do."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any

import urllib3
from kubernetes import client, config, dynamic, stream

from trainer.cluster.kubernetes.pod import Object
from trainer.cluster.kubernetes.render import API_VERSIONS
from trainer.errors import UnfitError

_CONNECT_SECONDS, _READ_SECONDS = 10, 60
_PLAIN_JOB = "Add --kind job, which needs no operator"
_OPERATORS = {
    "PyTorchJob": f"{_PLAIN_JOB}, or install Kubeflow's training operator (docs/scale/kubernetes.md).",
    "TrainJob": f"{_PLAIN_JOB}, or install Kubeflow Trainer (docs/scale/kubernetes.md).",
    "Workload": "Install Kueue, or leave --queue out.",
}
_OPERATORS["TrainingRuntime"] = _OPERATORS["TrainJob"]
_KUEUE = "kueue.x-k8s.io"


class UnreachableError(UnfitError):
    """The API server did not answer, or the connection broke."""


class RefusedError(UnfitError):
    """The API server answered, and said no."""


class NotInstalledError(RefusedError):
    """The cluster does not know this kind of object."""


class NoRightsError(RefusedError):
    """The user's roles do not allow the request."""


class AbsentError(RefusedError):
    """There is no object of that name."""


class ExistsError(RefusedError):
    """An object of that name exists already."""


def _not_installed(kind: str) -> NotInstalledError:
    return NotInstalledError(f"This cluster has no CRD for {kind}.\n{_OPERATORS[kind]}")


class Cluster:
    def __init__(self, context: str | None, namespace: str | None) -> None:
        files = os.environ.get("KUBECONFIG") or str(Path.home() / ".kube" / "config")
        settings = client.Configuration(host="", retries=0)
        logging.getLogger("urllib3").setLevel(logging.ERROR)
        try:
            merged = config.kube_config.KubeConfigMerger(files).config
            if merged is None:
                raise UnfitError(f"There is no kubeconfig at {files}. Set KUBECONFIG to your cluster's.")
            loader = config.kube_config.KubeConfigLoader(merged, active_context=context, config_base_path=None)
            loader.load_and_set(settings)
        except (config.ConfigException, config.kube_config.yaml.YAMLError, OSError, TypeError, AttributeError) as error:
            raise UnfitError(
                f"The kubeconfig {files} cannot be used: {str(error).splitlines()[0]}\n"
                "`kubectl config get-contexts` lists what --context takes."
            ) from error
        if not settings.host:
            raise UnfitError(f"The kubeconfig {files} names no server for this context. Correct it.")
        self.context: str = loader.current_context["name"]
        self.namespace: str = namespace or loader.current_context["context"].get("namespace") or "default"
        self._api = client.ApiClient(settings)
        # The kinds are known, so there is no need for discovery, which has no timeout and keeps a cache in /tmp.
        self._dynamic = dynamic.DynamicClient(self._api, discoverer=lambda *_: None)

    def get(self, kind: str, name: str) -> Object | None:
        # Of a secret, the metadata alone: its values have no business on this machine.
        only_metadata = {"Accept": "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"}
        try:
            return self._json("GET", kind, name, header_params=only_metadata if kind == "Secret" else {})
        except AbsentError:
            return None

    def all(self, kind: str, labels: dict[str, str] | None = None) -> list[Object]:
        selector = ",".join(f"{key}={value}" for key, value in (labels or {}).items())
        items = self._json("GET", kind, label_selector=selector)["items"]
        return [item | {"kind": kind} for item in items]  # a list of a built-in kind leaves that out

    def create(self, item: Object, dry_run: bool = False) -> Object:
        query = [("fieldValidation", "Strict"), ("fieldManager", "recipe-trainer")]
        return self._json("POST", item["kind"], body=item, query_params=query, dry_run="All" if dry_run else None)

    def patch(self, kind: str, name: str, change: Object) -> None:
        self._json("PATCH", kind, name, body=change, content_type="application/merge-patch+json")

    def delete(self, kind: str, name: str) -> None:
        self._json("DELETE", kind, name, propagation_policy="Background")

    def log(self, pod: str, query: dict[str, Any], wait: float | None = None) -> Iterator[bytes]:
        """Yield whole lines of a pod's log, as they come."""
        resource = dynamic.Subresource(self._resource("Pod"), kind="Pod", name="pods/log", namespaced=True)
        with self._explaining("Pod"):
            response, rest = self._request("GET", resource, pod, wait, query_params=list(query.items())), b""
            for chunk in response.stream():
                *lines, rest = (rest + chunk).split(b"\n")
                yield from lines
            if rest:
                yield rest

    def execute(self, pod: str, container: str, command: list[str]) -> Any:
        """Start a command in a running pod, and return the WebSocket that carries its standard streams."""
        connect = client.CoreV1Api(self._api).connect_get_namespaced_pod_exec
        options = {"stdin": True, "stdout": True, "stderr": True, "_preload_content": False}
        with self._explaining("Pod"):
            try:
                return stream.stream(connect, pod, self.namespace, container=container, command=command, **options).sock
            except client.ApiException as error:  # which hides the answer to the handshake
                if answer := getattr(error.__context__, "resp_body", None):
                    raise self._refusal("Pod", getattr(error.__context__, "status_code", 0), answer) from error
                raise

    def _resource(self, kind: str) -> dynamic.Resource:
        group_version = self._kueue_version() if kind == "Workload" else API_VERSIONS.get(kind, "v1")
        group, _, version = group_version.rpartition("/")
        if kind == "StorageClass":
            return dynamic.Resource("apis", group, version, kind, name="storageclasses")
        prefix, plural = "apis" if group else "api", f"{kind.lower()}s"
        return dynamic.Resource(prefix, group, version, kind, namespaced=True, name=plural)

    def _kueue_version(self) -> str:
        """Return the version of Kueue's API that this cluster prefers. Its releases serve different ones."""
        groups = client.ApisApi(self._api).get_api_versions(_request_timeout=(_CONNECT_SECONDS, _READ_SECONDS)).groups
        for group in groups:
            if group.name == _KUEUE:
                return str(group.preferred_version.group_version)
        raise _not_installed("Workload")

    def _json(self, method: str, kind: str, name: str = "", **request: Any) -> Object:
        with self._explaining(kind):
            data = self._request(method, self._resource(kind), name, _READ_SECONDS, **request).data
        try:
            return dict(json.loads(data))
        except (ValueError, TypeError) as error:
            raise self._unreachable("its answer is not a Kubernetes API server's") from error

    def _request(self, method: str, resource: dynamic.Resource, name: str, wait: float | None, **request: Any) -> Any:
        template = resource.path(name="{name}" if name else None, namespace="{namespace}")
        names = {"name": name, "namespace": self.namespace}  # given apart, so that the library escapes them
        return self._dynamic.request(
            method, template, path_params=names, serialize=False, _request_timeout=(_CONNECT_SECONDS, wait), **request
        )

    @contextmanager
    def _explaining(self, kind: str) -> Iterator[None]:
        """Turn the library's errors into ours."""
        try:
            yield
        except (urllib3.exceptions.HTTPError, client.ApiException) as error:
            if isinstance(error, client.ApiException) and error.status:
                raise self._refusal(kind, error.status, error.body or "") from error
            cause = getattr(error, "reason", None) or error
            raise self._unreachable(str(getattr(cause, "__cause__", None) or cause)) from error

    def _unreachable(self, cause: str) -> UnreachableError:
        return UnreachableError(
            f'The cluster of context "{self.context}" cannot be reached at {self._api.configuration.host}: {cause}.\n'
            "Check the network, or name another --context."
        )

    def _refusal(self, kind: str, status: int, body: str | bytes) -> RefusedError:
        try:
            answer = dict(json.loads(body))
        except (ValueError, TypeError):
            answer = {}
        message, about = answer.get("message") or str(body).strip()[:300], answer.get("details") or {}
        if status == HTTPStatus.UNAUTHORIZED:
            return RefusedError(f'The cluster does not accept the credentials of "{self.context}". Log in again.')
        if status == HTTPStatus.FORBIDDEN and " cannot " in message and " resource " in message:
            return NoRightsError(f"You lack a right: {message}.\nAsk for the role that docs/scale/kubernetes.md shows.")
        if status == HTTPStatus.NOT_FOUND and about.get("kind") == "namespaces":
            return RefusedError(f'There is no namespace "{self.namespace}". Create it, or name another --namespace.')
        if status == HTTPStatus.NOT_FOUND and not about.get("name") and kind in _OPERATORS:
            return _not_installed(kind)
        kinds = {"NotFound": AbsentError, "AlreadyExists": ExistsError}
        return kinds.get(answer.get("reason", ""), RefusedError)(f"The cluster refuses the {kind}: {message}")

"""One namespace of one cluster. Objects are plain dicts, and every refusal says what to do."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import quote

import urllib3
import yaml
from kubernetes import client, config

from trainer.cluster.kubernetes.pod import Object
from trainer.cluster.kubernetes.render import API_VERSIONS
from trainer.errors import UnfitError

_CONNECT_SECONDS, _READ_SECONDS = 10, 60
_OPERATORS = {
    "PyTorchJob": "Install Kubeflow's training operator (docs/scale/kubernetes.md), or use --kind trainjob.",
    "TrainJob": "Install Kubeflow Trainer (docs/scale/kubernetes.md), or use --kind pytorchjob.",
    "Workload": "Install Kueue, or leave --queue out.",
}
_OPERATORS["TrainingRuntime"] = _OPERATORS["TrainJob"]


class RefusedError(UnfitError):
    """The API server answered, and said no."""


class NotInstalledError(RefusedError):
    """The cluster does not know this kind of object."""


class NoRightsError(RefusedError):
    pass


class AbsentError(RefusedError):
    pass


class ExistsError(RefusedError):
    pass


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
        except (config.ConfigException, yaml.YAMLError, OSError, TypeError, AttributeError) as error:
            raise UnfitError(
                f"The kubeconfig {files} cannot be used: {str(error).splitlines()[0]}\n"
                "`kubectl config get-contexts` lists what --context takes."
            ) from error
        if not settings.host:
            raise UnfitError(f"The kubeconfig {files} names no server for this context. Correct it.")
        self.context: str = loader.current_context["name"]
        self.namespace: str = namespace or loader.current_context["context"].get("namespace") or "default"
        self._api = client.ApiClient(settings)

    def get(self, kind: str, name: str) -> Object | None:
        # Of a secret, the metadata alone: its values have no business on this machine.
        only_metadata = {"Accept": "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"}
        try:
            return self._json("GET", kind, name, headers=only_metadata if kind == "Secret" else {})
        except AbsentError:
            return None

    def all(self, kind: str, labels: dict[str, str] | None = None) -> list[Object]:
        selector = ",".join(f"{key}={value}" for key, value in (labels or {}).items())
        return list(self._json("GET", kind, query={"labelSelector": selector})["items"])

    def create(self, item: Object, dry_run: bool = False) -> Object:
        query = {"fieldValidation": "Strict", "fieldManager": "recipe-trainer"} | ({"dryRun": "All"} if dry_run else {})
        return self._json("POST", item["kind"], query=query, body=item)

    def patch(self, kind: str, name: str, change: Object) -> None:
        self._json("PATCH", kind, name, body=change, headers={"Content-Type": "application/merge-patch+json"})

    def delete(self, kind: str, name: str) -> None:
        self._json("DELETE", kind, name, query={"propagationPolicy": "Background"})

    def log(self, pod: str, query: dict[str, Any], wait: float | None = None) -> Iterator[bytes]:
        """Yield whole lines, as they come."""
        with self._reaching():
            response, rest = self._request("GET", "Pod", f"{self._path('Pod', pod)}/log", query, wait=wait), b""
            for chunk in response.stream():
                *lines, rest = (rest + chunk).split(b"\n")
                yield from lines
            if rest:
                yield rest

    def _path(self, kind: str, name: str) -> str:
        group = f"/apis/{API_VERSIONS[kind]}" if kind in API_VERSIONS else "/api/v1"
        if kind == "Workload":  # Kueue's releases serve different versions
            group = "/apis/" + self._json("GET", kind, path="/apis/kueue.x-k8s.io")["preferredVersion"]["groupVersion"]
        if kind == "StorageClass":  # the one kind here that no namespace holds
            return f"{group}/storageclasses"
        path = f"{group}/namespaces/{quote(self.namespace, safe='')}/{kind.lower()}s"
        return f"{path}/{quote(name, safe='')}" if name else path

    def _json(self, method: str, kind: str, name: str = "", path: str = "", **request: Any) -> Object:
        with self._reaching():
            data = self._request(method, kind, path or self._path(kind, name), **request).data
        try:
            return dict(json.loads(data))
        except (ValueError, TypeError) as error:
            raise self._unreachable("its answer is not a Kubernetes API server's") from error

    def _request(
        self,
        method: str,
        kind: str,
        path: str,
        query: dict[str, Any] | None = None,
        body: Object | None = None,
        headers: dict[str, str] | None = None,
        wait: float | None = _READ_SECONDS,
    ) -> Any:
        request = self._api.param_serialize(
            method,
            path,
            query_params=list((query or {}).items()),
            header_params={"Content-Type": "application/json"} | (headers or {}),
            body=body,
            auth_settings=["BearerToken"],
        )
        response = self._api.call_api(*request, _request_timeout=(_CONNECT_SECONDS, wait)).response
        if response.status >= HTTPStatus.MULTIPLE_CHOICES:
            raise self._refusal(kind, response.status, response.data.decode(errors="replace"))
        return response

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except (urllib3.exceptions.HTTPError, client.ApiException) as error:
            cause = getattr(error, "reason", None) or error
            raise self._unreachable(str(getattr(cause, "__cause__", None) or cause)) from error

    def _unreachable(self, cause: str) -> UnfitError:
        return UnfitError(
            f'The cluster of context "{self.context}" cannot be reached at {self._api.configuration.host}: {cause}.\n'
            "Check the network, or name another --context."
        )

    def _refusal(self, kind: str, status: int, body: str) -> RefusedError:
        try:
            answer = dict(json.loads(body))
        except (ValueError, TypeError):
            answer = {}
        message, about = answer.get("message") or body.strip()[:300], answer.get("details") or {}
        if status == HTTPStatus.UNAUTHORIZED:
            return RefusedError(f'The cluster does not accept the credentials of "{self.context}". Log in again.')
        if status == HTTPStatus.FORBIDDEN and " cannot " in message and " resource " in message:
            return NoRightsError(f"You lack a right: {message}.\nAsk for the role that docs/scale/kubernetes.md shows.")
        if status == HTTPStatus.NOT_FOUND and about.get("kind") == "namespaces":
            return RefusedError(f'There is no namespace "{self.namespace}". Create it, or name another --namespace.')
        if status == HTTPStatus.NOT_FOUND and not about.get("name") and kind in _OPERATORS:
            return NotInstalledError(f"This cluster has no CRD for {kind}.\n{_OPERATORS[kind]}")
        kinds = {"NotFound": AbsentError, "AlreadyExists": ExistsError}
        return kinds.get(answer.get("reason", ""), RefusedError)(f"The cluster refuses the {kind}: {message}")

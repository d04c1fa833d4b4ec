"""Finding the cluster, and logging in to it.

A Kubernetes library would take longer to import than all the calls of a launch do.
"""

import base64
import os
import shutil
import ssl
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import Any

import httpx2
import msgspec
from msgspec import Struct

from gpuyard.clients.kube.api import Api
from gpuyard.model.errors import ClusterError, quote, suggest

_MALFORMED = (AttributeError, KeyError, TypeError, ValueError, RecursionError, OSError)
_PATH_FIELDS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")
_PLUGIN_VERSIONS = ("client.authentication.k8s.io/v1", "client.authentication.k8s.io/v1beta1")
_TIMEOUT = httpx2.Timeout(30, connect=5)
_EARLY_SECONDS = 10
_ACCOUNT_FOLDER = "/var/run/secrets/kubernetes.io/serviceaccount"


class _Context(Struct):
    cluster: str
    user: str = ""
    namespace: str = ""


class _Cluster(Struct, rename="kebab"):
    server: str
    certificate_authority: str | None = None
    certificate_authority_data: str = ""
    insecure_skip_tls_verify: bool = False


class _User(Struct, rename="kebab"):
    token: str = ""
    token_file: str = msgspec.field(default="", name="tokenFile")
    username: str = ""
    password: str = ""
    client_certificate: str = ""
    client_certificate_data: str = ""
    client_key: str = ""
    client_key_data: str = ""


class Login(Struct, frozen=True, kw_only=True):
    """One context. Without files, it is the service account of the pod that we run in."""

    files: tuple[str, ...]
    context: str
    namespace: str
    cluster: dict[str, Any]
    user: dict[str, Any]


@contextmanager
def _reading(what: str) -> Iterator[None]:
    import yaml

    try:
        yield
    except (yaml.YAMLError, *_MALFORMED) as error:
        why = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
        remedy = "Check it with: kubectl config view"
        raise ClusterError(f"cannot use the kubeconfig {what}: {why}", remedy) from None


def usual_files() -> tuple[str, ...]:
    """Return the kubeconfig files, as kubectl finds them."""
    named = os.environ.get("KUBECONFIG", "").split(os.pathsep)
    given = list(filter(None, named)) or [os.path.expanduser("~/.kube/config")]
    found = tuple(os.path.abspath(path) for path in given if os.path.exists(path))
    if not found and "KUBERNETES_SERVICE_HOST" not in os.environ:
        cause = f"there is no kubeconfig at {', '.join(given)}"
        raise ClusterError(cause, "Name one with KUBECONFIG.")
    return found


def find_login(files: Sequence[str], context: str | None = None) -> Login:
    """Return the context's login. Of several files, the first that has a name defines it."""
    if not files:
        with _reading("of this pod"):
            return _own_account()
    import yaml

    named: dict[str, dict[str, Any]] = {"context": {}, "cluster": {}, "user": {}}
    for path in files:
        with _reading(path), open(path, "rb") as file:
            document = yaml.load(file, getattr(yaml, "CSafeLoader", yaml.SafeLoader)) or {}
            context = context or document.get("current-context")
            for kind, found in named.items():
                for item in document.get(f"{kind}s") or ():
                    found.setdefault(item["name"], _anchored(item[kind] or {}, path))
    with _reading(", ".join(files)):
        if context not in named["context"]:
            problem = f"has no context {quote(context)}" if context else "has no current context"
            remedy = suggest(str(context), map(str, named["context"]))
            raise ClusterError(f"the kubeconfig {', '.join(files)} {problem}", remedy)
        chosen = msgspec.convert(named["context"][context], _Context)
        return Login(
            files=tuple(files),
            context=str(context),
            namespace=chosen.namespace or "default",
            cluster=named["cluster"][chosen.cluster],
            user=named["user"][chosen.user] if chosen.user else {},
        )


def _own_account() -> Login:
    host, port = (os.environ[f"KUBERNETES_SERVICE_{name}"] for name in ("HOST", "PORT"))
    cluster = {
        "server": f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}",
        "certificate-authority": f"{_ACCOUNT_FOLDER}/ca.crt",
    }
    namespace = _read(f"{_ACCOUNT_FOLDER}/namespace").decode().strip()
    user = {"tokenFile": f"{_ACCOUNT_FOLDER}/token"}
    return Login(files=(), context="", namespace=namespace, cluster=cluster, user=user)


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def _anchored(given: dict[str, Any], path: str) -> dict[str, Any]:
    """Return the entry with its paths counted from the file that has it."""
    folder, found = os.path.dirname(path), {k: v for k, v in given.items() if v not in (None, "")}
    for key in found.keys() & _PATH_FIELDS:
        found[key] = os.path.join(folder, found[key])
    if "/" in found.get("exec", {}).get("command", ""):
        found["exec"] = found["exec"] | {"command": os.path.join(folder, found["exec"]["command"])}
    return found


def connect(login: Login | None = None) -> Api:
    login = login or find_login(usual_files())
    with _reading(", ".join(login.files)):
        for key in (key for key in login.user if key == "as" or key.startswith("as-")):
            raise ValueError(f"impersonation ({key}) is not supported")
        cluster = msgspec.convert(login.cluster | {"server": login.cluster["server"]}, _Cluster)
        user = msgspec.convert(login.user, _User)
        tls = _tls(cluster, user)
        client = httpx2.Client(
            base_url=cluster.server,
            verify=tls,
            auth=_auth(login, user, tls),
            proxy=login.cluster.get("proxy-url"),
            # A pod's proxy variables are for the world outside the cluster.
            trust_env=bool(login.files),
            timeout=_TIMEOUT,
            headers={"User-Agent": "gpuyard"},
        )
    if name := login.cluster.get("tls-server-name"):
        client.event_hooks["request"].append(lambda x: x.extensions.update(sni_hostname=name))
    return Api(client)


def _tls(cluster: _Cluster, user: _User) -> ssl.SSLContext:
    authority = base64.b64decode(cluster.certificate_authority_data).decode() or None
    if cluster.certificate_authority or authority:
        tls = ssl.create_default_context(cafile=cluster.certificate_authority, cadata=authority)
        # As kubectl does, trust a given intermediate, and an authority without the extensions that
        # Python 3.13 began to demand. Many clusters have one.
        tls.verify_flags = ssl.VERIFY_X509_TRUSTED_FIRST | ssl.VERIFY_X509_PARTIAL_CHAIN
    else:
        tls = httpx2.create_ssl_context(verify=not cluster.insecure_skip_tls_verify)
    if user.client_certificate_data or user.client_key_data:
        certificate = base64.b64decode(user.client_certificate_data) or _read(
            user.client_certificate
        )
        _load_pair(
            tls, certificate, base64.b64decode(user.client_key_data) or _read(user.client_key)
        )
    elif user.client_certificate:
        tls.load_cert_chain(user.client_certificate, user.client_key or None)
    return tls


def _load_pair(tls: ssl.SSLContext, certificate: bytes, key: bytes) -> None:
    """Load a client's certificate through a file with no name, since `ssl` reads only files."""
    import tempfile

    with tempfile.TemporaryFile() as file:
        file.write(certificate + b"\n" + key)
        file.flush()
        tls.load_cert_chain(f"/proc/self/fd/{file.fileno()}")


def _auth(login: Login, user: _User, tls: ssl.SSLContext) -> httpx2.Auth | None:
    if user.token or user.token_file:
        return _Token(user)
    if login.user.get("exec"):
        return _Plugin(login, tls)
    if user.username and user.password:
        return httpx2.BasicAuth(user.username, user.password)
    if login.user.get("auth-provider"):
        raise ValueError("auth-provider is not supported")
    return None


class _Token(httpx2.Auth):
    """A bearer token. Its file is read for each call, since a kubelet replaces it."""

    def __init__(self, user: _User) -> None:
        self._user = user

    def auth_flow(
        self, request: httpx2.Request
    ) -> Generator[httpx2.Request, httpx2.Response, None]:
        token = self._user.token
        if path := self._user.token_file:
            try:
                token = _read(path).decode(errors="replace")
            except OSError as error:
                raise ClusterError(f"cannot read the token in {path}: {error.strerror}") from None
        yield _with_token(request, _Issued(token))


class _Issued(Struct, rename="camel"):
    token: str = ""
    client_certificate_data: str = ""
    client_key_data: str = ""
    expiration_timestamp: datetime | None = None


class _Credential(Struct):
    status: _Issued


class _Plugin(httpx2.Auth):
    """A credential plugin."""

    def __init__(self, login: Login, tls: ssl.SSLContext) -> None:
        self._given, self._cluster, self._tls = login.user["exec"], login.cluster, tls
        if self._given["apiVersion"] not in _PLUGIN_VERSIONS:
            raise ValueError(f"its credential plugin has version {self._given['apiVersion']}")
        self._issued: _Issued | None = None

    def auth_flow(
        self, request: httpx2.Request
    ) -> Generator[httpx2.Request, httpx2.Response, None]:
        issued = self._issued
        expiry = issued and issued.expiration_timestamp
        if issued and not (expiry and expiry.timestamp() < time.time() + _EARLY_SECONDS):
            response = yield _with_token(request, issued)
            if response.status_code != 401:
                return
        self._issued = issued = self._run()
        yield _with_token(request, issued)

    def _run(self) -> _Issued:
        import subprocess

        given, command = self._given, self._given["command"]
        if not shutil.which(command):
            hint = " ".join((given.get("installHint") or "").split())
            raise ClusterError(f"the kubeconfig's credential plugin {command} is missing", hint)
        spec: dict[str, Any] = {
            "interactive": given.get("interactiveMode") != "Never" and os.isatty(0)
        }
        if given.get("provideClusterInfo"):
            spec["cluster"] = {k: v for k, v in self._cluster.items() if k != "extensions"}
        info = {"apiVersion": given["apiVersion"], "kind": "ExecCredential", "spec": spec}
        env = os.environ | {each["name"]: each["value"] for each in given.get("env") or ()}
        try:
            result = subprocess.run(
                [command, *(given.get("args") or ())],
                env=env | {"KUBERNETES_EXEC_INFO": msgspec.json.encode(info).decode()},
                stdin=None if spec["interactive"] else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                check=True,
            )
            issued = msgspec.json.decode(result.stdout, type=_Credential).status
            if issued.client_certificate_data:
                pair = issued.client_certificate_data.encode(), issued.client_key_data.encode()
                _load_pair(self._tls, *pair)
        except (subprocess.CalledProcessError, OSError, ValueError) as error:
            why = (
                f"status {error.returncode}"
                if isinstance(error, subprocess.CalledProcessError)
                else error
            )
            raise ClusterError(f"the credential plugin {command} failed: {why}") from None
        return issued


def _with_token(request: httpx2.Request, issued: _Issued) -> httpx2.Request:
    if issued.token:
        request.headers["Authorization"] = f"Bearer {issued.token.strip()}"
    return request

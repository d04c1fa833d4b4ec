"""What the chart leaves to run time, so that it renders the same twice and suits any cluster.

That is the webhook's certificate, and a RuntimeClass that pods name and the cluster may lack.
"""

import os
import tempfile
import time
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from http import HTTPStatus

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from msgspec import field

from gpuyard.backends.kubernetes.naming import STAND_IN
from gpuyard.clients.kube.api import MERGE_PATCH, Api
from gpuyard.clients.kube.objects import Object, Wire, segment
from gpuyard.cluster.service import log
from gpuyard.model.errors import ClusterError

WEBHOOKS = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"
_LIFE, _RENEW_BEFORE = timedelta(days=3650), timedelta(days=30)
_LOOK_SECONDS, _RETRY_SECONDS = 10, 1
_CERTIFICATE, _KEY = "tls.crt", "tls.key"


class _Secret(Object, kw_only=True):
    data: dict[str, bytes] = field(default_factory=dict)


class _Client(Wire, kw_only=True):
    ca_bundle: bytes = b""


class _Webhook(Wire, kw_only=True):
    name: str
    client_config: _Client


class _Configuration(Object, kw_only=True):
    webhooks: list[_Webhook] = field(default_factory=list)


def make_certificate(host_name: str) -> dict[str, bytes]:
    """Return a key and a certificate that it has signed itself, as a Secret holds them."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "gpuyard")])
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + _LIFE)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(host_name)]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem, pkcs8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    return {
        _CERTIFICATE: certificate.public_bytes(pem),
        _KEY: key.private_bytes(pem, pkcs8, serialization.NoEncryption()),
    }


def _is_usable(data: dict[str, bytes]) -> bool:
    try:
        serialization.load_pem_private_key(data.get(_KEY, b""), None)
        certificate = x509.load_pem_x509_certificate(data.get(_CERTIFICATE, b""))
    except (ValueError, TypeError):
        return False
    return datetime.now(UTC) < certificate.not_valid_after_utc - _RENEW_BEFORE


class Installation:
    """`service` is NAMESPACE/NAME. The webhooks' configuration is NAME, and the Secret NAME-tls."""

    def __init__(self, api: Api, service: str, runtime_classes: Sequence[str]) -> None:
        self._api, self._runtime_classes = api, runtime_classes
        self._namespace, _, self._name = service.partition("/")
        self._pair = self._stored_pair()

    def pem_path(self) -> str:
        """Return the path of a file with no name, which has the certificate and its key."""
        descriptor, name = tempfile.mkstemp()
        os.unlink(name)
        os.write(descriptor, self._pair[_CERTIFICATE] + b"\n" + self._pair[_KEY])
        return f"/proc/self/fd/{descriptor}"

    def _stored_pair(self) -> dict[str, bytes]:
        """Return the Secret's pair, or store a new one. Of replicas that race, the first wins."""
        path = f"/api/v1/namespaces/{segment(self._namespace)}/secrets/{segment(self._name)}-tls"
        while not _is_usable((secret := self._api.get(path, _Secret)).data):
            change = {
                "metadata": {"resourceVersion": secret.metadata.resource_version},
                "data": make_certificate(f"{self._name}.{self._namespace}.svc"),
            }
            try:
                self._api.call("PATCH", path, change, content_type=MERGE_PATCH)
            except ClusterError as error:
                if error.status != HTTPStatus.CONFLICT:
                    raise
        return secret.data

    def keep(self) -> None:
        """Keep it all in place, for ever. A deployment tool may replace these objects."""
        problem = ""
        while True:
            try:
                if self._stored_pair() != self._pair:
                    log.warning(
                        "the certificate has changed, so we stop and start with the new one"
                    )
                    os._exit(0)
                configuration = self._trust_certificate()
                for name in self._runtime_classes:
                    self._provide_runtime_class(name, configuration)
                problem = ""
            except ClusterError as error:
                if problem != (problem := error.cause):
                    log.warning("cannot complete the installation: %s", problem)
            time.sleep(_RETRY_SECONDS if problem else _LOOK_SECONDS)

    def _trust_certificate(self) -> _Configuration:
        path, bundle = f"{WEBHOOKS}/{segment(self._name)}", self._pair[_CERTIFICATE]
        found = self._api.get(path, _Configuration)
        changes = [
            {"name": webhook.name, "clientConfig": {"caBundle": bundle}}
            for webhook in found.webhooks
            if webhook.client_config.ca_bundle != bundle
        ]
        if changes:
            by_name = "application/strategic-merge-patch+json"
            self._api.call("PATCH", path, {"webhooks": changes}, content_type=by_name)
        return found

    def _provide_runtime_class(self, name: str, owner: Object) -> None:
        """Make the class unless it exists, since the API server refuses a pod that names no class.

        It has the vendor's own handler, which cannot change, so the vendor's tools can adopt it.
        """
        path = f"/apis/node.k8s.io/v1/runtimeclasses/{segment(name)}"
        try:
            self._api.get(path, Object)
        except ClusterError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            reference = {
                "apiVersion": "admissionregistration.k8s.io/v1",
                "kind": "MutatingWebhookConfiguration",
                "name": owner.metadata.name,
                "uid": owner.metadata.uid,
            }
            made = {
                "apiVersion": "node.k8s.io/v1",
                "kind": "RuntimeClass",
                "metadata": {
                    "name": name,
                    "labels": {STAND_IN: ""},
                    "ownerReferences": [reference],
                },
                "handler": name,
            }
            # Unlike a POST, this needs the right to create only that one name.
            apply, query = "application/apply-patch+yaml", {"fieldManager": "gpuyard"}
            self._api.call("PATCH", path, made, content_type=apply, query=query)

"""Which API servers' certificates are trusted: those that kubectl trusts."""

import json
import ssl
import threading
from datetime import UTC, datetime, timedelta
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from gpuyard.clients.kube.credentials import connect, find_login
from gpuyard.model.errors import ClusterError

AUTHORITY = x509.BasicConstraints(ca=True, path_length=None)


def issue(name, extension, issuer=None):
    """A certificate and its key, with no key usage and no key identifiers."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    signer, signers_key = (issuer[0].subject, issuer[1]) if issuer else (subject, key)
    times = now - timedelta(1), now + timedelta(1)
    built = x509.CertificateBuilder(signer, subject, key.public_key(), 1, *times)
    return built.add_extension(extension, critical=False).sign(signers_key, hashes.SHA256()), key


@pytest.fixture
def get(tmp_path, monkeypatch):
    """A function that asks a server whose certificate an intermediate authority has signed."""
    usual = ssl.create_default_context

    def as_since_python_3_13(**given):
        (context := usual(**given)).verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", as_since_python_3_13)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "*")
    issued = {name: issue(name, AUTHORITY) for name in ("root", "stranger")}
    middle = issued["middle"] = issue("middle", AUTHORITY, issued["root"])
    own, key = issue("api", x509.SubjectAlternativeName([x509.DNSName("api")]), middle)
    chain = b"".join(each.public_bytes(Encoding.PEM) for each in (own, middle[0]))
    secret = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    (tmp_path / "server.pem").write_bytes(chain + secret)
    (tmp_path / "version").write_text("1")
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain("server.pem")

    def ask(trusted, name="api"):
        (tmp_path / "ca.pem").write_bytes(issued[trusted][0].public_bytes(Encoding.PEM))
        cluster = {
            "server": f"https://127.0.0.1:{server.server_port}",
            "certificate-authority": "ca.pem",
            "tls-server-name": name,
        }
        config = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": cluster}],
            "users": [{"name": "u", "user": {}}],
        }
        (path := tmp_path / "kubeconfig").write_text(json.dumps(config))
        return connect(find_login((str(path),), None)).call("GET", "/version")

    with HTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield ask
        server.shutdown()


@pytest.mark.parametrize("trusted", ["root", "middle"])
def test_an_authority_without_key_usage_is_trusted(get, trusted):
    assert get(trusted) == b"1"


@pytest.mark.parametrize(("trusted", "name"), [("stranger", "api"), ("root", "another")])
def test_another_authority_or_name_is_refused(get, trusted, name):
    with pytest.raises(ClusterError, match="CERTIFICATE_VERIFY_FAILED"):
        get(trusted, name)

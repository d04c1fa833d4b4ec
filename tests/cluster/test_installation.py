"""The webhook's certificate, which the scheduler's replicas make and share."""

import ssl
from datetime import timedelta

import msgspec
import pytest

from gpuyard.cluster.scheduler import installation
from gpuyard.cluster.scheduler.installation import Installation, make_certificate
from gpuyard.model.errors import ClusterError

HOST = "hook.ns.svc"


class Secrets:
    """One Secret. A `rival`'s pair is stored just before the next write, which then conflicts."""

    def __init__(self, data=(), rival=None):
        self.data, self._rival = dict(data), rival

    def get(self, path, kind):
        return msgspec.json.decode(msgspec.json.encode({"data": self.data}), type=kind)

    def call(self, method, path, body, content_type):
        self.data, is_late, self._rival = self._rival or body["data"], self._rival, None
        if is_late:
            raise ClusterError("changed meanwhile", status=409)


def shake_hands(pem_path, trusted):
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.load_cert_chain(pem_path)
    client = ssl.create_default_context(cadata=trusted.decode())
    there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
    near = client.wrap_bio(back, there, server_hostname=HOST)
    for end in (near, server.wrap_bio(there, back, server_side=True)):
        with pytest.raises(ssl.SSLWantReadError):
            end.do_handshake()
    near.do_handshake()


def test_replicas_that_race_serve_the_certificate_of_the_first():
    first = make_certificate(HOST)
    shake_hands(Installation(Secrets(rival=first), "ns/hook", ()).pem_path(), first["tls.crt"])


def test_a_sound_certificate_is_kept_and_one_that_is_damaged_or_ending_is_replaced(monkeypatch):
    sound = make_certificate(HOST)
    with monkeypatch.context() as patched:
        patched.setattr(installation, "_LIFE", timedelta(days=1))
        ending = make_certificate(HOST)
    for stored in (sound, ending, sound | {"tls.key": b"x"}, {}):
        path = Installation(secrets := Secrets(stored), "ns/hook", ()).pem_path()
        shake_hands(path, secrets.data["tls.crt"])
        assert (secrets.data == stored) == (stored is sound)

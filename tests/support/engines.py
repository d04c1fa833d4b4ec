"""The real engines of tools/lab, and a proxy that stands before one."""

import io
import json
import os
import socket
import subprocess
import tarfile
import threading
from contextlib import suppress
from pathlib import Path

LAB = Path(__file__).parents[2] / "tools/lab/lab"
LAB_TOOLS = os.environ.get("LAB_TOOLS", "/opt/gpu-lab")
IMAGE = "localhost/lab/busybox:latest"
# /dev/kmsg: real, harmless to open, and closed to containers by default.
OPENABLE = 1, 11
# Per engine: its host in the lab, its socket there, and the variable that names it.
ENGINES = {
    "docker26": ("docker", "run/docker.sock", "DOCKER_HOST"),
    "docker20": ("docker", "run/docker.sock", "DOCKER_HOST"),
    "podman": ("podman", "run/podman/podman.sock", "CONTAINER_HOST"),
}


class Engine:
    def __init__(self, lab_folder, name):
        self.name, self.folder = name, Path(lab_folder, name)
        self.host, socket_path, self.variable = ENGINES[name]
        self.socket = self.folder / self.host / socket_path
        self.address = f"unix://{self.socket}"

    def lab(self, *arguments, check=True, **options):
        command = ["env", "-u", "DOCKER_CONTEXT", f"LAB_DOCKER={self.name[-2:]}", LAB]
        result = subprocess.run(
            [*command, "-d", self.folder, *arguments], capture_output=True, **options
        )
        assert not check or result.returncode == 0, result.stderr
        return result.stdout

    def __call__(self, *arguments, **options):
        """The engine's own command line."""
        return self.lab("exec", self.host, self.host, *arguments, **options).decode()

    def fetch(self, url):
        """From the engine's host, where published ports are."""
        curl = "curl", "-sf", "--noproxy", "*", "--max-time", "3", url
        return self.lab("exec", self.host, *curl, check=False).decode()

    def containers(self):
        return self("ps", "-aq", "--no-trunc").split()

    def running_containers(self):
        return self("ps", "-q").split()

    def on_host(self, *command):
        return self.lab("exec", self.host, *command).decode()

    def leftovers(self):
        return self.containers() + self("volume", "ls", "-q").split()

    def inspect(self, container):
        return json.loads(self("inspect", container))[0]

    def busybox(self):
        return self.lab("exec", self.host, self.host, "run", "--rm", IMAGE, "cat", "/bin/busybox")

    def make_image(self, name, files, *changes):
        buffer = io.BytesIO()
        with tarfile.open(fileobj=buffer, mode="w") as tar:
            for path, data in files.items():
                entry = tarfile.TarInfo(path)
                entry.size, entry.mode = len(data), 0o755
                tar.addfile(entry, io.BytesIO(data))
        self("import", *(f"--change={c}" for c in changes), "-", name, input=buffer.getvalue())
        return name

    def libc_image(self, libc):
        self("load", "-q", "-i", f"{LAB_TOOLS}/images/libc-{libc}.tar")
        return f"localhost/lab/libc:{libc}"

    def derive_image(self, name, *changes):
        container = self("create", IMAGE).strip()
        self("commit", *(f"--change={change}" for change in changes), container, name)
        self("rm", container)
        return name

    def stop_daemon(self):
        self.lab("stop", self.host, {"docker": "dockerd", "podman": "podman"}[self.host])

    def start_daemon(self):
        self.lab("up", self.host)

    def clear(self):
        # Podman can miss a container that others had joined.
        at_once = ["--depend", "--time=0"] if self.host == "podman" else []
        while found := self.containers():
            self("rm", "-fv", *at_once, *found, check=False)
        if found := self("volume", "ls", "-q").split():
            self("volume", "rm", *found)


class Proxy:
    """Records each request's first line. From one that holds `hang_at` on, it answers nothing."""

    def __init__(self, path, upstream=None, edit=lambda answer: answer):
        self.address = f"unix://{path}"
        self.requests, self.hang_at, self.hung = [], None, upstream is None
        self._upstream, self._edit, self._kept = upstream, edit, []
        self._listener = socket.create_server(str(path), family=socket.AF_UNIX)
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                self._kept.append(client := self._listener.accept()[0])
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client):
        with suppress(OSError):
            request = client.recv(1 << 16)
            self.requests.append(line := request.partition(b"\r")[0].decode())
            self.hung |= bool(self.hang_at and self.hang_at in line)
            if self.hung:
                return
            self._kept.append(engine := socket.socket(socket.AF_UNIX))
            engine.connect(str(self._upstream))
            engine.sendall(request)
            threading.Thread(target=_copy, args=(client, engine, bytes), daemon=True).start()
            _copy(engine, client, self._edit)

    def close(self):
        for each in (self._listener, *self._kept):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()


def _copy(source, sink, edit):
    with suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(edit(data))
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)

"""`gpuyard web`, on a port of its own."""

import json
import re
from contextlib import closing
from http.client import HTTPConnection


class Server:
    def __init__(self, cli, *flags, listen="127.0.0.1:0"):
        self.process = cli.start("web", "--listen", listen, *flags)
        line = self.process.stderr.readline()
        found = re.search(r"serving http://.*:(\d+)/", line)
        assert found, line
        self.port = int(found[1])
        self.url = f"http://127.0.0.1:{self.port}/"

    def stop(self):
        self.process.terminate()
        assert self.process.wait() == 0
        return self.process.stderr.read()

    def get(self, path="/dashboard.json", method="GET", **headers):
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request(method, path, headers=headers)
            reply = connection.getresponse()
            return reply.status, reply.read(), reply.headers

    def dashboard(self):
        status, body, _ = self.get()
        assert status == 200, body
        return json.loads(body)

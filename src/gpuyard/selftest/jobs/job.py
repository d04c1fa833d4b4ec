"""What every job can do."""

import json
import os
import subprocess
import sys
from typing import Any

MIB = 1 << 20


class Job:
    """Every public method is a call. A job can have one child of its own kind."""

    def start_child(self, env: dict[str, str]) -> Any:
        self.child = subprocess.Popen(
            sys.orig_argv,
            executable=sys.executable,
            env=os.environ | env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        return self.hear_child()

    def tell_child(self, name: str, arguments: dict[str, Any]) -> None:
        assert self.child.stdin
        self.child.stdin.write(json.dumps([name, arguments]).encode() + b"\n")
        self.child.stdin.flush()

    def hear_child(self) -> Any:
        assert self.child.stdout
        if not (line := self.child.stdout.readline()):
            raise RuntimeError(f"the child ended with status {self.child.wait()}")
        reply = json.loads(line)
        if "error" in reply:
            raise RuntimeError(f"in the child: {reply['error']}")
        return reply["result"]

    def ask_child(self, name: str, arguments: dict[str, Any]) -> Any:
        self.tell_child(name, arguments)
        return self.hear_child()

    def end_child(self) -> int:
        self.child.communicate()
        return self.child.returncode

"""Random pauses in every Python process of a test run, which `make test-races` loads.

A race that a busy host shows once in a month shows in most runs once the writes of one process are
tenths of a second apart. A test's own process pauses before each command and each signal.
"""

import os
import random
import sys
import time

_CHANCE = float(os.environ.get("DELAY_CHANCE", "0.05"))
_OF_TESTS = {"subprocess.Popen", "os.kill"}
_OF_PROGRAMS = {
    *("os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.link", "os.symlink", "fcntl.flock"),
    *("os.kill", "os.killpg", "os.fork", "os.exec", "os.posix_spawn", "sqlite3.connect"),
}
_random = random.SystemRandom()


def _pause(longest_seconds, chance=_CHANCE):
    if _random.random() < chance:
        time.sleep(0.02 + _random.random() ** 2 * longest_seconds)


def _on_event(name, arguments):
    if "_pytest" in sys.modules:
        if name in _OF_TESTS:
            _pause(2)
    elif name in _OF_PROGRAMS or (name == "open" and arguments[2] & os.O_ACCMODE):
        if name == "sqlite3.connect":  # Not at the start, since a test checks what is imported.
            sys.modules["sqlite3"].connect = _connect_with_pauses
        _pause(0.5)


def _connect_with_pauses(*arguments, **options):
    connection = sys.modules["_sqlite3"].connect(*arguments, **options)
    connection.set_trace_callback(lambda sql: sql == "COMMIT" and _pause(0.5, 3 * _CHANCE))
    return connection


sys.addaudithook(_on_event)

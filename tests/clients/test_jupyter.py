"""The kernel, under jupyter_client and ipykernel."""

import json
import sys

import pytest

from tests.clients.cards import PROGRAMS
from tests.clients.test_recipes import recipe
from tests.support.cli import eventually

GRANT = "import os; print(os.environ['GPUYARD_MEMORY_BYTES'])"


@pytest.fixture
def notebook(shell):
    """Give it a kernel's name, to get the client's process and a function that asks it."""

    def start(name):
        client = shell.start(f"exec python {PROGRAMS}/jupyter.py {name}", stderr=None)

        def ask(line):
            print(line, file=client.stdin, flush=True)
            return json.loads(client.stdout.readline())

        return client, ask

    yield start
    for client in shell.started:
        with client:
            client.kill()


def test_a_kernel_holds_its_share_from_its_start_to_its_shutdown(cli, shell, notebook):
    shell(recipe("Jupyter", "sh"))
    _, ask = notebook("share")
    assert ask(f"kept = 1; {GRANT}") == str(8 << 30)
    (first,) = cli.states()
    assert "KeyboardInterrupt" in ask("interrupt import time; print(flush=True); time.sleep(600)")
    assert ask("print(kept)") == "1"
    ask("restart")
    assert ask("print(kept)").startswith("NameError")
    assert (len(live := cli.states()), first in live) == (1, False)
    ask("shutdown")
    assert cli.states() == {}


def test_a_kernel_says_when_there_is_no_room_and_leaks_no_card_when_killed(cli, shell, notebook):
    name = shell("gpuyard kernel install --gpus all").stdout.strip()
    cli.hold("colleague")
    client, ask = notebook(name)
    refusal = ask("open('ran', 'w')")
    assert refusal.startswith("RuntimeError: gpuyard has no GPU for this kernel: ")
    assert (cli.states(), (cli.folder / "ran").exists()) == ({"colleague": "running"}, False)
    cli.finish("colleague")
    for _ in range(2):  # The second kills a kernel that holds every card.
        ask("restart now")
        assert ask("import os; print(os.environ['GPUYARD_DEVICES'].count('GPU-'))") == "8"
    client.kill()
    eventually(lambda: cli.states() == {})


def test_a_kernel_that_could_never_start_is_not_installed(cli, jobs):
    def refusal(*flags):
        return cli("kernel", "install", "--prefix", ".", *flags, status=2).stderr

    assert "cannot import ipykernel" in refusal("--python", sys.executable)
    assert "--gpu-memory: '8' has no unit" in refusal("--gpu-memory", "8")
    assert "not a valid name" in refusal("--name", "../x")
    (own := cli.folder / "share/jupyter/kernels/python3").mkdir(parents=True)
    (own / "kernel.json").write_text("{}")
    assert "is not gpuyard's" in refusal("--name", "python3")
    assert [x.read_text() for x in cli.folder.glob("share/**/kernel.json")] == ["{}"]

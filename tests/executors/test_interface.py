"""The rest of gpuyard knows an executor only by its interface."""

import ast
import json
import shutil
from pathlib import Path

import gpuyard
from gpuyard.executors import EXECUTORS
from tests.support.cli import UNTIL_FILE

PACKAGE = Path(gpuyard.__file__).parent


def test_a_third_executor_takes_one_file_and_one_line(cli, tmp_path):
    executors = shutil.copytree(PACKAGE, tmp_path / "path/gpuyard") / "executors"
    shutil.copy(Path(__file__).with_name("shell_executor.py"), executors / "shell.py")
    line = '    "shell": "gpuyard.executors.shell:ShellExecutor",\n'
    registry = executors / "__init__.py"
    registry.write_text(registry.read_text().replace("EXECUTORS = {\n", "EXECUTORS = {\n" + line))
    cli.env["PYTHONPATH"] = str(tmp_path / "path")
    run = "run", "--on", "shell", "--gpus", "all"

    plan = json.loads(cli(*run, "--dry-run", "--", "true").stdout)
    assert (plan["backend"], len(plan["env"]["CARDS"].split(","))) == ("shell", 8)
    cli(*run, "-d", "--name", "first", "--", *UNTIL_FILE, "never")
    cli(*run, "-d", "--name", "second", "--", "sh", "-c", "echo $CARDS; exit 3")
    cli(*run, "-d", "--name", "third", "--time-limit", "1s", "--", *UNTIL_FILE, "never")
    assert cli.states() == {"first": "running", "second": "queued", "third": "queued"}
    cli.kill_keeper()

    cli("stop", "first")
    cli("wait", "second", status=3)
    assert cli("logs", "second").stdout.strip() == plan["env"]["CARDS"]
    cli("wait", "third", status=None)
    assert cli.json("get", "third")["reason"] == "time_limit"
    cli("rm", "--ended")
    assert cli.json("ps", "--all") == []


def nodes_in(*folders):
    for path in (path for folder in folders for path in (PACKAGE / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            yield str(path.relative_to(PACKAGE)), node


def test_nothing_outside_an_executor_compares_with_its_name():
    centre = "backends", "node", "queueing", "ledger", "yard", "cli", "metrics"
    asking = {
        f"{path}:{node.lineno}"
        for path, node in nodes_in(*centre)
        if isinstance(node, ast.Compare | ast.MatchValue)
        and any(isinstance(x, ast.Constant) and x.value in EXECUTORS for x in ast.walk(node))
    }
    assert asking == set()


def test_one_module_writes_records():
    writers = {
        path
        for path, node in nodes_in("backends/host", "executors", "yard", "compat")
        if isinstance(node, ast.Attribute)
        and node.attr in ("save", "save_last")
        and not ast.unparse(node).startswith("log_files.")
    }
    assert writers == {"backends/host/lifecycle.py"}

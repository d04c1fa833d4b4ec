"""The code of docs/recipes.md, as it stands there, and the example of a sweep."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

from tests.clients.cards import PROGRAMS
from tests.support.terminal import Terminal

ROOT = Path(__file__).parents[2]
HYDRA_APP = """
import os, pathlib, hydra

@hydra.main(config_path=".", config_name="config", version_base=None)
def main(config):
    folder = hydra.core.hydra_config.HydraConfig.get().runtime.output_dir
    found = f"{config.rate} {sum(config.layers)} {os.environ['GPUYARD_MEMORY_BYTES']}"
    pathlib.Path(folder, "found").write_text(found)

main()
"""


def recipe(title, language):
    section = (ROOT / "docs/recipes.md").read_text().split(f"\n## {title}\n")[1].split("\n## ")[0]
    (code,) = re.findall(rf"```{language}\n(.*?)```", section, re.S)
    return code


def test_optuna_runs_each_trial_as_a_job_and_outlasts_a_failure(cli, shell):
    (cli.folder / "study.py").write_text(recipe("Optuna", "python"))
    (cli.folder / "train.py").write_text(
        "import os, sys\n"
        "try: os.mkdir('failed'); sys.exit(1)\n"
        "except FileExistsError: print('training'); print(2 * float(sys.argv[1]))"
    )
    # Optuna logs the failed trial with a traceback.
    printed = shell(f"PYTHONPATH={ROOT}/src python study.py 2> log").stdout
    rate, loss = map(float, printed.split())
    trials = cli.json("ps", "--all")
    rates = [float(each["command"][-1]) for each in trials if each["state"] == "succeeded"]
    assert (len(trials), len(rates), rate, loss) == (6, 5, min(rates), pytest.approx(2 * rate))


def test_hydra_gets_a_line_of_overrides_and_a_folder_for_each_task(cli, shell):
    (cli.folder / "app.py").write_text(HYDRA_APP)
    (cli.folder / "config.yaml").write_text("rate: 1\nlayers: []\n")
    shell(recipe("Hydra", "sh"))
    found = [(cli.folder / f"outputs/{task}/found").read_text() for task in (0, 1)]
    assert found == [f"0.1 128 {8 << 30}", f"0.01 32 {8 << 30}"]


def test_an_interactive_shell_holds_its_share_until_it_exits(cli, shell):
    (cli.folder / ".bashrc").write_text("PS1='inner> '")
    first, second = Terminal(cli.env), Terminal(cli.env)
    try:
        first.type(recipe("An interactive shell", "sh"), "inner> ")
        second.type("gpuyard exec shell -it -- bash\n", "inner> ")
        for terminal in (second, first):
            terminal.type("printenv GPUYARD_MEMORY_BYTES\n", str(8 << 30))
            terminal.type("exit\n", "prompt> ")
    finally:
        first.hang_up()
        second.hang_up()
    assert cli.states("--all") == {"shell": "succeeded"}


def test_a_debugger_attaches_to_a_job(cli, shell):
    (cli.folder / "train.py").write_text(
        "import os\nshare = int(os.environ['GPUYARD_MEMORY_BYTES'])\nprint('went on')\n"
    )
    entry = json.dumps(json.loads(recipe("VS Code", "json")))
    attach = shlex.join(["python", f"{PROGRAMS}/debugger.py", entry, "train.py", "3", "share"])
    result = shell(f"{recipe('VS Code', 'sh').strip()} & {attach}; wait $!")
    assert (sorted(result.stdout.splitlines()), cli.states()) == ([str(8 << 30), "went on"], {})


def test_a_pytorch_sweep_fails_in_part_is_rerun_and_is_then_evaluated(cli, shell):
    shutil.copytree(ROOT / "examples/tuning", cli.folder, dirs_exist_ok=True)
    assert "tune[2] failed" in shell("sh sweep.sh", status=1).stderr
    assert "rate 5 diverged" in cli("logs", "tune[2]").stdout
    assert cli.until("evaluate", "failed")["reason"] == "dependency"

    mending = re.findall(r"(?m)^#   (.*)", (cli.folder / "sweep.sh").read_text())
    ranking = re.findall(r"(rate-\S+) (\S+)", shell("\n".join(mending)).stdout)
    losses = {name: float(loss) for name, loss in ranking}
    assert losses.keys() == {"rate-0.001", "rate-0.1", "rate-5"}
    assert max(losses["rate-0.1"], losses["rate-5"]) < losses["rate-0.001"] / 2
    assert [cli.json("get", f"tune[{task}]")["attempt"] for task in range(3)] == [1, 1, 2]

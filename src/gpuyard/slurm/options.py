"""Slurm's options: how they are spelt, and which of them one host can honour."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from gpuyard.model.errors import InvalidInput, quote, suggest


class Setting(NamedTuple):
    """An option that was given, by its long name."""

    name: str
    value: str | None
    # `train.sh:3`, or a variable's name. Empty for the command line.
    where: str = ""

    def told(self, text: str) -> str:
        return ": ".join(filter(None, (self.where, f"--{self.name}", text)))

    def error(self, problem: str, remedy: str = "") -> InvalidInput:
        return InvalidInput(self.told(problem), remedy)

    def invalid(self, expected: str, remedy: str) -> InvalidInput:
        return self.error(f"{quote(self.value)} is not {expected}", remedy)


Settings = Mapping[str, Setting]


class Table:
    """A command's options, each as `name`, `name=` or `name[=]`, after `X,` if it has a letter.

    `noted` ones cannot change what a job computes, and map to why they have no effect.
    `refused` ones map to a remedy.
    """

    def __init__(self, honoured: str, noted: Mapping[str, str], refused: Mapping[str, str]) -> None:
        self._endings: dict[str, str] = {}
        self._by_letter: dict[str, str] = {}
        self.honoured = self._add(honoured)
        self._noted = {name: why for text, why in noted.items() for name in self._add(text)}
        self._refused = {name: how for text, how in refused.items() for name in self._add(text)}

    def _add(self, text: str) -> list[str]:
        found = re.findall(r"(?:(\w),)?([a-z-]+)(=|\[=\])?", text)
        self._endings |= {name: ending for _, name, ending in found}
        self._by_letter |= {letter: name for letter, name, _ in found if letter}
        return [name for _, name, _ in found]

    def parse(self, words: Sequence[str], where: str = "") -> tuple[list[Setting], list[str]]:
        """Read options as getopt_long does, and return them with the words that follow them."""
        settings, rest = [], list(words)
        while rest and rest[0].startswith("-") and rest[0] != "-":
            if (word := rest.pop(0)) == "--":
                break
            if word.startswith("--"):
                start, has_value, text = word[2:].partition("=")
                name, value = self._completed(start, where), text if has_value else None
            elif name := self._by_letter.get(word[1], ""):
                value = word[2:] or None
                if value and not self._endings[name]:
                    rest.insert(0, f"-{value}")
                    value = None
            else:
                raise _unknown(word[:2], where, "")
            setting, ending = Setting(name, value, where), self._endings[name]
            if ending == "=" and value is None:
                if not rest:
                    raise setting.error("needs a value", f"Write --{name}=VALUE.")
                setting = Setting(name, rest.pop(0), where)
            elif not ending and value is not None:
                raise setting.error("takes no value", f"Write --{name}.")
            settings.append(setting)
        return settings, rest

    def _completed(self, start: str, where: str) -> str:
        names = [name for name in self._endings if name.startswith(start)]
        if start in names or len(names) == 1:
            return start if start in names else names[0]
        close = suggest(f"--{start}", [f"--{name}" for name in names or self._endings])
        raise _unknown(f"--{start}", where, close if names or close.startswith("Did") else "")

    def takes_value(self, name: str) -> bool:
        return self._endings[name] == "="

    def refusals(self, settings: Settings) -> Iterator[InvalidInput]:
        for name, setting in settings.items():
            if name in self._refused:
                yield setting.error("gpuyard cannot honour this", self._refused[name])

    def notes(self, settings: Settings) -> Iterator[str]:
        for name, setting in settings.items():
            if name in self._noted:
                yield setting.told(f"has no effect: {self._noted[name]}")


def _unknown(option: str, where: str, remedy: str) -> InvalidInput:
    cause = ": ".join(filter(None, (where, f"there is no option {quote(option)}")))
    return InvalidInput(cause, remedy or "`gpuyard sbatch --help` lists them.")


_LEAVE_OUT = "Leave it out."
_ONE_QUEUE = "this host has one queue, and no accounts"
_NO_BINDING = "tasks are not bound to CPUs or memory"
_ONE_HOST = "there is one host"
_BINDING = "m,distribution= hint= mem-bind= threads-per-core= ntasks-per-core= ntasks-per-socket="
_OF_TASKS = """n,ntasks= ntasks-per-node= tasks-per-node= N,nodes= c,cpus-per-task= G,gpus= gres=
    gpus-per-node= gpus-per-task= gpu-bind= o,output= e,error= open-mode= D,chdir= export="""

SBATCH = Table(
    f"""{_OF_TASKS} a,array= t,time= cpus-per-gpu= ntasks-per-gpu= mincpus= mem= mem-per-cpu=
    mem-per-gpu= exclusive[=] J,job-name= i,input= d,dependency= signal= requeue no-requeue nice[=]
    priority= comment= parsable W,wait Q,quiet wrap= test-only ignore-pbs h,help usage
    gpu-memory= gpu-compute=""",
    noted={
        "p,partition= A,account= q,qos= wckey= mcs-label=": _ONE_QUEUE,
        "mail-type= mail-user=": "no mail is sent, but the setting on_end can send it",
        f"{_BINDING} B,extra-node-info= sockets-per-node= cores-per-socket= gres-flags=": (
            _NO_BINDING
        ),
        """x,exclude= prefer= contiguous spread-job switches= use-min-nodes wait-all-nodes=
        k,no-kill[=] network=""": _ONE_HOST,
        "time-min=": "the job gets its whole time limit",
        "tmp=": "disk space is not booked",
        "s,oversubscribe O,overcommit": "what the job asks for is booked",
        "kill-on-invalid-dep=": "a job whose dependency fails always ends",
        "get-user-env[=] propagate[=]": "the job gets your present environment and limits",
        "acctg-freq= profile= v,verbose": "`gpuyard get` has what is known of a job",
    },
    refused={
        "C,constraint=": "Name a model as in --gpus=a100:1, or cancel it with --constraint=''.",
        "H,hold": "Submit it, then use `gpuyard hold`.",
        "b,begin= deadline=": "Leave it out, or submit it with `at`.",
        "container= container-id= container-image= container-mounts=": "Use `gpuyard run --image`.",
        "gpus-per-socket= tres-per-task= tres-bind=": "Use --gpus or --gpus-per-task.",
        "export-file=": "Use --export.",
        """w,nodelist= F,nodefile= M,clusters= cluster-constraint= reservation= L,licenses= batch=
        bb= bbf= S,core-spec= thread-spec= cpu-freq= gpu-freq= power= reboot delay-boot= uid= gid=
        V,version""": _LEAVE_OUT,
    },
)
SRUN = Table(
    f"{_OF_TASKS} K,kill-on-bad-exit[=] overlap exclusive[=] exact mpi= u,unbuffered Q,quiet",
    noted={
        f"{_BINDING} cpu-bind= cpu_bind= accel-bind= gres-flags=": _NO_BINDING,
        "p,partition= A,account= q,qos= J,job-name= jobid=": "a step belongs to its job",
        "mem= mem-per-cpu= mem-per-gpu=": "only the whole job's RAM is limited",
        "w,nodelist= x,exclude=": _ONE_HOST,
        "l,label v,verbose": "output is passed on as it is",
        "W,wait=": "the step waits for all of its tasks",
    },
    refused={
        "container= container-image= container-mounts=": "Use `gpuyard run --image`.",
        "t,time= i,input= pty multi-prog C,constraint= signal=": _LEAVE_OUT,
    },
)

# Slurm reads these options from SBATCH_ variables too.
_VARIABLES = {"ARRAY_INX": "array", "TIMELIMIT": "time", "MEM_PER_NODE": "mem"} | {
    name.upper().replace("-", "_"): name
    for name in re.findall(
        r"\S+",
        """account clusters constraint container cpus-per-gpu error exclusive export gpu-bind gpus
        gpus-per-node gpus-per-task gres ignore-pbs input job-name mem-per-cpu mem-per-gpu
        no-requeue open-mode output partition qos requeue reservation signal wait""",
    )
}
_ALIASES = {"tasks-per-node": "ntasks-per-node", "usage": "help"}
# The options in each of these say one thing in different ways.
_RIVALS = (
    {"gpus", "gpus-per-node", "gres"},
    {"mem", "mem-per-cpu", "mem-per-gpu"},
    {"cpus-per-task", "cpus-per-gpu"},
    {"requeue", "no-requeue"},
)


def from_variables(env: Mapping[str, str]) -> Iterator[Setting]:
    for ending, name in _VARIABLES.items():
        if (value := env.get(variable := f"SBATCH_{ending}")) is None:
            continue
        if SBATCH.takes_value(name):
            yield Setting(name, value, variable)
        elif re.fullmatch(r"|yes|exclusive|0*[1-9][0-9]*", value, re.IGNORECASE):
            yield Setting(name, None, variable)


def merged(*sources: Iterable[Setting]) -> dict[str, Setting]:
    """Lay each source over those before it. An empty value cancels an option."""
    settings: dict[str, Setting] = {}
    for source in sources:
        own = {_ALIASES.get(each.name, each.name): each for each in source}
        for rivals in (each for each in _RIVALS if each & own.keys()):
            settings = {name: each for name, each in settings.items() if name not in rivals}
        settings |= own
    return {name: each for name, each in settings.items() if each.value != ""}

"""What a program that follows the manual may rely on. surface.txt pins that, and nothing else.

A name counts as shown if the user's pages have it as code. After adding one to them, run this
test with GPUYARD_TEST_PIN=1.
"""

import inspect
import json
import os
import re
import typing
from pathlib import Path

import click
import msgspec
import yaml

import gpuyard
from gpuyard.cli.main import gpuyard as command_line
from gpuyard.cluster.config import Config
from gpuyard.inputs.settings import Settings
from tests.support.kube import ROOT

PINNED = Path(__file__).with_name("surface.txt")
_PINS_ADDITIONS = bool(os.environ.get("GPUYARD_TEST_PIN"))
_FOR_DEVELOPERS = {"architecture.md", "internals.md", "benchmarks.md"}


def shown_names():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    manual = "".join(page.read_text() for page in pages if page.name not in _FOR_DEVELOPERS)
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", manual, re.S))
    return {*re.findall(r"[\w-]+", code), *re.findall(r"\w+", code)}


SHOWN = shown_names()


def of_callable(name, function):
    yield f"python {name}()"
    for at, each in enumerate(inspect.signature(function).parameters.values()):
        if each.name not in SHOWN:
            continue
        if each.kind is each.POSITIONAL_OR_KEYWORD and each.name != "self":
            yield f"python {name}({each.name}) at {at}"
        if each.default is not each.empty:
            yield f"python {name}({each.name}=)"
        elif each.kind is each.KEYWORD_ONLY:
            yield f"python {name}({each.name})"


def of_python():
    for name in SHOWN.intersection(gpuyard.__all__):
        found = getattr(gpuyard, name)
        if not isinstance(found, type):
            yield from of_callable(name, found)
        elif issubclass(found, Exception):
            yield from (f"python {name} is {base.__name__}" for base in found.__mro__[1:-3])
            yield f"python {name}"
        elif issubclass(found, msgspec.Struct):
            yield from of_struct("python", found)
        else:
            for member, value in inspect.getmembers(found):
                if member == "__init__" and name == "Yard":
                    yield from of_callable(name, found)
                elif member not in SHOWN or member.startswith("_"):
                    continue
                elif inspect.isfunction(value):
                    yield from of_callable(f"{name}.{member}", value)
                else:
                    yield f"python {name}.{member}"


def of_struct(area, kind, seen=()):
    """Its fields and their choices, and those of the structs in it."""

    def parts(hint):
        yield hint
        for each in () if typing.get_origin(hint) is typing.Literal else typing.get_args(hint):
            yield from parts(each)

    for field in (each for each in msgspec.structs.fields(kind) if each.name in SHOWN):
        yield (name := f"{area} {kind.__name__}.{field.name}")
        for part in parts(field.type):
            if typing.get_origin(part) is typing.Literal:
                yield from (f"{name} = {x}" for x in typing.get_args(part) if x in SHOWN)
            elif isinstance(part, type) and issubclass(part, msgspec.Struct) and part not in seen:
                yield from of_struct(area, part, (*seen, kind))


def commands(command=command_line, path="gpuyard"):
    yield path, command
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from commands(command.get_command(context, name), f"{path} {name}")


def of_command_line():
    for path, command in commands():
        yield f"cli {path}"
        for option in (each for each in command.params if isinstance(each, click.Option)):
            for flag in SHOWN.intersection([*option.opts, *option.secondary_opts]):
                yield f"cli {path} {flag}" + ("" if option.is_flag else " VALUE")
            for choice in SHOWN.intersection(getattr(option.type, "choices", ())):
                yield f"cli {path} {max(option.opts, key=len)} {choice}"


def keys(title, value):
    """Keys that are data, such as ids and variables, are left out."""
    for each in value if isinstance(value, list) else ():
        yield from keys(f"{title}[]", each)
    for key, each in value.items() if isinstance(value, dict) else ():
        if key in SHOWN and key.isidentifier() and not key.isupper():
            yield f"{title}.{key}"
            yield from keys(f"{title}.{key}", each)


def of_json(cli):
    cli.env |= {"GPUYARD_SIMULATE": "a100-mig", "GPUYARD_PARTITION_DEVICES": "all"}
    cli.hold("w", "--gpu-memory", "30Gi")
    replay = "--nodes", ROOT / "examples/nodes.csv", "--pods", ROOT / "examples/pods.csv"
    for title, words in {
        "devices": (),
        "ps": (),
        "get": ("w",),
        "partition list": (),
        "replay": replay,
        "run --dry-run": ("true",),
    }.items():
        printed = cli(*title.split(), "--format", "json", *words).stdout
        yield from keys(f"json {title} ", json.loads(printed))
    yield from keys("json inspect ", json.loads(cli("inspect", "w").stdout))
    yield from keys("json topology ", cli.json("--simulate", "dgx-h100", "topology"))


def test_nothing_that_the_manual_shows_is_gone(cli):
    now = {
        *of_python(),
        *of_command_line(),
        *of_json(cli),
        *of_struct("setting", Settings),
        *of_struct("cluster", Config),
        *keys("chart ", yaml.safe_load((ROOT / "deploy/chart/values.yaml").read_text())),
    }
    pinned = set(PINNED.read_text().splitlines())
    assert sorted(pinned - now) == [], "these are gone from the code, or from the manual"
    if _PINS_ADDITIONS:
        PINNED.write_text("".join(f"{line}\n" for line in sorted(now)))
    else:
        assert sorted(now - pinned) == [], "pin these additions, as this file's docstring says"

"""The verbs for devices and workloads, as classes that a caller adds to its own parser."""

from argparse import ArgumentParser, Namespace
from typing import Any, ClassVar

from gpuyard.compat.gpustack.cmds import devices, workloads
from gpuyard.compat.gpustack.errors import translating_errors


class _Verb:
    verb: ClassVar[str]

    def __init__(self, args: Namespace) -> None:
        self._args = args

    @classmethod
    def register(cls, parser: Any) -> None:
        """Add the verb to `parser`, which is what `ArgumentParser.add_subparsers` gave."""

        def add_only_own(name: str, **options: Any) -> ArgumentParser:
            added = parser.add_parser(name, **options) if name == cls.verb else ArgumentParser()
            added.set_defaults(func=cls)
            return added

        devices.register(add_only_own)
        workloads.register(add_only_own)

    def run(self) -> None:
        with translating_errors():
            if status := self._args.run(self._args):
                raise SystemExit(status)


class DetectDevicesSubCommand(_Verb):
    verb = "detect"


class GetDevicesTopologySubCommand(_Verb):
    verb = "topology"


class CreateWorkloadSubCommand(_Verb):
    verb = "create"


class DeleteWorkloadSubCommand(_Verb):
    verb = "delete"


class DeleteWorkloadsSubCommand(_Verb):
    verb = "delete-all"


class GetWorkloadSubCommand(_Verb):
    verb = "get"


class ListWorkloadsSubCommand(_Verb):
    verb = "list"


class LogsWorkloadSubCommand(_Verb):
    verb = "logs"


class ExecWorkloadSubCommand(_Verb):
    verb = "exec"


class InspectWorkloadSubCommand(_Verb):
    verb = "inspect"


class LogsSelfSubCommand(_Verb):
    verb = "logs-self"


class ExecSelfSubCommand(_Verb):
    verb = "exec-self"


class InspectSelfSubCommand(_Verb):
    verb = "inspect-self"

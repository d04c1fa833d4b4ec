"""The verbs for workloads, and for the program's own container."""

import os
import sys
from argparse import REMAINDER, ArgumentParser, Namespace
from collections.abc import Callable

from gpuyard.compat.gpustack import deployer, detector, envs, settings
from gpuyard.compat.gpustack.cmds.printing import add_format, as_json, as_table, seconds, show
from gpuyard.compat.gpustack.deployer.deployers import usable_deployer
from gpuyard.executors.commands import Command
from gpuyard.inputs.text import read_file
from gpuyard.model.errors import InvalidInput, NotFound
from gpuyard.model.units import GIB
from gpuyard.yard.job import Job, execute


def labels(text: str) -> dict[str, str]:
    return dict(term.split("=", 1) for term in text.split(","))


def register(add_verb: Callable[..., ArgumentParser]) -> None:
    def verb(name: str, run: Callable[[Namespace], int | None], text: str) -> ArgumentParser:
        parser = add_verb(name, help=text)
        parser.set_defaults(run=run, name=None)
        if not name.endswith("-self"):
            parser.add_argument("--namespace")
            if name in ("list", "delete-all"):
                parser.add_argument("--labels", type=labels, metavar="KEY=VALUE,...")
            else:
                parser.add_argument("name")
        if name.startswith("delete"):
            parser.add_argument("--grace-period-seconds", type=seconds, metavar="SECONDS")
        return parser

    _add_create_options(verb("create", _create, "Start a workload, and follow its log"))
    verb("delete", _delete, "Stop and remove a workload")
    verb("delete-all", _delete_all, "Stop and remove the namespace's workloads")
    add_format(verb("get", lambda args: _show(args, _one), "Show a workload's status"))
    add_format(verb("list", lambda args: _show(args, _all), "List the workloads"))
    for suffix, whose in ("", "a workload"), ("-self", "this program's container"):
        parser = verb(f"logs{suffix}", _logs, f"Print the log of {whose}")
        parser.add_argument("--tail", type=int, default=-1, metavar="LINES")
        parser.add_argument("--follow", "-f", action="store_true")
        parser = verb(f"exec{suffix}", _exec, f"Run a command in {whose}")
        parser.add_argument("--interactive", "-i", action="store_true")
        parser.add_argument("command", nargs=REMAINDER)
        verb(f"inspect{suffix}", _inspect, f"Print what the engine knows of {whose}")


def _add_create_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--manufacturer", "--manu", choices=list(map(str, detector.available_manufacturers())))
    add("--backend", choices=detector.available_backends())
    add("--device", metavar="0,1|all")
    add("--command-script-file", metavar="FILE")
    add("--port", type=int)
    add("--host-network", "--network-host", action="store_true")
    add("--privileged", action="store_true")
    add("--check", action="store_true", help="Restart it when its port stops answering")
    add("--env", "-e", action="append", default=[], metavar="NAME[=VALUE]", help="Repeats")
    add("--detach", "-d", action="store_true", help="Return once it is started")
    add("image")
    add("volume", help="A folder of the host, mounted at the same path")
    add("extra_args", nargs=REMAINDER)


def _words(rest: list[str]) -> list[str]:
    return rest[1:] if rest[:1] == ["--"] else rest


def _container(args: Namespace) -> deployer.Container:
    vendor = args.manufacturer or (args.backend and detector.backend_to_manufacturer(args.backend))
    if args.backend and args.backend != detector.manufacturer_to_backend(vendor):
        raise InvalidInput(f"--backend {args.backend} is not {vendor}'s", "Keep one of the two.")
    if args.check and not args.port:
        raise InvalidInput("--check needs --port")
    key = settings.resource_keys()[vendor] if vendor else envs.read("DEPLOY_AUTOMAP_RESOURCE_KEY")
    script = args.command_script_file and read_file(args.command_script_file).strip()
    check = deployer.ContainerCheck(60, 10, 5, 6, tcp=deployer.ContainerCheckTCP(args.port))
    assigned = (each.partition("=") for each in args.env)
    return deployer.Container(
        name=args.name,
        image=args.image,
        restart_policy=deployer.ContainerRestartPolicyEnum("Always" if args.check else "Never"),
        execution=deployer.ContainerExecution(
            command_script=script, args=_words(args.extra_args), privileged=args.privileged
        ),
        envs=[
            deployer.ContainerEnv(name, value if is_given else os.environ[name])
            for name, is_given, value in assigned
            if is_given or name in os.environ
        ],
        resources=deployer.ContainerResources({key: args.device}),
        mounts=[deployer.ContainerMount(os.path.abspath(args.volume))],
        ports=[deployer.ContainerPort(args.port)] if args.port else None,
        checks=[check] if args.check else None,
    )


def _create(args: Namespace) -> int:
    plan = deployer.WorkloadPlan(
        name=args.name,
        namespace=args.namespace,
        host_network=args.host_network,
        shm_size=10 * GIB,
        containers=[_container(args)],
    )
    deployer.create_workload(plan)
    print(f"Created workload '{args.name}'.", flush=True)
    if args.detach:
        return 0
    _logs(Namespace(**vars(args), tail=-1, follow=True))
    if (exit_code := (job := _job(args)).wait()) is None:
        raise NotFound(f"{args.name} has no exit status: {job.status().message}")
    return exit_code


def _not_found(args: Namespace) -> NotFound:
    return NotFound(f"Workload '{args.name}' not found.")


def _delete(args: Namespace) -> None:
    found = deployer.delete_workload(args.name, args.namespace, args.grace_period_seconds)
    print(f"Deleted workload '{args.name}'." if found else _not_found(args))


def _delete_all(args: Namespace) -> None:
    from concurrent.futures import ThreadPoolExecutor

    def delete(status: deployer.WorkloadStatus) -> str:
        deployer.delete_workload(status.name, status.namespace, args.grace_period_seconds)
        return f"Deleted workload '{status.name}'."

    with ThreadPoolExecutor(32) as pool:  # They share their grace periods.
        print("\n".join(pool.map(delete, _all(args))) or "No workloads found.")


def _one(args: Namespace) -> list[deployer.WorkloadStatus]:
    if status := deployer.get_workload(args.name, args.namespace):
        return [status]
    raise _not_found(args)


def _all(args: Namespace) -> list[deployer.WorkloadStatus]:
    return deployer.list_workloads(args.namespace, args.labels)


def _show(args: Namespace, find: Callable[[Namespace], list[deployer.WorkloadStatus]]) -> None:
    def render() -> str:
        found = find(args)
        if args.format == "json":
            return as_json(found)
        rows = ((each.name, each.state, each.created_at) for each in found)
        return as_table(("Name", "State", "Created At"), rows) if found else "No workloads found."

    show(args, render)


def _job(args: Namespace) -> Job:
    chosen = usable_deployer()
    return chosen.own_job() if args.name is None else chosen.job(args.name, args.namespace)


def _logs(args: Namespace) -> None:
    for chunk in _job(args).logs(follow=args.follow, tail=None if args.tail < 0 else args.tail):
        sys.stdout.buffer.write(chunk)
        sys.stdout.buffer.flush()


def _exec(args: Namespace) -> int:
    command = Command(
        words=tuple(_words(args.command)) or ("/bin/sh",),
        on_terminal=True,
        stdin=args.interactive,
        tty=args.interactive and sys.stdin.isatty(),
    )
    return execute(_job(args), command).returncode


def _inspect(args: Namespace) -> None:
    print(usable_deployer().describe(_job(args)))

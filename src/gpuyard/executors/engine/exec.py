"""Running a command in a workload's container."""

from contextlib import closing

from gpuyard.clients.engine.api import Api
from gpuyard.executors import terminal
from gpuyard.executors.commands import Command, Completed
from gpuyard.executors.engine import streams
from gpuyard.executors.engine.group import EngineContainer, load_group
from gpuyard.executors.interface import JobView
from gpuyard.model.errors import GpuyardError
from gpuyard.model.statuses import Observation


def in_job(job: JobView, command: Command) -> Completed:
    seen, name = job.observe() or Observation("stopped"), job.folder.name
    group = None if seen.ended or seen.state == "queued" else load_group(job.folder)
    if group is None:
        raise GpuyardError(f"{name} is {seen.state}, not running")
    member = group.named(command.container)
    if (state := seen.container(member.name).state) != "running":
        raise GpuyardError(f"container {member.name} of {name} is {state}, not running")
    return in_container(group.api, member, command)


def in_container(api: Api, member: EngineContainer, command: Command) -> Completed:
    execution = streams.Execution(
        api,
        member,
        command.words,
        stdin=command.stdin or command.input is not None,
        tty_size=terminal.size() if command.tty else None,
        env=command.env,
        working_dir=command.working_dir,
        user=command.user,
    )
    output = [b"", b""]
    with closing(execution.stream) as stream:
        if command.on_terminal:
            streams.relay(
                api,
                execution.path,
                stream,
                execution.output(),
                stdin=command.stdin,
                has_tty=command.tty,
            )
        else:
            output = command.exchange(execution.output(), stream.feed)
    return Completed(command.words, execution.exit_code(), *output)

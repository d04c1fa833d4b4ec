"""A workload as its owner describes it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from msgspec import NODEFAULT, Struct
from msgspec.structs import force_setattr, replace

from gpuyard.model import checks
from gpuyard.model.containers import Container, normalize_accounts, parse_restart
from gpuyard.model.errors import InvalidField, quote
from gpuyard.model.names import LABEL_KEY, OWN_LABEL_PREFIX
from gpuyard.model.parts import File
from gpuyard.model.requests import Role
from gpuyard.model.units import parse_bytes, parse_duration

if TYPE_CHECKING:
    from gpuyard.model.arrays import TaskIds

WORKLOAD_FILE_VERSION = 1
NO_TIME_LIMIT = "none"
MOST_RETRIES = 10_000
# The fields that say when and how often a workload runs. A backend applies them, for any executor.
QUEUE_FIELDS = (
    *("priority", "time_limit", "preemptible", "warn_signal", "after", "after_any", "retries"),
    *("array", "each", "tasks", "max_parallel", "max_failures", "on_end", "output"),
)
PRIORITY_LIMIT = 1_000_000
KUBERNETES = "kubernetes"


class Workload(Struct, frozen=True, kw_only=True):
    """What `apply` reads from a file and `run` builds from its flags."""

    version: int = WORKLOAD_FILE_VERSION
    name: str | None = None
    namespace: str | None = None
    containers: Sequence[Container]
    init_containers: Sequence[Container] = ()
    labels: Mapping[str, str] = {}
    annotations: Mapping[str, str] = {}
    priority: int = 0
    grace_seconds: float | None = None
    time_limit: str | None = None
    restart: str = "no"
    shm_size: str | None = None
    host_network: bool = False
    host_ipc: bool = False
    share_pid: bool = False
    sysctls: Mapping[str, str] = {}
    user: str | None = None
    group: str | None = None
    extra_groups: Sequence[str] = ()
    network: str | None = None
    runtime: str | None = None
    preemptible: bool = False
    warn_signal: str | None = None
    # Names, or labels as KEY=VALUE.
    after: Sequence[str] = ()
    after_any: Sequence[str] = ()
    retries: int = 0
    # An array is a range of ids, or a file with a task on each line, or those texts themselves.
    array: str | None = None
    each: str | None = None
    tasks: Sequence[str] = ()
    max_parallel: int | None = None
    max_failures: int | None = None
    on_end: str | None = None
    output: str | None = None

    def __post_init__(self) -> None:
        checks.check_integer(self.version, "version", 1, WORKLOAD_FILE_VERSION)
        for field in ("name", "namespace", "network", "runtime"):
            if (name := getattr(self, field)) is not None:
                checks.check_name(name, field)
        checks.check_integer(self.priority, "priority", -PRIORITY_LIMIT, PRIORITY_LIMIT)
        parse_restart(self.restart)
        if self.grace_seconds is not None:
            checks.check_seconds(self.grace_seconds, "grace_seconds")
        if self.time_limit is not None:
            parse_time_limit(self.time_limit)
        if self.shm_size is not None:
            parse_bytes(checks.as_text(self.shm_size, "shm_size"), "shm_size")
        for field in ("host_network", "host_ipc", "share_pid", "preemptible"):
            checks.check_flag(getattr(self, field), field)
        if self.network == "host" or (self.network and self.host_network):
            raise InvalidField("network", "the host's is host_network", "Give only that.")
        for field in ("labels", "annotations", "sysctls"):
            mapping = checks.as_mapping(getattr(self, field), field, LABEL_KEY, numbers=True)
            force_setattr(self, field, mapping)
        for key in self.labels:
            if key.startswith(OWN_LABEL_PREFIX):
                raise InvalidField(f"labels.{key}", "is gpuyard's own", "Choose another key.")
        normalize_accounts(self)
        self._check_containers()
        self._check_life_cycle()
        self._check_array()

    def _check_life_cycle(self) -> None:
        for field in ("warn_signal", "array", "each", "on_end", "output"):
            if (value := getattr(self, field)) is not None:
                is_numeric = field in ("warn_signal", "array")
                force_setattr(self, field, checks.as_text(value, field, numbers=is_numeric))
        if self.warn_signal is not None:
            from gpuyard.model.signals import parse_warn_signal

            parse_warn_signal(self.warn_signal)
        for field in ("after", "after_any"):
            force_setattr(self, field, checks.as_words(getattr(self, field), field))
        checks.check_integer(self.retries, "retries", 0, MOST_RETRIES)
        if self.retries and (self.main.restart or self.restart) != "no":
            raise InvalidField("retries", "is given beside a restart policy", "Keep one of them.")

    def _check_array(self) -> None:
        force_setattr(self, "tasks", checks.as_tuple(self.tasks, "tasks"))
        given = [x for x in ("array", "each", "tasks") if getattr(self, x) not in (None, ())]
        for field in ("max_parallel", "max_failures"):
            if (most := getattr(self, field)) is not None:
                checks.check_integer(most, field, 1, 1_000_000)
                if not given:
                    raise InvalidField(field, "is for an array", "Add --array or --each.")
        if not given:
            return
        from gpuyard.model import arrays

        if len(given) > 1:
            raise InvalidField(given[1], f"is given beside {given[0]}", "Keep one of them.")
        if parse_restart(self.main.restart or self.restart)[0] == "always":
            raise InvalidField("restart", "an array's tasks would never end", "Use --retries.")
        arrays.check_texts(self.tasks, "tasks")
        at_once = None if self.array is None else arrays.parse_array(self.array).max_parallel
        if at_once and self.max_parallel not in (None, at_once):
            raise InvalidField("max_parallel", "differs from the array's %", "Keep one of them.")

    def needs_detaching(self) -> str:
        """Name a field by which it waits unseen or runs more than once, or return nothing."""
        fields = ("array", "each", "tasks", "preemptible", "retries", "after", "after_any")
        return next((field for field in fields if getattr(self, field)), "")

    def task_ids(self) -> "TaskIds | None":
        """Return its tasks' ids and how many may run at once. `each` must have been read."""
        if self.array is None and not self.tasks:
            return None
        from gpuyard.model.arrays import TaskIds, parse_array

        ids = parse_array(self.array or f"0-{len(self.tasks) - 1}")
        return TaskIds(ids.ranges, self.max_parallel or ids.max_parallel)

    def _check_containers(self) -> None:
        for field in ("containers", "init_containers"):
            force_setattr(self, field, checks.as_tuple(getattr(self, field), field))
            for member in getattr(self, field):
                checks.check_kind(member, field, Container)
        if all(container.sidecar for container in self.containers):
            problem = "holds only sidecars" if self.containers else "is empty"
            raise InvalidField("containers", problem, "Add one, with a command.")
        names = set()
        for field, container, role in self.members():
            if container.name in names:
                problem = f"two containers are named {quote(container.name)}"
                raise InvalidField(f"{field}.name", problem, "Give each its own name.")
            names.add(container.name)
            for check in ("readiness", "liveness"):
                if role == "init" and getattr(container, check):
                    problem = "an init container is awaited, not checked"
                    raise InvalidField(f"{field}.{check}", problem, "Add sidecar: true.")

    def members(self) -> Iterator[tuple[str, Container, Role]]:
        """Yield each container in the order of starting, with its place in a file and its role."""
        for at, container in enumerate(self.init_containers):
            lasts = container.sidecar or parse_restart(container.restart or "no")[0] == "always"
            yield f"init_containers[{at}]", container, "sidecar" if lasts else "init"
        for at, container in enumerate(self.containers):
            yield f"containers[{at}]", container, "sidecar" if container.sidecar else "main"

    @property
    def main(self) -> Container:
        """The container that logs, exec and the exit status refer to."""
        return next(container for container in self.containers if not container.sidecar)

    @property
    def time_limit_seconds(self) -> float | None:
        return parse_time_limit(self.time_limit) if self.time_limit else None

    def field_of(self, container_name: str) -> str:
        places = (field for field, each, _ in self.members() if each.name == container_name)
        return next(places, "containers[0]")

    def with_images(self, by_container: Mapping[str, str]) -> "Workload":
        def changed(containers: Sequence[Container]) -> list[Container]:
            return [replace(x, image=by_container.get(x.name, x.image)) for x in containers]

        return replace(
            self, containers=changed(self.containers), init_containers=changed(self.init_containers)
        )

    def described(self) -> object:
        """Return it as plain data without defaults, secrets, or the content of files."""
        from gpuyard.model.secrets import masked

        return masked(_plain(self))

    @property
    def has_image(self) -> bool:
        return any(container.image for _, container, _ in self.members())

    def digest(self, place: str) -> str:
        """Return a hash that is equal for workloads that mean the same, also in later releases."""
        from hashlib import sha256

        return sha256(ascii([_non_defaults(self), place]).encode()).hexdigest()


def parse_time_limit(text: object) -> float | None:
    """Return the seconds, or None for `none`."""
    word = checks.as_text(text, "time_limit", numbers=True)
    return None if word.strip().lower() == NO_TIME_LIMIT else parse_duration(word, "time_limit")


def changed_fields(value: Struct) -> dict[str, object]:
    """Return the fields that differ from their defaults."""
    kind = type(value)
    names, defaults = kind.__struct_fields__, kind.__struct_defaults__
    padded = (*[NODEFAULT] * (len(names) - len(defaults)), *defaults)
    return {
        name: getattr(value, name)
        for name, default in zip(names, padded, strict=True)
        if getattr(value, name) not in (default, {})
    }


def _plain(value: object) -> object:
    if isinstance(value, File):
        value = changed_fields(value) | {"content": f"({len(value.content)} characters)"}
    elif isinstance(value, Struct):
        value = changed_fields(value)
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return list(map(_plain, value)) if isinstance(value, tuple | list) else value


def _non_defaults(value: object) -> object:
    if isinstance(value, Struct):
        value = changed_fields(value)
    if isinstance(value, Mapping):
        return [[key, _non_defaults(value[key])] for key in sorted(value)]
    return list(map(_non_defaults, value)) if isinstance(value, tuple | list) else value

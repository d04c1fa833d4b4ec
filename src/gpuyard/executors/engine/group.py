"""What a workload is made of in an engine: all that is needed to watch it and to remove it."""

import msgspec
from msgspec import Struct, field

from gpuyard.clients.engine.api import Api
from gpuyard.executors.folder import LEFTOVERS, JobFolder
from gpuyard.model.errors import StateError
from gpuyard.model.names import OWN_LABEL_PREFIX
from gpuyard.model.parts import OWN_FOLDER, Check
from gpuyard.model.requests import Role
from gpuyard.system.failures import state_errors

GROUP_VERSION = 1
ID_LABEL = f"{OWN_LABEL_PREFIX}id"
# On a container that may be about to restart even while it shows as exited.
LASTING_LABEL = f"{OWN_LABEL_PREFIX}restarts"
HELPER_PATH = f"{OWN_FOLDER}/helper"
# Not a name that a user's container can have.
PAUSE = "_anchor"


class EngineContainer(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One container. `id` is empty until it has been created."""

    name: str
    role: Role
    image: str
    engine_name: str
    id: str = ""
    # Those after it wait until it has succeeded or, as a sidecar, is ready.
    awaited: bool = False
    restart: str = "no"
    most_restarts: int = 0
    readiness: Check | None = None
    liveness: Check | None = None
    tty: bool = False

    @property
    def path(self) -> str:
        return f"/containers/{self.id}"


class ContainerGroup(Struct, frozen=True, kw_only=True):
    version: int = GROUP_VERSION
    id: str
    engine: str
    address: str
    members: tuple[EngineContainer, ...]
    # With several containers, an idle one owns the namespaces and ports, so that any of the
    # others can end and restart.
    pause: EngineContainer | None = field(default=None, name="anchor")
    # Engine volumes that did not exist before, which a failed start takes with it.
    new_volumes: tuple[str, ...] = ()

    @property
    def api(self) -> Api:
        return Api(self.address)

    @property
    def everyone(self) -> tuple[EngineContainer, ...]:
        return (self.pause, *self.members) if self.pause else self.members

    @property
    def main(self) -> EngineContainer:
        return next(member for member in self.members if member.role == "main")

    def named(self, name: str | None) -> EngineContainer:
        """Return the container of that name, or else the first main one."""
        return next((each for each in self.members if each.name == name), self.main)


def load_group(folder: JobFolder) -> ContainerGroup | None:
    with state_errors(folder.shown_path):
        try:
            with open(f"{folder.path}/{LEFTOVERS}", "rb") as file:
                group = msgspec.json.decode(file.read(), type=ContainerGroup)
        except FileNotFoundError:
            return None
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise folder.damaged(LEFTOVERS, error) from None
    if group.version > GROUP_VERSION:
        raise StateError(f"{folder.name} was started by a newer gpuyard", "Upgrade gpuyard.")
    return group


def suffix(workload_id: str) -> str:
    """Return the end of each container's and volume's name, which keeps it from colliding."""
    return f"-{workload_id[:10]}"

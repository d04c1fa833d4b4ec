"""What work on one host needs: its settings, its ledger, the user's folder and its hardware."""

import os
from functools import cached_property
from typing import TYPE_CHECKING

from msgspec.structs import replace

from gpuyard import executors
from gpuyard.hardware.detection import read_host
from gpuyard.hardware.vendors import vendors_of
from gpuyard.inputs.rules import NO_RULES, Rules, read_rules
from gpuyard.inputs.settings import SHARED_FOLDER, Settings
from gpuyard.ledger.cordons import Cordons
from gpuyard.ledger.folder import StateFolder
from gpuyard.ledger.ledger import Ledger
from gpuyard.ledger.partition_records import PartitionRecords
from gpuyard.model.devices import Inventory
from gpuyard.model.errors import StateError
from gpuyard.model.names import DEFAULT_NAMESPACE, qualify
from gpuyard.node.user_folder import UserFolder
from gpuyard.system import session

if TYPE_CHECKING:
    from gpuyard.executors.interface import Executor

# The uid of a context that owns nothing, and so sees only what every member may.
ANY_MEMBER = -(1 << 32)


class NodeContext:
    def __init__(self, settings: Settings, *, may_fork: bool = False) -> None:
        if settings.simulate:
            from gpuyard.hardware.snapshots import resolve_simulated

            settings = replace(settings, simulate=resolve_simulated(settings.simulate))
        self.vendors = vendors_of(settings.vendors)
        self.folder = StateFolder(settings)
        self.settings = replace(settings, home=self.folder.root)
        # Only our own processes: a caller's may have threads, or gigabytes to keep alive.
        self.may_fork = may_fork
        self.namespace = settings.namespace or DEFAULT_NAMESPACE
        # Engines' addresses that count before those in the environment.
        self.engine_variables: dict[str, str] = {}
        self.uid = os.geteuid()
        self.cordons = Cordons(self.folder)
        self._latest: Inventory | None = None
        self._rules: Rules | None = None

    @cached_property
    def ledger(self) -> Ledger:
        return Ledger(self.folder)

    @cached_property
    def user_folder(self) -> UserFolder:
        return UserFolder(self.folder)

    @cached_property
    def session_key(self) -> str:
        return session.key(self.settings.sysroot, self.settings.vendors, self.settings.mirror)

    def helper_lifeline(self, role: str) -> str:
        """Name the lifeline of this user's keeper or supervisor, in this session."""
        return f"{role}-{self.uid}-{self.session_key}"

    def executor(self, name: str) -> "Executor":
        return executors.load(name, self.settings, self.engine_variables)

    @cached_property
    def partition_records(self) -> PartitionRecords:
        return PartitionRecords(self.settings)

    def rules(self) -> Rules:
        """Read the rules. The server's come first, and a broken edit leaves the last good ones."""
        try:
            of_server = None if self.settings.simulate else read_rules(SHARED_FOLDER)
            self._rules = of_server or read_rules(self.folder.root) or NO_RULES
        except StateError:
            if self._rules is None:
                raise
        return self._rules

    def key_of(self, name: str) -> str:
        """Qualify a name as a user gives it, which is in their namespace unless it names one."""
        return qualify(name, self.namespace)

    def inventory(self) -> Inventory:
        return self.cordons.shown_on(self.partition_records.shown_on(self._read_host))

    def _read_host(self) -> Inventory:
        """Take fresh readings. Links are slow to read, and are kept while the cards stay."""
        if self._latest and not self.settings.simulate:
            inventory = read_host(self.settings, links=False, slow_readings=False)
            if _cards(inventory) == _cards(self._latest):
                return replace(inventory, topology=self._latest.topology)
        self._latest = read_host(self.settings, slow_readings=False)
        return self._latest


def _cards(inventory: Inventory) -> list[tuple[str, str, str | None]]:
    return [(card.id, card.health, card.partition_mode) for card in inventory.devices]

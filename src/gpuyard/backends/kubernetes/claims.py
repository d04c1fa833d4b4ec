"""The few fields of Dynamic Resource Allocation's objects that gpuyard reads."""

from msgspec import field

from gpuyard.clients.kube.objects import Object, Quantities, Wire, quantity

MEMORY, COMPUTE = "memory", "compute"


class Result(Wire, kw_only=True):
    request: str
    driver: str
    pool: str
    device: str
    admin_access: bool = False
    consumed_capacity: Quantities = {}

    def consumed(self, name: str) -> int | None:
        return int(quantity(self.consumed_capacity.get(name, 0)) or 0) or None


class _Capacity(Wire, kw_only=True):
    requests: Quantities = {}


class _Request(Wire, kw_only=True):
    name: str = ""
    capacity: _Capacity = field(default_factory=_Capacity)
    exactly: "_Request | None" = None
    first_available: list["_Request"] = []


class _Devices(Wire, kw_only=True):
    requests: list[_Request] = []
    results: list[Result] = []


class _WithDevices(Wire, kw_only=True):
    devices: _Devices = field(default_factory=_Devices)


class _Consumer(Wire, kw_only=True):
    uid: str


class _ClaimStatus(Wire, kw_only=True):
    allocation: _WithDevices = field(default_factory=_WithDevices)
    reserved_for: list[_Consumer] = []


class Claim(Object, kw_only=True):
    spec: _WithDevices = field(default_factory=_WithDevices)
    status: _ClaimStatus = field(default_factory=_ClaimStatus)

    @property
    def results(self) -> list[Result]:
        return self.status.allocation.devices.results

    @property
    def pod_uids(self) -> tuple[str, ...]:
        return tuple(each.uid for each in self.status.reserved_for)

    def is_share(self, result: Result) -> bool:
        """Return whether the result is a share.

        One that names no capacity takes the device whole.
        """
        name, _, alternative = result.request.partition("/")
        for request in (each for each in self.spec.devices.requests if each.name == name):
            options = [each for each in request.first_available if each.name == alternative]
            chosen = options[0] if options else request.exactly or request
            return bool(chosen.capacity.requests and result.consumed(MEMORY))
        return False


class _Value(Wire, kw_only=True):
    string: str = ""
    value: str = "0"


class SliceDevice(Wire, kw_only=True):
    attributes: dict[str, _Value] = {}
    capacity: dict[str, _Value] = {}
    allow_multiple_allocations: bool = False

    def text(self, name: str) -> str:
        return self.attributes.get(name, _Value()).string

    @property
    def memory_bytes(self) -> int:
        return int(quantity(self.capacity.get(MEMORY, _Value()).value) or 0)


class _SliceSpec(Wire, kw_only=True):
    driver: str = ""
    node_name: str = ""
    devices: list[SliceDevice] = []


class Slice(Object, kw_only=True):
    spec: _SliceSpec = field(default_factory=_SliceSpec)

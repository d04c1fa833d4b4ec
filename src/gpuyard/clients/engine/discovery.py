"""Finding an engine on this host, and what it can do."""

import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress

import msgspec
from msgspec import Struct

from gpuyard.clients.engine.api import PING_SECONDS, Api, Unreachable
from gpuyard.clients.engine.dialects import DIALECTS, Dialect
from gpuyard.model.errors import EngineError, InvalidInput, quote

_LOCAL_ADDRESS = r"unix://.+|tcp://(localhost|127(\.\d{1,3}){3}|\[::1\]):\d{1,4}\d?"
_ELSEWHERE_REMEDY = "Run gpuyard on that machine, or name an engine on this one."
_FACTS_SECONDS = 60


class Engine(Struct, frozen=True, kw_only=True):
    name: str
    address: str
    version: str = ""
    rootless: bool = False
    runtimes: tuple[str, ...] = ()
    cdi_folders: tuple[str, ...] = ()
    log_driver: str = ""
    cpus: int = 0
    # Fields of a container that its cgroups cannot enforce, and that it would drop.
    unenforced: tuple[str, ...] = ()

    @property
    def dialect(self) -> Dialect:
        return DIALECTS[self.name]


def docker_folder(env: Mapping[str, str]) -> str:
    return env.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker")


def _read_json(path: str) -> dict[str, object]:
    with suppress(OSError, msgspec.DecodeError, UnicodeDecodeError), open(path, "rb") as file:
        return msgspec.json.decode(file.read(), type=dict)
    return {}


def _context_address(env: Mapping[str, str]) -> str | None:
    folder = docker_folder(env)
    name = env.get("DOCKER_CONTEXT") or _read_json(f"{folder}/config.json").get("currentContext")
    if not name or name == "default":
        return None
    from hashlib import sha256

    key = sha256(os.fsencode(str(name))).hexdigest()
    match _read_json(f"{folder}/contexts/meta/{key}/meta.json"):
        case {"Endpoints": {"docker": {"Host": str(address)}}}:
            return address
    raise InvalidInput(f"there is no Docker context {quote(name)}", "See `docker context ls`.")


def _dialects(wanted: str) -> list[Dialect]:
    return list(DIALECTS.values()) if wanted == "auto" else [DIALECTS[wanted]]


def usual_addresses(wanted: str, env: Mapping[str, str]) -> list[str]:
    runtime = env.get("XDG_RUNTIME_DIR") or f"/run/user/{os.geteuid()}"
    return [f"unix://{s.format(runtime=runtime)}" for x in _dialects(wanted) for s in x.sockets]


def candidates(wanted: str, env: Mapping[str, str]) -> list[str]:
    """Return the addresses that the user names or, only if there are none, the usual sockets."""
    named = [env.get(dialect.address_variable) for dialect in _dialects(wanted)]
    if wanted != "podman" and not named[0]:
        named[0] = _context_address(env)
    return [address for address in named if address] or usual_addresses(wanted, env)


def find_engine(wanted: str, env: Mapping[str, str]) -> Engine:
    """Return the first engine that answers. All of them together get one ping's time."""
    addresses = candidates(wanted, env)
    present = [a for a in addresses if not a.startswith("unix://") or os.path.exists(a[7:])]
    failures: dict[str, Unreachable] = {}
    for address in addresses:
        if not re.fullmatch(_LOCAL_ADDRESS, address):
            raise EngineError(
                f"the engine at {quote(address)} is not a socket of this host, "
                "and one on another machine cannot use this host's ledger",
                _ELSEWHERE_REMEDY,
            )
        try:
            return _describe(address, Api(address).ping(PING_SECONDS / max(len(present), 1)))
        except Unreachable as error:
            failures[address] = error
    if len(failures) == 1:
        raise failures[addresses[0]]
    tried = "; ".join(f"{address} {error.problem}" for address, error in failures.items())
    raise EngineError(
        f"no container engine answers: {tried}", failures[(present or addresses)[0]].remedy
    )


# Asking makes an engine run its runtimes' programs, which is slow beside a container's start.
_known: dict[tuple[str, str], tuple[float, Engine]] = {}


def _describe(address: str, ping: Mapping[str, str]) -> Engine:
    key = address, ping.get("server", "")
    if key in _known and time.monotonic() - _known[key][0] < _FACTS_SECONDS:
        return _known[key][1]
    info = Api(address).call("GET", "/info") or {}
    if (kernel := info.get("KernelVersion")) != os.uname().release:
        raise EngineError(
            f"the engine at {address} runs on another machine (its kernel is {kernel}), "
            "and so cannot use this host's ledger",
            _ELSEWHERE_REMEDY,
        )
    name = "podman" if "libpod-api-version" in ping else "docker"
    version = info.get("ServerVersion", "")
    has_cdi = tuple(map(int, re.findall(r"\d+", version)[:2])) >= DIALECTS[name].cdi_since
    enforced_by = {"memory": "MemoryLimit", "cpus": "CpuCfsQuota", "gpus.pin_cpus": "CPUSet"}
    enforced_by["gpus.bind_memory"] = "CPUSet"
    engine = Engine(
        name=name,
        address=address,
        version=version,
        rootless="name=rootless" in (info.get("SecurityOptions") or ()),
        runtimes=tuple(info.get("Runtimes") or ()),
        cdi_folders=tuple(info.get("CDISpecDirs") or DIALECTS[name].cdi_folders) if has_cdi else (),
        log_driver=info.get("LoggingDriver") or "",
        cpus=info.get("NCPU") or 0,
        unenforced=tuple(field for field, key in enforced_by.items() if info.get(key) is False),
    )
    _known[key] = time.monotonic(), engine
    return engine

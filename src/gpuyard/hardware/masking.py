"""The masking of what identifies a host or its users. Work is placed on the result as before."""

import ipaddress
import os
import pwd
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

from gpuyard.model.devices import Inventory

# These say where a device is, and nothing of which one it is.
_PLAIN_ID = r"\w+-(unreadable-\d+|[\da-f]{4,8}:[\da-f]{2}:[\da-f]{2}\.\d(-p?\d+)*)"
# The vendor's prefix, the unique part, and an AMD partition's suffix.
_ID_PARTS = r"(?s)((?:GPU|MIG|NPU|MLU)-)?(.*?)(-p\d+)?"
# Requests select by these or the format fixes them, so a user named "nvidia" must not change them.
_FACTS = (
    *("vendor", "state", "health", "kind", "pcie", "fabric", "name", "profile", "partition_mode"),
    *("pci_address", "cpus", "render_node", "device_nodes", "driver_version", "runtime_version"),
    *("architecture", "variant", "memory_kind", "compute_capability", "library_version"),
    "compute_mode",
)
_ID_FIELDS = ("id", "selector", "a", "b")
_SYSTEM_FOLDERS = ("/dev/", "/sys/", "/proc/", "/usr/", "/lib/", "/lib64/")
# A traceback needs the part of a path that lies within an installed package, or within ours.
_IN_PACKAGE = r"(.*)/((?:(?:site|dist)-packages|gpuyard(?:_jobs)?)/[\w/.-]+\.(?:py|so[\d.]*))"
# What a driver's own text may hold. Of those that start at one place, the first is taken.
_IN_TEXT = {
    "path": r"(?<![\w.])/[^\s:;,'\"()]+",
    "quoted": r"(?<=id, )(?:'.*'|\".*\")",
    "serial": r"(?:(?<=serial )|(?<=serial: )|(?<=serial number )|(?<=s/n ))[\w-]*\d[\w-]*",
    "pid": r"(?<=pid )\d+",
    "mac": r"\b[\da-f]{2}(?::[\da-f]{2}){5,}\b",
    "address": r"(?<![\w.])\d{1,3}(?:\.\d{1,3}){3}\b|(?<![\w:])(?:[\da-f]*:){2,}[\da-f]+\b",
    "digits": r"[\da-f]{8}(?:-[\da-f]{4,})+|[\da-f]{13,}",
}
# Above any that a kernel gives, so that none means a process of the host that simulates.
_FIRST_PID, _FIRST_UID = 5_000_000, 60_000
_NETWORKS = {4: ipaddress.ip_address("198.18.0.0"), 6: ipaddress.ip_address("2001:db8::")}


def masked(inventory: Inventory) -> Inventory:
    return Masks(inventory).inventory(inventory)


def _id_parts(text: str) -> tuple[str, str, str]:
    if (text.isdecimal() and len(text) < 5) or re.fullmatch(_PLAIN_ID, text):
        return text, "", ""
    prefix, unique, suffix = re.findall(rf"{_ID_PARTS}\Z", text)[0]
    return prefix, unique, suffix


def _user_names(uids: set[int]) -> Iterator[str]:
    yield from (each.pw_name for each in pwd.getpwall() if 1000 <= each.pw_uid < 65534)
    for uid in (uids | {os.geteuid()}) - {0}:
        with suppress(KeyError):
            yield pwd.getpwuid(uid).pw_name
    yield from {os.environ.get(name, "") for name in ("USER", "SUDO_USER")} - {"root"}


class Masks:
    """The stand-ins for identifying values.

    They are counted and not hashed, so that no guess at an original can be confirmed.
    """

    def __init__(self, inventory: Inventory) -> None:
        self._numbers: dict[str, dict[object, int]] = {}
        devices = list(inventory.walk())
        ids = {_id_parts(text)[1] for x in devices for text in (x.id, x.selector or "")} - {""}
        # In their order, so that whatever sorts by id is not changed.
        self._ids = {unique.lower(): self._unique(unique) for unique in sorted(ids)}
        self._ids |= {key.replace("-", ""): x.replace("-", "") for key, x in self._ids.items()}
        self._nics = {x.name: self._named("nic", x.name) for x in inventory.topology.nics}
        processes = [each for device in devices for each in device.reading.processes or ()]
        host = os.uname().nodename
        names = {
            "process": [each.name or "" for each in processes],
            "user": sorted(_user_names({each.uid for each in processes if each.uid})),
            "host": [host, host.partition(".")[0]],
        }
        self._words = {
            name.lower(): self._named(kind, name)
            for kind, found in names.items()
            for name in filter(None, found)
        }
        self._words |= {name.lower(): mask for name, mask in self._nics.items()} | self._ids
        self._id_pattern = _any_of([key for key in self._ids if len(key) >= 8])
        kinds = {"known": _any_of(list(self._words))} | _IN_TEXT
        self._text_pattern = "|".join(f"(?P<{kind}>{each})" for kind, each in kinds.items())

    def inventory(self, inventory: Inventory) -> Inventory:
        return msgspec.convert(self._over(msgspec.to_builtins(inventory)), Inventory)

    def text(self, text: str) -> str:
        return self._field("", text)

    def data(self, value: Any) -> Any:
        """Mask the strings and pids of any JSON data. Its keys are taken to be the program's."""
        if isinstance(value, dict):
            return {
                key: _FIRST_PID + self._number("pid", item) if key == "pid" else self.data(item)
                for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return list(map(self.data, value))
        return self.text(value) if isinstance(value, str) else value

    def _number(self, kind: str, original: object) -> int:
        known = self._numbers.setdefault(kind, {})
        return known.setdefault(original, len(known) + 1)

    def _named(self, kind: str, original: str) -> str:
        return f"{kind}-{self._number(kind, original)}"

    def _unique(self, original: str) -> str:
        """Return a stand-in id in the original's shape.

        The limiter and the runtimes read a UUID's digits.
        """
        head = f"feed{self._number('id', original):04x}"
        if not re.fullmatch(r"[\da-fA-F]{8}[\da-fA-F.-]*", original):
            return head
        return head + re.sub(r"\w", "0", original[8:])

    def _address(self, text: str) -> str:
        address, slash, length = text.partition("/")
        parsed = ipaddress.ip_address(address)
        return f"{_NETWORKS[parsed.version] + self._number('address', parsed)}{slash}{length}"

    def _over(self, value: Any, field: str = "") -> Any:
        """Mask a field's value. A field that is not known here is taken for free text."""
        if field == "processes" and value:
            return list(map(self._process, value))
        if field == "pcie_roots":
            return {self._field("id", card_id): root for card_id, root in value.items()}
        if field == "nics":
            return [nic | {"name": self._nics[nic["name"]]} for nic in value]
        if isinstance(value, dict):
            return {key: self._over(item, key) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._over(item, field) for item in value]
        return self._field(field, value) if isinstance(value, str) else value

    def _process(self, process: dict[str, Any]) -> dict[str, Any]:
        name, uid = process["name"], process["uid"]
        return process | {
            "pid": _FIRST_PID + self._number("pid", process["pid"]),
            "name": name and self._named("process", name),
            "uid": uid and _FIRST_UID + self._number("uid", uid),
        }

    def _field(self, field: str, text: str) -> str:
        if field in _ID_FIELDS:
            prefix, unique, suffix = _id_parts(text)
            return self._nics.get(text) or prefix + (unique and self._unique(unique)) + suffix
        if field == "fabric_clique":
            return self._named("clique", text)
        if field in ("roce_addresses", "roce_gateways"):
            with suppress(ValueError):
                return self._address(text)
            return self._named("address", text)
        if field in _FACTS:
            return re.sub(self._id_pattern, self._known, text, flags=re.IGNORECASE | re.ASCII)
        return re.sub(self._text_pattern, self._in_text, text, flags=re.IGNORECASE | re.ASCII)

    def _known(self, match: re.Match[str]) -> str:
        return self._words[match[0].lower()]

    def _in_text(self, match: re.Match[str]) -> str:
        kind, text = match.lastgroup or "", match[0]
        if kind == "known":
            return self._known(match)
        if kind == "pid":
            return str(_FIRST_PID + self._number("pid", int(text)))
        if kind == "address":
            with suppress(ValueError):
                return self._address(text)
            return text  # Such as a PCI address.
        if kind == "path":
            folder, _, name = text.rpartition("/")
            if text.startswith(_SYSTEM_FOLDERS):
                return "/".join(self._field("", part) for part in text.split("/"))
            if package := re.fullmatch(_IN_PACKAGE, text):
                parts = map(self.text, package[2].split("/"))
                return "/".join(["", self._named("path", package[1]), *parts])
            if re.fullmatch(r"lib[\w-]+\.so[\d.]*", name):
                return f"/{self._named('path', folder)}/{self._field('', name)}"
            return f"/{self._named('path', text)}"
        return self._unique(text)


def _any_of(words: list[str]) -> str:
    """Return a pattern for any of the words, longest first. A short one must be a whole word."""
    patterns = (
        re.escape(word) if len(word) >= 8 else rf"(?<![a-z\d]){re.escape(word)}(?![a-z\d])"
        for word in sorted(words, key=len, reverse=True)
    )
    return "|".join(patterns) or "(?!)"

"""What callers import from gpustack-runtime's module of this name."""

import re
from itertools import zip_longest

_BEFORE_A_RELEASE = {"alpha": -3, "beta": -2, "rc": -1}


def compare_versions(v1: str | None, v2: str | None) -> int:
    """Return -1, 0 or 1. Missing parts are 0, and 1.0.rc1 comes before 1.0."""
    for first, second in zip_longest(_parts(v1), _parts(v2), fillvalue=(0, "")):
        if first != second:
            return 1 if first > second else -1
    return 0


def _parts(version: str | None) -> list[tuple[int, str]]:
    def rank(part: str) -> tuple[int, str]:
        if part.isdecimal():
            return int(part), ""
        for word in filter(part.startswith, _BEFORE_A_RELEASE):
            return _BEFORE_A_RELEASE[word], part
        return ord(part[0]) if part else -4, part

    return list(map(rank, re.split("[-._+]", (version or "").removeprefix("v"))))

"""Versions as vendors write them: 12.8, 8.2.RC1, 580.95.05."""

import re

Version = tuple[int, ...]


def numbers(text: str | None, count: int = 2) -> Version | None:
    """Return the first `count` numbers, with zeros for those that are left out."""
    if not (match := re.search(r"\d{1,9}(\.\d{1,9})*", text or "", re.ASCII)):
        return None
    return (*map(int, match[0].split(".")), *[0] * count)[:count]

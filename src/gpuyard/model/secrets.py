"""Hiding what looks like a secret."""

import re
from collections.abc import Sequence
from typing import Any

MASK = "***"
_SECRET_NAME = re.compile(
    r"(key|token|secret|password|passwd|pass|passphrase|cred|credential|auth|authorization|cookie"
    r"|signature|(\b|_)sig|_pwd)s?$|(\b|_)(token|secret|password|passwd|api_?key)[_.-]",
    re.IGNORECASE,
)
# Compiled when first needed, since every start masks its workload.
_URL_USER = r"(?<=://)(?:([^\s/:@]*:)(?!\d+/)[^\s@]*|[^\s/@]*)(?:@[^\s/@]*)*@"
_CREDENTIAL = r"\b(Bearer|Basic) +[\w.~+/=-]+"
_ASSIGNMENT = r"""(?<![\w.-])([\w.-]+)(=)("[^"]*"|'[^']*'|[^\s&;="']+=*)"""
_FLAG_AND_VALUE = r"(?<!\S)(--[\w-]+)( +)([^\s-]\S*)"


def _is_secret(name: object) -> bool:
    return isinstance(name, str) and bool(_SECRET_NAME.search(name))


def _masked_text(text: str) -> str:
    name, equals, value = text.partition("=")
    if equals and value and re.fullmatch(r"[\w.-]+", name):
        return f"{name}={MASK if _is_secret(name) else _masked_words(value)}"
    return _masked_words(text)


def _masked_words(text: str) -> str:
    if set(text).isdisjoint("@ ="):  # Each pattern needs one of these.
        return text
    text = re.sub(_URL_USER, lambda match: f"{match[1] or ''}{MASK}@", text)
    text = re.sub(_CREDENTIAL, rf"\1 {MASK}", text)
    for pattern in (_ASSIGNMENT, _FLAG_AND_VALUE):
        for match in reversed(_overlapping(re.compile(pattern), text)):
            if _is_secret(match[1]):
                text = text[: match.start(3)] + MASK + text[match.end(3) :]
    return text


def _overlapping(pattern: re.Pattern[str], text: str) -> list[re.Match[str]]:
    """Find matches, also inside a harmless value: a URL may hold a secret of its own."""
    found, at = [], 0
    while match := pattern.search(text, at):
        found.append(match)
        at = match.end() if _is_secret(match[1]) else match.end(2)
    return found


def _masked_list(items: Sequence[Any]) -> list[Any]:
    def follows_secret_flag(at: int) -> bool:
        flag = items[at - 1] if at else None
        return _is_secret(flag) and bool(re.fullmatch(r"--?[\w-]+", str(flag)))

    return [MASK if follows_secret_flag(at) else masked(item) for at, item in enumerate(items)]


def masked(value: Any) -> Any:
    """Return JSON data without the values of secret names and flags, or the passwords of URLs."""
    if isinstance(value, dict):
        if value.keys() == {"name", "value"} and _is_secret(value["name"]):
            return value | {"value": MASK}
        return {
            key: MASK if item and isinstance(item, str) and _is_secret(key) else masked(item)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return _masked_list(value)
    return _masked_text(value) if isinstance(value, str) else value

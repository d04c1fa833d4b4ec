"""Escaping and encoding of untrusted text."""

import msgspec


def valid_unicode(text: str) -> str:
    """Replace the bytes of a non-UTF-8 argument or path, which JSON cannot carry."""
    return text.encode(errors="replace").decode()


def printable(text: str) -> str:
    """Escape whatever a terminal would act on instead of showing."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def to_json(value: object, *, indent: int | None = None) -> bytes:
    try:
        data = msgspec.json.encode(value)
    except UnicodeEncodeError:
        import json  # Unlike msgspec, it carries arguments that are not UTF-8.

        return json.dumps(msgspec.to_builtins(value), indent=indent).encode()
    return msgspec.json.format(data, indent=indent) if indent else data

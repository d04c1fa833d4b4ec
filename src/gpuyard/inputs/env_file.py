"""Files of variables, as people write them for Docker, Compose and shells."""

import io
import re

from gpuyard.inputs.text import read_file
from gpuyard.model.errors import InvalidInput

_NAME = r"[A-Za-z_][\w.-]*"
_REMEDY = 'Write NAME=VALUE or NAME="SEVERAL WORDS". A NAME alone passes your own value on.'


def read_env_file(path: str) -> dict[str, str | None]:
    """Return the file's variables, with None for a name that has no value. Nothing is expanded.

    A refusal gives the line's number and not its text, which may hold a secret.
    """
    from dotenv.parser import parse_stream

    variables = {}
    for binding in parse_stream(io.StringIO(read_file(path))):
        text, name = binding.original.string, binding.key
        is_bad_name = name is not None and not re.fullmatch(_NAME, name, re.ASCII)
        if binding.error or is_bad_name or "\0" in text or _is_more_shell(text, binding.value):
            # The parser counts from the blank lines before it.
            line = binding.original.line + text[: -len(text.lstrip())].count("\n")
            raise InvalidInput(f"{path}:{line}: this line does not set one variable", _REMEDY)
        if name is not None:
            variables[name] = binding.value
    return variables


def _is_more_shell(text: str, value: str | None) -> bool:
    """Whether a shell would read more than one value in it, as in `export A=1 B=2`."""
    is_unquoted_export = re.match(r"\s*export\s[^=]*=\s*[^\s\"']", text)
    return bool(is_unquoted_export and re.search(r"[\s;]|\\$", value or ""))

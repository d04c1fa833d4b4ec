"""The rows of a CSV file, plain or gzipped, however a spreadsheet saved it."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from difflib import get_close_matches

from gpuyard.inputs.text import decode, read_bytes
from gpuyard.model.errors import InvalidInput, quote

_MOST_BYTES = 1 << 30
_DELIMITERS = ",;\t"
_MOST_TITLE_ROWS = 20
_MOST_AMOUNT = 1 << 32
_ALIASES = {"sn": "name"}


class Row:
    def __init__(self, place: str, cells: dict[str, str], delimiter: str) -> None:
        self._place, self._cells, self._delimiter = place, cells, delimiter

    def error(self, column: str, problem: str, remedy: str) -> InvalidInput:
        return InvalidInput(f"{self._place}, column {column}: {problem}", remedy)

    def text(self, column: str) -> str:
        return self._cells.get(column, "")

    def decimal(self, column: str, *, signed: bool = False) -> float | None:
        if not (text := self.text(column)):
            return None
        # Where cells are parted by semicolons, the decimal mark is a comma.
        plain = text if self._delimiter == "," else text.replace(",", ".")
        is_grouped = re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", text)
        # Times may have milliseconds, but only where the decimal mark is certain.
        has_decimal_point = column.endswith("_s") and self._delimiter == "," and "." in text
        if is_grouped and not (column.endswith("_time") or has_decimal_point):
            raise self.error(
                column, f"{quote(text)} is ambiguous", "Leave out separators of thousands."
            )
        size = plain.removeprefix("-") if signed else plain
        if not re.fullmatch(
            r"\+?\d{1,20}(\.\d*)?([eE]\+?\d{1,2})?", size, re.ASCII
        ) or plain.startswith("-+"):
            remedy = "Write a number." if signed else "Write a number of 0 or more."
            problem = "is negative" if re.fullmatch(r"-[0-9.]+", size) else "is not a number"
            raise self.error(column, f"{quote(text)} {problem}", remedy)
        return float(plain)

    def optional(self, column: str, least: int = 0, most: int = _MOST_AMOUNT) -> int | None:
        value = self.decimal(column, signed=least < 0)
        if value is not None and not (value.is_integer() and least <= value <= most):
            problem = f"{quote(self.text(column))} is not possible"
            raise self.error(column, problem, f"Use a whole number from {least} to {most}.")
        return None if value is None else int(value)

    def number(self, column: str, most: int = _MOST_AMOUNT) -> int:
        if (value := self.optional(column, 0, most)) is None:
            raise self.error(column, "is empty", "Write a number.")
        return value


def _text_of(path: str) -> str:
    data = read_bytes(path, _MOST_BYTES)
    if data.startswith(b"\x1f\x8b"):
        import gzip
        import zlib

        try:
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(_MOST_BYTES + 1)
        except (OSError, EOFError, zlib.error) as error:
            raise InvalidInput(
                f"{path} is a damaged gzip file: {error}", "Copy it again."
            ) from None
        if len(data) > _MOST_BYTES:
            raise InvalidInput(f"{path} unpacks to more than 1 GiB", "Replay a part of it.")
    if data.startswith(b"PK\x03\x04"):
        raise InvalidInput(f"{path} is a workbook or a zip archive", "Save it as CSV.")
    return decode(data, path)


def _records(text: str, delimiter: str, path: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                yield reader.line_num, stripped
    except csv.Error as error:
        raise InvalidInput(f"{path}, row {reader.line_num}: {error}", "Check its quotes.") from None


def _column_name(cell: str) -> str:
    name = re.sub(r"[\s-]+", "_", cell.lower())
    return _ALIASES.get(name, name)


def read_rows(path: str, required: Sequence[str], optional: Sequence[str] = ()) -> Iterator[Row]:
    """Yield the rows, which the first required column names.

    The header is the early row that, by any delimiter, has most of those columns.
    """
    text = _text_of(path)
    tries = [
        (
            len(set(required).intersection(header := list(map(_column_name, cells)))),
            -number,
            each,
            header,
        )
        for each in _DELIMITERS
        for _, (number, cells) in zip(
            range(_MOST_TITLE_ROWS), _records(text[: 1 << 16], each, path), strict=False
        )
    ]
    _, negated_number, delimiter, header = max(tries, default=(0, -1, ",", []))
    for column in (*required, *(each for each in optional if each in header)):
        if header.count(column) != 1:
            problem = "is there twice" if column in header else "is missing"
            place = f"{path}, row {-negated_number}, column {column}"
            raise InvalidInput(f"{place}: {problem}", f"The header needs: {', '.join(required)}.")
    for column in (each for each in optional if each not in header):
        for misspelt in get_close_matches(column, set(header) - {*required, *optional}, 1, 0.8):
            place = f"{path}, row {-negated_number}, column {misspelt}"
            raise InvalidInput(f"{place}: is unknown", f"Did you mean {column}?")
    key = required[0]
    seen: dict[str, int] = {}
    for number, cells in _records(text, delimiter, path):
        if number <= -negated_number:
            continue
        row = Row(f"{path}, row {number}", dict(zip(header, cells, strict=False)), delimiter)
        if any(cells[len(header) :]):
            raise row.error(
                str(len(header) + 1), "has no header", f"Quote cells that hold {delimiter!r}."
            )
        if not (name := row.text(key)):
            raise row.error(key, "is empty", "Give each row a name.")
        if re.fullmatch(r"(?i)(grand )?(totals?|sum):?", name):
            raise row.error(key, f"{quote(name)} looks like a row of sums", "Remove that row.")
        if seen.setdefault(name, number) != number:
            raise row.error(
                key, f"{quote(name)} is also in row {seen[name]}", "Give each row its own name."
            )
        yield row

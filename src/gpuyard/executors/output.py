"""What containers write, and when they wrote it."""

import re
from datetime import datetime

STDOUT, STDERR = 1, 2
# The descriptor that it was written to, and the bytes.
Output = tuple[int, bytes]


def nanoseconds(stamp: bytes) -> int:
    whole, fraction, zone = re.split(r"(\.\d+|(?=Z|[+-]\d\d:\d\d$))", stamp.decode(), maxsplit=1)
    seconds = int(datetime.fromisoformat(whole + zone).timestamp())
    return seconds * 10**9 + int(fraction[1:10].ljust(9, "0"))

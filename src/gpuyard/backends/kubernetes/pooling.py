"""Containers of one pod on the same whole cards. The first books them, and each sees its own."""

from collections.abc import Mapping, Sequence

import msgspec
from msgspec.structs import replace

from gpuyard.model.errors import InvalidField
from gpuyard.model.requests import Grant

POOL = "gpuyard.io/pool"
POOL_FIELD = f"metadata.annotations[{POOL}]"
# By container: the ids of its devices.
Pool = Mapping[str, list[str]]


def pool_of(annotations: Mapping[str, str]) -> Pool:
    if POOL not in annotations:
        return {}
    try:
        return msgspec.json.decode(annotations[POOL], type=dict[str, list[str]])
    except (msgspec.DecodeError, UnicodeError) as error:
        remedy = 'Write {"CONTAINER": ["DEVICE-ID"]}.'
        raise InvalidField(POOL_FIELD, f"cannot be read ({error})", remedy) from None


def as_used(grants: Sequence[Grant], pool: Pool) -> list[Grant]:
    """Deal the pool out to the containers. Its owner can rewrite it, so only whole grants count.

    It is void if another of its containers holds anything, as when the scheduler was skipped.
    """
    pooled = [grant for grant in grants if grant.container in pool]
    if not all(grant.whole and grant.container == next(iter(pool)) for grant in pooled):
        return list(grants)
    dealt = [replace(g, container=x) for g in pooled for x in pool if g.device_id in pool[x]]
    return dealt + [grant for grant in grants if grant.container not in pool]

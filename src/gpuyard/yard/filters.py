"""Narrowing a listing to one owner, or to some states."""

from collections.abc import Sequence

from gpuyard.model.checks import as_text
from gpuyard.model.errors import InvalidField
from gpuyard.model.statuses import State, Status
from gpuyard.model.workloads import KUBERNETES
from gpuyard.node.context import NodeContext
from gpuyard.system.procfs import user_name


def owner_named(ctx: NodeContext, on: str | None, *, mine: bool, user: str | None) -> str | None:
    """Return the `owner` that the wanted statuses have. `user` is a name or a uid."""
    if user is None:
        return user_name(ctx.uid) if mine else None
    if mine:
        raise InvalidField("user", "cannot be combined with a listing of your own", "Keep one.")
    user = as_text(user, "user", numbers=True)
    if user and KUBERNETES in (on, ctx.settings.engine):  # Its users need no account here.
        return user
    from gpuyard.yard.as_user import account_of

    return user_name(account_of(user).pw_uid)


def narrowed(
    statuses: Sequence[Status], owner: str | None, states: Sequence[State]
) -> list[Status]:
    return [x for x in statuses if owner in (None, x.owner) and (not states or x.state in states)]

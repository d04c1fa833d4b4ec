"""How a job's end reaches the jobs that wait for it, even if it is removed in the same moment.

A dependant puts its name on a list in the other job's folder. That job's end turns each line into
an empty file in the user's folder of news, which stays until the dependant has taken it in.
"""

import os
from contextlib import suppress
from typing import NamedTuple

from gpuyard.backends.host.job_store import DEPENDANTS, JobFiles, leaf_of, name_of
from gpuyard.node.context import NodeContext
from gpuyard.node.user_folder import NEWS
from gpuyard.system.sysfs import list_names, read_text

# In place of a state, for a job that went without ending.
REMOVED = "removed"


class News(NamedTuple):
    dependant: str
    job_id: str
    state: str

    def path(self, ctx: NodeContext) -> str:
        return f"{ctx.user_folder.path}/{NEWS}/{leaf_of(self.dependant)} {self.job_id} {self.state}"


def subscribe(needed: JobFiles, job_id: str, dependant: str) -> None:
    """Ask to hear of a job's end. Look at its record afterwards: it may have ended meanwhile."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
    path = f"{needed.path}/{DEPENDANTS}"
    with suppress(FileNotFoundError), open(os.open(path, flags, 0o600), "wb", 0) as file:
        file.write(f"{dependant} {job_id}\n".encode())
        os.fsync(file.fileno())


def announce(ctx: NodeContext, files: JobFiles, state: str) -> None:
    for line in (read_text(f"{files.path}/{DEPENDANTS}") or "").splitlines():
        dependant, _, job_id = line.partition(" ")
        send(ctx, News(dependant, job_id, state))
    files.drop(DEPENDANTS)


def send(ctx: NodeContext, news: News) -> None:
    with suppress(FileExistsError):
        os.mknod(news.path(ctx))


def unheard(ctx: NodeContext) -> list[News]:
    words = (name.split(" ") for name in list_names(f"{ctx.user_folder.path}/{NEWS}"))
    return [News(name_of(each[0]), *each[1:]) for each in words if len(each) == len(News._fields)]


def forget(ctx: NodeContext, news: News) -> None:
    with suppress(FileNotFoundError):
        os.unlink(news.path(ctx))

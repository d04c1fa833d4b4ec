"""The keeper's loop, around a task whose engine is down for a while."""

from unittest.mock import Mock

import pytest

from gpuyard.backends.host import keeper
from gpuyard.executors.interface import Task
from gpuyard.model.errors import EngineError
from gpuyard.model.statuses import STOPPED


@pytest.mark.parametrize("method", ["poll", "stop"])
def test_an_engine_that_is_down_is_asked_once_a_second_whatever_is_overdue(monkeypatch, method):
    monkeypatch.setattr(keeper, "lifecycle", Mock())
    monkeypatch.setattr(keeper, "Monitor", lambda job, task: Mock(seconds_until_due=0))
    monkeypatch.setattr(keeper.Keeper, "_finish", lambda self, end: end)
    job, task = Mock(), Mock(Task)
    job.ctx.user_folder.is_deleted, job.record.seconds_left = False, 0
    job.files.with_changes = lambda record: record
    task.poll.return_value = task.stop.return_value = STOPPED
    getattr(task, method).side_effect = [EngineError("it is down"), STOPPED]
    assert keeper.Keeper(job, task).run() == STOPPED
    task.wait.assert_called_once_with(1)

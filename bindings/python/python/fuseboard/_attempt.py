"""One attempt around any code."""

from __future__ import annotations

from collections.abc import Callable
from types import TracebackType
from typing import TYPE_CHECKING

from . import _blocking
from ._job import Job
from ._native import Outcome

if TYPE_CHECKING:
    from ._asyncio import Timer
    from ._context import Scope


class Attempt:
    """One attempt, for `with` or `async with`. `Guard.attempt` makes it.

    Entering may wait for a token or a slot, and raises `Refused` if the guard says no. An exception
    in the block is the attempt's error. Under `async with`, the timeout cuts the block short.
    """

    outcome: Outcome | None = None
    """Set this in the block to say what the attempt counts as, or what it really cost."""

    def __init__(self, begin: Callable[[bool], Job[None]]) -> None:
        self._begin = begin
        self._job: Job[None] | None = None
        self._number = 0
        self._scope: Scope | None = None
        self._timer: Timer | None = None

    @property
    def time_left(self) -> float | None:
        """The seconds until its timeout, if it has one. Give this to a blocking client."""
        return self._job.call.time_left(self._number) if self._job else None

    def __enter__(self) -> Attempt:
        job = self._new_job(cancellable=False)
        try:
            self._number = _blocking.admit(job)
            self._scope = job.scope(self._number)
            self._scope.__enter__()
        except BaseException:
            self._close()
            raise
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        try:
            self._leave_scope()
            self._report(error)
        finally:
            self._close()

    async def __aenter__(self) -> Attempt:
        from . import _asyncio

        job = self._new_job(cancellable=True)
        try:
            self._number = await _asyncio.admit(job)
            self._scope = job.scope(self._number)
            self._scope.__enter__()
            self._timer = _asyncio.Timer(job.call, self._number)
            self._timer.__enter__()
        except BaseException:
            self._close()
            raise
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        from . import _asyncio

        try:
            self._leave_scope()
            if self._timer:
                self._timer.__exit__(kind, error, traceback)
            self._report(error)
        except _asyncio.Expired:
            if self._job:
                self._job.report_timeout(self._number)
        finally:
            self._close()

    def _new_job(self, cancellable: bool) -> Job[None]:
        if self._job:
            raise RuntimeError("this attempt is running; ask the guard for another")
        self._job, self.outcome = self._begin(cancellable), None
        return self._job

    def _report(self, error: BaseException | None) -> None:
        if not (job := self._job):
            return
        if self.outcome:
            job.note(self._number, job.call.report(self._number, self.outcome))
        elif error is None:
            job.report_value(self._number, None)
        elif isinstance(error, Exception):
            job.report_error(self._number, error)

    def _leave_scope(self) -> None:
        scope, self._scope = self._scope, None
        if scope:
            scope.__exit__()

    def _close(self) -> None:
        if self._scope:
            self._leave_scope()
        job, self._job, self._timer = self._job, None, None
        if job:
            job.close()

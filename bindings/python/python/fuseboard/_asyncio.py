"""Drives a call under asyncio. An attempt runs in its caller's task, unless it may be hedged."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from . import _native
from ._job import Job
from ._notices import WAITERS, deliver

T = TypeVar("T")


class Expired(Exception):
    """A `Timer` has cut its block short."""


class Timer:
    """Cancels the current task when an attempt passes its limit, as `asyncio.timeout` does."""

    def __init__(self, call: _native.Call, attempt: int) -> None:
        self._call, self._attempt = call, attempt
        self._handle: asyncio.TimerHandle | None = None
        self._task: Any = None
        self._cancellations = 0
        self._has_fired = False

    def __enter__(self) -> None:
        is_expired, seconds = self._call.check(self._attempt)
        if is_expired or seconds is not None:
            self._task = asyncio.current_task()
            # Python 3.10 does not count cancellations.
            self._cancellations = getattr(self._task, "cancelling", int)()
            self._handle = self._task.get_loop().call_later(seconds or 0.0, self._check)

    def _check(self) -> None:
        self._has_fired, seconds = self._call.check(self._attempt)
        if self._has_fired:
            self._task.cancel()
        elif seconds is not None:
            self._handle = self._task.get_loop().call_later(seconds, self._check)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: object
    ) -> None:
        if self._handle:
            self._handle.cancel()
        if self._has_fired:
            is_ours = getattr(self._task, "uncancel", int)() <= self._cancellations
            if is_ours and kind is asyncio.CancelledError:
                raise Expired from error


async def admit(job: Job[Any]) -> int:
    """Waits until an attempt may run, and gives its number."""
    woken: list[asyncio.Future[None]] = []
    held = 0

    def wake() -> None:
        if woken and not woken[0].done():
            woken[0].set_result(None)

    def wake_from_any_thread() -> None:
        with suppress(RuntimeError):  # Its loop has closed.
            loop.call_soon_threadsafe(wake)

    try:
        while True:
            attempt, seconds, ticket, stop = job.call.poll()
            if attempt:
                return attempt
            if stop:
                raise job.refusal(stop)
            deliver()
            loop = asyncio.get_running_loop()
            if not ticket:
                await asyncio.sleep(seconds or 0.0)
            elif held:
                woken[:] = [loop.create_future()]
                await asyncio.wait(woken, timeout=seconds)
            else:
                held, WAITERS[ticket] = ticket, wake_from_any_thread
    finally:
        WAITERS.pop(held, None)


async def run(job: Job[T], start: Callable[[int], Awaitable[T]]) -> T:
    """Makes attempts with `start` until the call is done."""
    try:
        if job.call.may_hedge():
            return await _race(job, start)
        while True:
            if result := await _attempt(job, await admit(job), start):
                return result[0]
    finally:
        job.close()


async def _attempt(
    job: Job[T], attempt: int, start: Callable[[int], Awaitable[T]]
) -> tuple[T] | None:
    """Returns or raises the call's result, or gives `None` if this attempt's is not that."""
    try:
        with Timer(job.call, attempt), job.scope(attempt):
            value = await start(attempt)
    except Expired:
        if not job.is_done:
            job.report_timeout(attempt)
    except Exception as error:
        if not job.is_done and job.report_error(attempt, error):
            raise
    else:
        if not job.is_done and job.report_value(attempt, value):
            return (value,)
        await job.discard_async(value)
    return None


async def _race(job: Job[T], start: Callable[[int], Awaitable[T]]) -> T:
    results: list[T] = []

    async def attempt(number: int) -> None:
        results.extend(await _attempt(job, number, start) or ())

    try:
        await _run_hedged(job, attempt, results)
    except BaseException:
        # The caller was cancelled after an attempt had won, so nobody will get its result.
        job.call.drop_body()
        for result in results:
            await job.discard_async(result)
        raise
    return results[0]


async def _run_hedged(
    job: Job[T], start: Callable[[int], Coroutine[Any, Any, None]], results: list[T]
) -> None:
    """Starts attempts until one has added the call's result, and waits for the others to end."""
    running: set[asyncio.Task[None]] = set()
    try:
        while not results:
            attempt, seconds, _, stop = (
                job.call.poll() if running else (await admit(job), 0, 0, None)
            )
            if stop:
                raise job.refusal(stop)
            if attempt:
                running.add(asyncio.create_task(start(attempt)))
                continue
            ended, running = await asyncio.wait(
                running, timeout=seconds, return_when=asyncio.FIRST_COMPLETED
            )
            for task in ended:
                task.result()
    finally:
        job.is_done = True
        job.close()
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)

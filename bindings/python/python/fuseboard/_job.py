"""One call as its drivers see it: the state machine, and how its results are judged."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from . import _native
from ._context import CURRENT, Scope
from ._errors import Error, Refused, Timeout, error_of
from ._native import Outcome
from ._notices import deliver

if TYPE_CHECKING:
    from ._native import _Report, _Stop

T = TypeVar("T")
Classifier = Callable[[Any], Outcome | None]

SUCCESS = Outcome.success()
TIMED_OUT = Outcome._of_failure("timed_out", None)
TRACING = "opentelemetry.trace"
"""Until this module is imported, there can be no span."""


def recording_span() -> Any:
    """OpenTelemetry's current span, if there is one that records."""
    current_span = getattr(sys.modules.get(TRACING), "get_current_span", None)
    return span if current_span and (span := current_span()).is_recording() else None


@lru_cache(maxsize=256)
def _outcome_of(error_type: type) -> Outcome:
    """The class is the type's name. A policy may also name a base, and each with its module."""
    bases = error_type.__mro__[:-1]
    names = [name for it in bases for name in (it.__name__, f"{it.__module__}.{it.__qualname__}")]
    return Outcome.failure(_native.ALIAS.join(names))


class Job(Generic[T]):
    """The call of a function. An integration overrides what its library needs."""

    refused: ClassVar[type[Refused]] = Refused
    timeout: ClassVar[type[Timeout]] = Timeout

    def __init__(self, call: _native.Call, resource: str, classify: Classifier | None) -> None:
        self.call, self.resource, self.classify = call, resource, classify
        self.is_done = False
        self.attempts = 0
        self._last_error: BaseException | None = None

    def scope(self, attempt: int) -> Scope:
        """What the calls inside an attempt inherit."""
        return Scope(None, partial(self.call.time_left, attempt), CURRENT.get())

    def report_value(self, attempt: int, value: T) -> bool:
        """Ends an attempt that has returned, and says whether that is the call's result."""
        outcome = (self.classify and self.classify(value)) or SUCCESS
        return self.note(attempt, self.call.report(attempt, outcome))

    def report_error(self, attempt: int, error: Exception) -> bool:
        """Ends an attempt that has raised, and says whether that is the call's result."""
        error_type: type = type(error)
        outcome = (self.classify and self.classify(error)) or _outcome_of(error_type)
        return self.note(attempt, self.call.report(attempt, outcome), error)

    def report_timeout(self, attempt: int) -> None:
        """Ends an attempt that was cut short. Raises if the call is done."""
        self.report_failure(attempt, TIMED_OUT, None)

    def report_failure(self, attempt: int, outcome: Outcome, error: Exception | None) -> bool:
        """Like `report_error`, but raises the timeout if that is why the call is done."""
        report = self.call.report(attempt, outcome)
        is_done, timeout, _ = report
        self.note(attempt, report, error)
        if is_done and timeout:
            raise self.error(timeout) from error
        return is_done

    def note(self, attempt: int, report: _Report, error: Exception | None = None) -> bool:
        is_done, _, counted_as = report
        self.is_done |= is_done
        self._last_error = None if is_done else error
        self._trace(attempt, counted_as)
        return is_done

    def discard(self, value: T) -> None:
        """Frees the result of an attempt that is not the call's."""

    async def discard_async(self, value: T) -> None:
        self.discard(value)

    def error(self, stop: _Stop) -> Error:
        return error_of(stop, self.refused, self.timeout)

    def refusal(self, stop: _Stop) -> Error:
        """The exception for an attempt that may not start."""
        error = self.error(stop)
        if self._last_error:
            error.__cause__ = self._last_error
        decision = "no_time_left" if error.guard == "timeout" else error.guard
        self._trace(self.attempts + 1, decision)
        return error

    def close(self) -> None:
        """Gives back whatever the call holds, but for a response's body."""
        self._last_error = None
        self.call.close()
        deliver()

    def _trace(self, attempt: int, outcome: str) -> None:
        if attempt > self.attempts:
            self.attempts = attempt
        if TRACING in sys.modules and (span := recording_span()):
            decision = {
                "fuseboard.resource": self.resource,
                "fuseboard.attempt": attempt,
                "fuseboard.outcome": outcome,
            }
            span.set_attributes(decision)
            if outcome != "success":
                span.add_event("fuseboard.attempt", decision)

"""The priority and the time left that calls inherit, through `contextvars`."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar, Token
from typing import Literal

from . import _native

Priority = Literal["critical", "normal", "sheddable"]

CURRENT: ContextVar[Scope | None] = ContextVar("fuseboard", default=None)


class Scope:
    """A priority and a time limit for the calls inside a `with` block.

    A task copies its creator's context, and may outlive the request that it was made in. So the
    limit holds only until the scope ends, and then those of the scopes around it remain.
    """

    __slots__ = ("_limit", "_outer", "_token", "priority")

    def __init__(
        self,
        priority: Priority | None,
        limit: Callable[[], float | None] | None,
        outer: Scope | None,
    ) -> None:
        self.priority: Priority | None = priority or (outer.priority if outer else None)
        self._limit, self._outer = limit, outer
        self._token: Token[Scope | None] | None = None

    def time_left(self) -> float | None:
        own = self._limit() if self._limit else None
        return shorter(own, self._outer.time_left() if self._outer else None)

    def end(self) -> None:
        # Scopes without a limit are skipped, or tasks that start tasks would grow an endless chain.
        outer = self._outer
        while outer and not outer._limit:
            outer = outer._outer
        self._limit, self._outer = None, outer

    def __enter__(self) -> None:
        self._token = CURRENT.set(self)

    def __exit__(self, *_: object) -> None:
        self.end()
        if self._token:
            # The token holds the scope before this one.
            token, self._token = self._token, None
            try:
                CURRENT.reset(token)
            except ValueError:
                pass  # A generator was resumed or closed in another context, with nothing to undo.


class _Context:
    """A scope whose surroundings are those of its `with` statement."""

    def __init__(self, priority: Priority | None, timeout: float | None, inherit: bool) -> None:
        self._priority, self._limit, self._inherit = priority, countdown(timeout), inherit
        self._scope: Scope | None = None

    def __enter__(self) -> None:
        if self._scope:
            raise RuntimeError("a context is for one `with` block; call `context` again")
        self._scope = Scope(self._priority, self._limit, CURRENT.get() if self._inherit else None)
        self._scope.__enter__()

    def __exit__(self, *_: object) -> None:
        if self._scope:
            self._scope.__exit__()


def countdown(seconds: float | None) -> Callable[[], float] | None:
    """A limit of so many seconds from now."""
    if seconds is None:
        return None
    ends_at = time.monotonic() + seconds
    return lambda: max(ends_at - time.monotonic(), 0.0)


def shorter(one: float | None, other: float | None) -> float | None:
    """The shorter of two limits, where `None` is no limit."""
    return other if one is None else one if other is None else min(one, other)


def context(
    *, priority: Priority | None = None, timeout: float | None = None, inherit: bool = True
) -> AbstractContextManager[None]:
    """Gives the calls inside a `with` block a priority, or so many seconds from now in all.

    An earlier deadline around it stays, unless `inherit` is false.
    """
    _native.Options(False, False, priority, timeout, None, None)  # Checks the values.
    return _Context(priority, timeout, inherit)


def priority() -> Priority | None:
    """The priority that calls inherit here. With `None`, each has that of its policy."""
    scope = CURRENT.get()
    return scope.priority if scope else None


def time_left() -> float | None:
    """The seconds until the attempt or the request that runs here times out, if it has a limit.

    A blocking call cannot be cut short, so give this to your client as its own timeout.
    """
    scope = CURRENT.get()
    return scope.time_left() if scope else None


def options(
    repeatable: bool,
    cancellable: bool,
    own_priority: Priority | None = None,
    key: object = None,
    cost: int | None = None,
    deadline: float | None = None,
) -> _native.Options:
    """A call's own options, with what it inherits."""
    if key is not None and not isinstance(key, bytes):
        key = str(key).encode(errors="backslashreplace")
    if scope := CURRENT.get():
        own_priority, deadline = (
            own_priority or scope.priority,
            shorter(deadline, scope.time_left()),
        )
    return _native.Options(repeatable, cancellable, own_priority, deadline, key, cost)

"""Wraps a function, so that each of its calls is guarded."""

from __future__ import annotations

import functools
import sys
from collections.abc import Awaitable, Callable
from types import CoroutineType
from typing import TYPE_CHECKING, Any, TypeVar, cast

from . import _blocking, _context, _native
from ._context import CURRENT, Priority
from ._job import TRACING, Classifier, Job, recording_span
from ._notices import deliver

if TYPE_CHECKING:
    from ._guard import Guard

F = TypeVar("F", bound=Callable[..., Any])
Function = Callable[..., Any]
Arguments = tuple[Any, ...]
Keywords = dict[str, Any]


class _NotAwaited(BaseException):
    """A plain function has returned a coroutine, whose work the guard would never see."""


def _is_async(function: Function) -> bool:
    from inspect import iscoroutinefunction

    return iscoroutinefunction(function) or iscoroutinefunction(type(function).__call__)


class Decorator:
    """A guard with the options for its calls."""

    def __init__(
        self,
        guard: Guard,
        repeatable: bool,
        fallback: Function | None,
        classify: Classifier | None,
        priority: Priority | None,
        key: object,
        cost: int | Callable[..., int] | None,
        deadline: float | None,
    ) -> None:
        for name, value in (("fallback", fallback), ("classify", classify)):
            if value is not None and not callable(value):
                raise TypeError(f"`{name}` must be a function, not {value!r}")
        self._agent, self._guard = guard._agent, guard._native
        self._resource, self._repeatable = guard.name, repeatable
        self._fallback, self._classify, self._priority = fallback, classify, priority
        self._key, self._cost, self._deadline = key, cost, deadline

    def __call__(self, function: F) -> F:
        import inspect

        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("a generator cannot be guarded whole; use `attempt` between yields")
        if isinstance(function, classmethod | staticmethod):
            return cast(F, type(function)(self(function.__func__)))
        if not callable(function):
            raise TypeError(f"a guard decorates a function, not {function!r}")
        is_async = _is_async(function)
        if not is_async and self._fallback and _is_async(self._fallback):
            raise TypeError("only an `async def` can have an `async def` as its fallback")
        wrapper = self._wrap_async(function) if is_async else self._wrap(function)
        return cast(F, functools.wraps(function)(wrapper))

    def _fixed_options(self, cancellable: bool) -> _native.Options | None:
        """Checks the options, and gives them if every call has the same and needs no classifier."""
        key = None if callable(self._key) else self._key
        cost = None if callable(self._cost) else self._cost
        with _context.context(inherit=False):
            options = _context.options(
                self._repeatable, cancellable, self._priority, key, cost, self._deadline
            )
        return None if self._classify or callable(self._key) or callable(self._cost) else options

    def _begin(self, cancellable: bool, args: Arguments, kwargs: Keywords) -> _native.Call:
        key = self._key(*args, **kwargs) if callable(self._key) else self._key
        cost = self._cost(*args, **kwargs) if callable(self._cost) else self._cost
        options = _context.options(
            self._repeatable, cancellable, self._priority, key, cost, self._deadline
        )
        return self._guard.begin(options)

    def _wrap(self, function: Function) -> Function:
        options, begin = self._fixed_options(False), self._guard.begin
        scope, modules = CURRENT.get, sys.modules

        # Most calls have no limit and work at once. They take the short way through this function.
        def guarded(*args: Any, **kwargs: Any) -> Any:
            if options is None or scope() is not None or (TRACING in modules and recording_span()):
                return self._run(self._begin(False, args, kwargs), function, args, kwargs, [])
            call = begin(options)
            if not call.is_plain:
                return self._run(call, function, args, kwargs, [])
            try:
                # `**` would copy even an empty dict.
                value = function(*args, **kwargs) if kwargs else function(*args)
            except BaseException as error:
                raised = [error]
            else:
                if type(value) is not CoroutineType:
                    if call.succeed():
                        deliver()
                    return value
                raised = [_NotAwaited(value)]
            return self._run(call, function, args, kwargs, raised)

        return guarded

    def _wrap_async(self, function: Function) -> Function:
        from . import _asyncio

        options = self._fixed_options(True)

        async def guarded(*args: Any, **kwargs: Any) -> Any:
            if options is None or CURRENT.get() is not None:
                call = self._begin(True, args, kwargs)
            else:
                call = self._guard.begin(options)
            job: Job[Any] = Job(call, self._resource, self._classify)
            try:
                return await _asyncio.run(job, lambda _: function(*args, **kwargs))
            except Exception as error:
                if self._fallback is None:
                    raise
                value = self._fallback(error, *args, **kwargs)
                return await value if isinstance(value, Awaitable) else value

        return guarded

    def _run(
        self,
        call: _native.Call,
        function: Function,
        args: Arguments,
        kwargs: Keywords,
        raised: list[BaseException],
    ) -> Any:
        """`raised` has the error of a first attempt that has already run."""

        def start(_: int) -> Any:
            if raised:
                raise raised.pop()
            value = function(*args, **kwargs)
            if type(value) is CoroutineType:
                raise _NotAwaited(value)
            return value

        try:
            return _blocking.run(Job(call, self._resource, self._classify), start)
        except _NotAwaited as returned:
            returned.args[0].close()
            raise TypeError(f"{function!r} returns a coroutine; guard an `async def`") from None
        except Exception as error:
            if self._fallback is None:
                raise
            return self._fallback(error, *args, **kwargs)

"""The guard of one resource."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, TypedDict, TypeVar, overload

from . import _context, _native
from ._attempt import Attempt
from ._context import Priority
from ._decorator import Decorator
from ._job import Classifier, Job
from ._notices import deliver

if TYPE_CHECKING:
    from typing_extensions import Unpack

F = TypeVar("F", bound=Callable[..., Any])


class CallOptions(TypedDict, total=False):
    fallback: Callable[..., Any] | None
    classify: Classifier | None
    priority: Priority | None
    key: object
    cost: int | Callable[..., int] | None
    deadline: float | None


class Guard:
    """Guards the calls to one resource, under whatever policy covers it now.

    It decorates a `def` or an `async def`, which then runs at most once for each call. Both it and
    `repeatable` take these options:

    - `fallback(error, *args, **kwargs)` gives the result of a call that would raise.
    - `classify(result_or_exception)` gives an attempt's `Outcome`, or `None` for the default.
    - `priority` is `"critical"`, `"normal"` or `"sheddable"`.
    - `key` and `cost` are for the limits. Each may be a function of the call's arguments.
    - `deadline` is the most seconds that a call has in all.
    """

    def __init__(self, agent: _native.Agent, resource: str) -> None:
        self._agent, self._native = agent, agent.guard(resource)
        self.name = self._native.name()
        """The resource's name."""

    @overload
    def __call__(self, function: F, /, **options: Unpack[CallOptions]) -> F: ...
    @overload
    def __call__(self, /, **options: Unpack[CallOptions]) -> Callable[[F], F]: ...
    def __call__(
        self,
        function: F | None = None,
        /,
        *,
        fallback: Callable[..., Any] | None = None,
        classify: Classifier | None = None,
        priority: Priority | None = None,
        key: object = None,
        cost: int | Callable[..., int] | None = None,
        deadline: float | None = None,
    ) -> Any:
        """Decorates a function that runs at most once for each call, whatever the policy says."""
        decorator = Decorator(self, False, fallback, classify, priority, key, cost, deadline)
        return decorator if function is None else decorator(function)

    @overload
    def repeatable(self, function: F, /, **options: Unpack[CallOptions]) -> F: ...
    @overload
    def repeatable(self, /, **options: Unpack[CallOptions]) -> Callable[[F], F]: ...
    def repeatable(
        self,
        function: F | None = None,
        /,
        *,
        fallback: Callable[..., Any] | None = None,
        classify: Classifier | None = None,
        priority: Priority | None = None,
        key: object = None,
        cost: int | Callable[..., int] | None = None,
        deadline: float | None = None,
    ) -> Any:
        """Decorates a function that is safe to run twice, so the policy's retry and hedge apply."""
        decorator = Decorator(self, True, fallback, classify, priority, key, cost, deadline)
        return decorator if function is None else decorator(function)

    def attempt(
        self,
        *,
        priority: Priority | None = None,
        key: object = None,
        cost: int | None = None,
        deadline: float | None = None,
        classify: Classifier | None = None,
    ) -> Attempt:
        """One attempt around the code in a `with` or `async with` block."""
        if callable(key):
            raise TypeError("an attempt has no arguments, so its `key` cannot be a function")

        def begin(cancellable: bool) -> Job[None]:
            options = _context.options(False, cancellable, priority, key, cost, deadline)
            return Job(self._native.begin(options), self.name, classify)

        return Attempt(begin)

    @property
    def state(
        self,
    ) -> Literal["closed", "open", "half_open", "forced_open", "disabled", "throttled"]:
        """The state of the breaker or the throttle."""
        state = self._native.state()
        deliver()
        return state

    @property
    def is_degraded(self) -> bool:
        """Whether a fleet limit is running without the server."""
        return self._native.is_degraded()

    def set_override(self, state: Literal["open", "disabled"] | None) -> None:
        """Forces the breaker in this process, whatever the server says, or with `None` stops."""
        self._native.set_override(state)
        deliver()

    def __repr__(self) -> str:
        return f"<fuseboard.Guard {self.name!r}>"

"""What the HTTP and gRPC integrations share. The rules are the Rust layers' own."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, MutableMapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from . import _context
from ._context import CURRENT, Scope
from ._errors import Error
from ._guard import Guard
from ._job import Classifier, Job
from ._native import Outcome
from ._notices import deliver

if TYPE_CHECKING:
    from ._native import _Failure

T = TypeVar("T")
Headers = list[tuple[str, str]]


def text_pairs(pairs: Iterable[tuple[Any, Any]]) -> Headers:
    """Headers as text, from a library that may have them as bytes."""
    return [(_text(name), _text(value)) for name, value in pairs]


def _text(value: object) -> str:
    data = value if isinstance(value, bytes) else str(value).encode(errors="backslashreplace")
    return data.decode(errors="backslashreplace")


def os_error(error: BaseException | None) -> int | None:
    """The system's error number behind a client's exception."""
    for _ in range(10):
        if error is None or isinstance(error, OSError) and type(error).__module__ == "builtins":
            break
        error = error.__cause__ or error.__context__
    number = getattr(error, "errno", None)
    return number if isinstance(number, int) else None


class Layer:
    """What the requests of one client or server share."""

    def __init__(
        self,
        guard: Guard,
        *,
        grpc: bool = False,
        serving: bool = False,
        per_method: bool = False,
        trust_callers: bool = False,
        cost_header: str | None = None,
        classify: Classifier | None = None,
    ) -> None:
        self._agent, self.resource, self.classify = guard._agent, guard.name, classify
        self.native = guard._agent.layer(
            guard.name, grpc, serving, per_method, trust_callers, cost_header
        )


class Exchange(Job[T]):
    """The call of one request. After a good response, it lasts until the body ends."""

    def __init__(
        self,
        layer: Layer,
        method: str,
        headers: Iterable[tuple[Any, Any]],
        has_upload: bool,
        own_limit: float | None = None,
        key: object = None,
        cost: int | None = None,
    ) -> None:
        options = _context.options(False, True, None, key, cost)
        call = layer.native.begin(method, text_pairs(headers), has_upload, own_limit, options)
        super().__init__(call, layer.resource, layer.classify)

    def head(self, value: T) -> tuple[int, Headers]:
        """A response's status and headers."""
        raise NotImplementedError

    def failure(self, error: Exception) -> _Failure:
        """What an exception of the client says about the request."""
        raise NotImplementedError

    def scope(self, attempt: int) -> Scope:
        # The client's own hooks are no part of the attempt.
        return Scope(None, None, CURRENT.get())

    def prepare(self, attempt: int, headers: MutableMapping[str, Any]) -> None:
        """Gives a request the headers of an attempt."""
        for name in self.call.dropped_headers():
            headers.pop(name, None)
        headers.update(self.call.added_headers(attempt))

    def limit(self, attempt: int, own: float | None) -> float | None:
        """A client's timeout for an attempt. It is never zero, which means no wait to a socket."""
        left = self.call.time_left(attempt)
        return _context.shorter(own, None if left is None else max(left, 0.001))

    def report_value(self, attempt: int, value: T) -> bool:
        status, headers = self.head(value)
        outcome = (self.classify and self.classify(value)) or self.call.classify(status, headers)
        return self.note(attempt, self.call.report_head(attempt, outcome, headers))

    def report_error(self, attempt: int, error: Exception) -> bool:
        outcome = Outcome._of_failure(self.failure(error), os_error(error))
        return self.report_failure(attempt, outcome, error)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Goes around each read of the body. It raises the timeout if that has passed."""
        timeout, cause = self.call.handle_read(), None
        try:
            if not timeout:
                yield
                return self.call.handle_data()
        except Exception as error:
            timeout, cause = self.call.fail_body(self.failure(error), os_error(error)), error
            if not timeout:
                raise
        except BaseException:
            self.call.drop_body()
            raise
        finally:
            deliver()
        raise self.error(timeout) from cause

    def end_body(self, status: tuple[int, Headers] | None = None) -> None:
        self.call.end_body(status)
        deliver()

    def drop_body(self) -> None:
        self.call.drop_body()
        deliver()


R = TypeVar("R")


class Server(Generic[R]):
    """The options of a serving middleware, whose requests are of the type `R`."""

    def __init__(
        self,
        guard: Guard,
        key: Callable[[R], object] | None,
        cost: Callable[[R], int] | None,
        **options: Any,
    ) -> None:
        self._layer, self._key, self._cost = Layer(guard, serving=True, **options), key, cost

    def accept(
        self, request: R, method: str, headers: Iterable[tuple[Any, Any]], has_upload: bool
    ) -> Served:
        # An empty key is that of requests without one, which no header may then replace.
        key = self._key and (b"" if (own := self._key(request)) is None else own)
        cost = self._cost(request) if self._cost else None
        return Served(self._layer, method, headers, has_upload, None, key, cost)


class Served(Exchange[tuple[int, Headers]]):
    """A request that this process serves. Its handler runs once."""

    def head(self, value: tuple[int, Headers]) -> tuple[int, Headers]:
        return value

    def handler_scope(self, attempt: int) -> Scope:
        limit = _context.countdown(self.call.time_left(attempt))
        return Scope(self.call.priority(), limit, CURRENT.get())

    def report_error(self, attempt: int, error: Exception) -> bool:
        """Ends a request whose handler has raised, before or after its response began."""
        if self.is_done:
            self.call.fail_body("transport", None)
        elif isinstance(error, Error):
            _, status, headers = error.http_response()
            self.report_value(attempt, (status, headers))
        else:
            Job.report_error(self, attempt, error)
        return True

    def close(self) -> None:
        self.call.drop_body()
        super().close()

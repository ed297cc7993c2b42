"""Guards the calls of an `aiohttp` session.

session = aiohttp.ClientSession(middlewares=[fuseboard.aiohttp.Middleware(payments)])
"""

from __future__ import annotations

import asyncio
import copy
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

import aiohttp

from . import _asyncio, _errors
from ._exchange import Exchange, Headers, Layer, text_pairs
from ._guard import Guard
from ._native import Outcome

if TYPE_CHECKING:
    from ._native import _Failure

__all__ = ["Middleware", "Refused", "Timeout"]


class Refused(_errors.Refused, aiohttp.ClientConnectionError):
    """A refusal, which is also an `aiohttp.ClientConnectionError`."""


class Timeout(_errors.Timeout, aiohttp.ServerTimeoutError):
    """A timeout, which is also an `aiohttp.ServerTimeoutError`."""


class _Exchange(Exchange[aiohttp.ClientResponse]):
    refused, timeout = Refused, Timeout
    _timer: asyncio.TimerHandle | None = None

    def head(self, value: aiohttp.ClientResponse) -> tuple[int, Headers]:
        return value.status, text_pairs(value.raw_headers)

    def failure(self, error: BaseException) -> _Failure:
        if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
            return "unsent"
        if isinstance(error, asyncio.TimeoutError):
            return "timed_out"
        broken = (
            aiohttp.ClientConnectionError | aiohttp.ClientPayloadError | aiohttp.ClientResponseError
        )
        return "transport" if isinstance(error, broken) else "local"

    def discard(self, value: aiohttp.ClientResponse) -> None:
        value.close()

    def follow(self, response: aiohttp.ClientResponse) -> None:
        """Ends the call with the body. aiohttp reads that by itself, so this polls its progress."""
        content, connection = response.content, response.connection
        if connection is None or content.is_eof():
            return self.end_body()
        received = content.total_bytes

        def check() -> None:
            nonlocal received
            if error := content.exception():
                return end(error)
            # aiohttp stops reading when its buffer is full, and then the caller is the slow one.
            is_waiting = connection.transport is None or connection.transport.is_reading()
            timeout = self.call.handle_read() if is_waiting else None
            if received < (received := content.total_bytes) or not is_waiting:
                self.call.handle_data()
            if timeout := timeout or self.call.handle_read():
                content.set_exception(self.error(timeout))
                return connection.close()
            _, seconds = self.call.check(self.attempts)
            self._timer = asyncio.get_running_loop().call_later(min(seconds or 0.1, 0.1), check)

        def end(error: BaseException | None = None) -> None:
            if self._timer:
                self._timer.cancel()
            if content.is_eof() and not error:
                self.end_body()
            elif isinstance(error, aiohttp.ClientPayloadError | asyncio.TimeoutError):
                self.call.fail_body(self.failure(error), None)
            self.drop_body()

        connection.add_callback(lambda: end(content.exception()))
        check()


class Middleware:
    """A client middleware whose requests pass a guard.

    With `per_method`, each HTTP method is a resource below the guard's. `cost_header` names the
    response's header that has a call's real cost. `classify(response)` may overrule the default.
    """

    def __init__(
        self,
        guard: Guard,
        *,
        per_method: bool = False,
        cost_header: str | None = None,
        classify: Callable[[aiohttp.ClientResponse], Outcome | None] | None = None,
    ) -> None:
        self._layer = Layer(
            guard, per_method=per_method, cost_header=cost_header, classify=classify
        )

    async def __call__(
        self, request: aiohttp.ClientRequest, handler: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        has_upload = not isinstance(request.body, bytes | aiohttp.BytesPayload)
        exchange = _Exchange(self._layer, request.method, request.headers.items(), has_upload)

        def start(attempt: int) -> Awaitable[aiohttp.ClientResponse]:
            # Attempts may race, so each has a request of its own.
            own = copy.copy(request)
            own.headers = request.headers.copy()
            exchange.prepare(attempt, own.headers)
            return handler(own)

        response = await _asyncio.run(exchange, start)
        exchange.follow(response)
        return response

"""Guards the calls of an `httpx` client.

client = httpx.AsyncClient(transport=fuseboard.httpx.AsyncTransport(payments))
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import httpx

from . import _asyncio, _blocking, _errors
from ._exchange import Exchange, Headers, Layer, text_pairs
from ._guard import Guard
from ._native import Outcome

if TYPE_CHECKING:
    from ._native import _Failure

__all__ = ["AsyncTransport", "Refused", "Timeout", "Transport"]

_Classifier = Callable[[httpx.Response], Outcome | None]


class Refused(_errors.Refused, httpx.ConnectError):
    """A refusal, which is also an `httpx.ConnectError`."""


class Timeout(_errors.Timeout, httpx.ReadTimeout):
    """A timeout, which is also an `httpx.ReadTimeout`."""


class _Limits(dict[str, float | None]):
    """A request's timeouts. httpcore gets each as its phase begins, and has only the time left."""

    def __init__(
        self, own: dict[str, float | None], limit: Callable[[float | None], float | None]
    ) -> None:
        super().__init__({it: limit(own.get(it)) for it in ("connect", "read", "write", "pool")})
        self._limit = limit

    def get(self, phase: str, default: Any = None, /) -> Any:
        return self._limit(super().get(phase, default))


class _Exchange(Exchange[httpx.Response]):
    refused, timeout = Refused, Timeout

    def __init__(self, layer: Layer, request: httpx.Request) -> None:
        has_upload = not isinstance(request.stream, httpx.ByteStream)
        super().__init__(layer, request.method, request.headers.raw, has_upload)
        self._request = request

    def request(self, attempt: int) -> httpx.Request:
        original, headers = self._request, self._request.headers.copy()
        self.prepare(attempt, headers)
        limits = _Limits(original.extensions.get("timeout", {}), partial(self.limit, attempt))
        return httpx.Request(
            original.method,
            original.url,
            headers=headers,
            stream=original.stream,
            extensions={**original.extensions, "timeout": limits},
        )

    def head(self, value: httpx.Response) -> tuple[int, Headers]:
        return value.status_code, text_pairs(value.headers.raw)

    def failure(self, error: Exception) -> _Failure:
        if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | httpx.ProxyError):
            return "unsent"
        if isinstance(error, httpx.ReadTimeout | httpx.WriteTimeout | _asyncio.Expired):
            return "timed_out"
        is_broken = isinstance(error, httpx.NetworkError | httpx.RemoteProtocolError)
        return "transport" if is_broken else "local"

    def discard(self, value: httpx.Response) -> None:
        value.close()

    async def discard_async(self, value: httpx.Response) -> None:
        await value.aclose()

    def follow(self, response: httpx.Response) -> httpx.Response:
        if response.is_closed:
            self.end_body()
        else:
            response.stream = _Body(response, self)
        return response


class _Body(httpx.SyncByteStream, httpx.AsyncByteStream):
    """Ends the call with the body."""

    def __init__(self, response: httpx.Response, exchange: _Exchange) -> None:
        self._sync = cast(httpx.SyncByteStream, response.stream)
        self._async = cast(httpx.AsyncByteStream, response.stream)
        self._exchange = exchange
        # Other requests share an HTTP/2 connection, which asks `_Limits` before each read anyway.
        is_shared = response.http_version == "HTTP/2"
        self._network = None if is_shared else response.extensions.get("network_stream")

    @contextmanager
    def _limiting_reads(self) -> Iterator[None]:
        """httpcore fixes one timeout for all reads of an HTTP/1 body. This shortens each."""
        network, exchange = self._network, self._exchange
        if network is None or exchange.call.time_left(exchange.attempts) is None:
            yield
            return
        read = network.read
        network.read = lambda max_bytes, timeout=None: read(
            max_bytes, exchange.limit(exchange.attempts, timeout)
        )
        try:
            yield
        finally:
            del network.read

    def __iter__(self) -> Iterator[bytes]:
        chunks = iter(self._sync)
        while True:
            with self._exchange.reading(), self._limiting_reads():
                data = next(chunks, None)
            if data is None:
                return self._exchange.end_body()
            yield data

    async def __aiter__(self) -> AsyncIterator[bytes]:
        chunks, exchange = aiter(self._async), self._exchange
        while True:
            with exchange.reading(), _asyncio.Timer(exchange.call, exchange.attempts):
                data = await anext(chunks, None)
            if data is None:
                exchange.end_body()
                return
            yield data

    def close(self) -> None:
        self._exchange.drop_body()
        self._sync.close()

    async def aclose(self) -> None:
        self._exchange.drop_body()
        await self._async.aclose()


class Transport(httpx.BaseTransport):
    """Sends the requests that pass a guard through `transport`, by default an `HTTPTransport`.

    With `per_method`, each HTTP method is a resource below the guard's. `cost_header` names the
    response's header that has a call's real cost. `classify(response)` may overrule the default.
    """

    def __init__(
        self,
        guard: Guard,
        transport: httpx.BaseTransport | None = None,
        *,
        per_method: bool = False,
        cost_header: str | None = None,
        classify: _Classifier | None = None,
    ) -> None:
        self._layer = Layer(
            guard, per_method=per_method, cost_header=cost_header, classify=classify
        )
        self._inner = transport or httpx.HTTPTransport()

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        exchange, send = _Exchange(self._layer, request), self._inner.handle_request
        return exchange.follow(_blocking.run(exchange, lambda nth: send(exchange.request(nth))))

    def close(self) -> None:
        self._inner.close()


class AsyncTransport(httpx.AsyncBaseTransport):
    """Like `Transport`, for an `AsyncClient` under asyncio. It also hedges."""

    def __init__(
        self,
        guard: Guard,
        transport: httpx.AsyncBaseTransport | None = None,
        *,
        per_method: bool = False,
        cost_header: str | None = None,
        classify: _Classifier | None = None,
    ) -> None:
        self._layer = Layer(
            guard, per_method=per_method, cost_header=cost_header, classify=classify
        )
        self._inner = transport or httpx.AsyncHTTPTransport()

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        exchange, send = _Exchange(self._layer, request), self._inner.handle_async_request
        response = await _asyncio.run(exchange, lambda nth: send(exchange.request(nth)))
        return exchange.follow(response)

    async def aclose(self) -> None:
        await self._inner.aclose()

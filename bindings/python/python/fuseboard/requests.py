"""Guards the calls of a `requests` session.

session.mount("https://payments.internal/", fuseboard.requests.Adapter(payments))
"""

from __future__ import annotations

import socket
import ssl
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import requests
import urllib3
from urllib3 import exceptions

from . import _blocking, _context, _errors
from ._exchange import Exchange, Headers, Layer, text_pairs
from ._guard import Guard
from ._native import Outcome

if TYPE_CHECKING:
    from ._native import _Failure, _Stop

__all__ = ["Adapter", "Refused", "Timeout"]

_T = TypeVar("_T")


class Refused(_errors.Refused, requests.ConnectionError):
    """A refusal, which is also a `requests.ConnectionError`."""


class Timeout(_errors.Timeout, requests.ReadTimeout):
    """A timeout, which is also a `requests.ReadTimeout`."""


class _Exchange(Exchange[requests.Response]):
    refused, timeout = Refused, Timeout

    def __init__(self, layer: Layer, request: requests.PreparedRequest, is_sent_once: bool) -> None:
        has_upload = not isinstance(request.body, bytes | bytearray | str | None)
        super().__init__(layer, request.method or "GET", request.headers.items(), has_upload)
        self._request, self._is_sent_once = request, is_sent_once

    def error(self, stop: _Stop) -> _errors.Error:
        error = super().error(stop)
        if isinstance(error, requests.RequestException):
            error.request = self._request
        return error

    def head(self, value: requests.Response) -> tuple[int, Headers]:
        return value.status_code, text_pairs(value.headers.items())

    def failure(self, error: Exception) -> _Failure:
        cause = (
            error.args[0] if isinstance(error, requests.RequestException) and error.args else error
        )
        cause = cause.reason if isinstance(cause, exceptions.MaxRetryError) else cause
        is_untrusted = isinstance(cause, exceptions.SSLError) and any(
            isinstance(it, ssl.SSLCertVerificationError) for it in cause.args
        )
        # A refused connection and an unknown name are kinds of `ConnectTimeoutError`.
        if is_untrusted or isinstance(
            cause, exceptions.ConnectTimeoutError | exceptions.ProxyError
        ):
            return "unsent" if self._is_sent_once else "connect"
        if isinstance(cause, exceptions.TimeoutError):
            return "timed_out"
        is_broken = isinstance(cause, exceptions.ProtocolError | exceptions.SSLError)
        return "transport" if is_broken or isinstance(error, requests.ConnectionError) else "local"

    def discard(self, value: requests.Response) -> None:
        value.close()


class _Socket:
    """Stands in for the socket of a body, and gives each `recv` only the time left.

    One read of urllib3 makes any number of them, each with the whole of the socket's timeout.
    """

    def __init__(self, sock: socket.socket, exchange: _Exchange) -> None:
        self._sock, self._exchange = sock, exchange

    def recv_into(self, buffer: memoryview) -> int:
        left = self._exchange.call.time_left(self._exchange.attempts)
        if left == 0:
            raise TimeoutError("timed out")
        own = self._sock.gettimeout()
        self._sock.settimeout(_context.shorter(own, left))
        try:
            return self._sock.recv_into(buffer)
        finally:
            self._sock.settimeout(own)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sock, name)


class _Body:
    """Stands in for `Response.raw`, and ends the call with the body."""

    _raw: urllib3.HTTPResponse
    _exchange: _Exchange

    def __init__(self, raw: urllib3.HTTPResponse, exchange: _Exchange) -> None:
        vars(self).update(_raw=raw, _exchange=exchange)
        # No public attribute has the socket once the server has said that it will close it.
        reader: Any = raw
        for name in ("_fp", "fp", "raw"):
            reader = getattr(reader, name, None)
        if hasattr(reader, "_sock") and exchange.call.time_left(exchange.attempts) is not None:
            reader._sock = _Socket(reader._sock, exchange)

    def stream(self, *args: Any, **kwargs: Any) -> Iterator[bytes]:
        return self._chunks(self._raw.stream(*args, **kwargs))

    def read_chunked(self, *args: Any, **kwargs: Any) -> Iterator[bytes]:
        return self._chunks(self._raw.read_chunked(*args, **kwargs))

    def _chunks(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        while data := self._read(lambda: next(chunks, b"")):
            yield data

    def read(self, *args: Any, **kwargs: Any) -> bytes:
        return self._read(lambda: self._raw.read(*args, **kwargs))

    def read1(self, *args: Any, **kwargs: Any) -> bytes:
        return self._read(lambda: self._raw.read1(*args, **kwargs))

    def readinto(self, buffer: bytearray) -> int:
        return self._read(lambda: self._raw.readinto(buffer))

    def readline(self, size: int = -1) -> bytes:
        return self._read(lambda: self._raw.readline(size))

    @property
    def data(self) -> bytes:
        return self._read(lambda: self._raw.data)

    def _read(self, read: Callable[[], _T]) -> _T:
        try:
            with self._exchange.reading():
                data = read()
        except Timeout:
            self._raw.close()
            self._raw.release_conn()
            raise
        if self._raw.isclosed():
            self._exchange.end_body()
        return data

    def close(self) -> None:
        self._exchange.drop_body()
        self._raw.close()

    def __iter__(self) -> Iterator[bytes]:
        return self._chunks(iter(self._raw))

    def __enter__(self) -> _Body:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._raw, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._raw, name, value)


class Adapter(requests.adapters.HTTPAdapter):
    """An `HTTPAdapter` whose requests pass a guard. Further arguments are `HTTPAdapter`'s.

    With `per_method`, each HTTP method is a resource below the guard's. `cost_header` names the
    response's header that has a call's real cost. `classify(response)` may overrule the default.
    """

    # What `copy` and `pickle` keep. A guard belongs to its process, so pickling fails.
    __attrs__ = [*requests.adapters.HTTPAdapter.__attrs__, "_layer"]

    def __init__(
        self,
        guard: Guard,
        *,
        per_method: bool = False,
        cost_header: str | None = None,
        classify: Callable[[requests.Response], Outcome | None] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self._layer = Layer(
            guard, per_method=per_method, cost_header=cost_header, classify=classify
        )

    def send(
        self,
        request: requests.PreparedRequest,
        stream: bool = False,
        timeout: Any = None,
        verify: Any = True,
        cert: Any = None,
        proxies: Mapping[str, str] | None = None,
    ) -> requests.Response:
        if isinstance(timeout, urllib3.Timeout):
            timeouts = timeout.clone()
        else:
            connect, read = timeout if isinstance(timeout, tuple) else (timeout, timeout)
            timeouts = urllib3.Timeout(connect=connect, read=read)
        exchange = _Exchange(self._layer, request, is_sent_once=not self.max_retries.total)
        send: Callable[..., requests.Response] = super().send

        def start(attempt: int) -> requests.Response:
            copy, limits = request.copy(), timeouts.clone()
            exchange.prepare(attempt, copy.headers)
            total = limits.total if isinstance(limits.total, int | float) else None
            limits.total = exchange.limit(attempt, total)
            return send(copy, stream, limits, verify, cert, proxies)

        response = _blocking.run(exchange, start)
        response.request = request
        if response.raw.length_remaining == 0:
            exchange.end_body()
        else:
            response.raw = _Body(response.raw, exchange)
        return response

"""The agent, and its events."""

from __future__ import annotations

import atexit
import os
import time
import weakref
from collections.abc import Callable
from typing import NamedTuple

from . import _native
from ._guard import Guard
from ._native import ManualClock
from ._notices import deliver

_Path = str | os.PathLike[str] | None

_POLL = 0.01
"""The seconds between two looks at something that Rust does in the background."""
_SHUTDOWN = 3.0
"""Longer than a link takes to end."""

_RUNNING: weakref.WeakSet[_native.Agent] = weakref.WeakSet()
"""The agents to close at exit. Whatever makes calls must hold its agent, to keep it here."""


def _wait(is_over: Callable[[], bool], timeout: float | None) -> bool:
    began = time.monotonic()
    while not (result := is_over()) and (timeout is None or time.monotonic() - began < timeout):
        deliver()
        time.sleep(_POLL)
    deliver()
    return result


@atexit.register
def _close_all() -> None:
    _wait(lambda: all([agent.poll_shutdown() for agent in list(_RUNNING)]), _SHUTDOWN)


class Agent:
    """A service's end of Fuseboard: it hands out guards and keeps them current.

    It starts at once, server or no server, and raises `ValueError` for a setting that cannot work.
    Each argument wins over its `FUSEBOARD_*` variable. `defaults` is the text of a policy file that
    holds until the server says otherwise.

    It is safe to make before a fork: each child gets a link of its own at its first call.
    """

    def __init__(
        self,
        service: str,
        *,
        server: str | None = None,
        token: str | None = None,
        defaults: str | None = None,
        namespace: str | None = None,
        instance: str | None = None,
        zone: str | None = None,
        token_file: _Path = None,
        ca_file: _Path = None,
        cert_file: _Path = None,
        key_file: _Path = None,
        cache_dir: _Path = None,
        cache: bool = True,
    ) -> None:
        settings = {
            "server": server,
            "token": token,
            "defaults": defaults,
            "namespace": namespace,
            "instance": instance,
            "zone": zone,
            "token_file": token_file,
            "ca_file": ca_file,
            "cert_file": cert_file,
            "key_file": key_file,
            "cache_dir": cache_dir,
            "no_cache": None if cache else "",
        }
        if isinstance(defaults, os.PathLike):
            raise TypeError("`defaults` is the text of a policy file, not its path")
        given = [(name, os.fspath(value)) for name, value in settings.items() if value is not None]
        self._native, self._is_local = _native.Agent(service, given), False
        self._service, self._is_closed = service, False
        _RUNNING.add(self._native)
        deliver()

    @classmethod
    def local(cls, policies: str, *, clock: ManualClock | None = None) -> Agent:
        """An agent for tests, which obeys the text of this policy file and has no server."""
        agent = cls.__new__(cls)
        agent._native, agent._is_local = _native.Agent.local(policies, clock), True
        agent._service, agent._is_closed = "local", False
        return agent

    def guard(self, resource: str) -> Guard:
        """The guard of a resource. Keep it: taking it again costs a lookup."""
        guard = Guard(self._native, resource)
        deliver()
        return guard

    def ready(self, timeout: float | None = 5.0) -> bool:
        """Waits for the server's policies, and says whether they came. Guards work before that."""
        _wait(self._native.is_ready, timeout)
        has_ended = self._is_closed and self.revision is None
        return self._is_local or (self._native.is_ready() and not has_ended)

    def count_error(self, resource: str, error_class: str) -> None:
        """Counts an error that no guard saw, for the server's alerts and metrics."""
        self._native.count_error(resource, error_class)
        deliver()

    def set_defaults(self, policies: str) -> None:
        """Replaces the defaults that the agent started with. Guards keep their states."""
        self._native.set_defaults(policies)
        deliver()

    @property
    def is_connected(self) -> bool:
        """Whether the agent has a stream to the server now."""
        deliver()
        return self._native.is_connected()

    @property
    def connection_error(self) -> str | None:
        """Why the agent has no stream to the server, once an attempt to open one has failed."""
        return self._native.connection_error()

    @property
    def revision(self) -> int | None:
        """The revision of the server's policies that the guards obey, once there is one."""
        return self._native.revision()

    def events(self) -> Events:
        """Changes of states, policies and the link, from now on."""
        return Events(self)

    def close(self) -> None:
        """Sends the last counts and ends the link. Guards go on working, on their own.

        This also happens when the interpreter exits.
        """
        _wait(self._native.poll_shutdown, _SHUTDOWN)
        self._is_closed = True

    def __enter__(self) -> Agent:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<fuseboard.Agent {self._service!r}>"


class Event(NamedTuple):
    """Something that happened in an agent."""

    kind: str
    """`state_changed`, `policies_applied`, `policies_refused`, `connected`, `disconnected`, or
    `missed` if the listener fell more than 256 events behind."""
    resource: str | None = None
    before: str | None = None
    state: str | None = None
    revision: int | None = None
    reason: str | None = None


class Events:
    """An agent's events, for `for` or `async for`. Either waits, and ends when the agent closes."""

    def __init__(self, agent: Agent) -> None:
        self._agent, self._native = agent, agent._native.events()

    def poll(self) -> Event | None:
        """The next event, if one is there."""
        deliver()
        if not (fields := self._native.take()):
            return None
        get = fields.get
        revision = int(fields["revision"]) if "revision" in fields else None
        return Event(
            fields["kind"], get("resource"), get("before"), get("state"), revision, get("reason")
        )

    def __iter__(self) -> Events:
        return self

    def __next__(self) -> Event:
        while not (event := self.poll()):
            if self._agent._is_closed:
                raise StopIteration
            time.sleep(5 * _POLL)
        return event

    def __aiter__(self) -> Events:
        return self

    async def __anext__(self) -> Event:
        import asyncio

        while not (event := self.poll()):
            if self._agent._is_closed:
                raise StopAsyncIteration
            await asyncio.sleep(5 * _POLL)
        return event

"""Circuit breakers, retries and limits that a whole fleet of services shares.

An `Agent` lives in your process and decides every call there. In the background it streams
policies and the fleet's verdicts from a Fuseboard server. No call waits for that server.

The integrations are the modules `requests`, `httpx`, `aiohttp`, `grpc`, `asgi`, `wsgi` and
`prometheus`. Each is imported at its first use.
"""

from typing import TYPE_CHECKING

from . import _native
from ._agent import Agent, Event, Events
from ._attempt import Attempt
from ._context import Priority, context, priority, time_left
from ._errors import Error, Refused, Timeout
from ._guard import Guard
from ._native import ManualClock, Outcome

__all__ = [
    "Agent",
    "Attempt",
    "Error",
    "Event",
    "Events",
    "Guard",
    "ManualClock",
    "Outcome",
    "Priority",
    "Refused",
    "Timeout",
    "context",
    "priority",
    "time_left",
]
__version__ = _native.VERSION

# Tracebacks, pickles and a policy's error classes all name a class by its module.
for _class in (Agent, Attempt, Error, Event, Events, Guard, Refused, Timeout):
    _class.__module__ = __name__
del _class

if TYPE_CHECKING:
    from . import aiohttp as aiohttp
    from . import asgi as asgi
    from . import grpc as grpc
    from . import httpx as httpx
    from . import prometheus as prometheus
    from . import requests as requests
    from . import wsgi as wsgi
else:

    def __getattr__(name: str) -> object:
        if name not in ("aiohttp", "asgi", "grpc", "httpx", "prometheus", "requests", "wsgi"):
            raise AttributeError(f"module 'fuseboard' has no attribute {name!r}")
        import importlib

        return importlib.import_module(f"fuseboard.{name}")

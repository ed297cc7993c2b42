"""The same requests through each HTTP client."""

import asyncio
import copy
import io
import pickle
import threading
import time
from contextlib import asynccontextmanager

import aiohttp
import httpx
import pytest
import requests

import fuseboard
from rig import ONE_SLOT, RETRY, TOUCHY, counts, failures, guarded, has_room


@asynccontextmanager
async def by_requests(guard, method, url, headers, body, options):
    with requests.Session() as session:
        session.mount("http://", fuseboard.requests.Adapter(guard, **options))
        with session.request(method, url, headers=headers, data=body, stream=True) as response:
            yield response.status_code, lambda: asyncio.sleep(0, response.content)


@asynccontextmanager
async def by_httpx(guard, method, url, headers, body, options):
    with httpx.Client(transport=fuseboard.httpx.Transport(guard, **options), timeout=60) as client:
        with client.stream(method, url, headers=headers, content=body) as response:
            yield response.status_code, lambda: asyncio.sleep(0, response.read())


async def chunks(body):
    for chunk in body:
        yield chunk


def for_asyncio(body):
    return body if isinstance(body, bytes | None) else chunks(body)


@asynccontextmanager
async def by_async_httpx(guard, method, url, headers, body, options):
    transport = fuseboard.httpx.AsyncTransport(guard, **options)
    async with httpx.AsyncClient(transport=transport, timeout=60) as client:
        async with client.stream(
            method, url, headers=headers, content=for_asyncio(body)
        ) as response:
            yield response.status_code, response.aread


@asynccontextmanager
async def by_aiohttp(guard, method, url, headers, body, options):
    middleware = fuseboard.aiohttp.Middleware(guard, **options)
    async with aiohttp.ClientSession(middlewares=[middleware]) as session:
        async with session.request(
            method, url, headers=headers, data=for_asyncio(body)
        ) as response:
            yield response.status, response.read


# Each client with its own connection error, and the base of all its errors.
CLIENTS = {
    by_requests: (requests.ConnectionError, requests.RequestException),
    by_httpx: (httpx.ConnectError, httpx.TransportError),
    by_async_httpx: (httpx.ConnectError, httpx.TransportError),
    by_aiohttp: (aiohttp.ClientConnectionError, aiohttp.ClientError),
}
every_client = pytest.mark.parametrize("client", CLIENTS)


def send(client, guard, url, method="GET", headers=None, body=None, meanwhile=None, **options):
    async def main():
        async with client(guard, method, url, headers, body, options) as (status, read):
            if meanwhile:
                meanwhile()
            assert await read() == b"done"
            return status

    return asyncio.run(main())


@every_client
def test_only_what_is_safe_to_repeat_is_retried(client, dependency):
    for method, body, idempotent, expected in [
        ("GET", None, "", 200),
        ("PUT", b"row", "", 200),
        ("PUT", iter([b"row"]), "", 503),
        ("POST", b"row", "", 503),
        ("POST", b"row", "POST", 200),
    ]:
        dependency.script[:] = [503]
        db = guarded(RETRY, f"idempotent: [{idempotent}]")
        assert send(client, db, dependency.url, method, body=body) == expected
        assert failures(db) == {"http.503": 1}


@every_client
def test_a_post_is_retried_only_if_it_was_never_sent(client, dependency, closed_port):
    dependency.script[:] = ["drop"]
    for url, expected in [
        (f"http://{closed_port}", {"connect": 3}),
        (dependency.url, {"transport": 1}),
    ]:
        db = guarded(RETRY)
        pytest.raises(CLIENTS[client][1], send, client, db, url, "POST", body=b"row")
        assert failures(db) == expected


@every_client
def test_a_refusal_is_also_the_clients_own_connection_error(client, dependency):
    db = guarded(TOUCHY)
    dependency.script[:] = [404, 500]
    assert [send(client, db, dependency.url) for _ in range(2)] == [404, 500]
    error = pytest.raises(CLIENTS[client][0], send, client, db, dependency.url).value
    assert isinstance(error, fuseboard.Refused) and error.guard == "breaker_open"
    assert "its breaker is open" in str(error) and len(dependency.seen) == 2


@every_client
@pytest.mark.parametrize("step", ["hang", "stall"])
def test_the_timeout_covers_the_head_and_the_body(client, step, dependency):
    db = guarded("timeout: 500ms", ONE_SLOT)
    dependency.script[:] = [step]
    error = pytest.raises(CLIENTS[client][1], send, client, db, dependency.url).value
    assert isinstance(error, fuseboard.Timeout) or isinstance(error.__context__, fuseboard.Timeout)
    assert failures(db) == {"timeout": 1} and has_room(db)


@every_client
@pytest.mark.parametrize("step", ["late head", "late byte", "drip"])
def test_a_slow_body_ends_at_the_timeout(client, step, dependency):
    db, began = guarded("timeout: 1200ms", ONE_SLOT), time.monotonic()
    dependency.script[:] = [step]
    pytest.raises(CLIENTS[client][1], send, client, db, dependency.url)
    # A read that had the whole timeout to itself would end after 2.2 seconds.
    assert time.monotonic() - began < 2.2
    assert failures(db) == {"timeout": 1} and has_room(db)


@every_client
def test_a_reader_that_is_too_slow_is_not_the_dependencys_fault(client, dependency):
    db = guarded("timeout: 500ms", ONE_SLOT)
    dependency.script[:] = ["flood"]

    async def main():
        async with client(db, "GET", dependency.url, None, None, {}) as (_, read):
            await asyncio.sleep(0.6)  # This is the slow reader, and waits for nothing.
            await read()

    pytest.raises(CLIENTS[client][1], asyncio.run, main())
    assert not failures(db) and has_room(db)


def test_the_wait_for_a_pooled_connection_is_part_of_the_timeout(dependency):
    db, pool = (
        guarded("timeout: 1200ms"),
        httpx.HTTPTransport(limits=httpx.Limits(max_connections=1)),
    )
    dependency.script[:] = ["stall", "hang"]
    with httpx.Client(transport=fuseboard.httpx.Transport(db, pool)) as client:
        held = pool.handle_request(httpx.Request("GET", dependency.url))
        threading.Timer(1, held.close).start()
        began = time.monotonic()
        pytest.raises(fuseboard.Timeout, client.get, dependency.url)
        assert time.monotonic() - began < 2.2


def mounted(guard):
    session = requests.Session()
    session.mount("http://", fuseboard.requests.Adapter(guard))
    return session


@pytest.mark.parametrize(
    "read",
    [
        b"".join,
        lambda raw: raw.data,
        lambda raw: raw.readline(),
        lambda raw: b"".join(iter(raw.read1, b"")),
        lambda raw: io.BufferedReader(raw).read(4),
    ],
)
def test_any_way_to_read_a_raw_body_gives_the_slot_back(read, dependency):
    db = guarded(ONE_SLOT)
    response = mounted(db).get(dependency.url, stream=True)
    assert read(response.raw) == b"done" and has_room(db)


def test_a_response_that_is_dropped_gives_its_slot_back_at_once(dependency):
    db = guarded(ONE_SLOT, "timeout: 1m")
    session, dependency.script[:] = mounted(db), ["stall"]
    session.get(dependency.url, stream=True)
    assert has_room(db)


def test_an_error_of_requests_is_a_read_timeout_and_has_its_request(dependency):
    db = guarded("timeout: 50ms", TOUCHY)
    session, dependency.script[:] = mounted(db), ["hang"]
    for kind in (requests.ReadTimeout, requests.ConnectionError):
        error = pytest.raises(kind, session.get, dependency.url).value
        assert pickle.loads(pickle.dumps(error)).request.url == f"{dependency.url}/"


def test_a_copy_of_an_adapter_keeps_its_guard_and_pickling_one_fails_at_once(dependency):
    db = guarded()
    session = mounted(db)
    session.mount("http://", copy.copy(session.get_adapter(dependency.url)))
    assert session.get(dependency.url).ok and counts(db, "calls")["success"] == 1
    pytest.raises(TypeError, pickle.dumps, session)


@pytest.mark.parametrize("cancelled_by", ["winner", "loser"])
def test_a_hedged_response_whose_caller_is_cancelled_is_closed(cancelled_by):
    db, attempts, closed = (
        guarded("hedge: { after: 1ms }", "bulkhead: { max_concurrent: 2 }"),
        [],
        [],
    )

    class Body(httpx.AsyncByteStream):
        async def aclose(self):
            closed.append(self)

    async def main():
        async def answer(request):
            attempts.append(request)
            if len(attempts) == 1:
                try:
                    await asyncio.Future()
                finally:
                    if cancelled_by == "loser":
                        caller.cancel()
            if cancelled_by == "winner":
                caller.cancel()
            return httpx.Response(200, stream=Body())

        transport = fuseboard.httpx.AsyncTransport(db, httpx.MockTransport(answer))
        caller = asyncio.create_task(httpx.AsyncClient(transport=transport).get("http://db"))
        await asyncio.wait([caller])
        with db.attempt():
            assert caller.cancelled() and len(closed) == 1 and has_room(db)

    asyncio.run(main())


@every_client
def test_a_body_holds_the_slot_and_one_that_breaks_is_a_failure(client, dependency):
    db = guarded(ONE_SLOT)
    dependency.script[:] = ["stall", "cut"]

    def meanwhile():
        assert not has_room(db)
        dependency.released.set()

    assert send(client, db, dependency.url, meanwhile=meanwhile) == 200 and has_room(db)
    pytest.raises(CLIENTS[client][1], send, client, db, dependency.url)
    assert failures(db) == {"transport": 1} and counts(db, "calls")["success"] == 1


@every_client
def test_a_response_that_is_left_unread_gives_its_slot_back(client, dependency):
    db = guarded(ONE_SLOT)
    dependency.script[:] = ["stall"]
    pytest.raises(ZeroDivisionError, send, client, db, dependency.url, meanwhile=lambda: 1 / 0)
    assert has_room(db) and not failures(db)


@every_client
def test_priority_and_time_left_go_on_and_key_and_cost_do_not(client, dependency):
    db = guarded("key_limit: { limit: 10, per: 1h, scope: agent }")
    dependency.headers["x-tokens"] = "50"
    headers = {"Fuseboard-Key": "acme", "fuseboard-cost": "2"}
    with fuseboard.context(priority="critical", timeout=50):
        send(client, db, dependency.url, headers=headers, cost_header="x-tokens")
    [seen] = dependency.seen
    assert (
        seen["fuseboard-priority"] == "critical" and 0 < int(seen["fuseboard-timeout-ms"]) <= 50_000
    )
    assert "fuseboard-key" not in seen and "fuseboard-cost" not in seen
    pytest.raises(fuseboard.Refused, send, client, db, dependency.url, headers=headers)
    assert send(client, db, dependency.url) == 200


@every_client
def test_a_call_that_was_shed_further_on_is_neither_retried_nor_a_failure(client, dependency):
    db = guarded(RETRY)
    dependency.script[:], dependency.headers["fuseboard-refused"] = [503], "throttle"
    assert send(client, db, dependency.url) == 503 and not failures(db)


@pytest.mark.parametrize("client", [by_async_httpx, by_aiohttp])
def test_a_hedge_answers_for_an_attempt_that_hangs(client, dependency):
    db = guarded("hedge: { after: 300ms }")
    dependency.script[:] = ["hang"]
    assert send(client, db, dependency.url) == 200
    assert counts(db, "calls") == {"success": 1, "failure": 0, "ignored": 1}


def test_running_out_of_file_descriptors_is_not_the_dependencys_fault(site, dependency):
    code = f"""if True:
        import resource, requests, fuseboard
        db = fuseboard.Agent.local("policies: {{ db: {{ {TOUCHY} }} }}").guard("db")
        session, _ = requests.Session(), "".encode("idna")
        session.mount("http://", fuseboard.requests.Adapter(db))
        session.trust_env = False
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
        try:
            session.get({dependency.url!r})
        except requests.ConnectionError:
            print(db.state)"""
    assert site.python(code).stdout.read() == "closed\n"

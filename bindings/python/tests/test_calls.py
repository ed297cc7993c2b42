"""What is particular to Python in a guarded call."""

import asyncio
import contextvars
import inspect
import logging
import pickle
import threading

import prometheus_client
import pytest

import fuseboard
from rig import ONE_SLOT, RETRY, TOUCHY, counts, failures, file, guarded, has_room, until

QUEUE = "bulkhead: { max_concurrent: 1, max_wait: 1m }"


def fail(error):
    raise error


def test_a_decorator_keeps_the_signature_and_works_on_methods():
    db = guarded(RETRY)

    class Store:
        @db.repeatable
        def get(self, row: int, *, fresh: bool = False) -> int:
            """Reads a row."""
            return row

        @db
        @classmethod
        async def count(cls):
            return 3

    assert (Store().get(7), asyncio.run(Store.count())) == (7, 3)
    assert str(inspect.signature(Store.get)) == "(self, row: int, *, fresh: bool = False) -> int"
    assert Store.get.__doc__ == "Reads a row." and inspect.iscoroutinefunction(Store.count)


def test_an_attempt_in_a_generator_may_end_in_another_context():
    db = guarded(ONE_SLOT)

    def rows():
        with db.attempt():
            yield 1

    # As Starlette does with the body of a streaming response.
    body = rows()
    assert [contextvars.copy_context().run(next, body, None) for _ in range(2)] == [1, None]
    assert has_room(db) and not failures(db)


def test_a_refusal_in_a_wsgi_generator_is_answered():
    db, other, statuses = guarded(ONE_SLOT), guarded(TOUCHY), []
    other.set_override("open")

    def app(environ, start_response):
        yield other(bytes)()

    middleware = fuseboard.wsgi.Middleware(app, db)
    body = middleware({"REQUEST_METHOD": "GET"}, lambda status, *_: statuses.append(status))
    assert b"`db`" in b"".join(body) and statuses == ["503 Service Unavailable"]
    body.close()
    assert has_room(db)


def test_an_exception_passes_unchanged_and_its_class_is_its_types_name():
    db, error = guarded(RETRY), KeyError("row")
    with pytest.raises(KeyError) as raised:
        db.repeatable(fail)(error)
    assert raised.value is error and error.__context__ is None
    assert failures(db) == {"KeyError": 3}


@pytest.mark.parametrize("name", ["LookupError", "builtins.LookupError", "Key*"])
def test_a_policy_may_name_a_base_class(name):
    db = guarded(TOUCHY, f"failures: {{ record: ['{name}'] }}")
    for error, state in [(ValueError(), "closed"), (KeyError(), "open")]:
        pytest.raises(type(error), db(fail), error)
        assert db.state == state


def test_a_fallback_gets_the_error_and_the_arguments():
    db = guarded(TOUCHY)

    async def later(error, row):
        return type(error), row

    async def get(row):
        raise KeyError

    assert db(fail, fallback=lambda error, own: error is own)(KeyError()) is True
    assert asyncio.run(db(get, fallback=later)(7)) == (fuseboard.Refused, 7)


def test_a_key_and_a_cost_may_come_from_the_arguments():
    db = guarded("key_limit: { limit: 10, per: 1h, scope: agent }")
    read = db(lambda tenant, rows: rows, key=lambda tenant, rows: tenant, cost=lambda _, rows: rows)
    assert [read(7, 10), read("\udc80", 10), read(b"\xff", rows := 1)] == [10, 10, rows]
    with pytest.raises(fuseboard.Refused) as raised:
        read(7, 1)
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (copy.guard, copy.resource, copy.retry_after > 300) == ("key_limit", "db", True)
    assert pytest.raises(fuseboard.Refused, read, "acme", 2**70).value.is_too_costly


def test_mistakes_are_named_at_once():
    db = guarded()
    for options in [{"priority": "high"}, {"cost": -1}, {"deadline": float("nan")}]:
        pytest.raises(ValueError, db, len, **options)
    pytest.raises(TypeError, db, lambda: (yield)).match("generator")
    pytest.raises(TypeError, db(lambda: asyncio.sleep(0))).match("async def")
    pytest.raises(ValueError, fuseboard.Agent.local, file("timeout: 5")).match("timeout")
    pytest.raises(ValueError, fuseboard.Agent, "shop", server="ftp://host").match("http://")


def test_a_blocking_call_that_ends_late_keeps_its_result_and_counts_as_a_timeout():
    clock = fuseboard.ManualClock()
    db = guarded("timeout: 1s", RETRY, clock=clock)

    @db.repeatable
    def slow():
        left = fuseboard.time_left()
        clock.advance(2)
        return left

    assert (slow(), failures(db), fuseboard.time_left()) == (1.0, {"timeout": 1}, None)


def test_calls_inherit_a_context_and_a_task_that_outlives_it_has_no_deadline():
    db = guarded()

    async def main():
        with fuseboard.context(priority="critical", timeout=0):
            pytest.raises(fuseboard.Timeout, db(list))
            with fuseboard.context(inherit=False):
                assert db(fuseboard.priority)() is None
            task = asyncio.create_task(asyncio.to_thread(db(fuseboard.priority)))
        return await task

    assert asyncio.run(main()) == "critical"


def test_an_async_attempt_is_cut_short_and_its_task_goes_on():
    db = guarded("timeout: 10ms")

    async def main():
        with pytest.raises(TimeoutError) as raised:
            async with db.attempt():
                await asyncio.Future()
        await asyncio.sleep(0)
        return raised.value.limit, getattr(asyncio.current_task(), "cancelling", int)()

    assert (asyncio.run(main()), failures(db)) == ((0.01, 0), {"timeout": 1})


@pytest.mark.parametrize("policy", ["timeout: 1m", "hedge: { after: 1m }", "retry: {}"])
def test_cancellation_gives_back_a_slot_and_a_place_in_the_queue(policy):
    db = guarded(QUEUE, policy)

    async def main():
        started = asyncio.Event()

        @db.repeatable(fallback=lambda error: "fallback")
        async def hang():
            started.set()
            await asyncio.Future()

        tasks = [asyncio.create_task(hang()) for _ in range(3)]
        await started.wait()
        for task in tasks:
            task.cancel()
        return await asyncio.gather(*tasks, return_exceptions=True)

    assert [type(it) for it in asyncio.run(main())] == [asyncio.CancelledError] * 3
    assert db(list, deadline=5)() == [] and not failures(db)


@pytest.mark.parametrize("policy", ["timeout: 1m", RETRY])
def test_a_keyboard_interrupt_gives_the_slot_back_and_counts_as_nothing(policy):
    db = guarded(ONE_SLOT, TOUCHY, policy)
    held = pytest.raises(KeyboardInterrupt, db.repeatable(fail, fallback=print), KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt), db.attempt():
        raise KeyboardInterrupt
    assert held and has_room(db) and not failures(db)


def test_a_slot_that_a_thread_frees_wakes_the_threads_and_tasks_that_wait():
    db, done = guarded(QUEUE), []

    async def note():
        done.append("task")

    waiters = [db(lambda: done.append("thread")), lambda: asyncio.run(db(note)())]
    with db.attempt():
        for count, waiter in enumerate(waiters, 1):
            threading.Thread(target=waiter).start()
            until(lambda count=count: len(fuseboard._notices.WAITERS) == count)
    until(lambda: done == ["thread", "task"] and not fuseboard._notices.WAITERS)


def test_a_classifier_that_raises_gives_the_slot_back():
    db = guarded(ONE_SLOT)
    pytest.raises(ZeroDivisionError, db(list, classify=lambda _: 1 / 0))
    assert has_room(db)


def test_a_call_whose_guard_panics_runs_unguarded(caplog):
    db = guarded(TOUCHY, ONE_SLOT)
    job = db.attempt()._begin(False)
    job.call.panic_for_a_test()
    assert fuseboard._blocking.run(job, lambda _: "ran") == "ran"
    assert "runs unguarded" in caplog.text and has_room(db)


def test_events_logs_and_metrics_tell_of_a_trip(caplog):
    agent = fuseboard.Agent.local(file(TOUCHY))
    db, events, registry = agent.guard("db"), agent.events(), prometheus_client.CollectorRegistry()
    registry.register(fuseboard.prometheus.Collector(agent))
    pytest.raises(KeyError, db(fail), KeyError())
    agent.count_error("db", "100% full")
    agent.close()
    assert list(events) == [fuseboard.Event("state_changed", "db", "closed", "open")]
    name, level, text = caplog.record_tuples[-1]
    assert (name, level) == ("fuseboard", logging.WARNING) and "breaker refuses" in text
    assert not has_room(db) and counts(db, "refusals") == {"breaker_open": 1}
    labels = {"service": "local", "resource": "db", "class": "100% full"}
    assert registry.get_sample_value("fuseboard_agent_failures_total", labels) == 1


def test_the_decision_is_on_the_current_span(site):
    code = f"""if True:
        import fuseboard
        from opentelemetry.sdk.trace import TracerProvider
        db = fuseboard.Agent.local({file(TOUCHY)!r}).guard("db")
        with TracerProvider().get_tracer("test").start_as_current_span("request") as span:
            for _ in range(3):
                db(lambda: 1 / (not span.attributes), fallback=id)()
                print(span.attributes["fuseboard.outcome"])
        print(len(span.events))"""
    output = site.python(code).stdout.read()
    assert output.split() == ["success", "ZeroDivisionError", "breaker_open", "2"]

"""Forks, exits, signals and servers, with the real programs."""

import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from rig import PATIENCE, ROOT, until

GUNICORN = "gunicorn --preload --workers 2 --bind fd://{fd} --log-level error"
SERVERS = {
    "gunicorn": f"{GUNICORN} worker:wsgi",
    "gevent": f"{GUNICORN} --worker-class gevent worker:wsgi",
    "uwsgi": "uwsgi --master --processes 2 --die-on-term --http-socket fd://{fd} -w worker:wsgi -L",
    "uvicorn": "uvicorn --workers 2 --fd {fd} --lifespan off --log-level error worker:asgi",
}


def serve(site, name):
    with socket.create_server(("127.0.0.1", 0)) as port:
        site.spawn(*SERVERS[name].format(fd=port.fileno()).split(), pass_fds=[port.fileno()])
        return f"http://127.0.0.1:{port.getsockname()[1]}"


def get(url, **headers):
    headers = {f"fuseboard-{name}".replace("_", "-"): value for name, value in headers.items()}
    return requests.get(url, headers=headers, timeout=PATIENCE)


def connected(site):
    return {int(it["instance"].split(":")[-1]) for it in site.json("agents")["agents"]}


@pytest.mark.parametrize("name", SERVERS)
def test_each_worker_has_its_own_link_follows_the_server_and_exits_cleanly(name, site, capfd):
    site.apply("breaker: {}")
    url, results = serve(site, name), {}

    def all_say(result):
        with ThreadPoolExecutor(4) as callers:
            answers = callers.map(lambda _: get(url + "/slow").json(), range(4))
        results.update((it["pid"], it["result"]) for it in answers)
        return list(results.values()) == [result] * 2

    until(lambda: all_say("ok"))
    until(lambda: connected(site) >= set(results))
    site.run("force", "db", "open", "--for", "1h")
    until(lambda: all_say("breaker_open"))
    site.close()
    assert "panicked" not in capfd.readouterr().err


@pytest.mark.parametrize("name", ["gunicorn", "uvicorn"])
def test_middleware_sheds_load_and_carries_priority_and_time_left(name, site):
    site.run(
        "apply",
        "-",
        input="""policies:
      db: { rate_limit: { limit: 1000, per: 1s, scope: agent } }
      front: { timeout: 30s, key_limit: { limit: 1, per: 1h, scope: agent } }""",
    )
    url = serve(site, name)
    lower = get(url + "/stream?a", priority="sheddable", timeout_ms="9000").json()
    assert (lower["priority"], lower["claims"]) == ("sheddable",) * 2 and 0 < lower["left"] <= 9
    higher = get(url + "?b", priority="critical").json()
    assert (higher["priority"], higher["claims"]) == (None, None) and 9 < higher["left"] <= 30
    assert get(url + "?c", timeout_ms="0").status_code == 504
    assert get(url + "/raise?d").status_code == 500
    assert get(url + "/refused?e").headers["fuseboard-refused"] == "rate_limit"
    refused = until(lambda: [it for it in [get(url + "?f")] if it.status_code == 429])[0]
    assert refused.headers["fuseboard-refused"] == "key_limit" and refused.headers["retry-after"]
    if name == "uvicorn":
        assert get(url + "/hang?g", timeout_ms="50").status_code == 504
    until(lambda: "KeyError" in site.run("explain", "front"))


def test_celerys_children_follow_the_server(site):
    site.apply("breaker: {}")
    site.spawn(*"celery --quiet -A tasks worker --pool prefork -c 2 --without-mingle".split())
    code = "import tasks, time\nwhile True: tasks.note.delay(); tasks.note.delay(); time.sleep(0.3)"
    site.python(code)
    pids = until(lambda: len(found := list(site.folder.glob("*.ok"))) == 2 and found)
    until(lambda: connected(site) >= {int(it.stem) for it in pids})
    site.run("force", "db", "open", "--for", "1h")
    until(lambda: len(list(site.folder.glob("*.breaker_open"))) == 2)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_pool_keeps_the_policies_and_leaves_its_parent_connected(method, site):
    site.apply("rate_limit: { limit: 1, per: 1h, scope: agent }")
    code = f"""if True:
        import multiprocessing, worker
        events = worker.agent.events()
        with multiprocessing.get_context({method!r}).Pool(1) as pool:
            print(*pool.map(worker.query, [0, 0]))
        print(worker.query(), worker.agent.is_connected, events.poll())"""
    assert site.python(code).stdout.read().split() == ["ok", "rate_limit", "ok", "True", "None"]


def test_forks_beside_busy_threads_never_hang(site):
    site.apply("breaker: {}", "key_limit: { limit: 1000000, per: 1s, scope: fleet }")
    code = """if True:
        import os, sys, threading, worker
        threading.Thread(target=worker.query_for_ever, daemon=True).start()
        for _ in range(30):
            if (child := os.fork()) == 0:
                sys.exit(worker.query() != "ok" or not worker.agent.ready(60))
            assert os.waitpid(child, 0)[1] == 0"""
    assert site.python(code).wait(PATIENCE) == 0


def test_an_exit_sends_the_last_counts_beside_threads_that_still_call(site):
    site.apply("bulkhead: { max_concurrent: 1, max_wait: 1m }")
    code = """if True:
        import threading, worker
        for _ in range(4):
            threading.Thread(target=worker.query_for_ever, daemon=True).start()
        worker.agent.count_error("db", "last_words")"""
    # The server forgets a resource that has no caller.
    staying = site.agent().guard("db")
    process = site.python(code, stderr=subprocess.STDOUT)
    assert "Traceback" not in process.stdout.read() and process.wait() == 0
    until(lambda: "last_words" in site.run("explain", staying.name))


@pytest.mark.parametrize(
    "call",
    [
        "guard(lambda *_: {}['row'])",
        "fuseboard.wsgi.Middleware(lambda *_: {}['row'], guard)",
    ],
)
def test_an_exit_sends_the_last_counts_of_an_agent_that_no_variable_holds(call, site):
    site.apply("breaker: {}")
    code = f"""if True:
        import contextlib, os, atexit
        # Nothing runs after the agent's own exit hook.
        atexit.register(os._exit, 0)
        import fuseboard
        agent = fuseboard.Agent("test")
        assert agent.ready(60)
        guard = agent.guard("db")
        call = {call}
        del agent, guard
        with contextlib.suppress(KeyError):
            call({{"REQUEST_METHOD": "GET"}}, None)"""
    staying = site.agent().guard("db")
    assert site.python(code).wait(PATIENCE) == 0
    until(lambda: "KeyError" in site.run("explain", staying.name))


@pytest.mark.parametrize(
    "policy",
    [
        "bulkhead: { max_concurrent: 1, max_wait: 1h }",
        "rate_limit: { limit: 1, per: 1h, scope: agent, max_wait: 2h }",
    ],
)
def test_ctrl_c_ends_a_wait(policy, site):
    site.apply(policy)
    code = """if True:
        import signal, threading, worker
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with worker.db.attempt():
            threading.Timer(0.1, print, ["waiting"]).start()
            worker.query()"""
    process = site.python(code, stderr=subprocess.DEVNULL)
    assert process.stdout.readline() == "waiting\n"
    process.send_signal(signal.SIGINT)
    assert process.wait(PATIENCE) == -signal.SIGINT


def test_greenlets_run_while_others_wait_for_a_slot_or_a_token(site):
    site.apply(
        "bulkhead: { max_concurrent: 1, max_wait: 1m }",
        "rate_limit: { limit: 50, per: 1s, burst: 1, scope: agent, max_wait: 1m }",
    )
    code = """if True:
        from gevent import monkey; monkey.patch_all()
        import gevent, worker
        calls = [gevent.spawn(worker.query, 0.05) for _ in range(5)]
        print(*(it.value for it in gevent.joinall(calls)))"""
    assert site.python(code).stdout.read().split() == ["ok"] * 5


def test_closing_the_last_agent_stops_its_thread(site):
    code = """if True:
        import os, time, worker
        print(len(os.listdir("/proc/self/task")) > 1)
        worker.agent.close(), worker.agent.close()
        while len(os.listdir("/proc/self/task")) > 1:
            time.sleep(0.05)
        print(worker.query())"""
    assert site.python(code).stdout.read().split() == ["True", "ok"]


def test_the_example_goes_through_its_outage(site):
    output = site.spawn(sys.executable, ROOT / "bindings/python/examples/outage.py").stdout.read()
    assert "dead: all 4 workers say 'refused'" in output and "healed: all 4" in output

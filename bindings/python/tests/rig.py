"""Guards on a manual clock, a scripted dependency, and real processes."""

import json
import os
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fuseboard

ROOT = Path(__file__).parents[3]
PATIENCE = 60
RETRY = "retry: { wait: 1ms, budget: off }"
ONE_SLOT = "bulkhead: { max_concurrent: 1 }"
TOUCHY = "breaker: { minimum_calls: 1, open_for: 1h }"


def file(*sections):
    return f"policies: {{ db: {{ {', '.join(sections)} }} }}"


def guarded(*sections, clock=None):
    return fuseboard.Agent.local(file(*sections), clock=clock).guard("db")


def counts(guard, name):
    """A counter's values, by its last label."""
    series = guard._agent.metrics()
    return {it[-1][1]: value for own, it, value in series if own == f"fuseboard_agent_{name}_total"}


def failures(guard):
    return counts(guard, "failures")


def has_room(guard):
    try:
        with guard.attempt() as attempt:
            attempt.outcome = fuseboard.Outcome.ignored()
    except fuseboard.Refused:
        return False
    return True


def until(holds):
    ends = time.monotonic() + PATIENCE
    while not (result := holds()):
        assert time.monotonic() < ends
        time.sleep(0.02)
    return result


class Dependency(ThreadingHTTPServer):
    """Answers with the statuses in `script`, and then with 200. It also knows `hang`, `drop`, and
    `stall` and `cut`, which send half a body. `drip` sends a byte of a long body every 50 ms, and
    `late head` and `late byte` take a second to send that, and then stall. `flood` sends 8 MB."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.script, self.usual, self.seen, self.headers = [], 200, [], {}
        self.released = threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def handle_error(self, request, client_address):
        pass


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server = self.server
        if self.headers["transfer-encoding"]:
            while self.rfile.readline() != b"0\r\n":
                pass
            self.rfile.readline()
        self.rfile.read(int(self.headers["content-length"] or 0))
        server.seen.append(self.headers)
        step = server.script.pop(0) if server.script else server.usual
        self.close_connection = isinstance(step, str)
        if step == "hang":
            server.released.wait(PATIENCE)
        if step in ("hang", "drop"):
            return
        if step == "flood":
            self.wfile.write(b"HTTP/1.1 200 OK\r\ncontent-length: 8000000\r\n\r\n")
            return self.wfile.write(bytes(8_000_000))
        if step in ("drip", "late head", "late byte"):
            return self.answer_slowly(step)
        self.send_response(step if isinstance(step, int) else 200)
        for name, value in {"content-length": "4", **server.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"do")
        if step == "stall":
            server.released.wait(PATIENCE)
        if step != "cut":
            self.wfile.write(b"ne")

    def answer_slowly(self, step):
        wait = self.server.released.wait
        wait(1 if step == "late head" else 0)
        self.wfile.write(b"HTTP/1.1 200 OK\r\ncontent-length: 200\r\nconnection: close\r\n\r\n")
        wait(1 if step == "late byte" else 0)
        self.wfile.write(b".")
        while not wait(0.05 if step == "drip" else PATIENCE):
            self.wfile.write(b".")

    do_POST = do_PUT = do_GET

    def log_message(self, *_):
        pass


class Site:
    """A real server, and the processes around it."""

    def __init__(self, folder):
        self.folder, self.processes = folder, []
        self.env = {**os.environ, "FUSEBOARD_CACHE_DIR": "off"}
        self.env["PYTHONPATH"] += os.pathsep + str(Path(__file__).parent / "apps")
        self.url = self.listening("serve", "--listen=127.0.0.1:0", "--log-level=error")
        self.env["FUSEBOARD_SERVER"] = self.url

    def spawn(self, *command, **options):
        options = {"cwd": self.folder, "env": self.env, "stdout": subprocess.PIPE, **options}
        self.processes.append(subprocess.Popen(command, text=True, **options))
        return self.processes[-1]

    def python(self, code, **options):
        return self.spawn(sys.executable, "-u", "-c", code, **options)

    def listening(self, *arguments):
        process = self.spawn(os.environ["FUSEBOARD"], *arguments)
        return "http://" + process.stdout.readline().split()[-1]

    def run(self, *arguments, input=None):
        command = [os.environ["FUSEBOARD"], *arguments]
        return subprocess.check_output(command, env=self.env, input=input, text=True)

    def json(self, *arguments):
        return json.loads(self.run(*arguments, "-o", "json"))

    def apply(self, *sections):
        self.run("apply", "-", input=file(*sections))

    def agent(self, service="test"):
        agent = fuseboard.Agent(service, server=self.url, cache=False)
        assert agent.ready(PATIENCE)
        return agent

    def close(self):
        while self.processes:
            process = self.processes.pop()
            # After SIGTERM a proxy would serve on for some seconds.
            process.kill() if "proxy" in process.args else process.terminate()
            process.communicate(timeout=PATIENCE)

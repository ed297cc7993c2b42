"""The examples in the README and the manual, as they stand in those files."""

import re
import subprocess
import sys

import pytest

from rig import PATIENCE, ROOT, until


def blocks(page, language):
    found = re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert found
    return found


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_examples_run(page, site):
    assert site.python("\n".join(blocks(page, "python"))).wait(PATIENCE) == 0


def test_getting_starteds_service_pays_and_is_refused_once_its_dependency_stops(site):
    page = "docs/getting-started.md"
    [policies], [code] = blocks(page, "yaml"), blocks(page, "python")
    site.run("apply", "-", input=policies)
    command = sys.executable, "-u", "-m", "http.server", "--bind", "127.0.0.1", "0"
    dependency = site.spawn(*command, stderr=subprocess.DEVNULL)
    port = re.search(r"port (\d+)", dependency.stdout.readline())[1]
    assert code.count("8080") == 1
    services = [site.python(code.replace("8080", port)) for _ in range(3)]

    def all_print(text):
        lines = [it.stdout.readline() for it in services]
        assert all(lines), "a service has exited"
        return all(text in line for line in lines)

    assert all_print("paid\n")
    until(lambda: site.json("status")["resources"][0]["callers"] == 3)
    dependency.terminate()
    until(lambda: all_print("its breaker is open"))
    until(lambda: site.json("status")["resources"][0]["state"] == "open")

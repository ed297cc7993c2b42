"""The commands with their arguments, flags, variables, defaults and values, read from `-h`."""

import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

ENTRY = re.compile(r"^(?:  (?:(-\w), )?| {6})(--[\w-]+|[<\[][A-Z]\S*)(\[=| <)?", re.MULTILINE)


def lines(binary: Path) -> set[str]:
    def help_of(*command: str) -> str:
        # With an empty environment, no variable's value or terminal's width shows in it.
        text = subprocess.check_output([binary, *command, "-h"], env={}, text=True)
        return text.partition("\nExamples:")[0]

    top = help_of()
    names = re.findall(r"^  ([a-z][\w-]*)  ", top, re.MULTILINE)
    found = {f"fuseboard {line}" for line in entries(top)}
    for name in set(names) - {"help"}:
        found |= {f"fuseboard {name} {line}" for line in entries(help_of(name))}
    return found


def entries(text: str) -> Iterator[str]:
    usage = re.findall(r"^Usage: fuseboard \S+(.*)", text, re.MULTILINE)[0]
    # One line for all that is required, so that a new requirement loses it.
    required = re.findall(r"(?<!\S)(?:--[\w-]+|<--.*?\|--[\w-]+>|<[^-]\S*)", usage)
    yield "requires " + (" ".join(re.sub(r"<[A-Z][^>]*>", "_", it) for it in required) or "nothing")

    found, position = list(ENTRY.finditer(text)), 0
    for entry, end in zip(found, [it.start() for it in found[1:]] + [len(text)], strict=True):
        short, name, value = entry.groups()
        if name.startswith("--"):
            yield name + {None: "", " <": " VALUE", "[=": "[=VALUE]"}[value]
        else:
            position += 1
            many, name = name.endswith("..."), f"argument {position}"
            yield name + (" repeats" if many else "")
        if short:
            yield f"{name} short {short}"
        about = " ".join(text[entry.end() : end].split())
        for key, values in re.findall(r"\[(env|default|possible values): (.*?)=?\]", about):
            if key == "default" and " " in values:
                continue  # It describes the default, and may be reworded.
            for one in values.split(", "):
                yield f"{name} {key.replace('possible values', 'takes')} {one}"


def path_of(line: str) -> tuple[str, ...]:
    """The command, and the flag if the line is about one."""
    found = re.findall(r"^fuseboard(?: (?!requires )[a-z][\w-]*)?(?: --[\w-]+)?", line)
    return tuple(found[0].split())

"""Which breaks the changelog names.

An item's path is its name with those of its owners, such as `("Builder", "server")`.
"""

import re
from collections.abc import Callable

ItemPath = tuple[str, ...]


def section(text: str, heading: str) -> str:
    """The text below `heading`, up to the next heading of its level or above."""
    level = heading.count("#")
    pattern = rf"^{heading} *$(.*?)(?=^#{{1,{level}}} |\Z)"
    found = re.search(pattern, text, re.MULTILINE | re.DOTALL)
    return found[1] if found else ""


def names(changelog: str) -> set[ItemPath]:
    """What stands in backticks in the next release's upgrade steps."""
    prose = re.sub(r"```.*?```", "", changelog, flags=re.DOTALL)
    steps = section(section(prose, "## Unreleased"), "### Upgrade steps")
    spans = re.findall(r"`([^`]+)`", steps)
    return {tuple(re.split(r"::|[./]|\s+", span.partition("(")[0].strip())) for span in spans}


def unnamed(
    lost: set[str], built: set[str], path_of: Callable[[str], ItemPath], named: set[ItemPath]
) -> set[str]:
    """The `lost` lines that are not named. An owner's name counts if the whole owner is gone."""
    remaining = {path[:end] for path in map(path_of, built) for end in range(1, len(path) + 1)}

    def is_named(path: ItemPath) -> bool:
        gone = [path[:end] for end in range(1, len(path)) if path[:end] not in remaining]
        return any(item[start:] in named for item in [path, *gone] for start in range(len(item)))

    return {line for line in lost if not is_named(path_of(line))}

"""Compares what was built with what api/ promises. It reads cargo's messages on standard input.

Each surface is a set of lines, written so that a breaking change loses a line and any other change
only adds some.
"""

import argparse
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import changelog
import commands
import protos
import rust
from changelog import ItemPath


@dataclass
class Surface:
    file: Path
    built: bytes
    lines: Callable[[bytes], set[str]]
    # Gives the name by which the changelog may allow a line's loss. None allows no loss.
    path_of: Callable[[str], ItemPath] | None

    def forbidden(self, lost: set[str], built: set[str], named: set[ItemPath]) -> set[str]:
        return changelog.unnamed(lost, built, self.path_of, named) if self.path_of else lost


def listing(name: str, lines: set[str], path_of: Callable[[str], ItemPath]) -> Surface:
    text = "".join(f"{line}\n" for line in sorted(lines)).encode()
    return Surface(Path("api", name), text, lambda it: set(it.decode().splitlines()), path_of)


def descriptor(
    name: str, built: Path, package: str, path_of: Callable[[str], ItemPath] | None
) -> Surface:
    selected = protos.select(built.read_bytes(), package)
    return Surface(Path("api", name), selected, protos.lines, path_of)


def surfaces(docs: Path) -> list[Surface]:
    messages = [json.loads(line) for line in sys.stdin]
    if not any(message.get("success") for message in messages):
        sys.exit("the build failed")
    binary = next(
        Path(message["executable"])
        for message in messages
        if message.get("executable") and message["target"]["name"] == "fuseboard"
    )

    def descriptors(crate: str) -> Path:
        folders = (Path(message["out_dir"]) for message in messages if "out_dir" in message)
        own = next(it for it in folders if it.parent.name.rpartition("-")[0] == crate)
        return own / "descriptors.bin"

    agent = rust.lines(docs / "fuseboard_agent", Path("agent"))
    return [
        listing("fuseboard-agent.txt", agent, rust.path_of),
        listing("fuseboard.txt", rust.lines(docs / "fuseboard", Path("server")), rust.path_of),
        listing("commands.txt", commands.lines(binary), commands.path_of),
        descriptor("v1.binpb", descriptors("fuseboard-proto"), "fuseboard.v1", protos.path_of),
        descriptor("store.binpb", descriptors("fuseboard"), "fuseboard.store", None),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog=".ci/api")
    parser.add_argument("docs", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--update", action="store_true", help="record additions and named breaks")
    args = parser.parse_args()
    named = changelog.names(Path("CHANGELOG.md").read_text(encoding="utf-8"))
    broken, stale = False, []
    for surface in surfaces(args.docs):
        promised = surface.lines(surface.file.read_bytes()) if surface.file.exists() else set()
        built = surface.lines(surface.built)
        print(f"{surface.file}: {len(promised)} promises")
        forbidden = surface.forbidden(promised - built, built, named)
        for line in sorted(promised ^ built):
            print("  -" if line in forbidden else "  ~" if line in promised else "  +", line)
        broken |= bool(forbidden)
        if promised != built:
            stale.append(surface)
    if broken:
        sys.exit(
            "each line with `-` is a broken promise. Keep it or, unless it is in store.binpb, name "
            "the item in backticks under Upgrade steps in CHANGELOG.md; see api/README.md"
        )
    if stale and not args.update:
        sys.exit("api/ is stale; to record the lines with `+` and `~`, run `.ci/api --update`")
    for surface in stale:
        surface.file.write_bytes(surface.built)


if __name__ == "__main__":
    main()

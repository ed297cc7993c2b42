"""Fails if sibling files or folders of a crate import each other, directly or in a circle.

A re-export counts as an import of the module that defines the item. A module's own file and the
files inside it are one module, so they may use each other. Unit tests are left out.
"""

import graphlib
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

Module = tuple[str, ...]

CRATES = ["src", "core/src", "agent/src", "server/src", "bench/src", "tests/src"]
NOT_CODE = re.compile(r"""//[^\n]*|'(?:\\.|")'|r#".*?"#|"(?:\\.|[^"\\])*\"""", re.DOTALL)
UNIT_TESTS = re.compile(r"#\[cfg\(test\)\]\s*(?:pub\S* )?mod \w+ \{.*", re.DOTALL)
USE = re.compile(r"\buse\s+([\w\s:{},*]+);")
INLINE_PATH = re.compile(r"\b(?:crate|super)(?:::\w+)+")


def expand(tree: str) -> Iterator[tuple[str, Module]]:
    """Each name that a `use` tree binds, with its path."""
    path: list[str] = []
    groups = [0]
    name = ""
    for token in [*re.findall(r"as \w+|[\w*]+|[{},]", tree), ","]:
        if token == "{":
            groups.append(len(path))
            name = ""
        elif token in ",}":
            if name:
                yield name, tuple(path)
            if token == "}":
                groups.pop()
            del path[groups[-1] :]
            name = ""
        elif token.startswith("as "):
            name = token[3:]
        else:
            path += [token] if token != "self" or not path else []
            name = path[-1]


class Crate:
    def __init__(self, folder: Path) -> None:
        self.code: dict[Module, str] = {}
        for file in sorted(folder.rglob("*.rs")):
            parts = file.relative_to(folder).with_suffix("").parts
            if not parts[-1].endswith("tests"):
                module = parts[:-1] if parts[-1] in ("mod", "lib", "main") else parts
                code = UNIT_TESTS.sub("", NOT_CODE.sub("", file.read_text()))
                self.code[module] = self.code.get(module, "") + code
        self.uses = {
            module: [item for tree in USE.findall(code) for item in expand(tree)]
            for module, code in self.code.items()
        }

    def resolve(self, module: Module, path: Module) -> Module | None:
        """The module that defines what `path` names in `module`, or None for another crate."""
        for at, segment in enumerate(path):
            imported = dict(self.uses.get(module, [])).get(segment)
            if segment in ("crate", "super", "self"):
                module = {"crate": (), "super": module[:-1], "self": module}[segment]
            elif (*module, segment) in self.code:
                module = (*module, segment)
            elif at == 0:
                return None
            else:
                return self.resolve(module, (*imported, *path[at + 1 :])) if imported else module
        return module

    def imports(self) -> dict[Module, dict[Module, str]]:
        """For each file or folder, the siblings that it imports, each with one such import."""
        found: dict[Module, dict[Module, str]] = defaultdict(dict)
        for module, code in self.code.items():
            inline = [tuple(it.split("::")) for it in INLINE_PATH.findall(USE.sub("", code))]
            for path in [path for _, path in self.uses[module]] + inline:
                target = self.resolve(module, path) or ()
                pairs = enumerate(zip(module, target, strict=False))
                differ = (at for at, (own, other) in pairs if own != other)
                if (at := next(differ, None)) is not None:
                    example = f"{'/'.join(module)} uses {'::'.join(path)}"
                    found[module[: at + 1]].setdefault(target[: at + 1], example)
        return found


def circles(folder: Path) -> Iterator[list[str]]:
    """The imports of each circle. One import of a circle is dropped before looking for the next."""
    imports = Crate(folder).imports()
    while True:
        try:
            graphlib.TopologicalSorter(imports).prepare()
            return
        except graphlib.CycleError as error:
            steps = list(pairwise(reversed(error.args[1])))
            yield [imports[importer][imported] for importer, imported in steps]
            del imports[steps[0][0]][steps[0][1]]


def main() -> int:
    root = Path(__file__).parents[2]
    found = [(crate, circle) for crate in CRATES for circle in circles(root / crate)]
    for crate, circle in found:
        print(f"{crate}: " + "; ".join(circle))
    print(f"{len(found)} import circles")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())

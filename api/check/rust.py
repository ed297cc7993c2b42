"""A crate's features and documented items, read from rustdoc's pages.

The pages cost nothing extra, need no nightly Rust, and show re-exports as users see them.
"""

import html
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path

AUTO_TRAITS = ("Send", "Sync", "Unpin")
INCIDENTAL = re.compile(r"\b(StructuralPartialEq|Drop) for |'__pin")
MEMBER = re.compile(
    r"(?:impl.*? \{ )?(?:const |async )*(?:fn|const) (\w+)"
    r"|(?:#\[non_exhaustive\] ?)?([A-Z]\w*|\w+(?=: ))"
)
HEADER = re.compile(
    r'<section id="([^"]*)" class="([^"]*)">(?:(?!</section>).)*?'
    r'<h\d class="code-header">(.*?)</h\d>',
    re.DOTALL,
)


def lines(docs: Path, crate: Path) -> set[str]:
    features = tomllib.loads((crate / "Cargo.toml").read_text())["features"]
    found = {f"feature {name}" for name in features if name not in ("simulation", "host")}
    index = (docs / "all.html").read_text().partition('id="main-content"')[2]
    for page, path in re.findall(r'<li><a href="([^"]+)">([^<]+)</a>', index):
        found |= {f"{path}: {line}" for line in of_item((docs / page).read_text())}
    return found


def code(markup: str) -> str:
    """The text on one line, without what callers cannot depend on."""
    markup = re.sub(r'<summary.*?</summary>|<a [^>]*class="tooltip".*?</a>', "", markup)
    text = html.unescape(re.sub(r"<[^>]*>", "", re.sub(r"</?div[^>]*>", " ", markup)))
    text = " ".join(re.sub(r"// .*|#\[must_use.*?\]", "", text).split())
    text = re.sub(r"(?<=[(<]) |,? (?=\))|,(?= }|$)", "", text)
    if re.search(r"\bfn \w", text):
        text = re.sub(r"(?:(?<=\()|(?<=, ))(?:(?:mut )?[a-z_]\w*: |mut (?=self))", "", text)
    text = text.replace("Sync + Send", "Send + Sync")  # The compiler picks their order.
    return text.removeprefix("pub ").replace("] pub ", "] ")


def of_item(page: str) -> Iterator[str]:
    declaration = code(re.findall(r'<pre class="rust item-decl">(.*?)</pre>', page, re.DOTALL)[0])
    own = re.split(r'<h2 id="(?:blanket-impl|implementors|foreign-impls|aliased-type)', page)[0]
    own, _, auto = own.partition('<h2 id="synthetic-implementations"')
    if declaration.startswith("type "):
        yield declaration
    elif declaration.startswith("trait "):
        yield from of_trait(declaration, own)
    else:
        yield from of_type(declaration)
        yield from of_impls(own)
        for _, _, header in HEADER.findall(auto):
            # The conditions name private types, so only whether there are any is kept.
            impl = re.match(r"impl(?:<.*?>)? (\w+) for .*?( where |$)", code(header))
            if impl and impl[1] in AUTO_TRAITS:
                yield f"is {impl[1]}" + (" if its parts are" if impl[2] else "")


def of_trait(declaration: str, page: str) -> Iterator[str]:
    members = [(anchor, code(header)) for anchor, _, header in HEADER.findall(page)]
    yield from (member for _, member in members)
    # One line for all that an implementor must write, so that a new requirement loses it.
    required = sorted(it.partition(".")[2] for it, _ in members if not it.startswith("method."))
    yield f"{declaration.partition(' {')[0]} requires [{', '.join(required)}]"


def of_type(declaration: str) -> Iterator[str]:
    """A line for each member if more may come, and otherwise one line for all."""
    head, _, body = declaration.partition(" { ")
    members = split(body.removesuffix(" }"))
    if not body or not ("#[non_exhaustive]" in head or "/* private fields */" in members):
        yield declaration.replace("(/* private fields */);", "")
        return
    yield head
    for member in members:
        if member != "/* private fields */":
            owner = "" if re.search(r"\b(enum|struct) ", head) else f"{head.split()[-1]}."
            yield from (owner + line for line in of_type(member.removeprefix("pub ")))


def split(body: str) -> list[str]:
    members, depth = [""], 0
    for char in body.replace("->", "→"):
        depth += (char in "<({[") - (char in ">)}]")
        if char == "," and depth == 0:
            members.append("")
        else:
            members[-1] += char
    return [member.strip().replace("→", "->") for member in members]


def of_impls(page: str) -> Iterator[str]:
    impl = ""
    for anchor, classes, header in HEADER.findall(page):
        if classes == "impl":
            impl = code(header)
            if " for " in impl and not INCIDENTAL.search(impl):
                yield impl
        elif impl and ("trait-impl" not in classes or anchor.startswith("associatedtype.")):
            yield f"{impl} {{ {code(header)} }}"


def path_of(line: str) -> tuple[str, ...]:
    """The item, and its method, constant, variant or field if the line is about one."""
    if line.startswith("feature "):
        return tuple(line.split())
    item, _, rest = line.partition(": ")
    path = tuple(item.split("::"))
    member = MEMBER.match(rest)
    name = member and (member[1] or member[2])
    return (*path, name) if name and name != path[-1] else path

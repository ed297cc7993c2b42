import unittest
from collections.abc import Callable
from pathlib import Path

import changelog
import commands
import main
import protos
import rust

STEPS = "## Unreleased\n\n### Upgrade steps\n\n"
DRAIN = "fuseboard proxy --drain VALUE"
SERVER = "Builder: impl Builder { fn server(self, impl Into<String>) -> Self }"
FIELD = "a.proto: field fuseboard.v1.Hello.capabilities = 4: repeated string"


def allows(
    text: str, path_of: Callable[[str], changelog.ItemPath], lost: str, built: str = ""
) -> bool:
    return not changelog.unnamed({lost}, {built} - {""}, path_of, changelog.names(text))


class Breaks(unittest.TestCase):
    def test_an_item_is_named_with_or_without_its_owners(self) -> None:
        for name, path_of, line in [
            ("--drain", commands.path_of, DRAIN),
            ("fuseboard proxy --drain", commands.path_of, DRAIN),
            ("fuseboard get", commands.path_of, "fuseboard get requires nothing"),
            ("Builder::server()", rust.path_of, SERVER),
            ("State::Closed", rust.path_of, "State: Closed"),
            ("Stage", rust.path_of, "batch::Stage: is Unpin"),
            ("tower", rust.path_of, "feature tower"),
            ("Hello.capabilities", protos.path_of, FIELD),
            ("Policies/Get", protos.path_of, "a.proto: rpc fuseboard.v1.Policies/Get(.A) returns"),
        ]:
            self.assertTrue(allows(f"{STEPS}- `{name}` is gone.", path_of, line), name)
            self.assertFalse(allows(f"{STEPS}- {name} and `other`.", path_of, line), name)

    def test_an_owner_stands_for_its_members_only_if_it_is_gone(self) -> None:
        text = f"{STEPS}`fuseboard proxy`"
        self.assertTrue(allows(text, commands.path_of, DRAIN))
        self.assertFalse(allows(text, commands.path_of, DRAIN, "fuseboard proxy requires nothing"))

    def test_only_the_next_releases_upgrade_steps_count(self) -> None:
        for text in [
            f"{STEPS}None.\n### Changed\n`--drain`",
            "## Unreleased\n## 0.2.0\n### Upgrade steps\n`--drain`",
        ]:
            self.assertFalse(allows(text, commands.path_of, DRAIN))
        self.assertTrue(allows(f"{STEPS}```sh\n# a\n```\n`--drain`", commands.path_of, DRAIN))

    def test_no_name_allows_a_break_of_the_stored_format(self) -> None:
        store = main.Surface(Path(), b"", protos.lines, None)
        self.assertEqual(store.forbidden({FIELD}, set(), {("capabilities",)}), {FIELD})

"""What Python's tools and conventions expect of the package."""

import asyncio
import inspect
import pickle
import typing

import pytest

import fuseboard
from rig import ROOT, TOUCHY, failures, file, guarded


def test_public_classes_go_by_their_public_names():
    classes = [it for name in fuseboard.__all__ if inspect.isclass(it := getattr(fuseboard, name))]
    assert {it.__module__ for it in classes} == {"fuseboard"}
    assert b"_errors" not in pickle.dumps(fuseboard.Refused("no"))
    db, other = guarded(TOUCHY, "failures: { ignore: [fuseboard.Refused] }"), guarded(TOUCHY)
    other.set_override("open")
    pytest.raises(fuseboard.Refused, db(other(list)))
    assert db.state == "closed"


def test_public_annotations_can_be_resolved():
    for name in fuseboard.__all__:
        public = getattr(fuseboard, name)
        for member in [public, *(vars(public).values() if inspect.isclass(public) else ())]:
            member = member.fget if isinstance(member, property) else member
            if inspect.isclass(member) or inspect.isfunction(member):
                typing.get_type_hints(member)


def test_a_guards_signature_lists_its_options():
    db = guarded()
    for decorate in (db, db.repeatable):
        assert "fallback" in inspect.signature(decorate).parameters
        pytest.raises(TypeError, decorate, fallbak=id).match(r"Guard\..*fallbak")


def test_an_agents_repr_has_its_service_and_no_token(site):
    with fuseboard.Agent("shop", server=site.url, token="secret", cache=False) as agent:
        assert repr(agent) == "<fuseboard.Agent 'shop'>"
    assert repr(fuseboard.Agent.local(file())) == "<fuseboard.Agent 'local'>"


def test_an_option_that_cannot_work_is_refused_before_any_call_fails():
    db = guarded()
    pytest.raises(TypeError, db, len, fallback=0).match("`fallback`")
    pytest.raises(TypeError, db, len, classify=fuseboard.Outcome.ignored()).match("`classify`")
    pytest.raises(TypeError, db, len, fallback=asyncio.sleep).match("async def")
    pytest.raises(TypeError, db.attempt, key=lambda: "acme").match("`key`")


def test_an_object_with_an_async_call_method_is_guarded_as_a_coroutine_function():
    class Query:
        async def __call__(self):
            raise KeyError

    db = guarded()
    pytest.raises(KeyError, asyncio.run, db(Query())())
    assert failures(db) == {"KeyError": 1} and isinstance(db(Query)(), Query)


def test_a_context_inherits_from_where_it_is_entered_and_is_entered_once():
    urgent = fuseboard.context(priority="critical")
    with fuseboard.context(timeout=50), urgent:
        assert fuseboard.priority() == "critical" and 0 < fuseboard.time_left() <= 50
    pytest.raises(RuntimeError, urgent.__enter__)
    assert fuseboard.priority() is None


def test_a_task_keeps_the_deadline_of_a_context_that_is_still_open():
    async def look():
        return fuseboard.priority(), fuseboard.time_left()

    async def main():
        with fuseboard.context(timeout=0):
            with fuseboard.context(priority="sheddable"):
                task = asyncio.create_task(look())
            return await task

    assert asyncio.run(main()) == ("sheddable", 0)


def test_the_package_has_the_texts_of_its_licences():
    for name in ("LICENSE-APACHE", "LICENSE-MIT"):
        assert (ROOT / "bindings/python" / name).read_text() == (ROOT / name).read_text()


def test_outcomes_compare_by_value():
    assert fuseboard.Outcome.failure("connect") == fuseboard.Outcome.failure("connect")
    assert fuseboard.Outcome.failure("connect") != fuseboard.Outcome.failure("connect").no_retry()

"""A path is an expression that reaches its object, and a pattern matches it as a glob would."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import closure_probe as cp
from closure_probe import paths
from closure_probe.paths import Patterns

texts = st.text("ab_.[]'\"\\ 0*\n", max_size=4)
keys = st.one_of(texts, st.integers(-3, 30), st.none(), st.tuples(st.integers(0, 3), texts))
names = st.one_of(st.sampled_from(["a", "ab", "class"]), texts.filter(bool))
steps = st.one_of(
    names.map(paths.attribute),
    keys.map(paths.item),
    st.integers(0, 2).map(paths.nth),
    st.integers(0, 2).map(paths.nth_value),
)


class Bag:
    pass


def joined(root, parts):
    for part in parts:
        root /= part
    return root


def holder_of(value, step):
    if step.kind == "attribute":
        setattr(bag := Bag(), step.key, value)
        return bag
    if step.kind == "item":
        return {step.key: value}
    items = [*[None] * step.key, value]
    return items if step.kind == "nth" else dict(enumerate(items))


@given(st.lists(steps, max_size=5))
def test_the_text_of_a_path_evaluates_to_its_object(parts):
    path = joined(paths.variable("root"), parts)
    root = target = object()
    for step in reversed(path.steps):
        root = holder_of(root, step)
    assert eval(str(path), {"root": root}) is target


@given(st.lists(steps, max_size=3), st.lists(steps, max_size=3))
def test_a_path_is_within_each_path_that_it_goes_through(first, then):
    ancestor = joined(paths.SELF, first)
    path = joined(ancestor, then)
    assert path.is_within(ancestor)
    assert ancestor.is_within(path) == (not then)
    assert ancestor / path.relative_to(ancestor) == path


def test_a_name_that_only_begins_alike_is_not_within():
    assert not paths.variable("param_space_lock").is_within(paths.PARAM_SPACE)
    assert not (paths.SELF / paths.attribute("nets")).is_within(paths.SELF / paths.attribute("net"))


@given(st.text("ab.[]'0( ", min_size=1, max_size=8))
def test_what_a_describer_wrote_is_shown_unchanged(text):
    assert str(paths.from_describer(text)) == text


@given(
    st.lists(st.one_of(st.sampled_from(["a", "ab"]).map(paths.attribute), keys.map(paths.item))),
    st.data(),
)
def test_a_pattern_matches_as_a_glob_on_the_text_would(parts, data):
    path = joined(paths.SELF, parts)
    pattern = str(path)
    for _ in range(data.draw(st.integers(0, 3))):
        start = data.draw(st.integers(0, len(pattern)))
        end = data.draw(st.integers(start, len(pattern)))
        pattern = pattern[:start] + data.draw(st.sampled_from(["*", "*", "a", ""])) + pattern[end:]
    glob = ".*".join(map(re.escape, pattern.split("*")))
    patterns = Patterns(["other.*", pattern])
    is_matched = pattern in patterns.matched(patterns.after(frozenset(), path))
    assert is_matched == patterns.match(str(path)) == bool(re.fullmatch(glob, str(path)))


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://ann:hunter2@db/main",
        "redis://:hunter2@cache",
        "amqp://ann:a/b@hunter2@queue",
        "https://hunter2@git.example/repo",
        "https://files.example/data?size=3&access_token=hunter2",
        "jdbc:mysql://db/main?password=hunter2",
        b"s3://ann:hunter2@bucket",
        ("mysql://ann:hunter2@db", 3),
    ],
)
def test_a_key_with_a_password_is_in_no_path(url):
    engines = {"https://files.example/a?size=3": bytes(10**5), url: bytes(10**6)}
    report = cp.measure(lambda config: engines, {"source": {url: bytes(10**7)}})
    assert "hunter2" not in f"{report.to_text(None)} {report.to_dict()} {report.to_html()}"
    assert "list(engines.values())[1]" in report
    assert "engines['https://files.example/a?size=3']" in report

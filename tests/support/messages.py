"""Checking what an error says."""

import re

import pytest

import ortpy


def assert_mentions(message, *facts):
    """Each fact is a text, an integer, or a tuple of accepted alternatives."""

    def found(fact):
        if isinstance(fact, tuple):
            return any(found(alternative) for alternative in fact)
        if isinstance(fact, int):
            sign = "" if fact >= 0 else "-"
            return re.search(rf"(?<!\d){sign}{abs(fact)}(?!\d)", message) is not None
        return fact.lower() in message.lower()

    missing = [fact for fact in facts if not found(fact)]
    assert not missing, f"the error does not mention {missing}: {message}"


def error_of(action):
    """The message of the error that `action` must raise."""
    with pytest.raises(ortpy.Fail) as caught:
        action()
    return str(caught.value)

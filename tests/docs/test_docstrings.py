"""Every public name tells its arguments, and has real types for them."""

import inspect
import re

import pytest

from tests.docs.pages import API, PUBLIC, docstring

each_name = pytest.mark.parametrize("name", PUBLIC)


def parameters(name):
    return API["parameters"](name.removeprefix("hfvision.").removeprefix("transforms."), PUBLIC[name]) or ()


@each_name
def test_every_argument_is_described(name):
    text = docstring(PUBLIC[name])
    described = re.findall(r"^    \*{0,2}(\w+): \S", text, re.MULTILINE)
    assert text
    assert [own.name for own in parameters(name) if own.name not in described] == []


@each_name
def test_no_argument_or_result_is_plainly_of_any_type(name):
    """Further keyword arguments may be, as their names decide."""
    value = PUBLIC[name]
    code = value.__init__ if inspect.isclass(value) else getattr(value, "fget", value)
    annotations = getattr(code, "__annotations__", {})
    named = [own.name for own in parameters(name) if own.kind is not own.VAR_KEYWORD]
    assert [own for own in (*named, "return") if str(annotations.get(own)) in ("Any", "typing.Any")] == []

import pytest
import yaml

from hfvision.shards.card import edit_yaml


@pytest.mark.parametrize(
    ("text", "new", "expected"),
    [
        ("a: 1  # one\nb: 'x'\n", {"a": 2, "b": "x"}, "a: 2  # one\nb: 'x'\n"),
        ("a:\n- 1  # one\n# next\nb: 2\n", {"a": [1, 3], "b": 2, "c": 4}, "a:\n- 1  # one\n- 3\n# next\nb: 2\nc: 4\n"),
        ("a:\n    - 1\n    - 2\n# next\nb: 2\n", {"a": [5], "b": 2}, "a:\n    - 5\n# next\nb: 2\n"),
        ("a: [1, 2]  # flow\n", {"a": [1, 2, "\u00e9"]}, 'a: [1, 2, "\u00e9"]  # flow\n'),
        ("a: |\n  long\n  text\n\n# next\nb: 1\n", {"a": "new", "b": 1}, 'a: "new"\n\n# next\nb: 1\n'),
        ("a:\nb: 1  # one\n", {"a": {"c": 2}, "b": 1}, 'a:  {"c": 2}\nb: 1  # one\n'),
        ("# tied\na: &n 1\nb: *n\n", {"a": 2, "b": 1}, "# tied\na: 2\nb: 1\n"),
        ("# only\n", {"a": 1}, "# only\na: 1\n"),
    ],
)
def test_values_change_and_comments_stay(text, new, expected):
    assert edit_yaml(text, new) == expected and yaml.safe_load(expected) == new

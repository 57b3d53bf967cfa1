"""Whether a rerun names the teacher that its run was trained with."""

import pytest

from selfkd_plugin.training.completion import _may_be_same_file


@pytest.mark.parametrize(
    ("recorded", "given", "expected"),
    [
        ("a", "copy", True),
        ("deleted", "a", True),
        ("a:b", "copy:b", True),
        ("a", "b", False),
        ("a", "a:b", False),
        ("a:b", "a:copy", False),
    ],
)
def test_teachers_are_compared_member_by_member(recorded, given, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, content in ("a", "1"), ("copy", "1"), ("b", "2"):
        (tmp_path / name).write_text(content)
    assert _may_be_same_file(recorded, given) == expected

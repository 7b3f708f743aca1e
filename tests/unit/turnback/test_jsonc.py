"""Format-preserving edits of JSON with comments."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from turnback.harnesses.install.jsonc import JsoncDocument

# Whitespace, and comments that contain JSON's delimiters.
PADDING = st.lists(st.sampled_from([" ", "\n", "\t", "// a, ]\n", '/* " } */']), max_size=3).map("".join)


@settings(deadline=None, derandomize=True)
@given(st.lists(st.tuples(PADDING, PADDING), min_size=1, max_size=3), st.booleans(), PADDING, st.data())
def test_append_and_remove_with_any_padding_preserve_text(paddings, has_trailing_comma, final_padding, data):
    elements = ",".join(f"{prefix}{index}{suffix}" for index, (prefix, suffix) in enumerate(paddings))
    text = f"[{elements}{',' * has_trailing_comma}{final_padding}]"
    expected = list(range(len(paddings)))
    document = JsoncDocument(text)

    document.append_item((), None, {"a": [1]})
    assert document.get_value(()) == [*expected, {"a": [1]}]
    document.remove_item((len(paddings),))
    assert document.text == text

    removed_index = data.draw(st.sampled_from(expected))
    expected.remove(removed_index)
    document.remove_item((removed_index,))
    assert document.get_value(()) == expected
    assert document.text.count("/") == text.count("/")


@pytest.mark.parametrize("text", ["", "// comment", "// comment\n"])
def test_remove_root_after_create_root_restores_text(text):
    document = JsoncDocument(text)
    assert not document.has_root()
    document.create_root()
    assert document.get_value(()) == {}
    document.remove_root()
    assert document.text == text


def test_replace_source_with_duplicate_keys_changes_last():
    document = JsoncDocument('{"a": 1, /* "a": 2 */ "a": "// text"}')
    assert document.get_source(("a",)) == '"// text"'
    document.replace_source(("a",), "3")
    assert document.text == '{"a": 1, /* "a": 2 */ "a": 3}'


def test_syntax_error_after_comment_reports_original_position():
    with pytest.raises(ValueError, match="line 3 column 9"):
        JsoncDocument('/* one\ntwo */ {\n/* x */ a": 1}')

import tomllib

import pytest

from pdaf_hw.errors import InputError
from pdaf_hw.module import Module, load_module
from pdaf_hw.storage.schema import MAX_DOCUMENT_BYTES, load_json, save_toml


def test_saved_arrays_are_on_one_line_and_strings_are_unchanged(tmp_path):
    table = {"name": "a,\n  [\n b", "left": [[0, 0], [8, 8]], "views": [{"at": [1, 2]}]}
    save_toml(tmp_path / "a.toml", table)
    text = (tmp_path / "a.toml").read_text()
    assert tomllib.loads(text) == table
    assert "left = [[0, 0], [8, 8]]\n" in text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('name = "a"'.encode("utf-16"), "save it as UTF-8"),
        (b"#" * (MAX_DOCUMENT_BYTES + 1), "limit"),
        ('# a\nname =\xa0"a"'.encode(), r"line 2.*near 'name =\\xa0"),
        (b'format = "1"', "format: should be 1; found '1'"),
        (b"", "name: this is missing"),
    ],
    ids=["utf-16", "huge", "no-break space", "quoted number", "empty"],
)
def test_an_unparsable_file_gives_a_specific_message(tmp_path, content, message):
    (tmp_path / "a.toml").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_module(tmp_path / "a.toml")


def test_a_json_key_given_twice_is_refused(tmp_path):
    (tmp_path / "a.json").write_text('{"name": "a", "sensor": [64, 64], "name": "b"}')
    with pytest.raises(InputError, match="'name' is given twice"):
        load_json(tmp_path / "a.json", Module)

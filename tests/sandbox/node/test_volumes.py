import pytest

from specrelease_sandbox.node.environment import ConfigError
from specrelease_sandbox.node.volumes import File, select_keys, write_files


def test_items_choose_keys_and_their_paths():
    source = {"name": "map", "items": [{"key": "a", "path": "in/here", "mode": 0o500}]}
    assert select_keys({"a": b"1", "b": b"2"}, source) == {"in/here": File(b"1", 0o500)}
    assert select_keys({}, source | {"optional": True}) == {}
    with pytest.raises(ConfigError, match='"map" has no key a'):
        select_keys({}, source)


def test_an_update_replaces_changed_files_and_removes_dropped_ones(tmp_path):
    write_files(tmp_path / "volume", {"a": File(b"old"), "b": File(b"dropped")}, 0o444)
    with (tmp_path / "volume/a").open() as reader:
        write_files(tmp_path / "volume", {"a": File(b"new")}, 0o444)
        assert reader.read() == "old"
    assert {path.name: path.read_text() for path in (tmp_path / "volume").iterdir()} == {"a": "new"}

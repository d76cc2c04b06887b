import json

from specrelease_sandbox.fetcher import is_whole


def test_a_snapshot_is_whole_only_with_every_shard(tmp_path):
    for name in ("config.json", "tokenizer.json"):
        (tmp_path / name).touch()
    assert not is_whole(tmp_path)
    index = {"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    (tmp_path / "1.safetensors").touch()
    assert not is_whole(tmp_path)
    (tmp_path / "2.safetensors").touch()
    assert is_whole(tmp_path)

from specrelease_sandbox.node.rootfs import Mount, uncovered


def restored(mounts, needed):
    return [mount.target for mount in uncovered(mounts, needed)]


def test_what_an_empty_dir_would_hide_comes_back_once(tmp_path):
    venv = tmp_path / "checkout/venv"
    venv.mkdir(parents=True)
    scratch = Mount("/anywhere", str(tmp_path), read_only=False, is_scratch=True)
    needed = [venv, venv.parent, tmp_path, tmp_path / "absent"]
    assert restored([scratch], needed) == [str(venv.parent)]


def test_a_volume_with_contents_of_its_own_wins_over_the_host(tmp_path):
    (tmp_path / "model").mkdir()
    assert restored([Mount("/anywhere", str(tmp_path), read_only=True)], [tmp_path / "model"]) == []

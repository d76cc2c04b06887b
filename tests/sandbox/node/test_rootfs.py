from pathlib import Path

from specrelease_sandbox.node.rootfs import Mount, uncovered


def restored(mounts, needed, home=Path("/home/someone")):
    return [mount.target for mount in uncovered(mounts, needed, home)]


def test_what_an_empty_dir_would_hide_comes_back_once(tmp_path):
    venv = tmp_path / "checkout/venv"
    venv.mkdir(parents=True)
    scratch = Mount("/anywhere", str(tmp_path), read_only=False, is_scratch=True)
    needed = [venv, venv.parent, tmp_path, tmp_path / "absent"]
    assert restored([scratch], needed) == [str(venv.parent)]


def test_a_volume_with_contents_of_its_own_wins_over_the_host(tmp_path):
    (tmp_path / "model").mkdir()
    assert restored([Mount("/anywhere", str(tmp_path), read_only=True)], [tmp_path / "model"]) == []


def test_no_needed_path_brings_in_the_whole_home(tmp_path):
    (home := tmp_path / "home").mkdir()
    (home / "model").mkdir()
    assert restored([], [tmp_path, home, home / "model"], home) == [str(home / "model")]


def test_every_link_on_the_way_to_a_needed_file_comes_too(tmp_path):
    (tmp_path / "c").touch()
    (tmp_path / "b").symlink_to("c")
    (tmp_path / "a").symlink_to("b")
    assert restored([], [tmp_path / "a"]) == [str(tmp_path / name) for name in "abc"]

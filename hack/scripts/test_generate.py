from hack.scripts.generate import generated_files


def test_the_generated_files_are_not_stale():
    stale = [path.name for path, text in generated_files().items() if path.read_text() != text]
    assert not stale, "run `make generate`"

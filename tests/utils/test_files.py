from pathlib import Path
from types import SimpleNamespace

import pytest

from cpc import CPCError
from cpc.utils.files import atomic_directory, hash_module_source, lock_directory


def write_output(directory):
    with atomic_directory(directory, "a.json") as staging:
        for name in "a.json", "b.bin":
            (staging / name).write_text(name)


def test_atomic_directory_refuses_locked_or_finished_directory(tmp_path):
    with lock_directory(tmp_path), pytest.raises(CPCError, match="another job"):
        write_output(tmp_path)
    write_output(tmp_path)
    with pytest.raises(CPCError, match="not empty"):
        write_output(tmp_path)


@pytest.mark.parametrize("failing_name", [".cpc-commit", "b.bin", "a.json"])
def test_atomic_directory_allows_rerun_after_interruption(tmp_path, monkeypatch, failing_name):
    rename = Path.rename

    def interrupt_rename(path, target):
        if target.name == failing_name:
            raise KeyboardInterrupt
        return rename(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", interrupt_rename)
        with pytest.raises(KeyboardInterrupt):
            write_output(tmp_path)
    assert not (tmp_path / "a.json").exists()
    write_output(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} - {".cpc-lock"} == {"a.json", "b.bin"}


def test_hash_module_source_follows_imports_into_subdirectories(tmp_path):
    (tmp_path / "helpers").mkdir()
    (tmp_path / "plugin.py").write_text("def load():\n    from helpers import filters")
    (tmp_path / "helpers/filters.py").write_text("from .gain import GAIN")
    module = SimpleNamespace(__file__=str(tmp_path / "plugin.py"))
    hashes = set()
    for gain in 1, 2:
        (tmp_path / "helpers/gain.py").write_text(f"GAIN = {gain}")
        hashes.add(hash_module_source(module))
    (tmp_path / "unrelated.py").touch()
    assert len(hashes | {hash_module_source(module)}) == 2

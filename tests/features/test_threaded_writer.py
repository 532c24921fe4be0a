"""`ThreadedWriter`, which extraction uses on a GPU."""

from contextlib import closing

import numpy as np
import pytest

from cpc.features.store import JournalEntry
from cpc.features.writers import PerItemWriter, ThreadedWriter


def write_interleaved(writer, arrays):
    """Append one row of each array in turn, then finish them all, except `discarded.npy`."""
    with closing(ThreadedWriter(writer)) as threaded_writer:
        for row in range(3):
            for name, array in arrays.items():
                threaded_writer.append_rows(name, array[row : row + 1])
        for name in arrays:
            if name == "discarded.npy":
                threaded_writer.discard_item(name)
            else:
                threaded_writer.finish_item(JournalEntry(name, "", 3, name))
        threaded_writer.flush()


def test_rows_of_each_item_stay_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr("cpc.features.writers._MAX_PENDING_BYTES", 100)
    values = np.random.default_rng(0).random((100, 3, 2), np.float32)
    arrays = {f"{index}.npy": array for index, array in enumerate(values)}
    entries = []
    writer = PerItemWriter(tmp_path, entries.append, ())
    write_interleaved(writer, arrays | {"discarded.npy": values[0]})
    assert {entry.name for entry in entries} == {p.name for p in tmp_path.iterdir()} == {*arrays}
    np.testing.assert_array_equal([np.load(tmp_path / name) for name in arrays], values)


def test_item_with_failed_write_is_not_committed(tmp_path):
    class FailingWriter(PerItemWriter):
        def append_rows(self, name, rows):
            if rows[0, 0] == 1:
                raise OSError("No space left on device")
            super().append_rows(name, rows)

    entries = []
    arrays = {"a.npy": np.arange(3, dtype=np.float32)[:, None]}
    with pytest.raises(OSError, match="No space"):
        write_interleaved(FailingWriter(tmp_path, entries.append, ()), arrays)
    assert not entries
    assert not list(tmp_path.iterdir())

"""Recovery from a full disk, simulated by a file size limit that fails a write midway."""

import resource
from contextlib import contextmanager

import numpy as np
import pytest

import cpc
from cpc.training.metrics import open_metric_writer, read_metric_history
from cpc.utils.files import lock_directory
from support import read_rows, snapshot_directory, train_tiny, write_audio


@contextmanager
def limit_file_size(max_bytes):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, before[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_failed_checkpoint_keeps_previous_checkpoint(corpus, run):
    before = snapshot_directory(run)
    with limit_file_size(50_000):
        train_tiny(corpus, run, steps=210)
    assert snapshot_directory(run) == before
    assert not list(run.rglob("*partial"))


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_failed_metric_write_raises_once_and_log_stays_readable(tmp_path):
    with limit_file_size(1000), open_metric_writer(tmp_path, 0) as write_metrics:
        for step in range(100):
            write_metrics(step, "train", {"loss": 1.0})
    with open_metric_writer(tmp_path, 2) as write_metrics:
        write_metrics(2, "train", {"loss": 2.0})
    assert read_metric_history(tmp_path).curves == {"train/loss": {0: 1.0, 1: 1.0, 2: 2.0}}


@pytest.mark.parametrize("shards", [False, True])
def test_failed_extraction_keeps_finished_features(run, tmp_path, shards):
    data = tmp_path / "data"
    out = tmp_path / "out"
    write_audio(data / "short.wav")
    cpc.extract(run, data, out, shards=shards)
    before = snapshot_directory(out)
    write_audio(data / "long.wav", 8)
    with limit_file_size(50_000):
        cpc.extract(run, data, out, shards=shards)
    assert snapshot_directory(out) == before
    assert not list(out.rglob("*partial"))
    result = cpc.extract(run, data, out, shards=shards)
    assert (result.written, result.reused) == (1, 1)
    assert [len(np.load(out / row["features"])) for row in read_rows(result.index)] == [800, 100]


def test_train_rejects_locked_run(corpus, run):
    with lock_directory(run), pytest.raises(cpc.CPCError, match="another job is writing"):
        train_tiny(corpus, run, steps=210)

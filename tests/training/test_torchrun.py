"""A real two-rank torchrun job, compared with a single process."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import cpc
from cpc.training.run_directory import read_train_state
from support import read_rows, train_tiny
from training import torchrun_worker


@pytest.fixture(scope="module")
def job(corpus, captions, tmp_path_factory):
    """Run the job on a moved corpus. Return its directory, each rank's results, and stderr."""
    directory = tmp_path_factory.mktemp("job")
    train_tiny(corpus, directory / "resumed", torchrun_worker.PLAIN_CPC, steps=20, precision="fp32")
    moved = shutil.copytree(corpus, directory / "moved")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    process = subprocess.run(
        [*torchrun, "--local-addr=127.0.0.1", torchrun_worker.__file__, moved, captions, directory],
        env=os.environ
        | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])},
        capture_output=True,
        text=True,
        check=False,
    )
    assert process.returncode == 0, process.stderr
    return directory, [torch.load(directory / f"{rank}.pt") for rank in (0, 1)], process.stderr


def assert_gradients_close(actual, expected, tolerance=1e-5):
    """`tolerance` is relative to the largest gradient, so that small gradients cannot pass."""
    max_gradient = max(gradient.abs().max().item() for gradient in expected[1:])
    torch.testing.assert_close(actual[0], expected[0])
    torch.testing.assert_close(actual[1:], expected[1:], rtol=0, atol=tolerance * max_gradient)


@pytest.mark.parametrize("case", torchrun_worker.CASES)
@pytest.mark.parametrize("accumulate", [1, 2])
def test_gradients_match_single_process(job, captions, case, accumulate):
    expected = torchrun_worker.compute_gradients(case, captions, accumulate=accumulate)
    for results in job[1]:
        # Batch norm over a few rows magnifies rounding.
        assert_gradients_close(
            results[case, accumulate],
            expected,
            1e-4 if case in torchrun_worker.BATCH_NORM_CASES else 1e-5,
        )


@pytest.mark.parametrize("case", ["plain", "series", "modified"])
def test_accumulation_preserves_gradients_with_negatives_from_sequence_or_pool(case):
    assert_gradients_close(
        torchrun_worker.compute_gradients(case, accumulate=3),
        torchrun_worker.compute_gradients(case),
    )


@pytest.mark.parametrize("case", ["batch", "image"])
def test_activation_checkpointing_preserves_gradients(case):
    assert_gradients_close(
        torchrun_worker.compute_gradients(case, recompute=True),
        torchrun_worker.compute_gradients(case),
    )


def test_run_resumes_with_larger_world_size_and_moved_corpus(job, corpus, tmp_path):
    directory, results, stderr = job
    assert "resuming from step 15" in stderr
    resumed = cpc.load(directory / "resumed", "cpu")
    single_process = train_tiny(
        corpus, tmp_path, torchrun_worker.PLAIN_CPC, steps=40, precision="fp32"
    )
    assert results[0]["model"] == results[1]["model"] == resumed.digest()
    towers = (model.network.tower.state_dict() for model in (resumed, single_process))
    torch.testing.assert_close(*towers, rtol=0, atol=2e-4)


def test_ranks_stop_early_together_and_share_selected_weights_and_thresholds(job):
    directory, (first, second), _ = job
    saved = cpc.load(directory / "overfit", "cpu")
    assert first["early_stopping"] == second["early_stopping"] == saved.digest()
    assert read_train_state(directory / "overfit").step == 64


def test_ranks_stop_together_on_budget_signal_and_error(job):
    _, (first, second), stderr = job
    assert first["step_count"] == second["step_count"] > 0
    assert first["status"] == second["status"] == 143
    assert stderr.count("to resume with the same command, at step 6") == 1
    assert first["output_error"] == second["output_error"]
    assert (first["quiet"], second["quiet"]) == (False, True)


def test_train_rejects_ranks_with_different_corpora(job):
    assert all("needs the same corpus" in results["corpus_error"] for results in job[1])
    assert not (job[0] / "uneven").exists()


def test_extract_shards_items_and_writes_one_index(job):
    directory, results, _ = job
    rows = read_rows(directory / "features/index.csv")
    model = cpc.load(directory / "resumed")
    assert results[1]["extracted"] == len(rows) == 20
    assert len({row["features"] for row in rows}) == 2
    for row, expected in zip(rows, model.encode_batch([r["source"] for r in rows]), strict=True):
        values = np.load(directory / "features" / row["features"])[int(row["first_row"]) :]
        np.testing.assert_allclose(values[: int(row["frames"])], expected.values, atol=1e-4)


def test_train_rejects_more_shards_than_rows(corpus, tmp_path):
    with pytest.raises(cpc.CPCError, match=r"batch size is 8, but .* at least 9"):
        train_tiny(corpus, tmp_path, steps=1, accumulate=9)
    train_tiny(corpus, tmp_path, {"training.batch_size": 9}, steps=1, accumulate=9)

"""Training subprocesses, stopped by real signals at deterministic points."""

import multiprocessing
import os
import signal

import pytest

import cpc
from self_signaling import run_command
from support import TINY_FLAGS, train_tiny

STEP_COUNT = 40


@pytest.fixture(scope="module")
def run(corpus, tmp_path_factory):
    """An uninterrupted run."""
    return train_tiny(corpus, tmp_path_factory.mktemp("run"), steps=STEP_COUNT).folder


def run_until_signal(corpus, out, method, breakpoint_index, stop):
    """Return the process's stderr. Forking from a server saves the seconds that imports take."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([run_command.__module__])
    arguments = ["train", "speech", corpus, "--out", out, "--steps", STEP_COUNT, "--device", "cpu"]
    log_path = out.with_suffix(".log")
    options = dict(os.environ), log_path, method, breakpoint_index, stop
    process = context.Process(target=run_command, args=([*arguments, *TINY_FLAGS], *options))
    process.start()
    process.join()
    assert process.exitcode in (-stop, 128 + stop), log_path.read_text()
    return log_path.read_text()


def assert_resume_matches(run, corpus, out):
    train_tiny(corpus, out, steps=STEP_COUNT)
    assert (out / "model.safetensors").read_bytes() == (run / "model.safetensors").read_bytes()
    assert not list(out.rglob("*partial"))


def test_repeatedly_killed_run_matches_uninterrupted_run(corpus, run, tmp_path):
    # Every change to a run is a rename. These fall around its first files and around later saves.
    for breakpoint_index in (0, 3, 7, 5, 9):
        run_until_signal(
            corpus, tmp_path / "out", "pathlib:Path.replace", breakpoint_index, signal.SIGKILL
        )
    assert_resume_matches(run, corpus, tmp_path / "out")


@pytest.mark.parametrize(
    ("stop", "step"), [(signal.SIGINT, 3), (signal.SIGTERM, 32), (signal.SIGKILL, 34)]
)
def test_run_signaled_during_step_matches_uninterrupted_run(corpus, run, tmp_path, stop, step):
    out = tmp_path / "out"
    stderr = run_until_signal(
        corpus, out, "cpc.training.trainer:Trainer.train_step", 2 * step, stop
    )
    if stop != signal.SIGKILL:
        assert f"at step {step + 1}. The model is in" in stderr
    model = cpc.load(out)
    assert model.digest() != model.untrained().digest()
    assert_resume_matches(run, corpus, out)

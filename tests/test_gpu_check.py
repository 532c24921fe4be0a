"""The job runner of `make gpu-check`, and its list of commands."""

import importlib
import shlex
import time
from pathlib import Path

import pytest

from cpc.cli.options import Parser, parse_settings
from cpc.registry import get_registry


@pytest.fixture
def import_benchmark(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).with_name("benchmarks"))
    return importlib.import_module


def test_runner_continues_after_failure_and_timeout(import_benchmark, tmp_path, capsys):
    gpu_check, gpu_jobs = map(import_benchmark, ["gpu_check", "gpu_jobs"])
    runner = gpu_check.JobRunner(tmp_path, tmp_path / "log")
    for name, code, timeout in [
        ("failing", "raise ValueError('invalid value')", 60),
        ("blocked", "import time; time.sleep(60)", 0.1),
        ("step, baseline", """print('{"step": 0.012}')""", 60),
        ("step, graph", """print('{"step": 0.003}')""", 60),
    ]:
        runner.run_job(gpu_jobs.Job(name, ("-S", "-c", code), timeout), time.monotonic() + 60)
    runner.run_job(gpu_jobs.Job("late", ("-c", "pass")), time.monotonic())
    capsys.readouterr()
    gpu_check.print_summary(runner)
    assert capsys.readouterr().out.splitlines()[3:] == [
        "| step, graph | 3.00 ms, 4.0 times as fast as the baselines |",
        "FAILED failing: ValueError: invalid value",
        "FAILED blocked: timeout of 0 s",
        "FAILED late: not started before the timeout",
        f"2 of 5 jobs passed. The log is {tmp_path / 'log'}.",
    ]
    assert "Traceback" in (tmp_path / "log").read_text()


def test_command_lines_are_valid_and_cover_every_command(import_benchmark):
    stages = import_benchmark("gpu_jobs").list_command_lines("cuda")
    lines = [shlex.split(line) for stage in stages for line in stage]
    assert {words[0] for words in lines} == set(get_registry().list_names("command"))
    for name, *words in lines:
        parser = Parser(prog=name)
        get_registry().load_target("command", name).add_arguments(parser)
        parser.parse_args(parse_settings(parser, words)[0])

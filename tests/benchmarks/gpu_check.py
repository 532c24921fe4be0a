"""Run the GPU tests, every command and the benchmark table, within a time limit.

Each job is a process, so a crash or a corrupted CUDA context fails only that job. Tests and
commands run concurrently. Timed jobs then run one at a time. The summary is printed last.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import cache_from_source
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import torch
from gpu_jobs import (
    list_command_stages,
    list_preparation_jobs,
    list_scoring_jobs,
    list_timed_jobs,
    make_test_job,
    write_corpora,
)
from harness import print_row

from cpc.device import DeviceConfig
from cpc.errors import CPCError

SECTIONS = "tests", "commands", "benchmarks"
TIMEOUT_SECONDS = 450
CONCURRENT_FRACTION = 0.4
"""The fraction of the timeout after which tests and commands are stopped, if benchmarks follow."""
SCORING_SECONDS = 40
"""Time that is reserved for the probes of the models that the benchmarks train."""
THREADS_PER_CONCURRENT_JOB = 2
MAX_SUMMARY_FAILURES = 25


@dataclass
class JobRunner:
    """Runs jobs in `work_directory`, and writes their output to one log file."""

    work_directory: Path
    log_path: Path
    outputs: dict[str, str] = field(default_factory=dict)
    """The output of each job that has ended, by name."""
    errors: dict[str, str] = field(default_factory=dict)
    """A one-line reason for each job that failed or did not start, by name."""

    def run_job(self, job, deadline, thread_count=None):
        """Run `job` until its timeout or the `time.monotonic` value `deadline`. Never raise."""
        start_time = time.monotonic()
        if (timeout := min(job.timeout, deadline - start_time)) <= 0:
            output, error = "", "not started before the timeout"
        else:
            output, error = self._run_process(job, timeout, thread_count)
        self.outputs[job.name] = output
        if error:
            self.errors[job.name] = error
        status = f"{'FAILED' if error else 'ok'} {job.name} ({time.monotonic() - start_time:.0f} s)"
        print(status, flush=True)
        with self.log_path.open("a") as log:
            log.write(f"==== {status}: python {' '.join(map(str, job.arguments))}\n{output}\n")

    def run_concurrently(self, jobs, deadline):
        with ThreadPoolExecutor(max(1, os.process_cpu_count() * 3 // 4)) as pool:
            list(pool.map(lambda j: self.run_job(j, deadline, THREADS_PER_CONCURRENT_JOB), jobs))

    def _run_process(self, job, timeout, thread_count):
        """Return the process's output, and the reason for its failure or else None."""
        environment = os.environ | {"CPC_DEBUG": "1", "PYTHONUNBUFFERED": "1"} | job.environment
        environment["CPC_CACHE"] = str(self.work_directory / "cache")
        if not Path(cache_from_source(torch.__file__)).exists():
            # Otherwise every job would spend over ten seconds compiling its imports.
            environment["PYTHONDONTWRITEBYTECODE"] = ""
            environment["PYTHONPYCACHEPREFIX"] = str(self.work_directory / "bytecode")
        if thread_count:
            environment |= {"OMP_NUM_THREADS": str(thread_count), "OMP_WAIT_POLICY": "passive"}
        with subprocess.Popen(
            [sys.executable, *map(str, job.arguments)],
            cwd=self.work_directory,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            process_group=0,
        ) as process:
            try:
                output, _ = process.communicate(timeout=timeout)
            except subprocess.TimeoutExpired as error:
                with suppress(ProcessLookupError):  # The group includes workers of the job.
                    os.killpg(process.pid, signal.SIGKILL)
                return (error.output or b"").decode(errors="replace"), f"timeout of {timeout:.0f} s"
        if not process.returncode:
            return output, None
        lines = output.strip().splitlines() or [f"exit status {process.returncode}"]
        return output, next((line for line in reversed(lines) if "Error: " in line), lines[-1])

    def read_measurements(self):
        """Return the entries of each line of output that is a JSON object, by job name."""
        measurements = {}
        for name, output in self.outputs.items():
            for line in output.splitlines():
                if line.startswith('{"'):
                    with suppress(ValueError):
                        measurements[name] = measurements.get(name, {}) | json.loads(line)
        return measurements


def run_sections(runner, args, start_time):
    deadline = start_time + args.timeout
    has_benchmarks = "benchmarks" in args.only
    concurrent_deadline = start_time + args.timeout * (CONCURRENT_FRACTION if has_benchmarks else 1)
    background_jobs = [make_test_job()] if "tests" in args.only else []
    data, labels = write_corpora(runner.work_directory)
    if args.data:
        data, labels = args.data, args.labels
    background_jobs += list_preparation_jobs(args.device, data) if has_benchmarks else []
    with ThreadPoolExecutor() as pool:
        futures = [
            pool.submit(runner.run_job, job, concurrent_deadline, THREADS_PER_CONCURRENT_JOB)
            for job in background_jobs
        ]
        for stage in list_command_stages(args.device) if "commands" in args.only else []:
            runner.run_concurrently(stage, concurrent_deadline)
        for future in futures:
            future.result()
    if has_benchmarks:
        for job in list_timed_jobs(args.device, data):
            runner.run_job(job, deadline - SCORING_SECONDS)
        runner.run_concurrently(list_scoring_jobs(args.device, data, labels), deadline)


def print_summary(runner):
    """Print the measurements, the result of pytest and one line for each failure."""
    print_row("Benchmark", "Result")
    print_row("---", "---")
    measurements = runner.read_measurements()
    baselines = {n: m["step"] for n, m in measurements.items() if n.startswith("step, baseline")}
    for name, values in measurements.items():
        if name.startswith("preparation"):
            continue
        if step := values.get("step"):
            ratios = " and ".join(f"{baseline / step:.1f}" for baseline in baselines.values())
            has_ratios = ratios and name.startswith("step") and name not in baselines
            suffix = f", {ratios} times as fast as the baselines" if has_ratios else " a step"
            print_row(name, f"{1000 * step:.2f} ms{suffix}")
        else:
            for key, value in values.items():
                print_row(f"{name}, {key}", value)
    test_lines = runner.outputs.get("tests", "").splitlines()
    failures = [f"FAILED {name}: {error}" for name, error in runner.errors.items()]
    failures += [line for line in test_lines if line.startswith(("FAILED ", "ERROR "))]
    print(*(line[:200] for line in failures[:MAX_SUMMARY_FAILURES]), *test_lines[-1:], sep="\n")
    passed_count = len(runner.outputs) - len(runner.errors)
    print(f"{passed_count} of {len(runner.outputs)} jobs passed. The log is {runner.log_path}.")


def main():
    start_time = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    text = "speech for the benchmarks, with --labels (default: synthetic speech)"
    parser.add_argument("--data", type=os.path.abspath, help=text)
    parser.add_argument("--labels", type=os.path.abspath, help="the phone labels of --data")
    text = "for the log (default: a new temporary directory)"
    parser.add_argument("--out", type=Path, metavar="DIRECTORY", help=text)
    text = "for all jobs together (default: %(default)s)"
    parser.add_argument("--timeout", type=float, default=TIMEOUT_SECONDS, metavar="S", help=text)
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    if bool(args.data) != bool(args.labels):
        parser.error("--data and --labels require each other")
    try:
        DeviceConfig.resolve(args.device)
    except CPCError as error:
        sys.exit(f"gpu_check: {error}")
    output_directory = args.out or Path(mkdtemp(prefix="gpu-check-"))
    output_directory.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory() as directory:
        runner = JobRunner(Path(directory), output_directory / "gpu-check.log")
        try:
            run_sections(runner, args, start_time)
        finally:
            print(f"\n{describe_device(args.device)}, {time.monotonic() - start_time:.0f} s\n")
            print_summary(runner)
    sys.exit(bool(runner.errors))


def describe_device(device):
    name = torch.cuda.get_device_name(device) if device.startswith("cuda") else device
    return f"{name}, torch {torch.__version__}"


if __name__ == "__main__":
    main()

"""The jobs of gpu_check.py. Relative paths are in its work directory."""

import shlex
from dataclasses import dataclass, field
from pathlib import Path

from cpc.config.presets import build_config

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
DEMO_LABELS = {
    "speech": "speech/phones.csv",
    "timeseries": "state",
    "image": "folders",
    "text": "folders",
}
SPEECH = "speech/manifest.csv"
REFERENCE = "--preset", "reference", "--training.batch-size", 64
PRECISIONS = "fp32", "bf16"


@dataclass(frozen=True)
class Job:
    name: str
    arguments: tuple
    """The arguments of the Python interpreter."""
    timeout: float = 90
    environment: dict[str, str] = field(default_factory=dict)


def write_corpora(directory):
    """Write each modality's demo corpus. Return the paths of the speech and of its labels."""
    for modality in DEMO_LABELS:
        build_config(modality).input.demo(directory / modality)
    rows = [f"{path},some {path.parent.name}" for path in sorted(directory.glob("image/*/*"))]
    (directory / "pairs.csv").write_text("\n".join(["path,caption", *rows]))
    rows = [f"{path},{path.parent.name}" for path in sorted(directory.glob("speech/*/*"))]
    (directory / "transcripts.csv").write_text("\n".join(["path,text", *rows]))
    return directory / SPEECH, directory / DEMO_LABELS["speech"]


def make_test_job():
    options = "-q", "--tb=short", "-rfE", "--numprocesses=4", "-p", "no:cacheprovider"
    # Collecting the other files would take time, and need optional packages.
    paths = sorted(BENCHMARK_DIRECTORY.parent.rglob("test_*.py"))
    tests = [path for path in paths if "mark.gpu" in path.read_text("utf-8")]
    # COLUMNS is the width of the line that pytest prints for each failure.
    return Job("tests", ("-m", "pytest", "-m", "gpu", *options, *tests), 400, {"COLUMNS": "200"})


def list_command_lines(device):
    """Return stages of `cpc` command lines. A stage reads only the outputs of earlier ones."""
    data = {modality: SPEECH if modality == "speech" else modality for modality in DEMO_LABELS}
    phones = DEMO_LABELS["speech"]
    first = [f"train {m} {path} --out runs/{m} --steps 30" for m, path in data.items()]
    first += [
        "train pairs pairs.csv --out runs/pairs --steps 30",
        f"train speech {SPEECH} --out runs/distill --steps 30 --init pretrained:speech",
        f"recipe run librispeech {SPEECH} --out recipe --preset default --steps 30",
    ]
    second = [f"extract runs/{m} {path} --out features/{m}" for m, path in data.items()]
    second += [f"probe runs/{m} {data[m]} --labels {labels}" for m, labels in DEMO_LABELS.items()]
    second += [
        f"abx runs/speech {SPEECH} --items {phones} --subsample --no-rivals",
        f"units runs/speech {SPEECH} --out units",
        "finetune runs/image image --labels folders --out classifier --steps 10",
        "finetune runs/speech transcripts.csv --labels text --ctc characters --out ctc --steps 10",
        "anomalies runs/timeseries timeseries --out anomalies.csv",
        "calibrate runs/timeseries timeseries --out calibrated",
        "search runs/pairs image --query rings",
    ]
    third = ["classify classifier image", f"classify ctc {SPEECH}", "report runs/speech"]
    without_device = [
        ["demo timeseries --minutes 0.02", f"inspect speech {SPEECH}", "plugins list"],
        [
            "export runs/speech --out model.onnx",
            f"train speech {SPEECH} --out runs/modified --preset modified --steps 0",
        ],
        ["compare runs", "cache list", "export runs/modified --format cpc-audio --out cpc.pt"],
    ]
    stages = zip([first, second, third], without_device, strict=True)
    lines = [[f"{line} --device {device}" for line in stage] + other for stage, other in stages]
    return [*lines, ["import cpc.pt --out imported"]]


def list_command_stages(device):
    return [
        [Job(f"cpc {line}", ("-m", "cpc", *shlex.split(line))) for line in stage]
        for stage in list_command_lines(device)
    ]


def list_preparation_jobs(device, data):
    """Return untimed jobs, which fill torch.compile's cache or train a model for a probe."""
    compiled = *REFERENCE, "--compile", "--steps", 2
    jobs = [
        _make_baseline_job("preparation, compile baseline", device, "--compile", timeout=400),
        _make_training_job("preparation, compile", device, data, *compiled, timeout=400),
    ]
    for precision in PRECISIONS:
        options = "--precision", precision, "--steps", 2000
        jobs.append(
            _make_training_job(f"preparation, {precision}", device, data, *options, timeout=400)
        )
    return jobs


def list_timed_jobs(device, data):
    """Return the jobs that need an idle machine, from the most to the least important."""
    reference = device, data, *REFERENCE, "--steps"
    return [
        _make_baseline_job("step, baseline in float32", device),
        _make_baseline_job("step, baseline in bfloat16, compiled", device, "--compile"),
        _make_training_job("step, default flags", *reference, 1500),
        _make_measuring_job("extraction", "extract", data, device),
        _make_training_job("default for 30 s", device, data, "--minutes", 0.5),
        _make_training_job("step, --compile", *reference, 1500, "--compile"),
        _make_training_job("step, --no-graph", *reference, 300, "--no-graph"),
    ]


def list_scoring_jobs(device, data, labels):
    runs = {"probe after 30 s": "default for 30 s"}
    runs |= {f"probe after 2,000 steps in {name}": f"preparation, {name}" for name in PRECISIONS}
    return [_make_measuring_job(n, "probe", run, data, labels, device) for n, run in runs.items()]


def _make_baseline_job(name, device, *options, **fields):
    script = BENCHMARK_DIRECTORY / "plain_speech.py"
    return Job(name, (script, "--device", device, "--batch", 64, *options), **fields)


def _make_training_job(name, device, data, *options, **fields):
    """The run directory is `name`."""
    return _make_measuring_job(name, "train", name, data, "--device", device, *options, **fields)


def _make_measuring_job(name, *arguments, **fields):
    return Job(name, (BENCHMARK_DIRECTORY / "gpu_measurements.py", *arguments), **fields)

"""Time each command and its Python call, on each modality's demo corpus and on ten copies of it."""

import argparse
import itertools
import os
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
from floors import (
    build_anomaly_stage,
    measure_clustering,
    measure_embedding_plot,
    measure_import,
    measure_pass,
    measure_startup,
    measure_steps,
    measure_writing,
)
from harness import measure_seconds, print_row, run_cpc

import cpc
from cpc.config.presets import build_config
from cpc.data.corpus.discovery import find_corpus
from cpc.utils.logging import suppress_info_logs

MODALITIES = "speech", "timeseries", "image", "text", "pairs"
STEPS = 10
NEW_PATH = object()
"""Stands for a path that does not exist yet."""


@dataclass
class Job:
    name: str
    arguments: list
    options: dict = field(default_factory=dict)
    encodes: int = 1
    """Passes of a tower over the data: two with an untrained baseline, or to fit and then apply."""

    def with_clean_state(self, directory, name):
        """With an empty cache, and a new output if it has one."""
        os.environ["CPC_CACHE"] = str(directory / f"cache-{name}")
        if self.options.get("out") is not NEW_PATH:
            return self
        out = directory / (f"{name}.csv" if self.name == "anomalies" else name)
        return replace(self, options=self.options | {"out": out})

    def to_argv(self):
        yield from (self.name, *self.arguments)
        for name, value in self.options.items():
            yield f"--{name}"
            yield from value if isinstance(value, list) else [value] * (value is not True)


def make_data(modality, directory, copies):
    """Two classes in directories. Speech also has speakers and phones, and pairs have captions."""
    input_config = build_config("image" if modality == "pairs" else modality).input
    demo = input_config.demo(directory / "demo")
    rows = []
    items = {item.path: item for item in find_corpus(demo.data, input_config).items}
    for copy, (index, item) in itertools.product(range(copies), enumerate(items.values())):
        path = Path(f"data/class{index % 2}/{copy}-{index}{item.path.suffix}")
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(item.path, directory / path)
        caption = f"{item.path.parent.name} number {index % 50}"
        rows.append((path.stem, item.id, path, f"{item.group}-{copy}", caption))
    table = pd.DataFrame(rows, columns=["id", "original", "path", "speaker", "caption"])
    table[["id", "path", "speaker"]].to_csv(directory / "speakers.csv", index=False)
    table[["path", "caption"]].to_csv(directory / "pairs.csv", index=False)
    if modality == "speech":
        phones = pd.read_csv(demo.labels).rename(columns={"id": "original"}).merge(table)
        phones[["id", "start", "end", "label"]].to_csv(directory / "phones.csv", index=False)


def list_jobs(modality, directory, run):
    data = directory / "data"
    labels = {"labels": "folders"}
    training = {"steps": STEPS, "precision": "fp32", "out": NEW_PATH}
    if modality == "pairs":
        yield Job("train", [modality, directory / "pairs.csv"], training, 0)
        yield Job("search", [run, data], {"query": "rings"})
        yield Job("classify", [run, data], {"classes": ["rings", "rows"]})
        return
    yield Job("train", [modality, data], training, 0)
    yield Job("extract", [run, data], {"out": NEW_PATH})
    yield Job("search", [run, data], {"query": next(data.glob("*/*"))})
    yield Job("report", [run], {}, 0)
    yield Job("probe", [run, data], labels, 2)
    yield Job("finetune", [run, data], labels | {"frozen": True, "out": NEW_PATH})
    yield Job("classify", [run.with_name("finetune"), data])
    if modality == "speech":
        speech_arguments = [run, directory / "speakers.csv"]
        phones = directory / "phones.csv"
        yield Job("abx", speech_arguments, {"items": phones, "subsample": True}, 2)
        yield Job("units", speech_arguments, {"out": NEW_PATH}, 2)
    if modality == "timeseries":
        yield Job("anomalies", [run, data], {"out": NEW_PATH}, 0)


def measure_jobs(modality, directory, copies, job_limit):
    """Each job's seconds as a command, as a call with everything imported, and its floor."""
    make_data(modality, directory, copies)
    run = directory / "train"
    pass_time = None
    for job in itertools.islice(list_jobs(modality, directory, run), job_limit):
        command_seconds = run_cpc(*job.with_clean_state(directory, job.name).to_argv()).seconds
        call = job.with_clean_state(directory, f"{job.name}-call")
        call_seconds = measure_seconds(getattr(cpc, call.name), *call.arguments, **call.options)
        pass_time = pass_time or measure_pass(cpc.load(run).towers()[0], directory / "data")
        yield (
            job.name,
            (command_seconds, call_seconds, compute_floor(call, cpc.load(run), pass_time)),
        )


def compute_floor(job, model, pass_time):
    seconds = measure_startup() + pass_time.reading + job.encodes * pass_time.computing
    match job.name:
        case "train":
            seconds += measure_steps(*job.arguments, STEPS)
            seconds += measure_import("torch.optim.AdamW([torch.zeros(1)])")
            seconds += measure_writing(Path(os.environ["CPC_CACHE"]), durable=True)
        case "extract":
            seconds += measure_writing(job.options["out"])
        case "report":
            seconds += measure_embedding_plot() - pass_time.reading
        case "units":
            seconds += measure_clustering(model.folder.with_name("extract"))
        case "anomalies":
            seconds += measure_pass(model, job.arguments[1], build_anomaly_stage(model)).computing
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=MODALITIES, choices=MODALITIES)
    parser.add_argument("--first", type=int, metavar="N", help="only so many jobs of each")
    args = parser.parse_args()
    print_row("Data", "Job", "Command", "Python", "Floor of the command")
    for modality in args.only:
        with TemporaryDirectory() as directory, suppress_info_logs():
            small, large = (
                dict(measure_jobs(modality, Path(directory, str(n)), n, args.first))
                for n in (1, 10)
            )
        for name in small:
            pairs = zip(small[name], large[name], strict=True)
            print_row(
                modality,
                name,
                *(
                    f"{small_seconds:.1f}, {large_seconds:.1f}"
                    for small_seconds, large_seconds in pairs
                ),
            )


if __name__ == "__main__":
    main()

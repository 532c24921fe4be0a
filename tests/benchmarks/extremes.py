"""Time `cpc extract` on unusual input: very short, very long, very many and very wide."""

import argparse
import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import soundfile
from floors import measure_pass, measure_startup, measure_writing
from harness import print_row, run_cpc

import cpc
from cpc.utils.logging import suppress_info_logs


def make_data(directory, clip_count):
    rng = np.random.default_rng(0)
    for name, seconds in {"short": 1, "long/0": 3600}.items():
        (directory / name).parent.mkdir(exist_ok=True)
        soundfile.write(directory / f"{name}.wav", rng.uniform(-0.1, 0.1, 16_000 * seconds), 16_000)
    for index in range(clip_count):
        (path := directory / f"tiny/{index // 1000}/{index}.wav").parent.mkdir(0o777, True, True)
        if index % 1000:
            path.hardlink_to(path.with_stem(str(index // 1000 * 1000)))
        else:
            shutil.copy(directory / "short.wav", path)
    wide = pd.DataFrame(rng.normal(size=(20_000, 500)).round(3))
    wide.add_prefix("sensor").to_csv(directory / "wide.csv", index=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clips", type=int, default=100_000, help="each takes 200 kB of disk")
    clip_count = parser.parse_args().clips
    with TemporaryDirectory() as name, suppress_info_logs():
        os.environ["CPC_CACHE"] = name
        directory = Path(name)
        make_data(directory, clip_count)
        speech = cpc.train("speech", directory / "long", directory / "speech", steps=0)
        series = cpc.train("timeseries", directory / "wide.csv", directory / "series", steps=0)
        print_row("cpc extract", "Command", "Floor")
        inputs = {"short.wav": speech, "long": speech, "wide.csv": series, "tiny": speech}
        for data, model in inputs.items():
            output_paths = [directory / f"{data}-{n}" for n in range(1 if data == "tiny" else 3)]
            seconds = min(
                run_cpc("extract", model.folder, directory / data, "--out", out).seconds
                for out in output_paths
            )
            floor = measure_startup()
            if data != "short.wav":
                pass_time = measure_pass(model, directory / data)
                floor += pass_time.reading + pass_time.computing + measure_writing(output_paths[0])
            print_row(data, f"{seconds:.2f}", f"{floor:.2f}")


if __name__ == "__main__":
    main()

"""Train `docs/fasta.py` on random DNA, and probe whether a record contains the planted motif.

PYTHONPATH=tests python tests/benchmarks/motif.py SEED...
"""

import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import cpc
from support import write_motif_fasta

cpc.add_plugin(Path(__file__).parents[2] / "docs/fasta.py")
for seed in map(int, sys.argv[1:]):
    with TemporaryDirectory() as directory:
        data = write_motif_fasta(Path(directory, "a.fa"), record_count=1000, length=250, seed=seed)
        start_time = time.process_time()
        model = cpc.train("fasta", data, Path(directory, "run"), seed=seed)
        print(f"seed {seed}: {time.process_time() - start_time:.0f} s of CPU time")
        print(cpc.probe(model, data, "motif"), flush=True)

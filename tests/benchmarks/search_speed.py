"""Time one search among a million vectors that are in memory, beside one pass over that memory."""

import timeit

import torch
from harness import print_row

from cpc.tasks.retrieval.cosine_index import CosineIndex


def main():
    print_row("Width", "One search", "Summing the vectors")
    for width in (256, 512, 1024):
        index = CosineIndex(torch.rand(1_000_000, width))
        query = torch.rand(1, width)
        jobs = lambda: index.find_nearest(query, 10), index.vectors.sum  # noqa: B023
        print_row(width, *(f"{min(timeit.repeat(job, number=1)):.2f} s" for job in jobs))


if __name__ == "__main__":
    main()

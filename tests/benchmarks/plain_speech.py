"""The baseline of speed.py: the preset `reference` from torch's stock layers, in float32.

Prints the median seconds of a training step and of encoding, for one batch that is on the device.
"""

import argparse
import json
import time
from statistics import median

import torch
from torch import nn

WIDTH = 256
PREDICTION_STEPS = 12
NEGATIVES = 128
SAMPLES = 20_480


class Layer(nn.Module):
    def __init__(self, channels, size, stride):
        super().__init__()
        self.conv = nn.Conv1d(channels, WIDTH, size, stride, (size - stride + 1) // 2)
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, x):
        """From and to `(batch, time, channels)`."""
        return torch.relu(self.norm(self.conv(x.transpose(1, 2)).transpose(1, 2)))


def compute_loss(latents, contexts, predictor):
    """Each anchor has its own negatives, from the whole batch."""
    windows = len(latents)
    anchors = latents.shape[1] - PREDICTION_STEPS
    predictions = (
        predictor(contexts[:, :anchors]).view(windows, anchors, PREDICTION_STEPS, WIDTH) / WIDTH
    )
    futures = torch.stack(
        [latents[:, k : k + anchors] for k in range(1, PREDICTION_STEPS + 1)], dim=2
    )
    frames = latents.reshape(-1, WIDTH)
    negative_indices = torch.randint(
        len(frames), (windows, anchors, NEGATIVES), device=frames.device
    )
    negative_logits = predictions @ nn.functional.embedding(negative_indices, frames).transpose(
        2, 3
    )
    positive_logits = (predictions * futures).sum(3, keepdim=True)
    return (
        torch.cat([positive_logits, negative_logits], dim=3).logsumexp(3, keepdim=True)
        - positive_logits
    ).mean()


def measure_median_seconds(function):
    """`function` returns a tensor, and reading from that waits for the device."""
    durations = []
    for _ in range(9):
        started = time.perf_counter()
        function().flatten()[0].item()
        durations.append(time.perf_counter() - started)
    return median(durations[2:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--compile", action="store_true", help="torch.compile, in bfloat16")
    args = parser.parse_args()
    with torch.device(args.device):
        shapes = (1, 10, 5), (WIDTH, 8, 4), *[(WIDTH, 4, 2)] * 3
        encoder = nn.Sequential(*(Layer(*shape) for shape in shapes))
        gru = nn.GRU(WIDTH, WIDTH, batch_first=True)
        predictor = nn.Linear(WIDTH, PREDICTION_STEPS * WIDTH)
        audio = torch.randn(args.batch, SAMPLES, 1) / 10
    adam = torch.optim.Adam(nn.ModuleList([encoder, gru, predictor]).parameters(), 2e-4)

    # torch.compile does not trace `nn.GRU`, so the parts around it are compiled.
    encode = torch.compile(encoder, disable=not args.compile)
    get_loss = torch.compile(compute_loss, disable=not args.compile)

    def run_step():
        with torch.autocast(audio.device.type, torch.bfloat16, enabled=args.compile):
            latents = encode(audio)
            loss = get_loss(latents, gru(latents)[0], predictor)
        adam.zero_grad()
        loss.backward()
        adam.step()
        return loss

    timings = {
        "step": measure_median_seconds(run_step),
        "encode": measure_median_seconds(torch.no_grad(lambda: gru(encoder(audio))[0])),
    }
    print(json.dumps(timings | {"audio_seconds": args.batch * SAMPLES / 16_000}))


if __name__ == "__main__":
    main()

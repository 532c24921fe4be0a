"""The report's plots of training curves, spectra and features."""

import base64
import io
import warnings
from collections.abc import Mapping
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from sklearn.manifold import TSNE

from cpc.inference.engine import Features
from cpc.modality.base import Modality, SampleBlock

STYLE = {
    "text.parse_math": False,  # A label with dollar signs stays text.
    "svg.fonttype": "none",  # The browser draws the text, in any script.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.constrained_layout.use": True,
}
_MAX_ANNOTATED_CLASSES = 40
_MAX_ANNOTATED_MATRIX_CLASSES = 20


def encode_as_data_url(figure: Figure) -> str:
    """Render `figure` as an SVG data URL, so that the page needs no other file."""
    svg = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(svg, format="svg", dpi=120)
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def plot_training_curves(points: Mapping[str, Mapping[int, float]]) -> Figure:
    """Plot the loss, bound, effective rank and accuracy from values by tag, then by step."""
    figure = Figure((10, 5.5))
    panels = {
        "Loss": {"training": "train/loss", "validation": "valid/loss"},
        "Mutual-information bound (nats)": {"validation": "valid/bound"},
        "Effective rank": {name: f"valid/effective_rank/{name}" for name in ("context", "latent")},
    }
    *curve_axes, last_axes = figure.subplots(2, 2).flat
    for axes, (title, tags) in zip(curve_axes, panels.items(), strict=True):
        for name, tag in tags.items():
            steps = sorted(points.get(tag, {}))
            marker = "" if name == "training" else "."
            axes.plot(steps, [points[tag][step] for step in steps], marker=marker, label=name)
        axes.set(title=title, xlabel="training step")
        axes.legend(frameon=False)
    curve_axes[1].set_visible("valid/bound" in points)
    accuracy = {
        int(tag.rpartition("/")[2]): 100 * values[max(values)]
        for tag, values in points.items()
        if tag.startswith("valid/accuracy/")
    }
    if overall := points.get("valid/accuracy"):
        steps = sorted(overall)
        last_axes.plot(steps, [100 * overall[step] for step in steps], marker=".")
        last_axes.set(title="Validation accuracy (%)", xlabel="training step")
    else:
        last_axes.bar(list(accuracy), list(accuracy.values()))
        last_axes.set(title="Final validation accuracy (%)", xlabel="steps ahead")
        last_axes.set_xticks(list(accuracy))
        last_axes.set_visible(bool(accuracy))
    return figure


def plot_spectra(layers: Mapping[str, Mapping[int, list[float]]]) -> Figure:
    """Plot each layer's singular values at the first and the last step, relative to the largest."""
    figure = Figure((10, 3.2))
    panels = figure.subplots(1, len(layers), sharey=True, squeeze=False).flat
    for axes, (name, by_step) in zip(panels, layers.items(), strict=True):
        for step in sorted({min(by_step), max(by_step)}):
            values = np.array(by_step[step])
            axes.plot(np.arange(1, len(values) + 1), values / values[0], label=f"step {step:,}")
        axes.set(title=name.capitalize(), xlabel="rank", yscale="log", ylim=(1e-4, 1.5))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.legend(frameon=False)
    return figure


def plot_confusion_matrix(counts: NDArray[np.int64], supports: Mapping[str, int]) -> Figure:
    """Plot `counts` of shape `(true, predicted)`, colored as fractions of each class's support."""
    fractions = counts / np.maximum([*supports.values()], 1)[:, None]
    figure = Figure((10, min(8.5, 3.5 + len(counts) / 4)), layout="compressed")
    axes = figure.add_subplot()
    image = axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    figure.colorbar(image, shrink=0.7, label="fraction of the true class")
    is_annotated = len(counts) <= _MAX_ANNOTATED_MATRIX_CLASSES
    names = [*map(_shorten_label, supports)]
    font_size = 9 if is_annotated else 7
    axes.set_xticks(range(len(names)), names, rotation=90, fontsize=font_size)
    axes.set_yticks(range(len(names)), names, fontsize=font_size)
    axes.set(xlabel="predicted class", ylabel="true class")
    for row, column in np.argwhere(counts) if is_annotated else ():
        color = "white" if fractions[row, column] > 0.5 else "black"
        axes.text(column, row, counts[row, column], ha="center", va="center", c=color, size=8)
    return figure


def plot_feature_map(features: NDArray[np.float32], labels: NDArray[Any]) -> Figure:
    """Plot a t-SNE of standardized features, colored by `labels`: class names or floats."""
    scaled = (features - features.mean(0)) / (features.std(0) + 1e-6)
    perplexity = min(30, (len(features) - 1) / 3)
    tsne = TSNE(perplexity=perplexity, init="random", max_iter=500, angle=0.9, random_state=0)
    points = tsne.fit_transform(scaled)
    figure = Figure((10, 6.5))
    figure.set_layout_engine("none")
    axes = figure.add_axes((0, 0, 1, 1))
    axes.set_axis_off()
    if labels.dtype.kind == "f":
        scatter = axes.scatter(points[:, 0], points[:, 1], s=14, c=labels, rasterized=True)
        figure.colorbar(scatter, shrink=0.7)
        return figure
    classes, class_ids, counts = np.unique(labels, return_inverse=True, return_counts=True)
    colormap = mpl.colormaps["tab20"]
    colors = colormap(np.arange(len(classes)) % colormap.N)
    axes.scatter(points[:, 0], points[:, 1], s=14, color=colors[class_ids], rasterized=True)
    for class_id in np.argsort(-counts)[:_MAX_ANNOTATED_CLASSES]:
        members = points[class_ids == class_id]
        x, y = members[np.square(members - np.median(members, axis=0)).sum(1).argmin()]
        box = {"facecolor": "white", "edgecolor": colors[class_id], "alpha": 0.8, "pad": 1.5}
        name = _shorten_label(str(classes[class_id]))
        axes.text(x, y, name, ha="center", va="center", bbox=box)
    return figure


def plot_input_and_features(
    modality: Modality, samples: SampleBlock, features: Features, start: float
) -> Figure:
    """Plot `samples` above their features, which are standardized and sorted by peak time."""
    figure = Figure((10, 6))
    above, below = figure.subplots(2, sharex=True)
    modality.draw(above, samples, start)
    values = (features.values - features.values.mean(0)) / (features.values.std(0) + 1e-6)
    extent = start, start + features.times[0] + features.times[-1], 0, values.shape[1]
    image = values.T[np.argsort(values.argmax(0))]
    below.imshow(
        image, origin="lower", aspect="auto", extent=extent, cmap="RdBu_r", vmin=-3, vmax=3
    )
    below.set(title="Features", xlabel=modality.time_unit, ylabel="dimension")
    return figure


def _shorten_label(label: str) -> str:
    """Return the first 24 printable characters of `label`."""
    return "".join(filter(str.isprintable, label))[:24]

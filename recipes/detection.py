"""Images: train torchvision's Faster R-CNN on a model's backbone, with and without pretraining.

cpc recipe run detection runs/cifar/run cifar10/ --out runs/detection

A scene is one image on a blurred background. It is correct if the best box has the image's class
and an IoU above 0.5. This needs the extra `detection`.
"""

from argparse import Namespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate
lazy from torchvision import datasets, ops, transforms
lazy from torchvision.models.detection import FasterRCNN, anchor_utils

import cpc

recipe = cpc.Recipe(__doc__, preset=None, steps=600, settings=False)
recipe.add_argument("run")
recipe.add_argument("data", help="with the directories train/CLASS and test/CLASS")
recipe.add_argument("--scenes", type=int, default=1000, help="to test on (default: 1000)")


def make_scene(dataset: Any, device: torch.device) -> tuple[Tensor, dict[str, Tensor]]:
    """Paste an image onto a blurred background, and return it with its box and class."""
    (image, label), (background, _) = (dataset[n] for n in torch.randint(len(dataset), [2]))
    canvas = interpolate(interpolate(background[None], 3, mode="area"), 64, mode="bilinear")[0]
    size = int(torch.randint(28, 37, ()))
    x, y = torch.randint(29, [2]).tolist()
    canvas[:, y : y + size, x : x + size] = interpolate(image[None], size, mode="bilinear")[0]
    box = torch.tensor([[x, y, x + size, y + size]], device=device).float()
    return canvas.to(device), {"boxes": box, "labels": torch.tensor([label + 1], device=device)}


def train_detector(model: cpc.Model, dataset: Any) -> Any:
    options = {"min_size": 64, "max_size": 64, "image_mean": [0] * 3, "image_std": [1] * 3}
    options |= {"rpn_post_nms_top_n_train": 12, "rpn_post_nms_top_n_test": 12}
    options["rpn_anchor_generator"] = anchor_utils.AnchorGenerator([[32]], [[1.0]])
    options["box_roi_pool"] = ops.MultiScaleRoIAlign(["0"], 3, 2)
    detector = FasterRCNN(model.backbone(), len(dataset.classes) + 1, **options).to(model.device)
    optimizer = torch.optim.AdamW(detector.parameters())
    for step, fraction in recipe.iter_steps(detector=detector, optimizer=optimizer):
        optimizer.param_groups[0]["lr"] = 5e-4 * min((step + 1) / 20, 1 - fraction)
        losses = detector(*zip(*(make_scene(dataset, model.device) for _ in range(8)), strict=True))
        torch.stack([*losses.values()]).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return detector.eval().requires_grad_(False)


def is_correct(detections: dict[str, Tensor], target: dict[str, Tensor]) -> bool:
    """Return whether the first of `detections`, which are sorted by score, matches `target`."""
    overlaps = ops.box_iou(detections["boxes"][:1], target["boxes"])[:, 0] > 0.5
    return bool((overlaps & (detections["labels"][:1] == target["labels"])).any())


def main(args: Namespace) -> None:
    trained = cpc.load(args.run, args.device)
    train = datasets.ImageFolder(f"{args.data}/train", transforms.ToTensor())
    test = datasets.ImageFolder(f"{args.data}/test", transforms.ToTensor())
    rows = {}
    for name, model in {"untrained": trained.untrained(), "CPC": trained}.items():
        torch.manual_seed(args.seed)
        detector = train_detector(model, train)
        torch.manual_seed(args.seed)  # Both detectors get the same scenes, even with --minutes.
        scenes = (make_scene(test, model.device) for _ in range(args.scenes))
        correct_count = sum(is_correct(detector([image])[0], target) for image, target in scenes)
        rows[name] = {"correct (%)": 100 * correct_count / max(args.scenes, 1)}
    recipe.save_table(rows, "backbone")


if __name__ == "__main__":
    recipe.run(main)

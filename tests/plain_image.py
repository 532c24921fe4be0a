"""The default image model as one would first write it: float32, and a patch at a time.

It shares only its weights with the engine. Tests compare the two, and a benchmark times them.
"""

import random

import torch
from torch.nn import functional as F

from cpc.nn.encoders.resnet import _ReplicateConv2d, _ResidualBlock


def augment_patch(patch, settings):
    side = patch.shape[1]
    max_shift = round(settings["patch_jitter"].amount * side)
    top = random.randint(0, 2 * max_shift)
    left = random.randint(0, 2 * max_shift)
    patch = F.pad(patch, [max_shift] * 4, mode="replicate")[:, top : top + side, left : left + side]
    if random.random() < settings["colour_drop"].chance:
        patch = patch[random.randrange(len(patch))].expand_as(patch)
    color = settings["colour_change"]
    patch = patch * torch.empty(()).uniform_(-color.contrast, color.contrast).exp()
    tint = torch.empty(len(patch), 1, 1).uniform_(-color.tint, color.tint)
    return patch + random.uniform(-color.brightness, color.brightness) + tint


def apply_encoder_layer(layer, x):
    if isinstance(layer, _ResidualBlock):
        branch = x
        for inner in layer.branch:
            branch = apply_encoder_layer(inner, branch)
        return branch + apply_encoder_layer(layer.shortcut, x)
    if isinstance(layer, _ReplicateConv2d):
        (kernel, _) = layer.kernel_size
        (stride, _) = layer.stride
        side = x.shape[2]
        padding = max(0, (side - 1) // stride * stride + kernel - side)
        before = padding // 2
        after = padding - padding // 2
        for axis in (2, 3):
            first = x.narrow(axis, 0, 1)
            last = x.narrow(axis, side - 1, 1)
            x = torch.cat([*[first] * before, x, *[last] * after], axis)
        return F.conv2d(x, layer.weight.contiguous(), layer.bias, stride)
    if isinstance(layer, torch.nn.LayerNorm):
        variance, mean = torch.var_mean(x, 1, correction=0, keepdim=True)
        x = (x - mean) / (variance + layer.eps).sqrt()
        return (x * layer.weight[:, None, None] + layer.bias[:, None, None]).relu()
    return x


def apply_masked_conv(conv, x):
    """A full 3 by 3 convolution, with zeros where the mask hides a weight."""
    weight = x.new_zeros(conv.linear.out_features, x.shape[1], 3, 3)
    for (i, j), tap_weight in zip(
        conv.offsets, conv.linear.weight.split(x.shape[1], 1), strict=True
    ):
        weight[:, :, 1 + i, 1 + j] = tap_weight
    return F.conv2d(x, weight, conv.linear.bias, padding=1)


def apply_context(network, x):
    x = apply_masked_conv(network[0], x)
    for _, wide, _, narrow in (block.branch for block in network[1:]):
        inner = apply_masked_conv(wide, x.relu()).relu()
        x = x + F.conv2d(inner, narrow.linear.weight[..., None, None], narrow.linear.bias)
    return x


def compute_latents(network, config, images):
    size = config.encoder.patch
    stride = config.encoder.stride
    modality = config.input
    corners = range(0, images.shape[1] - size + 1, stride)
    scaled = ((images - torch.tensor(modality.mean)) / torch.tensor(modality.scale)).movedim(3, 1)
    patches = [p[:, y : y + size, x : x + size] for p in scaled for y in corners for x in corners]
    x = torch.stack(
        [augment_patch(p, config.augment) for p in patches] if config.augment else patches
    )
    for layer in network.tower.encoder.layers:
        x = apply_encoder_layer(layer, x)
    return x.mean((2, 3)).unflatten(0, (len(images), len(corners), len(corners)))


def compute_loss(network, config, images):
    latents = compute_latents(network, config, images)
    settings = config.objective
    heads = network.objective
    targets = F.normalize(F.linear(latents, heads.project.weight, heads.project.bias), dim=-1)
    patch_indices = torch.arange(latents.shape[:3].numel()).view(latents.shape[:3])
    negative_indices = torch.randperm(patch_indices.numel())[: settings.negatives]
    candidates = targets.flatten(0, 2)[negative_indices]
    first = -(-config.encoder.patch // config.encoder.stride)
    orientations = [
        lambda x: x,
        lambda x: x.flip(1),
        lambda x: x.transpose(1, 2),
        lambda x: x.flip(2).transpose(1, 2),
    ]
    losses = []
    for orient, pixelcnn, head in zip(
        orientations, network.tower.context.networks, heads.predictors, strict=False
    ):
        contexts = apply_context(pixelcnn, orient(latents).movedim(3, 1)).movedim(1, 3)
        weights = zip(
            head.weight.chunk(settings.steps), head.bias.chunk(settings.steps), strict=True
        )
        for offset, (weight, bias) in enumerate(weights, first):
            predicted = F.normalize(F.linear(contexts[:, :-offset], weight, bias), dim=-1)
            positive = (predicted * orient(targets)[:, offset:]).sum(-1, keepdim=True)
            is_target = orient(patch_indices)[:, offset:, :, None] == negative_indices
            scores = torch.cat(
                [positive, (predicted @ candidates.T).masked_fill(is_target, -1e9)], -1
            )
            scores = scores / settings.cosine_loss_function.temperature
            losses.append(-scores.log_softmax(-1)[..., 0].flatten())
    return torch.cat(losses).mean()

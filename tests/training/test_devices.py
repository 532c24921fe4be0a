"""The GPU code path. The meta device has no values, so any host synchronization fails on it."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import cpc
from cpc.cli.main import main
from cpc.config.presets import build_config
from cpc.device import DeviceConfig
from cpc.nn.contexts.rnn import GRU
from cpc.training.prefetch import as_single_micro_batch
from cpc.training.trainer import ExecutionOptions, Trainer
from support import (
    SAMPLE_RATE,
    SPEECH_PRESETS,
    TINY,
    build_untrained_model,
    generate_noise,
    make_image_batch,
    make_random_batch,
)

META = DeviceConfig(torch.device("meta"))
VARIANTS = [(preset, {}) for preset in SPEECH_PRESETS] + [
    ("default", {"context.name": "transformer"})
]


@pytest.mark.parametrize(
    "configuration",
    [("timeseries",), ("text",), ("speech", "moco"), *(("speech", *v) for v in VARIANTS)],
)
def test_sequence_step_runs_on_meta_device(configuration):
    trainer = Trainer(build_config(*configuration), META)
    batch = make_random_batch(trainer.network, 4, 40, trainer.config.input.width)
    loss = trainer.train_step(as_single_micro_batch(batch), 0, 1e-3)
    assert (loss.device.type, loss.shape) == ("meta", ())
    assert len(trainer.optimizer.state) == sum(p.requires_grad for p in trainer.parameters)


@pytest.mark.parametrize("preset", ["default", "v1", "v2", "simclr"])
def test_grid_step_runs_on_meta_device(preset):
    config = build_config("image", preset)
    with META.device:  # Avoids initializing 300 million parameters.
        trainer = Trainer(config, META)
    loss = trainer.train_step(
        as_single_micro_batch(make_image_batch(2, config.input.size or 32)), 0, 1e-3
    )
    assert (loss.device.type, loss.shape) == ("meta", ())
    assert len(trainer.optimizer.state) == len(list(trainer.network.parameters()))


@pytest.mark.parametrize(
    "faulty_hook", [lambda x: x * x.max().item(), lambda x: x + torch.ones(x.shape[-1])]
)
def test_meta_device_detects_synchronization_and_cpu_tensor(faulty_hook):
    trainer = Trainer(build_config("speech"), META)
    trainer.network.tower.encoder.register_forward_hook(lambda *args: faulty_hook(args[2]))
    with pytest.raises(RuntimeError, match="meta"):
        trainer.train_step(
            as_single_micro_batch(make_random_batch(trainer.network, 4, 24)), 0, 1e-3
        )


@pytest.mark.usefixtures("allow_emulated_bfloat16")
@pytest.mark.parametrize(("preset", "settings"), VARIANTS)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_train_step_lowers_loss_of_fixed_batch(preset, settings, precision, device):
    narrow = {"encoder.width": 96, "context.width": 32, "objective.steps": 2}
    if (
        preset == "sound"
    ):  # It has no context network, and its views vary too much to compare losses.
        narrow = {
            "encoder.width": 96,
            "augment": dict.fromkeys(build_config("speech", preset).augment),
        }
    trainer = Trainer(
        build_config("speech", preset, narrow | settings), DeviceConfig.resolve(device, precision)
    )
    trainer.check_causality()
    batch = make_random_batch(trainer.network, 2, trainer.network.objective.min_frames + 10)
    losses = [trainer.train_step(as_single_micro_batch(batch), 0, 1e-3).item() for _ in range(8)]
    assert losses[-1] < losses[0] - 0.01


@pytest.mark.usefixtures("allow_emulated_bfloat16")
@pytest.mark.gpu
@pytest.mark.parametrize("configuration", [("timeseries",), ("image",), ("speech", "reference")])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_cuda_graph_step_matches_eager_gradients(configuration, precision):
    config = build_config(*configuration)
    device_config = DeviceConfig.resolve("cuda", precision)
    replayed, eager = (
        Trainer(config, device_config, ExecutionOptions(graph=g)) for g in (True, False)
    )
    for step in range(6):  # The first three are the warmup.
        is_grid = config.input.axes == 2
        batch = make_image_batch(8, 32) if is_grid else make_random_batch(eager.network, 8, 40)
        assert_steps_agree(
            replayed,
            eager,
            as_single_micro_batch(batch),
            step,
            0.01 if precision == "fp32" else 0.1,
        )


@pytest.mark.gpu
def test_compiled_step_matches_eager_gradients():
    config = build_config("speech", "reference")
    device_config = DeviceConfig.resolve("cuda")
    compiled, eager = (
        Trainer(config, device_config, ExecutionOptions(compile=c)) for c in (True, False)
    )
    with device_config.disable_tf32():  # Its rounding depends on the choice of kernels.
        for step in range(2):
            micro_batches = as_single_micro_batch(make_random_batch(eager.network, 8, 40))
            assert_steps_agree(compiled, eager, micro_batches, step, 0.01)


def assert_steps_agree(first, second, micro_batches, step, tolerance):
    losses = [trainer.train_step(micro_batches, step, 0).item() for trainer in (first, second)]
    assert losses[0] == pytest.approx(losses[1], rel=tolerance / 20)
    actual, expected = (
        torch.cat([p.grad.flatten() for p in t.parameters]) for t in (first, second)
    )
    assert (actual - expected).norm() < tolerance * expected.norm()


def test_oom_error_names_batch_size_setting(corpus, tmp_path, monkeypatch):
    def raise_oom(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Trainer, "train_step", raise_oom)
    with pytest.raises(cpc.CPCError, match=r"lower `training\.batch_size`"):
        cpc.train("speech", corpus, tmp_path, steps=1, settings=TINY)


@pytest.mark.parametrize("option", [{"graph": True}, {"compile": True}, {"precision": "fp16"}])
def test_cuda_options_are_rejected_on_cpu(corpus, tmp_path, option):
    with pytest.raises(cpc.CPCError, match="for CUDA GPUs"):
        cpc.train("speech", corpus, tmp_path, device="cpu", **option)


def test_resolve_names_unavailable_device():
    with pytest.raises(cpc.CPCError, match="cannot use `device='cuda:99'`"):
        DeviceConfig.resolve("cuda:99")


@pytest.mark.gpu
@pytest.mark.parametrize(("preset", "settings"), VARIANTS)
def test_gpu_features_match_cpu_features(preset, settings):
    cpu, gpu = (
        build_untrained_model(preset, settings, d).encode(generate_noise(2), SAMPLE_RATE)
        for d in ("cpu", "cuda")
    )
    np.testing.assert_allclose(gpu.values, cpu.values, atol=1e-4)


@pytest.mark.usefixtures("allow_emulated_bfloat16")
@pytest.mark.gpu
def test_gru_preserves_small_gradients_in_bfloat16():
    gru = GRU(64, 64, 1).cuda()
    latents = torch.randn(4, 20, 64, device="cuda", requires_grad=True)
    gradients = []
    for precision in ("fp32", "bf16"):
        with DeviceConfig.resolve("cuda", precision).autocast():
            loss = 1e-9 * gru(latents, gru.initial_state(4))[0].float().sum()
        gradients += torch.autograd.grad(loss, latents)
    assert (gradients[0] - gradients[1]).norm() < 0.05 * gradients[0].norm()


@pytest.mark.gpu
def test_gpu_run_resumes_on_cpu(corpus, tmp_path, messages):
    assert cpc.train("speech", corpus, tmp_path, steps=20, settings=TINY).device.type == "cuda"
    cpc.train("speech", corpus, tmp_path, steps=30, settings=TINY, device="cpu")
    assert "Finished at step 30" in messages.text


CUDNN_FLAGS_SCRIPT = """
import torch
from torch.backends import cudnn
from cpc.device import DeviceConfig

config = DeviceConfig(torch.device("cuda"))

def get_flags():
    precisions = [level.fp32_precision for level in (cudnn, cudnn.conv, cudnn.rnn)]
    return cudnn.enabled, cudnn.deterministic, cudnn.benchmark, *precisions

for owner, name, value in [
    (cudnn, "enabled", False),
    (torch.backends, "fp32_precision", "tf32"),
    (torch.backends, "fp32_precision", "ieee"),
    (cudnn.conv, "fp32_precision", "tf32"),
    (cudnn, "deterministic", True),
]:
    setattr(owner, name, value)
    before = get_flags()
    assert value != "ieee" or before[3:] == ("ieee",) * 3, "a level stopped inheriting"
    with config.disable_tf32():
        assert get_flags() == (*before[:3], "ieee", "ieee", "ieee")
    with config.enable_cudnn_benchmark():
        assert get_flags() == (*before[:2], not cudnn.deterministic, *before[3:])
    assert get_flags() == before
"""


def test_cudnn_contexts_change_one_flag_and_restore_it():
    # A subprocess, since torch has no public way to reset `fp32_precision` to its default.
    subprocess.run([sys.executable, "-c", CUDNN_FLAGS_SCRIPT], check=True)


def test_state_dict_restores_loss_scale():
    config = build_config("speech", "default", TINY)
    trained, resumed = (
        Trainer(config, DeviceConfig(torch.device("cpu"), "fp16")) for _ in range(2)
    )
    trained.scaler.scale(torch.ones(()))
    trained.scaler.update(4.0)
    trained.scaler.load_state_dict(trained.scaler.state_dict() | {"_growth_tracker": 7})
    resumed.load_state_dict(trained.state_dict())
    assert resumed.scaler.state_dict() == trained.scaler.state_dict()
    float32_trainer = Trainer(config, DeviceConfig(torch.device("cpu")))
    float32_trainer.load_state_dict(trained.state_dict())
    resumed.load_state_dict(float32_trainer.state_dict())
    assert resumed.scaler.get_scale() == 4


def test_bfloat16_is_refused_only_where_it_is_emulated(corpus, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_f": True})
    argv = ["train", "speech", str(corpus), "--out", str(tmp_path / "run")]
    assert main([*argv, "--device=cpu", "--precision=bf16"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "is only emulated on this CPU device" in line
    assert not (tmp_path / "run").exists()
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    assert DeviceConfig.resolve("cpu", "bf16").precision == "bf16"

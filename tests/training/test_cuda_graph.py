"""The step as a CUDA graph. On a CPU, `OperatorGraph` stands in for `torch.cuda.CUDAGraph`."""

import subprocess
import sys
from contextlib import contextmanager, nullcontext
from unittest.mock import Mock, create_autospec

import pytest
import torch
from torch import distributed
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import cpc
from cpc.config.presets import build_config
from cpc.device import DeviceConfig
from cpc.training import cuda_graph
from cpc.training.prefetch import as_single_micro_batch
from cpc.training.trainer import ExecutionOptions, Trainer
from support import SMALL_PAIRS, SPEECH_PRESETS, TINY, TINY_FLAGS, make_random_batch


class OperatorGraph(TorchDispatchMode):
    """Records operators with their tensors and constants, and replays them without Python code.

    As in CUDA, a capture has no lasting effect, and cannot read a tensor's value.
    """

    def __init__(self):
        super().__init__()
        self.calls = []
        self.overwritten = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        if operator._schema.is_mutable:
            self.overwritten += [(x, x.detach().clone()) for x in list_tensors(args)]
        outputs = operator(*args, **kwargs or {})
        if operator.namespace == "aten" and not operator.is_view:
            self.calls.append((operator, args, kwargs or {}, outputs))
        return outputs

    @contextmanager
    def capture(self, **_):
        with torch.random.fork_rng([]), self:
            yield
        for tensor, value in reversed(self.overwritten):
            tensor.data.copy_(value)

    @torch.no_grad()
    def replay(self):
        for operator, args, kwargs, outputs in self.calls:
            results = list_tensors(operator(*args, **kwargs))
            for output, result in zip(list_tensors(outputs), results, strict=True):
                output.data.copy_(result)

    def reset(self):
        self.calls.clear()


def list_tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


@pytest.fixture
def emulate_cuda_graphs(monkeypatch):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", OperatorGraph)
    monkeypatch.setattr(torch.cuda, "graph", OperatorGraph.capture)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: Mock())
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: Mock())


def build_trainers(device_config, settings=None):
    """Return a trainer with a graph, and one without."""
    config = build_config("speech", "default", TINY | (settings or {}))
    return [Trainer(config, device_config, ExecutionOptions(graph=g)) for g in (True, False)]


def use_simple_loss(trainer, transform=lambda x: x):
    """Replace the loss by one of the batch and a random draw that needs no CPU-only kernel."""

    def compute_loss(batch, augmentations):
        target = transform(batch.samples.sum() + torch.rand((), device=trainer.device))
        parameters = [p for p in trainer.parameters if p.requires_grad][:4]
        loss = sum((parameter - target / 100).square().sum() for parameter in parameters)
        return loss, batch.lengths.sum().float()

    trainer.network.forward = compute_loss


def run_steps(trainer, steps):
    losses = []
    for step in steps:
        torch.manual_seed(step)
        micro_batches = as_single_micro_batch(make_random_batch(trainer.network, 4, 24))
        losses.append(trainer.train_step(micro_batches, step, 1e-3 / (1 + step % 3)))
    return torch.stack(losses)


@pytest.mark.usefixtures("emulate_cuda_graphs")
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize("has_loss_scale", [False, True])
def test_emulated_graph_follows_batch_seed_and_learning_rate(
    optimizer, has_loss_scale, monkeypatch
):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    trainers = build_trainers(DeviceConfig(torch.device("cpu")), {"training.optimizer": optimizer})
    results = []
    for trainer in trainers:
        use_simple_loss(trainer)
        trainer.scaler = torch.GradScaler("cpu", 64, growth_interval=2, enabled=has_loss_scale)
        losses = run_steps(trainer, range(7))
        trainer.load_state_dict({k: v.clone() for k, v in trainer.state_dict().items()})
        results.append([losses, run_steps(trainer, range(7, 13)), trainer.state_dict()])
    assert trainers[0]._graph_step.graph.calls
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-6)


@pytest.mark.usefixtures("emulate_cuda_graphs")
def test_step_that_synchronizes_is_refused():
    trainer, _ = build_trainers(DeviceConfig(torch.device("cpu")))
    use_simple_loss(trainer, torch.Tensor.item)
    with pytest.raises(cpc.CPCError, match="resume with `graph=False`: operation not permitted"):
        run_steps(trainer, range(4))


@pytest.mark.usefixtures("emulate_cuda_graphs")
def test_step_that_draws_on_cpu_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, **_: graph)
    trainer, _ = build_trainers(DeviceConfig(torch.device("cpu")))
    use_simple_loss(trainer)
    with pytest.raises(cpc.CPCError, match="draws random numbers on the CPU"):
        run_steps(trainer, range(4))


class HostTensorDetector(TorchDispatchMode):
    """Lists the operators that read a CPU tensor, whose values a graph would not read again."""

    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if any(tensor.is_cpu and tensor.numel() > 1 for tensor in list_tensors((args, kwargs))):
            self.operators.append(operator)
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("configuration", [("timeseries",), ("text",), ("speech", "distill")])
def test_step_reads_no_host_tensor_after_warmup(configuration):
    trainer = Trainer(build_config(*configuration), DeviceConfig(torch.device("meta")))
    batch = make_random_batch(trainer.network, 2, 24, trainer.config.input.width)
    micro_batches = as_single_micro_batch(batch.to(trainer.device))
    for context in (nullcontext(), detector := HostTensorDetector()):
        with context:
            trainer.compute_gradients(micro_batches)
    assert not detector.operators


def flatten_parameters(trainer):
    return torch.cat([parameter.detach().flatten() for parameter in trainer.parameters])


def assert_updates_agree(trainers, step_count):
    """Compare the losses, and the total change of the parameters."""
    initial = flatten_parameters(trainers[0])
    losses = [run_steps(trainer, range(step_count)) for trainer in trainers]
    torch.testing.assert_close(*losses, rtol=0.01, atol=0)
    actual, expected = map(flatten_parameters, trainers)
    assert (actual - expected).norm() < 0.1 * (expected - initial).norm()


@pytest.mark.gpu
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_graph_updates_match_eager_updates(optimizer, precision):
    device_config = DeviceConfig.resolve("cuda", precision)
    assert_updates_agree(build_trainers(device_config, {"training.optimizer": optimizer}), 12)


@pytest.mark.gpu
def test_graph_captures_ddp_with_one_rank(monkeypatch):
    monkeypatch.setattr(cuda_graph, "_WARMUP_STEPS", cuda_graph._DDP_WARMUP_STEPS)
    trainers = build_trainers(DeviceConfig.resolve("cuda"))
    monkeypatch.setattr(
        Trainer, "_forward", property(lambda t: t._ddp_module if t.execution.graph else t.network)
    )
    distributed.init_process_group("nccl", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        assert_updates_agree(trainers, 20)
    finally:
        trainers[0]._graph_step = None
        distributed.destroy_process_group()


@pytest.mark.gpu
def test_graph_run_of_two_ranks_matches_eager_run(corpus, tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    options = "--steps=20", "--precision=fp32", "--graph", *TINY_FLAGS
    command = "-m", "cpc", "train", "speech", corpus, "--out", tmp_path / "graph", *options
    subprocess.run([sys.executable, *torchrun, "--nproc-per-node=2", *command], check=True)
    eager = cpc.train(
        "speech", corpus, tmp_path / "eager", steps=20, precision="fp32", settings=TINY
    )
    towers = (model.network.tower.state_dict() for model in (cpc.load(tmp_path / "graph"), eager))
    torch.testing.assert_close(*towers, rtol=0, atol=5e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("modality", "options"),
    [
        *(
            ("speech", {"preset": name})
            for name in (*SPEECH_PRESETS, "simclr", "moco", "byol")
            if name != "distill"
        ),
        ("speech", {"init": "pretrained:speech"}),
        ("timeseries", {}),
        ("text", {}),
        ("image", {}),
        ("image", {"preset": "simclr"}),
        ("pairs", {"settings": SMALL_PAIRS}),
    ],
)
def test_run_captures_graph_by_default_and_resumes(
    modality, options, request, tmp_path, monkeypatch
):
    replay = create_autospec(torch.cuda.CUDAGraph.replay, side_effect=torch.cuda.CUDAGraph.replay)
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", replay)
    if name := {"speech": "corpus", "image": "image_directory", "pairs": "captions"}.get(modality):
        data = request.getfixturevalue(name)
    else:
        data = build_config(modality).input.demo(tmp_path / "data").data
    models = [
        cpc.train(modality, data, tmp_path / "run", steps=steps, **options) for steps in (10, 20)
    ]
    assert models[0].digest() != models[1].digest()
    assert replay.call_count >= 7


@pytest.mark.gpu
@pytest.mark.parametrize("transform", [torch.Tensor.item, lambda x: x + torch.rand(())])
def test_step_that_depends_on_cpu_stays_eager_by_default(transform):
    config = build_config("speech", "default", TINY)
    trainers = [
        Trainer(config, DeviceConfig.resolve("cuda"), ExecutionOptions(graph=graph))
        for graph in (None, False)
    ]
    for trainer in trainers:
        use_simple_loss(trainer, transform)
    assert_updates_agree(trainers, 6)
    assert trainers[0]._graph_step.graph is None

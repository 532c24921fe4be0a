import copy
import logging
import shutil

import pytest
import torch
lazy import transformers

from cpc.registry import get_registry
from cpc_plugins.image import synthetic
from cpc_plugins.speech.synthetic import write_corpus
from support import train_tiny


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(scope="session", autouse=True)
def _isolate_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CPC_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def messages(caplog, monkeypatch):
    """What cpc tells the user, as `messages.text`."""
    caplog.set_level(logging.INFO, "cpc")
    monkeypatch.setattr(logging.getLogger("cpc"), "propagate", False)
    logging.getLogger("cpc").addHandler(caplog.handler)
    yield caplog
    logging.getLogger("cpc").removeHandler(caplog.handler)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """A directory of synthetic speech, with `manifest.csv` and `phones.csv`. Do not change it."""
    directory = tmp_path_factory.mktemp("corpus")
    write_corpus(directory, voices=5, recordings=4, words=6)
    return directory


@pytest.fixture(scope="session")
def image_directory(tmp_path_factory):
    """Synthetic textures in four class directories. Do not change it."""
    return synthetic.write_corpus(tmp_path_factory.mktemp("images"), image_count=12).data


@pytest.fixture(scope="session")
def captions(image_directory, tmp_path_factory):
    """A manifest of those, each with its class in words. Do not change it."""
    rows = [
        f"{path},some {path.parent.name},{'test' if int(path.stem) < 2 else 'train'}"
        for path in sorted(image_directory.rglob("*.png"))
    ]
    manifest = tmp_path_factory.mktemp("captions") / "captions.csv"
    manifest.write_text("\n".join(["path,caption,split", *rows]))
    return manifest


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    """A directory that holds a small BERT with random weights, and its tokenizer."""
    directory = tmp_path_factory.mktemp("bert")
    sizes = {"hidden_size": 8, "intermediate_size": 8}
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "some", *synthetic.TEXTURES]
    transformers.BertTokenizer({word: n for n, word in enumerate(tokens)}).save_pretrained(
        directory
    )
    layers = {"num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": len(tokens)}
    transformers.BertModel(transformers.BertConfig(**sizes, **layers)).save_pretrained(directory)
    return directory


@pytest.fixture(scope="session")
def _finished_run(corpus, tmp_path_factory):
    return train_tiny(corpus, tmp_path_factory.mktemp("run"), steps=200).folder


@pytest.fixture
def run(_finished_run, tmp_path):
    """The test's own copy of a small, finished run of 200 steps on `corpus`."""
    return shutil.copytree(_finished_run, tmp_path / "run")


@pytest.fixture
def small_feature_map(monkeypatch):
    """Limit a report's t-SNE to 100 points. The default of 1,500 takes seconds."""
    monkeypatch.setattr("cpc.tasks.report.page._MAX_MAP_POINTS", 100)


@pytest.fixture
def plugins(monkeypatch):
    """The registry. What the test adds to it is gone afterwards."""
    installed = get_registry()
    monkeypatch.setattr(installed, "entries", copy.deepcopy(installed.entries))
    monkeypatch.setattr(installed, "failures", {})
    return installed


@pytest.fixture
def allow_emulated_bfloat16(monkeypatch):
    """Accept `precision="bf16"` on any processor."""
    monkeypatch.setattr("cpc.device._is_bfloat16_emulated", lambda device: False)

"""A network is built only from the plain settings that its built-in architecture declares."""

import json
import shutil

import pytest

import cpc
from cpc.kit import PretrainedNetwork, PretrainedSettings, PretrainedSource
from cpc.modality.architectures import parse_architecture

REJECTION = "needs code other|not a plain setting|not built into|wraps other models"


class EncoderSettings(PretrainedSettings):
    def build(self, channels):
        return PretrainedNetwork(self)


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    """Even if the validation regresses, no test may contact the Hub."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.mark.parametrize(
    "overrides",
    [
        {"auto_map": {"AutoModel": "custom.Model"}},
        {"quantization_config": {"quant_method": "custom"}},
        {"per_layer_config": [{"attn_implementation": "./kernel"}]},
        {"hidden_act": "./kernel"},
        {"model_type": "custom"},
        {"model_type": "detr", "backbone": "./backbone"},
        {"model_type": "timm_backbone", "backbone": "resnet18"},
        {"model_type": "timm_wrapper", "architecture": "local-dir:./model"},
        {"model_type": "timm_wrapper", "model_args": {"checkpoint_path": "model.pt"}},
    ],
)
def test_saved_and_source_architectures_reject_external_references(overrides, bert, tmp_path):
    source = shutil.copytree(bert, tmp_path / "bert")
    architecture = json.dumps(json.loads((source / "config.json").read_text()) | overrides)
    (source / "config.json").write_text(architecture)
    with pytest.raises(cpc.CPCError, match=REJECTION):
        EncoderSettings(architecture=architecture).build(1)
    with pytest.raises(cpc.CPCError, match=REJECTION):
        PretrainedSource(str(source)).get_encoder_settings()

    network = EncoderSettings(**PretrainedSource(str(bert)).get_encoder_settings()).build(1)
    network.source = str(source)
    with pytest.raises(cpc.CPCError, match=REJECTION):
        network.load_pretrained_weights()


def test_undeclared_settings_never_reach_the_network(bert, tmp_path):
    undeclared = {
        "attn_implementation": "./kernel",
        "_attn_implementation_internal": "./kernel",
        "experts_implementation": "./kernel",
        "transformers_weights": "kernel.bin",
        "text_config": {"auto_map": {"AutoConfig": "kernel.Config"}},
        "future_option": "kernel",
        "use_kernels": True,
    }
    source = shutil.copytree(bert, tmp_path / "bert")
    architecture = json.dumps(json.loads((source / "config.json").read_text()) | undeclared)
    (source / "config.json").write_text(architecture)
    pretrained = EncoderSettings(source=str(source), architecture=architecture).build(1)
    pretrained.load_pretrained_weights()
    assert "kernel" not in str(vars(pretrained.network.config))


def test_legacy_numeric_setting_is_retained():
    config = parse_architecture({"model_type": "qwen2", "rope_theta": 123.0})
    assert config.rope_parameters["rope_theta"] == 123


def test_plain_settings_and_arbitrary_class_names_are_accepted(bert):
    architecture = json.loads((bert / "config.json").read_text())
    architecture |= {"attn_implementation": "eager", "label2id": {"spine": 0, "backbone": 1}}
    network = EncoderSettings(architecture=json.dumps(architecture)).build(1).network
    assert network.config.hidden_size == 8

"""The speech plugin: audio input, corpus and label formats, presets, ABX and CPC_audio checkpoints.

This module is the entry point, which every command imports. It therefore registers
`"module:attribute"` references and imports nothing heavy.
"""

from collections.abc import Callable
from pathlib import Path

from cpc.plugin import hookimpl

_COMPONENTS = (
    ("frontend", "log-mel", "spectra:LogMelSettings"),
    ("encoder", "conv2d", "sound.encoder:Conv2dEncoderSettings"),
    ("augmentation", "warp", "augmentations:FrequencyWarp"),
    ("augmentation", "pitch", "augmentations:PitchShift"),
    ("augmentation", "gain", "augmentations:Gain"),
    ("augmentation", "low_pass", "augmentations:LowPass"),
    ("augmentation", "reverb", "augmentations:Reverb"),
    ("augmentation", "band_reject", "augmentations:BandReject"),
    ("augmentation", "time_drop", "augmentations:TimeDrop"),
    ("augmentation", "noise", "augmentations:AdditiveNoise"),
    ("augmentation", "time_stretch", "sound.augmentations:TimeStretch"),
    ("augmentation", "band_shift", "sound.augmentations:BandShift"),
    ("augmentation", "mix", "sound.augmentations:BackgroundMix"),
    ("label reader", "textgrid", "labels.textgrid:TextGridReader"),
    ("label reader", "frame file", "labels.text_formats:FrameLabelReader"),
    ("label reader", "audacity", "labels.text_formats:AudacityReader"),
    ("label reader", "raven", "labels.text_formats:RavenReader"),
    ("label reader", "timit", "labels.text_formats:TimitReader"),
    ("label reader", "rttm", "labels.text_formats:RTTMReader"),
    ("label reader", "ctm", "labels.text_formats:CTMReader"),
    ("label reader", "elan", "corpora.elan:ElanLabelReader"),
    ("corpus reader", "elan", "corpora.elan:ElanCorpusReader"),
    ("corpus reader", "common voice", "corpora.common_voice:CommonVoiceReader"),
    ("corpus reader", "kaldi", "corpora.kaldi:KaldiReader"),
    ("corpus reader", "lhotse", "corpora.lhotse:LhotseReader"),
    ("pause finder", "speech", "silence:SilenceDetector"),
    ("external architecture", "wav2vec2", "external:Wav2Vec2Encoder"),
    ("external architecture", "hubert", "external:Wav2Vec2Encoder"),
    ("external architecture", "wavlm", "external:Wav2Vec2Encoder"),
    ("external architecture", "whisper", "external:WhisperEncoder"),
    ("command", "abx", "abx.command"),
    ("command", "import", "cpc_audio.command"),
    ("exporter", "cpc-audio", "cpc_audio.conversion:export_checkpoint"),
    ("api", "abx", "abx.task:abx"),
    ("api", "download_librispeech", "corpora.librispeech:download_subset"),
    ("api", "import_checkpoint", "cpc_audio.conversion:import_checkpoint"),
)


@hookimpl
def register_modalities(register: Callable[[str, str], None]) -> None:
    register("speech", f"{__name__}.modality:SpeechModality")


@hookimpl
def register_components(register: Callable[[str, str, object], None]) -> None:
    for name in ("speech", "speech-cpc"):
        register("pretrained model", name, Path(__file__).parent / "pretrained" / name)
    for kind, name, target in _COMPONENTS:
        register(kind, name, f"{__name__}.{target}")


@hookimpl
def register_presets(register: Callable[[str, str, str], None]) -> None:
    for name in ("default", "distill", "speaker", "large", "reference", "paper", "modified"):
        register("speech", name, f"{__name__}.presets:{name.upper()}")
    register("speech", "sound", f"{__name__}.sound.preset:build_sound_preset")

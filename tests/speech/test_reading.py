import io
from fractions import Fraction

import av
import numpy as np
import pytest
import soundfile

from cpc import ReadError
from cpc.data.corpus.items import make_source_item
from cpc.modality.base import read_validated_blocks
from cpc.modality.items import Item
from cpc_plugins.speech.modality import SpeechModality
from support import SAMPLE_RATE, generate_noise

SNDFILE = {
    "a.wav": {},
    "b.WAV": {"format": "NIST"},
    "c.wav": {"subtype": "PCM_24", "endian": "BIG"},
    "d.wav": {"subtype": "ULAW"},
    "e.wav": {"format": "RF64"},
    "a.flac": {},
    "a.aiff": {},
    "a.au": {},
    "a.ogg": {},
    "a.opus": {"format": "OGG", "subtype": "OPUS"},
    "a.mp3": {},
}
FFMPEG = {
    "a.m4a": ("ipod", "aac", {"movflags": "faststart"}),
    "a.webm": ("webm", "libopus", {}),
    "browser.wav": ("webm", "libopus", {}),
    "headerless.mp3": ("mp3", "libmp3lame", {"write_xing": "0"}),
}


def generate_chirp(rate, seconds=4):
    time = np.arange(seconds * rate) / rate
    return (0.4 * np.sin(2 * np.pi * (60 + 10 * time) * time)).astype(np.float32)


def read_file(path, start=0.0, end=None):
    return np.concatenate(
        list(read_validated_blocks(SpeechModality(), Item("", path, start, end)))
    )[:, 0]


def read_array(array, rate=SAMPLE_RATE):
    return np.concatenate(
        list(read_validated_blocks(SpeechModality(), make_source_item(array, rate, 0)))
    )[:, 0]


@pytest.fixture(params=[*SNDFILE, *FFMPEG])
def audio_path(request, tmp_path):
    """A stereo file at 48 kHz, whose channels average to the chirp."""
    path, stereo = (
        tmp_path / request.param,
        np.outer([1.5, 0.5], generate_chirp(48_000)).astype(np.float32),
    )
    if request.param in SNDFILE:
        soundfile.write(path, stereo.T, 48_000, **SNDFILE[request.param])
        return path
    kind, codec, options = FFMPEG[request.param]
    with av.open(str(path), "w", kind, options) as container:
        stream = container.add_stream(codec, 48_000)
        frame = av.AudioFrame.from_ndarray(stereo, "fltp", "stereo")
        frame.sample_rate, frame.pts = 48_000, 0
        container.mux([*stream.encode(frame), *stream.encode()])
    return path


def test_read_decodes_and_resamples_every_format(audio_path):
    samples = read_file(audio_path)
    if audio_path.name == "headerless.mp3":  # No header declares the encoder's padding.
        assert 0 <= len(samples) / SAMPLE_RATE - 4 < 0.06
    else:
        assert 0 <= len(samples) / SAMPLE_RATE - 4 < 0.025
        assert np.std(samples[: 4 * SAMPLE_RATE] - generate_chirp(SAMPLE_RATE)) < 0.02


def test_read_segment_equals_slice_of_full_file(audio_path):
    segment = read_file(audio_path, 2.5, 3)
    full = read_file(audio_path)
    tolerance = (
        16 if audio_path.name in ("a.webm", "browser.wav") else 0
    )  # WebM keeps time in milliseconds.
    assert len(segment) == SAMPLE_RATE // 2
    shifts = range(40_000 - tolerance, 40_001 + tolerance)
    assert min(np.std(segment - full[shift:][: len(segment)]) for shift in shifts) < 0.01
    with pytest.raises(ReadError, match="the audio ends at"):
        read_file(audio_path, 3, 5)


def test_read_raises_read_error_for_truncated_file(audio_path):
    content = audio_path.read_bytes()
    audio_path.write_bytes(content[: len(content) * 8 // 11])
    with pytest.raises(ReadError, match="truncated"):
        read_file(audio_path)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (None, "No such file"),
        (b"", "empty"),
        (b"<html>404</html>" * 99, "not audio"),
        (b"ffconcat version 1.0\nfile real.wav\n", "not audio"),
    ],
)
@pytest.mark.parametrize("name", ["x.wav", "x.mp3", "x.m4a"])
def test_read_raises_read_error_for_non_audio_file(tmp_path, name, content, reason):
    soundfile.write(tmp_path / "real.wav", generate_chirp(SAMPLE_RATE), SAMPLE_RATE)
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(ReadError, match=reason):
        read_file(tmp_path / name)


@pytest.mark.parametrize(
    "convert_dtype",
    [
        lambda x: x.tolist(),
        lambda x: x[None],
        lambda x: np.stack([x, x]),
        lambda x: np.stack([x, x], axis=1),
        lambda x: (x * 2**15).astype(np.int16),
        lambda x: (x * 2**31).astype(np.int32),
        lambda x: (x * 128 + 128).round().astype(np.uint8),
    ],
)
def test_array_is_scaled_by_dtype(convert_dtype):
    np.testing.assert_allclose(
        read_array(convert_dtype(generate_chirp(SAMPLE_RATE))),
        generate_chirp(SAMPLE_RATE),
        atol=1 / 250,
    )


@pytest.mark.parametrize(
    ("array", "rate", "reason"),
    [
        (np.full(999, np.nan), SAMPLE_RATE, "NaN"),
        (np.zeros((300, 400)), SAMPLE_RATE, "time axis .* is ambiguous"),
        (np.zeros((2, 2, 999)), SAMPLE_RATE, "time axis .* is ambiguous"),
        (np.zeros((8, 999)), SAMPLE_RATE, "may be a batch of clips"),
        (np.zeros(999, np.int64), SAMPLE_RATE, "no known scale"),
        (np.full(999, 20_000.0), SAMPLE_RATE, "scale them"),
        (np.zeros(999), None, "requires `sample_rate`"),
        (np.zeros(999), 16, "outside"),
    ],
)
def test_invalid_array_raises_read_error(array, rate, reason):
    with pytest.raises(ReadError, match=reason):
        read_array(array, rate)


def encode_sndfile(samples, rate=SAMPLE_RATE, **options):
    buffer = io.BytesIO()
    soundfile.write(buffer, samples, rate, **options)
    return bytearray(buffer.getvalue())


def encode_ffmpeg(kind, codec, rate=48_000, *, delay=0, gap=0, video=False, **options):
    """Encode a 4 s chirp that starts after `delay` seconds and pauses at 2 s for `gap` seconds."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", kind, options) as container:
        audio = container.add_stream(codec, rate, layout="mono", bit_rate=64_000)
        packets = []
        if video:
            stream = container.add_stream("mpeg4", 1, width=16, height=16)
            for second in range(4 + delay + gap):
                image = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8), "rgb24")
                image.pts = second
                packets += stream.encode(image)
            packets += stream.encode()
        frame = av.AudioFrame.from_ndarray(generate_chirp(rate)[None], "fltp", "mono")
        frame.sample_rate, frame.time_base, frame.pts = rate, Fraction(1, rate), delay * rate
        for packet in [*audio.encode(frame), *audio.encode()]:
            if packet.pts >= (delay + 2) * rate:
                packet.pts = packet.dts = packet.pts + gap * rate
            packets.append(packet)
        container.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return buffer.getvalue()


def assert_segment_matches_file(path, start, max_shift=0):
    segment = read_file(path, start, start + 0.5)
    full = read_file(path)
    assert len(segment) == pytest.approx(SAMPLE_RATE // 2, abs=2)
    shifts = round(start * SAMPLE_RATE) + np.arange(-max_shift, max_shift + 1)
    assert min(np.std(segment - full[shift:][: len(segment)]) for shift in shifts) < 0.02


@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24", "FLOAT", "ULAW"])
@pytest.mark.parametrize("fraction", [0, 0.25, 1.0002, 3])
def test_wav_with_wrong_data_size_is_read_completely(tmp_path, subtype, fraction):
    samples = np.outer(np.append(np.zeros(20_000), generate_chirp(SAMPLE_RATE)), [1, 0.5])
    content = encode_sndfile(samples, format="WAV", subtype=subtype)
    (tmp_path / "intact.wav").write_bytes(content)
    offset = content.index(b"data") + 8
    content[offset - 4 : offset] = round(fraction * (len(content) - offset)).to_bytes(4, "little")
    (tmp_path / "a.wav").write_bytes(content)
    np.testing.assert_array_equal(read_file(tmp_path / "a.wav"), read_file(tmp_path / "intact.wav"))
    assert_segment_matches_file(tmp_path / "a.wav", 3)


@pytest.mark.parametrize("prefix", [b"LIST\x88\x13\0\0", b"ID3\x04", b""])
def test_wav_trailer_is_not_read_as_audio(tmp_path, prefix):
    trailer = prefix + (b"x" if prefix else b"\0") * 5000
    content = encode_sndfile(generate_chirp(SAMPLE_RATE), format="WAV")
    (tmp_path / "a.wav").write_bytes(content + trailer)
    np.testing.assert_allclose(
        read_file(tmp_path / "a.wav"), generate_chirp(SAMPLE_RATE), atol=1e-4
    )


def test_flac_of_unknown_length_is_read(tmp_path):
    content = encode_sndfile(generate_chirp(SAMPLE_RATE), format="FLAC")
    content[22:26] = bytes(4)  # The sample count in STREAMINFO.
    (path := tmp_path / "a.flac").write_bytes(content)
    np.testing.assert_allclose(read_file(path), generate_chirp(SAMPLE_RATE), atol=1e-4)
    assert_segment_matches_file(path, 3)


@pytest.mark.parametrize("rates", [(48_000, 48_000), (48_000, 24_000), (24_000, 48_000)])
@pytest.mark.parametrize("name", ["vorbis.ogg", "opus.ogg", "tagged.mp3", "raw.mp3", "a.aac"])
def test_concatenated_streams_are_all_read(tmp_path, name, rates):
    encode = {
        "vorbis.ogg": lambda rate: encode_sndfile(generate_chirp(rate), rate, format="OGG"),
        "opus.ogg": lambda rate: encode_ffmpeg("ogg", "libopus", rate, fflags="bitexact"),
        "tagged.mp3": lambda rate: encode_ffmpeg("mp3", "libmp3lame", rate) + bytes(3000),
        "raw.mp3": lambda rate: encode_sndfile(generate_chirp(rate), rate, format="MP3"),
        "a.aac": lambda rate: encode_ffmpeg("adts", "aac", rate),
    }[name]
    (path := tmp_path / name).write_bytes(b"".join(map(encode, rates)))
    padding = 0.001 if name.endswith(".ogg") else 0.15
    assert len(read_file(path)) / SAMPLE_RATE == pytest.approx(8, abs=padding)
    for start in (3.75, 6):
        assert_segment_matches_file(path, start, max_shift=2)


@pytest.mark.parametrize(("name", "codec"), [("mp4", "aac"), ("matroska", "libopus")])
def test_delay_and_packet_gap_are_filled_with_silence(tmp_path, name, codec):
    (path := tmp_path / "a.mkv").write_bytes(encode_ffmpeg(name, codec, delay=1, gap=3, video=True))
    samples = read_file(path)
    levels = samples[: 8 * SAMPLE_RATE - 80].reshape(-1, 40).std(1)[200::400]
    np.testing.assert_array_equal(levels > 0.01, [0, 1, 1, 0, 0, 0, 1, 1])
    assert len(samples) / SAMPLE_RATE == pytest.approx(8, abs=0.03)
    for start in (0.75, 2.75, 4, 7):
        assert_segment_matches_file(path, start, max_shift=16)


def test_wma_segment_is_aligned_with_full_file(tmp_path):
    (tmp_path / "a.wma").write_bytes(encode_ffmpeg("asf", "wmav2", 44_100))
    assert_segment_matches_file(tmp_path / "a.wma", 3, max_shift=24)


@pytest.mark.parametrize("gain", [-1, -0.8])
def test_channel_of_reversed_polarity_does_not_cancel(tmp_path, gain):
    samples = np.outer(generate_noise(5), [1, gain])
    soundfile.write(tmp_path / "a.wav", samples, SAMPLE_RATE, "FLOAT")
    stream = SpeechModality().feed(SAMPLE_RATE)
    streamed = np.concatenate([stream.push(chunk) for chunk in np.split(samples, 250)])[:, 0]
    for actual in read_file(tmp_path / "a.wav"), read_array(samples), streamed:
        np.testing.assert_allclose(actual, generate_noise(5) * (1 - gain) / 2, atol=1e-6)


@pytest.mark.parametrize(("frequency", "warning_count"), [(1000, 0), (30_000, 1)])
def test_energy_lost_by_downsampling_is_logged_once(tmp_path, messages, frequency, warning_count):
    samples = 0.5 * np.sin(2 * np.pi * frequency * np.arange(96_000) / 96_000)
    soundfile.write(tmp_path / "a.wav", samples, 96_000)
    SpeechModality().forget()
    SpeechModality().fitted([Item("a", tmp_path / "a.wav")])
    assert messages.text.count("`input.sample_rate=96000`") == warning_count
    read_file(tmp_path / "a.wav")
    assert messages.text.count("Downsampling") == warning_count


@pytest.mark.parametrize("name", ["wav", "aiff", "flac"])
def test_concatenated_lossless_files_are_rejected(tmp_path, name):
    (path := tmp_path / f"a.{name}").write_bytes(2 * encode_sndfile(generate_noise(2), format=name))
    with pytest.raises(ReadError, match="concatenated"):
        read_file(path)

import json
import math
import re
from collections import defaultdict
from fractions import Fraction
from itertools import product
from statistics import fmean

import numpy as np
import pytest

import cpc
from cpc.cli.main import main
from cpc_plugins.speech.abx import scoring
from cpc_plugins.speech.abx.tokens import Token

HEADER = "#file onset offset #phone prev-phone next-phone speaker"


def compute_reference_distance(x, y):
    """Run DTW, storing each cell's cost and path length. Ties prefer the first step listed."""
    best = {(-1, -1): (0, 0)}
    for (i, u), (j, v) in product(enumerate(x), enumerate(y)):
        lengths = np.linalg.norm(u) * np.linalg.norm(v)
        cosine = u @ v / lengths if lengths else not (u.any() or v.any())
        steps = [best[key] for key in [(i - 1, j - 1), (i, j - 1), (i - 1, j)] if key in best]
        cost, length = min(steps, key=lambda step: step[0])
        best[i, j] = cost + math.acos(np.clip(cosine, -1, 1)) / math.pi, length + 1
    return best[i, j][0] / best[i, j][1]


def compute_reference_error(rows, features, across):
    def get_frames(row):
        first, last = (Fraction(time) * 50 - Fraction(1, 2) for time in row[1:3])
        return features[row[0]][math.ceil(first) : math.floor(last) + 1]

    distances = {
        (x, y): compute_reference_distance(get_frames(x), get_frames(y))
        for x, y in product(rows, rows)
    }
    level = defaultdict(list)
    for a, b, x in product(rows, repeat=3):
        is_triple = a[3] == x[3] != b[3] and a[4:] == b[4:] and a[4:6] == x[4:6]
        if is_triple and a != x and (a[6] != x[6]) == across:
            error = (np.sign(distances[x, a] - distances[x, b]) + 1) / 2
            level[a[3], b[3], a[6], (a[4:6], x[6])].append(error)
    for _ in range(2):
        level, below = defaultdict(list), level
        for key, values in below.items():
            level[key[:-1]].append(fmean(values))
    return fmean(map(fmean, level.values()))


def write_task(directory, generate):
    """Write features and an item file. Half of the boundaries fall exactly on a frame."""
    rng = np.random.default_rng(0)
    features = {speaker: generate(rng) for speaker in "pqr"}
    rows = []
    for speaker, n in product("pqr", range(13)):
        onset, offset = (f"{time / 100:.2f}" for time in (10 * n + n % 2, 10 * n + 4 + n % 6))
        phone, context = str(rng.choice(list("aei"))), str(rng.choice(list("st")))
        rows.append((speaker, onset, offset, phone, context, "m", speaker))
    for name, values in features.items():
        np.save(directory / f"{name}.npy", values)
    (directory / "a.item").write_text("\n".join([HEADER, *map(" ".join, rows)]))
    return rows, features


def generate_gaussian(rng):
    return rng.normal(size=(66, 4))


def generate_one_hot_with_zeros(rng):
    return np.eye(3)[rng.integers(3, size=66), :2]


@pytest.mark.parametrize("generate", [generate_gaussian, generate_one_hot_with_zeros])
def test_abx_matches_reference_implementation(generate, tmp_path, monkeypatch):
    monkeypatch.setattr(scoring, "_MAX_COST_ELEMENTS", 100)
    rows, features = write_task(tmp_path, generate)
    actual = cpc.abx(tmp_path, items=tmp_path / "a.item", frame_rate=50).error["features"]
    assert actual.within == pytest.approx(compute_reference_error(rows, features, across=False))
    assert actual.across == pytest.approx(compute_reference_error(rows, features, across=True))
    for only, errors in {"within": (actual.within, None), "across": (None, actual.across)}.items():
        result = cpc.abx(tmp_path, items=tmp_path / "a.item", frame_rate=50, only=only)
        assert tuple(vars(result.error["features"]).values()) == pytest.approx(errors)


def test_item_file_tolerates_encoding_suffixes_and_missing_header(tmp_path):
    write_task(tmp_path, generate_gaussian)
    clean = cpc.abx(tmp_path, items=tmp_path / "a.item", frame_rate=50)
    lines = (tmp_path / "a.item").read_text().splitlines()[1:]
    text = "\r\n\r\n".join(line.replace(" ", ".wav\t", 1) for line in lines)
    (tmp_path / "B.ITEM").write_bytes(text.encode("utf-16"))
    assert cpc.abx(tmp_path, items=tmp_path / "B.ITEM", frame_rate=50) == clean


def test_abx_command_reports_errors_and_protects_foreign_json(tmp_path, capsys):
    write_task(tmp_path, generate_gaussian)
    items, out = tmp_path / "a.item", tmp_path / "abx.json"

    def run_abx(*arguments):
        return main(["abx", *map(str, [tmp_path, "--items", items, *arguments])])

    for arguments, message in [
        ([], "--frame-rate"),
        (["--frame-rate", 100], "frame.rate"),
        (["--frame-rate", 50, "--json", items], "--json"),
    ]:
        assert run_abx(*arguments) == 1
        assert re.search(message, capsys.readouterr().err)
    assert run_abx("--frame-rate", 50, "--json", out) == 0
    (tmp_path / "r.npy").unlink()
    assert run_abx("--frame-rate", 50, "--json", out) == 3
    assert json.loads(out.read_text())["speakers"] == 2
    items.write_text(f"{HEADER}\np 0.1 0.2 a s")
    assert run_abx("--frame-rate", 50) == 1
    assert "line 2" in capsys.readouterr().err


def test_alignments_give_triphones_without_silence_or_stress(tmp_path):
    phones = ["S", "AH0", "T", "sp", "S", "AH1", "T", "", "S", "IY1", "T", "SIL"]
    phones *= 7
    values = np.eye(4)[[0, 1, 2, 0, 0, 1, 2, 0, 0, 3, 2, 0] * 7].repeat(2, axis=0)
    np.save(tmp_path / "a.npy", values)
    lines = [f"a,{n / 10},{(n + 1) / 10},{phone}" for n, phone in enumerate(phones)]
    (tmp_path / "phones.csv").write_text("\n".join(["id,start,end,label", *lines]))
    (tmp_path / "list.csv").write_text("path,speaker\naudio/a.wav,ann")
    options = {"items": tmp_path / "phones.csv", "frame_rate": 20}
    result = cpc.abx(tmp_path, tmp_path / "list.csv", **options)
    assert (result.tokens, *vars(result.error["features"]).values()) == (21, 0, None)
    assert "21 tokens can be X: so few" in str(result)
    assert "0 tokens can be X: too few to score" in str(result)
    with pytest.raises(cpc.CPCError, match="no speaker"):
        cpc.abx(tmp_path, **options)
    (tmp_path / "list.csv").write_text("path,speaker,split\na.wav,ann,dev\nb.wav,ben,train")
    assert not cpc.abx(tmp_path, tmp_path / "list.csv", split="dev", **options).skipped


def test_subsampling_limits_tokens_and_speakers():
    tokens = [Token("", 0, 1, p, ("", ""), s) for p in "ab" for s in "12345678" for _ in range(12)]
    for subsample, size, x_speakers in [(False, 12, 7), (True, 10, 5)]:
        for group in scoring.iter_cell_groups(tokens, subsample=subsample):
            assert [len(x) for _, _, x in group.x_groups] == [size] * 2 * (1 + x_speakers)


def test_run_and_extracted_features_score_equally(run, corpus, tmp_path):
    result = cpc.abx(run, corpus, items=corpus / "phones.csv")
    assert list(result.error) == ["MFCC", "untrained", "trained"]
    assert result.error["MFCC"].across < 0.3
    cpc.extract(run, corpus, tmp_path / "out", shards=True)
    stored = cpc.abx(tmp_path / "out", items=corpus / "phones.csv").error["features"]
    assert vars(stored) == pytest.approx(vars(result.error["trained"]))


def test_segment_relative_times_are_rejected(tmp_path):
    write_task(tmp_path, generate_gaussian)
    rows = [f"{name},day.wav,{2 * n},{2 * n + 1.32}" for n, name in enumerate("pqr")]
    (tmp_path / "list.csv").write_text("\n".join(["id,path,start,end", *rows]))
    with pytest.raises(cpc.CPCError, match=r"times of q .* from the start of day\.wav"):
        cpc.abx(tmp_path, tmp_path / "list.csv", items=tmp_path / "a.item", frame_rate=50)


def test_abx_rejects_too_few_tokens(tmp_path):
    write_task(tmp_path, generate_gaussian)
    lines = (tmp_path / "a.item").read_text().splitlines()
    (tmp_path / "a.item").write_text("\n".join(lines[:14]))
    with pytest.raises(cpc.CPCError, match=r"too few tokens for ABX: \d+ of 13"):
        cpc.abx(tmp_path, items=tmp_path / "a.item", frame_rate=50)

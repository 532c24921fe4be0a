from itertools import combinations

import numpy as np
import pytest
from sklearn.metrics import roc_curve

import cpc
from cpc.cli.main import main
from cpc.tasks.evaluation import verification
from cpc.tasks.evaluation.verification import VerificationResult, verify

NAMES = [f"{speaker}/{take}" for speaker in "abcdef" for take in range(8)]


@pytest.fixture
def features(tmp_path):
    """One frame for each item. Takes 0 to 2 are for training."""
    rng = np.random.default_rng(0)
    rows = ["path,speaker,split"]
    speaker_means = dict(zip("abcdef", rng.normal(size=(6, 5)), strict=True))
    for name in NAMES:
        (tmp_path / name[0]).mkdir(exist_ok=True)
        np.save(
            tmp_path / name, [(speaker_means[name[0]] + rng.normal(size=5)) * [1, 1, 1, 1, 99] + 7]
        )
        rows.append(f"{name}.npy,{name[0]},{'train' if name[2] < '3' else 'test'}")
    (tmp_path / "manifest.csv").write_text("\n".join(rows))
    return tmp_path


def test_error_rates_match_roc_curve_for_all_pairs_and_trial_lists(features, monkeypatch):
    monkeypatch.setattr(verification, "_PAIRS_PER_BATCH", 200)
    raw = {name: np.load(features / f"{name}.npy")[0] for name in NAMES}
    train = np.array([raw[name] for name in NAMES if name[2] < "3"])
    scaled = {name: (raw[name] - train.mean(0)) / train.std(0) for name in NAMES if name[2] >= "3"}
    unit = {name: vector / np.linalg.norm(vector) for name, vector in scaled.items()}
    pairs = [(a, b, a[0] == b[0]) for a, b in combinations(unit, 2)]
    false_alarms, hits, _ = roc_curve(
        [p[2] for p in pairs], [unit[a] @ unit[b] for a, b, _ in pairs]
    )
    rate, cost = (
        np.interp(0, false_alarms + hits - 1, false_alarms),
        min(1 - hits + 99 * false_alarms),
    )

    (features / "vox").write_text("\n".join(f"{s:d} {a}.wav {b}.wav" for a, b, s in pairs))
    (features / "kaldi").write_text(
        "\n\n".join(f"{a}\t{b} {'' if s else 'non'}target" for a, b, s in pairs)
    )
    for trials in (None, features / "vox", features / "kaldi"):
        result = verify(features, trials=trials, frame_rate=1, pool="mean")
        assert (result.trials, result.targets, result.items) == (435, 60, 30)
        assert result.equal_error_rate["features"] == pytest.approx(rate, abs=1e-3)
        assert result.detection_cost["features"] == pytest.approx(cost)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 a/3 z/3", "z/3, which is not in the data"),
        ("1 a/3 4", "add its directory"),
        ("a/3 a/4", "line 1"),
        ("1 a/3 a/4", "non-target trials"),
    ],
)
def test_verify_rejects_invalid_trial_list(features, text, message):
    (features / "trials").write_text(text)
    with pytest.raises(cpc.CPCError, match=message):
        verify(features, trials=features / "trials", frame_rate=1)


def test_verify_command_scores_baselines_and_agrees_with_stored_features(run, corpus, tmp_path):
    out = tmp_path / "result.json"
    assert main(["probe", str(run), str(corpus), "--verify", "--json", str(out)]) == 0
    result = VerificationResult.load(out)
    assert list(result.equal_error_rate) == ["MFCC", "untrained", "trained"]
    assert (result.trials, result.targets) == (190, 30)
    cpc.extract(run, corpus, tmp_path / "out")
    stored = verify(tmp_path / "out").equal_error_rate["features"]
    assert stored == pytest.approx(result.equal_error_rate["trained"], abs=0.01)

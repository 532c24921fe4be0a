import shutil

import numpy as np
import pandas as pd
import pytest
import soundfile

import cpc
from cpc.cli.main import main
from cpc.inference import engine
from cpc.model import checkpoint
from support import make_sensor_log, read_rows, snapshot_directory, train_series

TEST_LOG = make_sensor_log(1500, seed=1)
ANOMALY_MASK = (TEST_LOG.index >= 700) & (TEST_LOG.index < 900)
ANOMALIES = {
    "flat line": TEST_LOG["temp"].mask(ANOMALY_MASK, TEST_LOG["temp"][700]),
    "dropout to zero": TEST_LOG["temp"].mask(ANOMALY_MASK, 0),
    "missing": TEST_LOG["temp"].mask(ANOMALY_MASK),
    "dead but noisy": TEST_LOG["temp"].mask(
        ANOMALY_MASK, np.random.default_rng(0).normal(0, 1e-3, 1500)
    ),
    "drift": TEST_LOG["temp"] + ANOMALY_MASK * (TEST_LOG.index - 700) / 80,
    "spike": TEST_LOG["temp"] + 3 * (TEST_LOG.index == 800),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return train_series(make_sensor_log(4000), tmp_path_factory.mktemp("run"), steps=80)


def test_anomalies_flags_nothing_in_normal_data(model):
    assert not cpc.anomalies(model, TEST_LOG).intervals


@pytest.mark.parametrize("kind", ANOMALIES)
def test_anomalies_locates_injected_anomaly(model, kind):
    intervals = cpc.anomalies(model, TEST_LOG.assign(temp=ANOMALIES[kind])).intervals
    assert 700 <= intervals[0].start / 60 < 880
    assert intervals[-1].end / 60 < 1050


def test_gap_interval_starts_at_start_of_gap(model):
    gap, *_ = cpc.anomalies(model, TEST_LOG[~ANOMALY_MASK]).intervals
    assert (gap.cause, gap.start / 60) == ("gap", 700)


def test_level_score_continues_across_gap(model):
    shifted = TEST_LOG.assign(temp=TEST_LOG["temp"] + 50)
    before, after = cpc.anomalies(model, shifted[~ANOMALY_MASK]).scores
    assert after.channel_values[0].max() == pytest.approx(before.channel_values[-1].max(), rel=0.05)


def test_slow_sensors_and_set_points_are_flagged_only_on_failure(tmp_path):
    def make_plant_log(rows, seed):
        table = make_sensor_log(rows, seed)
        noise = np.random.default_rng(seed).normal(size=rows)
        return table.assign(temp=table["temp"].mask(table.index % 2 == 1), level=42.5, hum=noise)

    channels = {"input.channels": ["flow", "temp", "level", "hum"]}
    model = train_series(make_plant_log(4000, 0), tmp_path, channels, steps=30)
    new = make_plant_log(1500, 1)
    assert not cpc.anomalies(model, new).intervals
    for cause, overrides in {
        "missing: temp": {"temp": new["temp"].mask(ANOMALY_MASK)},
        "dead: hum": {"hum": new["hum"] * np.where(ANOMALY_MASK, 0.01, 1)},
    }.items():
        assert [i.cause for i in cpc.anomalies(model, new.assign(**overrides)).intervals] == [cause]


def test_anomalies_raises_if_no_item_is_readable(model):
    with pytest.raises(cpc.CPCError, match=r"none of the items can be used.*no channel temp"):
        cpc.anomalies(model, TEST_LOG.drop(columns="temp"))


def test_scores_are_causal_and_independent_of_chunking(model, monkeypatch):
    table = TEST_LOG.assign(temp=ANOMALIES["flat line"])
    (expected,) = cpc.anomalies(model, table).scores
    monkeypatch.setattr(engine, "MAX_FRAMES_PER_SLOT", 37)
    (prefix,) = cpc.anomalies(model, table[:800]).scores
    np.testing.assert_allclose(prefix.values, expected.values[:800], atol=2e-3)


def test_compiled_gru_gives_same_scores(tmp_path, monkeypatch):
    model = cpc.train("timeseries", TEST_LOG, tmp_path, steps=0, settings={"context.name": "gru"})
    (expected,) = cpc.anomalies(model, TEST_LOG).scores
    monkeypatch.setattr(engine, "MAX_FRAMES_PER_SLOT", 200)
    monkeypatch.setattr(engine, "MIN_FRAMES_FOR_JIT", 300)
    np.testing.assert_allclose(
        cpc.anomalies(model, TEST_LOG).scores[0].values, expected.values, atol=2e-3
    )


def test_anomalies_command_writes_scores_intervals_and_plot(model, tmp_path):
    TEST_LOG.assign(temp=ANOMALIES["flat line"]).to_csv(tmp_path / "=log.csv", index=False)
    arguments = [*map(str, ["anomalies", model.folder, tmp_path, "--out"])]
    for _ in range(2):
        assert main([*arguments, str(tmp_path / "scores.csv")]) == 0
    scores = read_rows(tmp_path / "scores.csv")
    assert (len(scores), scores[0]["id"], scores[800]["anomaly"]) == (1500, "'=log", "1")
    assert scores[60]["timestamp"].startswith("2024-03-20 01:00:00")
    assert "stuck: temp" in [row["cause"] for row in read_rows(tmp_path / "scores.intervals.csv")]
    assert (tmp_path / "scores.plot.png").read_bytes().startswith(b"\x89PNG")
    assert main([*arguments, str(tmp_path / "=log.csv")]) == 1


def test_anomalies_flags_silent_audio(run, corpus):
    audio, rate = soundfile.read(corpus / "voice00/take0.wav")
    audio[rate : 2 * rate] = 0
    (scores,) = cpc.anomalies(run, audio, sample_rate=rate).scores
    assert (scores.values[(scores.times > 1.3) & (scores.times < 1.9)] > 1).all()
    assert (scores.values[scores.times < 0.9] < 1).all()


@pytest.mark.parametrize("kind", ANOMALIES)
def test_interval_names_faulty_channel(model, kind):
    intervals = cpc.anomalies(model, TEST_LOG.assign(temp=ANOMALIES[kind])).intervals
    assert max(intervals, key=lambda interval: interval.peak).channels == ("temp",)


def test_drifting_channel_is_tolerated_and_does_not_hide_small_shift(tmp_path):
    rng = np.random.default_rng(0)
    warming = np.arange(1200) / 100 + rng.normal(0, 0.05, 1200)
    table = pd.DataFrame({"warming": warming, "flow": rng.normal(size=1200)})
    model = train_series(table[:400], tmp_path, steps=10)
    table.loc[900:1000, "flow"] += 2
    (interval,) = cpc.anomalies(model, table).intervals
    assert 900 < interval.start < 932
    assert 1000 < interval.end < 1032
    assert (interval.cause, interval.channels) == ("level: flow", ("flow",))


def test_calibrate_command_replaces_baseline_in_a_copy(model, tmp_path, capsys):
    def make_summer_log(seed):
        table = make_sensor_log(1500, seed)
        return table.assign(flow=table["flow"] + 200)

    make_summer_log(2).to_csv(tmp_path / "summer.csv", index=False)
    snapshot = snapshot_directory(model.folder)
    arguments = ["calibrate", model.folder, tmp_path / "summer.csv", "--out", tmp_path / "copy"]
    assert main([*map(str, arguments)]) == 0
    calibrated = cpc.load(tmp_path / "copy")
    assert calibrated.digest() == model.digest()
    new = make_summer_log(1)
    assert not cpc.anomalies(calibrated, new).intervals
    assert cpc.anomalies(calibrated, new.assign(temp=ANOMALIES["drift"])).intervals
    assert cpc.anomalies(calibrated, TEST_LOG).intervals
    assert main([*map(str, arguments[:-1]), str(model.folder)]) == 1
    assert "not empty" in capsys.readouterr().err
    cpc.calibrate_detector(model, new)
    assert cpc.anomalies(model, new).intervals
    assert snapshot_directory(model.folder) == snapshot


def test_calibrate_rejects_short_or_unreadable_baseline(model):
    with pytest.raises(cpc.CPCError, match="has 40 frames"):
        cpc.calibrate_detector(model, TEST_LOG[:40])
    with pytest.raises(cpc.CPCError, match="no channel temp"):
        cpc.calibrate_detector(model, [TEST_LOG, TEST_LOG.drop(columns="temp")])


def test_false_alarm_rate_holds_on_new_normal_data(model):
    calibrated = cpc.calibrate_detector(model, make_sensor_log(6000, seed=2))
    new = make_sensor_log(6000, seed=3)
    for rate in (0.02, 0.2):
        result = cpc.anomalies(calibrated, new, false_alarm_rate=rate)
        assert rate / 3 < (result.scores[0].values > result.threshold).mean() < rate * 2


def test_false_alarm_rate_holds_for_short_baseline_of_many_channels(tmp_path):
    rng = np.random.default_rng(0)
    untrained = train_series(rng.normal(size=(600, 8)), tmp_path, steps=0)
    new = rng.normal(size=(1500, 8))
    rates = []
    for baseline in rng.normal(size=(4, 400, 8)):
        calibrated = cpc.calibrate_detector(untrained, baseline)
        result = cpc.anomalies(calibrated, new, false_alarm_rate=0.01)
        rates.append((result.scores[0].values > result.threshold).mean())
    assert np.mean(rates) < 0.1


def test_false_alarm_rate_is_validated_and_extrapolated(model, caplog):
    with pytest.raises(cpc.CPCError, match="`false_alarm_rate=5` must be between"):
        cpc.anomalies(model, TEST_LOG, false_alarm_rate=5)
    thresholds = [
        cpc.AnomalyStream(model, false_alarm_rate=r).threshold for r in (1e-3, 5e-4, 1e-99)
    ]
    assert model.network.normal.held_out_scores.max() < thresholds[0] < thresholds[1] < 1
    assert thresholds[2] == 1
    assert "extrapolated" in caplog.text


@pytest.mark.parametrize("layout", ["shuffled", "reversed", "two series", "long", "array"])
def test_rows_have_the_scores_of_their_frames_in_input_order(model, layout):
    table = TEST_LOG.assign(temp=ANOMALIES["spike"]).drop([5, *range(300, 340)])
    expected = pd.concat(
        pd.Series(s.values, s.timestamps) for s in cpc.anomalies(model, table).scores
    )
    if layout == "array":
        array = table[["flow", "temp"]].to_numpy()
        expected = cpc.anomalies(model, array).scores[0].values
        np.testing.assert_array_equal(
            cpc.anomalies(model, array, rows=True).rows["score"], expected
        )
        return
    table = {
        "shuffled": table.sample(frac=1, random_state=0),
        "reversed": table[::-1],
        "two series": pd.concat([table.assign(id="a"), table.assign(id="b")]).sort_values("time"),
        "long": table.melt("time"),
    }[layout].reset_index(drop=True)
    rows = cpc.anomalies(model, table, rows=True).rows
    assert rows.index.equals(table.index)
    assert rows["timestamp"].tolist() == table["time"].tolist()
    np.testing.assert_allclose(rows["score"], expected[table["time"]], atol=2e-3)
    assert set(rows["channel"][table["time"] == TEST_LOG["time"][800]]) == {"temp"}


def test_stream_gives_same_scores_as_whole_recording(model):
    table = TEST_LOG.assign(temp=ANOMALIES["flat line"])[600:1000]
    expected = cpc.anomalies(model, table, rows=True, false_alarm_rate=0.05).rows
    stream = cpc.AnomalyStream(model, false_alarm_rate=0.05)
    chunks = [table[:1], table[1:1], table[1:20], table[20:150], table[150:]]
    actual = pd.concat([*map(stream.push, chunks), stream.flush()])
    assert actual.index.tolist() == table["time"].tolist()
    np.testing.assert_allclose(actual["score"], expected["score"], atol=2e-3)
    assert actual["anomaly"].tolist() == expected["anomaly"].tolist()
    assert actual.iloc[250][["cause", "channel"]].tolist() == ["stuck: temp", "temp"]


def test_jump_limit_excludes_differences_between_recordings(model):
    def make_ramp(seed):
        noise = np.random.default_rng(seed).normal(0, 0.01, 200)
        return TEST_LOG[:200].assign(temp=np.linspace(-1, 1, 200) + noise)

    calibrated = cpc.calibrate_detector(model, [make_ramp(seed) for seed in range(3)])
    table = make_ramp(3)
    table.loc[100, "temp"] += 0.5
    result = cpc.anomalies(calibrated, table)
    assert result.scores[0].channel_values[100, result.channels.index("temp")] > 3


def test_metrics_match_direct_counts(model):
    is_anomaly = ANOMALY_MASK | (TEST_LOG.index >= 1400)  # The second event has no fault.
    table = TEST_LOG.assign(temp=ANOMALIES["drift"], anomaly=is_anomaly.astype(int))
    result = cpc.anomalies(model, table, labels="anomaly")
    values = result.scores[0].values
    is_alarm = values > 1
    metrics = result.metrics
    signs = np.sign(values[is_anomaly, None] - values[~is_anomaly])  # A tie counts half.
    assert metrics.auc == pytest.approx((1 + signs.mean(dtype=np.float64)) / 2)
    assert metrics.recall == pytest.approx(is_alarm[is_anomaly].mean())
    assert metrics.precision == pytest.approx(is_anomaly[is_alarm].mean())
    assert metrics.f1 == pytest.approx(2 / (1 / metrics.recall + 1 / metrics.precision))
    assert metrics.false_alarm_rate == pytest.approx(is_alarm[~is_anomaly].mean())
    assert (metrics.detected_event_count, metrics.event_count) == (1, 2)
    assert metrics.median_delay == pytest.approx(60 * (is_alarm.argmax() - 700))
    normal = cpc.anomalies(model, TEST_LOG.assign(anomaly="Normal"), labels="anomaly").metrics
    assert (np.isnan(normal.auc), normal.false_alarm_rate, normal.event_count) == (True, 0, 0)


@pytest.mark.parametrize(("fault", "normal"), [(1, 0), (1, np.nan), ("Y", "N"), ("leak", "None")])
def test_label_column_may_have_any_name(model, fault, normal):
    table = TEST_LOG[600:1000].assign(temp=ANOMALIES["drift"])
    is_anomaly = ANOMALY_MASK[600:1000]
    expected = cpc.anomalies(model, table.assign(anomaly=is_anomaly), labels="anomaly").metrics
    table["Fault"] = np.where(is_anomaly, fault, normal)
    assert cpc.anomalies(model, table, labels="fault").metrics == expected


def test_label_intervals_may_be_timestamps(model, tmp_path):
    table = TEST_LOG[600:1000].assign(temp=ANOMALIES["drift"], anomaly=ANOMALY_MASK[600:1000])
    start, end = TEST_LOG["time"][[700, 900]]
    (labels := tmp_path / "faults.csv").write_text(f"id,start,end,label\n0,{start},{end},drift\n")
    expected = cpc.anomalies(model, table, labels="anomaly").metrics
    assert cpc.anomalies(model, table, labels=labels).metrics == expected
    with pytest.raises(cpc.CPCError, match="has no dates"):
        cpc.anomalies(model, table.drop(columns="time"), labels=labels)
    labels.write_text(f"id,start,end,label\n0,{start},60,drift\n")
    with pytest.raises(cpc.CPCError, match="line 2: end is '60', not a time like"):
        cpc.anomalies(model, table, labels=labels)


def test_anomalies_command_writes_rows_and_prints_metrics(model, tmp_path, capsys):
    (data := tmp_path / "data").mkdir()
    TEST_LOG.assign(temp=ANOMALIES["flat line"])[::-1].to_csv(data / "=log.csv", index=False)
    (labels := tmp_path / "faults.csv").write_text("id,start,end,label\n=log,42000,54000,stuck\n")
    arguments = ["anomalies", model.folder, data, "--rows", "--labels", labels]
    for _ in range(2):  # The second call must not read the output of the first as data.
        assert main([*map(str, arguments), "--out", str(data / "scores.csv")]) == 0
    assert "Detected events    1 of 1" in capsys.readouterr().out
    row = read_rows(data / "scores.csv")[699]
    assert [row[key] for key in ("id", "row", "anomaly", "channel")] == [
        "'=log",
        "699",
        "1",
        "temp",
    ]
    assert read_rows(data / "scores.intervals.csv")[0]["channels"] == "temp"


def test_two_view_model_gives_scores_after_loading_and_extending(tmp_path):
    for steps in (1, 3):
        train_series(make_sensor_log(2000), tmp_path, steps=steps, preset="byol")
    (interval,) = cpc.anomalies(tmp_path, TEST_LOG.assign(temp=ANOMALIES["spike"])).intervals
    assert (interval.start / 60, interval.channels) == (800, ("temp",))


def test_checkpoint_without_optional_buffers_gives_scores(model, tmp_path):
    shutil.copy(model.folder / "config.json", tmp_path)
    names = (
        "calibrated",
        "latents",
        "contexts",
        "typical",
        "limit",
        "quiet",
        "still_limit",
        "gap_limit",
    )
    tensors = {
        key: tensor
        for key, tensor in model.network.state_dict().items()
        if not key.startswith("normal.") or key.removeprefix("normal.") in names
    }
    checkpoint.save_tensors(tmp_path / "model.safetensors", tensors)
    intervals = cpc.anomalies(tmp_path, TEST_LOG.assign(temp=ANOMALIES["flat line"])).intervals
    assert [(i.cause, i.channels) for i in intervals] == [("stuck: temp", ("temp",))]
    with pytest.raises(cpc.CPCError, match="cpc calibrate"):
        cpc.anomalies(tmp_path, TEST_LOG, false_alarm_rate=0.1)
    assert (
        cpc.AnomalyStream(
            cpc.calibrate_detector(tmp_path, TEST_LOG), false_alarm_rate=0.1
        ).threshold
        < 1
    )


def test_speech_model_is_calibrated_and_streamed_but_has_no_rows(run, corpus):
    model = cpc.calibrate_detector(run, corpus / "voice00/take1.wav")
    audio, rate = soundfile.read(corpus / "voice00/take0.wav")
    stream = cpc.AnomalyStream(model, rate)
    actual = pd.concat([stream.push(audio[:5000]), stream.push(audio[5000:]), stream.flush()])
    expected = cpc.anomalies(model, audio, sample_rate=rate).scores[0].values
    np.testing.assert_allclose(actual["score"], expected, atol=2e-3)
    with pytest.raises(cpc.CPCError, match="`rows` needs"):
        cpc.anomalies(model, audio, sample_rate=rate, rows=True)

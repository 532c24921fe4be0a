import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
import torch

import cpc
from cpc.device import DeviceConfig
from cpc.modality.items import Item
from cpc.model.network import PretrainingModule
from cpc.training.datasets import decode_corpus, split_train_valid
from cpc.training.prefetch import build_window_loader
from cpc.training.teacher import TeacherFeatures, attach_teacher
from support import TINY, make_sensor_log, read_rows, train_series, train_tiny

TEACHER_WIDTH = 64
STUDENT = {
    "context.mlp": (32, TEACHER_WIDTH),
    "objective.target_width": TEACHER_WIDTH,
    "augment": {"warp": None, "gain": None, "low_pass": None},
}


def compute_mean_cosine(first, second, source):
    features = (torch.from_numpy(model.encode(source).values) for model in (first, second))
    return torch.cosine_similarity(*features).mean()


@pytest.fixture
def recording(corpus):
    return corpus / read_rows(corpus / "manifest.csv")[0]["path"]


def test_student_learns_the_teachers_features_and_loads_without_it(
    run, corpus, recording, tmp_path
):
    teacher = cpc.load(run)
    settings = STUDENT | {"training.optimizer": "muon", "training.learning_rate": 1e-2}
    train_tiny(corpus, tmp_path / "student", settings, teacher=run, steps=60)
    shutil.rmtree(run)
    student = cpc.load(tmp_path / "student")
    assert compute_mean_cosine(student.untrained(), teacher, recording) < 0.3
    assert compute_mean_cosine(student, teacher, recording) > 0.7


def test_targets_equal_the_teachers_features_interpolated_at_the_students_times(run, corpus):
    settings = TINY | STUDENT | {"objective.name": "distill", "encoder.strides": (3, 1, 1)}
    split = split_train_valid(decode_corpus("speech", corpus, "default", settings))
    split = attach_teacher(split, run, None, DeviceConfig.resolve("cpu"))
    loader = build_window_loader(PretrainingModule(split.config), split.config, split.train)
    loader.read_targets = split.read_targets
    offset = 1234
    actual = loader.read_windows(np.array([2]), np.array([offset])).targets[0]
    clip = loader.clips[2]
    features = cpc.load(run).encode(clip.item.path)
    times = (clip.offset + offset + 240 + 480 * np.arange(len(actual))) / 16_000
    expected = [np.interp(times, features.times, column) for column in features.values.T]
    np.testing.assert_allclose(actual.T, expected, atol=3e-3)


def test_teacher_features_are_computed_once(run, corpus, tmp_path, monkeypatch):
    first = train_tiny(corpus, tmp_path / "a", {"objective.target_width": 8}, teacher=run, steps=2)
    monkeypatch.setattr(TeacherFeatures, "read", pytest.fail)
    second = train_tiny(corpus, tmp_path / "b", {"objective.target_width": 8}, teacher=run, steps=2)
    assert first.digest() == second.digest()


def test_suspended_read_does_not_block_another_read(run, recording):
    teacher = cpc.load(run)
    features = TeacherFeatures.from_model(teacher, "context", "fp32")
    item = Item("recording", recording)
    suspended = features.read(item)
    next(suspended)
    with ThreadPoolExecutor(1) as pool, closing(suspended):
        blocks = pool.submit(list, features.read(item)).result(timeout=20)
    np.testing.assert_allclose(np.concatenate(blocks), teacher.encode(recording).values, atol=1e-4)


def test_resuming_with_another_teacher_is_refused(run, corpus, tmp_path):
    train_tiny(corpus, tmp_path / "student", teacher=run, steps=1)
    with pytest.raises(cpc.CPCError, match=r"objective\.teacher"):
        train_tiny(corpus, tmp_path / "student", teacher=cpc.load(run).untrained(), steps=2)


def test_distilled_init_is_the_default_teacher(run, corpus, tmp_path):
    student = train_tiny(corpus, tmp_path / "student", STUDENT, teacher=run, steps=1)
    adapted = cpc.train("speech", corpus, tmp_path / "adapted", init=student, steps=1)
    assert adapted.config.objective.teacher == student.digest()


def test_distilled_init_keeps_its_centering_and_rate_only_for_another_teacher(
    run, corpus, tmp_path
):
    settings = STUDENT | {"objective.centering": 2, "training.learning_rate": 4e-3}
    student = train_tiny(corpus, tmp_path / "student", settings, teacher=run, steps=0)
    self_distilled = cpc.train("speech", corpus, tmp_path / "a", init=student, steps=0)
    with_teacher = cpc.train("speech", corpus, tmp_path / "b", init=student, teacher=run, steps=0)
    configs = self_distilled.config, with_teacher.config
    assert [config.objective.centering for config in configs] == [0, 2]
    assert [config.training.learning_rate for config in configs] == [5e-4, 4e-3]


def test_time_series_are_distilled_from_a_teacher_of_their_modality(run, tmp_path):
    log = make_sensor_log()
    teacher = train_series(log, tmp_path / "teacher")
    with pytest.raises(cpc.CPCError, match="reads speech, not timeseries"):
        train_series(log, tmp_path / "student", teacher=run)
    student = train_series(log, tmp_path / "student", teacher=teacher, steps=2)
    assert student.config.objective.teacher == teacher.digest()


def test_distill_preset_requires_a_teacher(corpus, tmp_path):
    with pytest.raises(cpc.CPCError, match="needs a `teacher`"):
        cpc.train("speech", corpus, tmp_path, preset="distill", steps=1)


def test_unknown_teacher_layer_error_names_the_setting(run, corpus, tmp_path):
    with pytest.raises(cpc.CPCError, match=r"`objective\.teacher_layer=20` must be encoder\.1, "):
        train_tiny(corpus, tmp_path / "student", {"objective.teacher_layer": 20}, teacher=run)

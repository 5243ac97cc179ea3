"""Keras, TensorFlow and detectron2 on real object stores. Imports are slow, so one job covers every store."""

import pytest

from support.clients import STORES
from support.real_jobs import PATIENCE, run_cases

pytestmark = pytest.mark.timeout(2 * PATIENCE)

ENV = {"TF_CPP_MIN_LOG_LEVEL": "3", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}


@pytest.mark.parametrize("python", ["old", "current"])
def test_keras_resumes_and_tensorflow_keeps_checkpoints(real, jobs, python):
    run_cases(jobs, "tensorflow_training.py", [real(kind) for kind in STORES], python=python, env=ENV)


def test_one_rank_of_detectron2_fetches_the_weights(real, jobs):
    run_cases(jobs, "detectron2_fetching.py", [real(kind) for kind in STORES], python="detectron2", env=ENV)

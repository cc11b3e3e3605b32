import sys

import pytest

import fpn_det
from tests.inference import serving

pytestmark = pytest.mark.parametrize("runtime", ["openvino", "onnxruntime"])
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="forks, and reads /proc")


def test_threads_share_one_detector(exported, runtime):
    serving.assert_each_caller_gets_its_own(fpn_det.load(exported, runtime=runtime), 1000)


def test_a_detector_can_be_pickled(exported, runtime):
    serving.assert_survives_pickling(fpn_det.load(exported, runtime=runtime))


@on_linux
def test_a_forked_process_is_told_the_cure_at_once(exported, runtime):
    said = serving.in_forked_pools(exported, runtime)
    assert len(said) == 3 and all('get_context("spawn")' in line for line in said)


@on_linux
@pytest.mark.long
def test_memory_is_flat_over_many_sizes(exported, runtime):
    assert serving.growth_over_many_sizes(exported, runtime) < 100

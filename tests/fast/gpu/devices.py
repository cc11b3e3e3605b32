import pytest
import torch

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
PRECISIONS = [torch.float32, torch.float16]
if ON_GPU and torch.cuda.is_bf16_supported(including_emulation=False):
    PRECISIONS.append(torch.bfloat16)

needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")


def slow_in_interpreter(value):
    return pytest.param(value, marks=[] if ON_GPU else pytest.mark.long)

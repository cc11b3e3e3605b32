"""torch's format from before 1.6 is read without `torch.load`, which refuses it from 2.16 on."""

import pytest
import torch

from fpn_det.errors import UserError
from fpn_det.weights.importers import published
from fpn_det.weights.importers.unpickling import STORAGE_TYPES, load_inert


@pytest.fixture
def save(monkeypatch, tmp_path):
    monkeypatch.delattr(torch, "load")

    def save(content, path=tmp_path / "old.pth"):
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(content, path, _use_new_zipfile_serialization=False)
        return path

    return save


def test_tensors_of_every_type_and_layout_come_back(save):
    base = torch.arange(24.0).reshape(2, 3, 4)
    tensors = {name: base.to(dtype) for name, dtype in STORAGE_TYPES.items()}
    tensors |= {"base": base, "view": base[1, :, 1:].T, "scalar": torch.tensor(3), "empty": torch.zeros(0, 4)}
    tensors["parameter"] = torch.nn.Parameter(base + 1)
    found = load_inert(save({"meta": {"CLASSES": ("café",)}, "state_dict": tensors}))
    assert found["meta"] == {"CLASSES": ("café",)}
    torch.testing.assert_close(found["state_dict"], tensors, rtol=0, atol=0)


def test_a_file_cut_anywhere_is_refused(save):
    path = save({"a": torch.ones(5), "b": torch.zeros(3)})
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(UserError, match="damaged"):
            load_inert(path)


def test_torchvisions_published_files_may_be_old(save, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    save({"a": torch.ones(2)}, tmp_path / "hub/checkpoints/fasterrcnn_resnet50_fpn_coco-258fb6c6.pth")
    assert published.fetch("torchvision:fasterrcnn_resnet50_fpn")["a"].tolist() == [1, 1]

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms.v2 import functional

from fpn_det.data.images import to_pixels
from fpn_det.errors import UserError
from fpn_det.schema.input import InputSettings

RGBA = np.random.default_rng(0).integers(0, 256, (20, 30, 4), np.uint8)


@pytest.mark.parametrize("bands", [1, 3, 4])
def test_every_form_of_an_image_is_read_as_its_file_is(bands, tmp_path):
    array, path = RGBA[..., :bands], tmp_path / "a.png"
    picture = Image.fromarray(array.squeeze())
    picture.save(path)
    tensor, floats = functional.pil_to_tensor(picture), functional.to_dtype(functional.to_image(picture), scale=True)
    forms = [path, str(path), path.read_bytes(), bytearray(path.read_bytes()), picture, array, array.squeeze()]
    forms += [tensor, tv_tensors.Image(tensor), floats, floats.half(), floats.double().requires_grad_()]
    for form in forms:
        pixels = to_pixels(form)
        assert pixels.dtype == np.uint8
        np.testing.assert_array_equal(pixels, array[..., [0, 0, 0] if bands == 1 else [0, 1, 2]])


def test_deep_values_go_by_the_models_range(tmp_path):
    deep, settings = RGBA[..., 0].astype(np.uint16) * 16, InputSettings(pixel_range=(0, 4096))
    cv2.imwrite(str(tmp_path / "a.png"), deep)
    floats = torch.from_numpy(deep.astype(np.float32))[None]
    for form in tmp_path / "a.png", (tmp_path / "a.png").read_bytes(), deep, floats, floats.int():
        np.testing.assert_array_equal(to_pixels(form, settings), RGBA[..., [0, 0, 0]])
    with pytest.raises(UserError, match="without scaling"):
        to_pixels(floats / 4096, settings)


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (torch.linspace(-2, 2, 192).view(3, 8, 8), "from -2 to 2.*Do not normalise"),
        (torch.full((3, 8, 8), 255.0), "floats from 0 to 1"),
        (torch.full((3, 8, 8), torch.nan), "nan"),
        (torch.zeros(8, 8, 3), r"\(3, height, width\)"),
        (torch.zeros(3, 0, 8), r"\(3, 0, 8\)"),
        (torch.zeros(2, 3, 8, 8), r"\(2, 3, 8, 8\)"),
        (torch.zeros(3, 8, 8, dtype=torch.int64), "int64"),
        (np.zeros((8, 8), np.uint16), "input.pixel_range"),
        (np.zeros((3, 8, 8), np.uint8), r"\(3, 8, 8\)"),
        (b"not an image", "given as bytes.*not an image"),
        (b"", "empty"),
        ([[0]], "list"),
    ],
)
def test_what_is_ambiguous_is_refused(image, message):
    with pytest.raises(UserError, match=message):
        to_pixels(image)

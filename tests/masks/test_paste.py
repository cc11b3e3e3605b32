import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pycocotools import mask as coco
from torchvision.models.detection.roi_heads import paste_masks_in_image

from fpn_det.masks.outlines import as_one, outlines
from fpn_det.masks.paste import paste
from fpn_det.masks.rle import NO_MASK, Patch

HEIGHT, WIDTH = 70, 110


def whole(patch):
    image, (x1, y1, x2, y2) = np.zeros((HEIGHT, WIDTH), bool), patch.window
    image[y1:y2, x1:x2] = patch.pixels
    return image


def at_pixel_centres(cells, box):
    x = (torch.arange(WIDTH) + 0.5 - box[0]) / (box[2] - box[0])
    y = (torch.arange(HEIGHT) + 0.5 - box[1]) / (box[3] - box[1])
    grid = torch.stack(torch.meshgrid(x, y, indexing="xy"), -1) * 2 - 1
    return F.grid_sample(cells[None, None], grid[None], align_corners=False)[0, 0]


def as_torchvision(cells, box):
    return paste_masks_in_image(cells[None, None], box[None], (HEIGHT, WIDTH))[0, 0]


@pytest.mark.parametrize(("rule", "reference"), [("exact", at_pixel_centres), ("torchvision", as_torchvision)])
def test_pasting_equals_torchs(rule, reference):
    random = np.random.default_rng(0)
    for _ in range(200):
        cells, corner = random.random((28, 28), np.float32), random.uniform(-10, [WIDTH - 1, HEIGHT - 1]).clip(0)
        far = np.minimum(corner + np.exp(random.uniform(-2, 5, 2)), [WIDTH, HEIGHT])
        box = np.r_[corner, far].astype(np.float32)
        wanted = reference(torch.from_numpy(cells), torch.from_numpy(box)).numpy()
        differing = whole(paste(cells, box, HEIGHT, WIDTH, rule)) != (wanted > 0.5)
        assert (abs(wanted[differing] - 0.5) < 1e-4).all()


@pytest.mark.parametrize("box", [[5.5, 5, 5.5, 9], [200, 5, 220, 9], [9, 9, 5, 5]])
def test_a_box_without_pixels_has_no_mask(box):
    assert paste(np.ones((28, 28), np.float32), np.float32(box), HEIGHT, WIDTH) is NO_MASK


def filled(polygons):
    rles = coco.frPyObjects([polygon.ravel().tolist() for polygon in polygons], HEIGHT, WIDTH)
    return coco.decode(coco.merge(rles)).astype(bool)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_outlines_keep_holes_islands_and_thin_lines():
    pixels = np.zeros((40, 60), np.uint8)
    pixels[:30, :30], pixels[5:25, 5:25], pixels[10:15, 10:15] = 1, 0, 1
    pixels[35, 3:50] = pixels[2, 59] = pixels[10:12, 40:42] = 1
    patch = Patch(pixels, 50, 30)
    parts = outlines(patch)
    assert len(parts) == 5
    assert (filled(parts) == whole(patch)).all()
    assert (filled([as_one(parts)]) == whole(patch)).all()
    assert outlines(NO_MASK) == outlines(Patch(pixels * 0)) == []


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_round_outline_has_few_corners_and_neither_shrinks_nor_grows():
    disc = np.hypot(*np.mgrid[-30:31, -30:31]) < 29.7
    [polygon] = outlines(patch := Patch(disc.view(np.uint8), 4, 2))
    assert len(polygon) < 50
    assert (filled([polygon]) != whole(patch)).sum() < 0.03 * disc.sum()
    assert filled([polygon]).sum() == pytest.approx(disc.sum(), rel=0.015)

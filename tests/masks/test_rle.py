import numpy as np
from pycocotools import mask as reference

from fpn_det.masks.rle import Patch, decode, encode


def whole(patch, height, width):
    image, (x1, y1, x2, y2) = np.zeros((height, width), np.uint8), patch.window
    image[y1:y2, x1:x2] = patch.pixels
    return image


def test_patches_encode_decode_and_cut_as_whole_images_do():
    rng = np.random.default_rng(0)
    for _ in range(300):
        height, width = rng.integers(1, rng.choice([4, 90]), 2).tolist()
        (y1, y2), (x1, x2) = (np.sort(rng.integers(side + 1, size=2)).tolist() for side in (height, width))
        patch = Patch((rng.random((y2 - y1, x2 - x1)) < rng.choice([0, 0.1, 0.9, 1])).astype(np.uint8), x1, y1)
        image = whole(patch, height, width)
        rle = reference.encode(np.asfortranarray(image))
        assert encode(patch, height, width) == rle["counts"]
        decoded = decode(rle["counts"], height)
        assert np.array_equal(whole(decoded, height, width), image)
        assert decoded.pixels.shape[::-1] == tuple(reference.toBbox(rle)[2:])
        left, top = width // 3, height // 2
        piece = patch.cut(left, top, width, height)
        assert np.array_equal(whole(piece, height - top, width - left), image[top:, left:])


def test_a_vast_image_costs_nothing():
    patch = Patch(np.ones((3, 2), np.uint8), 29_000, 29_990)
    assert decode(encode(patch, 30_000, 30_000), 30_000).window == patch.window

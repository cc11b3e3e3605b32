import gc
import itertools
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import fpn_det
from fpn_det.data.images import to_pixels
from fpn_det.drawing import colour, from_jpeg
from fpn_det.errors import UserError
from fpn_det.inference import sources
from fpn_det.inference.runtimes.torch_network import LARGEST_BATCH, WINDOW_BATCHES
from fpn_det.inference.sources import read_ahead
from fpn_det.structures import Detections, Proposals
from tests.inference.blobs import blob_detector, paint


def noise(height, width, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def test_paths_arrays_and_pil_images_give_the_same_result(tiny_checkpoint, tmp_path):
    detector, pixels, path = fpn_det.load(tiny_checkpoint), noise(90, 120), tmp_path / "é (1).png"
    Image.fromarray(pixels).save(path)
    reversed_view = pixels[..., ::-1].copy()[..., ::-1]
    [first] = detector([pixels])
    assert len(first) > 0
    assert first.names == [detector.classes.names[label] for label in first.labels]
    assert (np.diff(first.scores) <= 0).all()
    for image in (path, str(path), Image.fromarray(pixels), reversed_view, np.asarray(Image.fromarray(pixels))):
        for [found] in (detector([image]), detector(image)):
            assert (found.boxes.tolist(), found.names) == (first.boxes.tolist(), first.names)
    assert len(detector(np.stack([pixels] * 2))) == 2
    assert detector([]) == []


@pytest.mark.parametrize("shape", [(333, 501), (501, 333), (7, 1000), (1, 1)])
def test_boxes_come_back_in_the_images_own_pixels(detector, monkeypatch, shape):
    def right_half(images):
        height, width = images.sizes[0].tolist()
        box, one = torch.tensor([[[width / 2, 0, width, height]]]), torch.ones(1, 1)
        return Proposals(box, one, one.bool()), Detections(box, one, one.long(), one.bool())

    monkeypatch.setattr(detector.model, "propose_and_detect", right_half)
    [found] = detector([noise(*shape)])
    assert found.boxes.tolist() == found.proposals.tolist() == [[shape[1] / 2, 0, shape[1], shape[0]]]


def test_results_do_not_depend_on_the_other_images(detector):
    shapes = [(64, 90), (90, 64), (64, 70), (64, 128), (128, 180), (64, 64), (64, 90)]
    images, batches = [noise(*shape, seed) for seed, shape in enumerate(shapes)], []
    detector.model.backbone.register_forward_pre_hook(lambda _, inputs: batches.append(len(inputs[0].pixels)))
    together = detector(images)
    assert sorted(batches) == [1, 1, 1, 4]
    for image, found in zip(images, together, strict=True):
        [alone] = detector([image])
        assert alone.names == found.names
        np.testing.assert_allclose(found.boxes, alone.boxes, atol=0.01)
        np.testing.assert_allclose(found.scores, alone.scores, atol=1e-4)


def test_batches_shrink_when_images_have_many_proposals(detector):
    batches = []
    detector.model.rpn.settings.test_proposals = 3000
    detector.model.backbone.register_forward_pre_hook(lambda _, inputs: batches.append(len(inputs[0].pixels)))
    detector([noise(64, 64)] * 3)
    assert batches == [2, 1]


def test_the_threshold_is_the_lowest_score_kept(detector):
    image = noise(64, 64)
    [everything] = detector([image])
    [best] = detector([image], threshold=float(everything.scores[4]))
    assert best.boxes.tolist() == everything.boxes[:5].tolist()
    [nothing] = detector([image], threshold=1)
    assert (nothing.boxes.shape, nothing.scores.shape, nothing.names) == ((0, 4), (0,), [])
    for wrong in 50, [0.5, 0.5], None:
        with pytest.raises(UserError, match="from 0 to 1"):
            detector([image], threshold=wrong)


def test_a_notebook_shows_a_picture_and_no_result_holds_its_image(monkeypatch):
    image = paint(1200, 1600, [[400, 400, 1200, 800]])
    assert blob_detector()(image)[0]._repr_jpeg_() is None
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=object))
    [found], alive = blob_detector()(image), weakref.ref(image)
    assert tuple(found.draw(image)[799, 800]) == colour(0)
    del image
    gc.collect()
    shown = from_jpeg(found._repr_jpeg_())
    assert (alive() is None, shown.shape) == (True, (600, 800, 3))
    assert shown[400, 400].tolist() == pytest.approx(colour(0), abs=30)


def test_an_endless_stream_is_read_only_a_little_ahead(detector):
    read = itertools.count()
    next(detector.stream(noise(32, 32, seed) for seed in read))
    assert next(read) <= WINDOW_BATCHES * LARGEST_BATCH


def test_a_buffer_that_a_camera_fills_again_gives_each_frame_its_own_result(detector):
    frames, buffer = [noise(64, 64, seed) for seed in range(3)], noise(64, 64)

    def camera():
        for frame in frames:
            buffer[:] = frame
            yield buffer

    assert [found.boxes.tolist() for found in detector(camera())] == [f.boxes.tolist() for f in detector(frames)]


@pytest.mark.parametrize(("room", "taken"), [(2**20, 10), (3 * 12, 5)])
def test_files_are_read_in_order_and_only_as_far_ahead_as_memory_allows(tmp_path, monkeypatch, room, taken):
    monkeypatch.setattr(sources, "BYTES_AHEAD", room)
    for value in range(10):
        Image.new("RGB", (2, 2), (value, 0, 0)).save(tmp_path / f"{value}.png")
    given = iter([*sorted(tmp_path.iterdir()), np.full((2, 2, 3), 77, np.uint8)])
    frames = read_ahead(itertools.islice(given, 10), far=True)
    assert [next(frames).pixels[0, 0, 0] for _ in range(2)] == [0, 1]
    rest = list(given)
    assert len(rest) == 11 - taken
    frames = read_ahead([*rest, tmp_path / "1.png"], far=True)
    assert [frame.pixels[0, 0, 0] for frame in frames] == [*range(taken, 10), 77, 1]


@pytest.mark.parametrize("mode", ["L", "P", "RGBA", "I;16", "rotated"])
def test_a_pil_image_is_read_as_its_file_is(mode, tmp_path):
    image, exif = Image.fromarray(noise(20, 30)), Image.Exif()
    if mode == "rotated":
        exif[0x0112] = 6
    elif mode == "I;16":
        image = Image.fromarray(noise(20, 30)[..., 0].astype(np.uint16) * 256)
    else:
        image = image.convert(mode)
    image.save(tmp_path / "a.png", exif=exif)
    with Image.open(tmp_path / "a.png") as opened:
        np.testing.assert_array_equal(to_pixels(opened), to_pixels(tmp_path / "a.png"))


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.zeros((8, 8, 3), np.float32), "float32"),
        (np.zeros((3, 8, 8), np.uint8), r"\(3, 8, 8\)"),
        (np.zeros((0, 8, 3), np.uint8), r"\(0, 8, 3\)"),
        (torch.full((3, 8, 8), -1.0), "normalise"),
        (Image.new("F", (8, 8)), "mode F"),
        (None, "NoneType"),
        ("absent.jpg", "absent.jpg"),
    ],
)
def test_what_is_not_an_image_is_named(detector, image, message):
    with pytest.raises(UserError, match=message):
        detector([image])

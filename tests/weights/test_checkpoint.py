import os
from dataclasses import asdict

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fpn_det.errors import UserError
from fpn_det.models.build import build_model
from fpn_det.records import Classes
from fpn_det.schema import Settings
from fpn_det.weights.checkpoint import Checkpoint, read_checkpoint

CLASSES = Classes(("café", "no", "010", "${x}", "=1+1"), (0, "7", 2**40, 90, 3))


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    settings = Settings()
    settings.model.backbone.name, settings.model.neck.channels, settings.model.roi.hidden = "test_resnet", 8, 8
    weights = build_model(settings.model, len(CLASSES)).state_dict()
    path = tmp_path_factory.mktemp("checkpoint") / "epoch=3.pt"
    checkpoint = Checkpoint(path, weights, settings.model, settings.input, CLASSES, 3, ("ab",), asdict(settings))
    checkpoint.write()
    return checkpoint


@pytest.fixture
def edited(written, tmp_path):
    def edited(edit):
        content = torch.load(written.path, weights_only=True)
        edit(content)
        torch.save(content, tmp_path / "edited.pt")
        return tmp_path / "edited.pt"

    return edited


def test_a_checkpoint_reads_back(written):
    read = read_checkpoint(written.path)
    assert (read.classes, read.step, read.held_out, read.settings) == (CLASSES, 3, ("ab",), written.settings)
    torch.testing.assert_close(read.build().state_dict(), written.model, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda content: content["model"].pop("roi_head.head.fc2.bias"), "do not fit.*fc2.bias"),
        (lambda content: content["model"].update(extra=torch.ones(1)), "do not fit.*extra"),
        (lambda content: content["architecture"]["roi"].update(hidden=9), "do not fit.*roi_head.head"),
        (lambda content: content["architecture"].update(_target_="os.getcwd"), "cannot use.*_target_"),
        (lambda content: content.update(format=3), "format 3.*Upgrade"),
        (lambda content: content.update(format=1), "format 1.*before the first release"),
        (lambda content: content.update(seen={"trained": {"digests": ["a"], "sources": [""]}}), "broken list"),
        (lambda content: content.pop("format"), "not an fpn_det checkpoint"),
        (lambda content: content.update(thresholds=[0.5] * 9), "9 thresholds for"),
        (lambda content: content.update(thresholds=[float("nan")] * len(CLASSES)), "cannot use"),
        (lambda content: content.pop("model"), "no weights"),
        (lambda content: content.pop("classes"), "cannot use.*Classes"),
    ],
)
def test_content_that_does_not_fit_is_an_error(edited, edit, words):
    with pytest.raises(UserError, match=words):
        read_checkpoint(edited(edit)).build()


def test_a_pickled_program_does_not_run(edited, tmp_path):
    class Program:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(UserError, match="could run a program"):
        read_checkpoint(edited(lambda content: content.update(training=Program())))
    assert not (tmp_path / "ran").exists()


@given(st.floats(0, 0.999), st.booleans())
def test_damage_anywhere_is_noticed_or_harmless(written, where, cut):
    data, path = bytearray(written.path.read_bytes()), written.path.with_name("damaged.pt")
    position = int(where * len(data))
    data[position] ^= 0x10
    path.write_bytes(data[:position] if cut else data)
    try:
        read = read_checkpoint(path)
    except UserError as error:
        assert "damaged" in str(error)
    else:  # the byte was padding
        assert all(torch.equal(read.model[name], weight) for name, weight in written.model.items())


@pytest.mark.parametrize("name", ["absent.pt", "."])
def test_a_path_that_is_no_file_is_named(tmp_path, name):
    with pytest.raises(UserError, match="Cannot read"):
        read_checkpoint(tmp_path / name)


def test_a_name_that_starts_with_a_tilde_is_only_a_name():
    with pytest.raises(UserError, match="Cannot read ~best"):
        read_checkpoint("~best.pt")

import inspect
from copy import deepcopy
from unittest import mock

import pytest
import pytorch_lightning as lightning
import torch
from torch.utils.data import DataLoader

import fpn_det
from fpn_det.fast.cpu import jit, support
from fpn_det.training import custom_loop
from tests.runs.harness import OTHER_DETECTORS, TINY, load
from tests.runs.torch_sets import Pedestrians

DATA = Pedestrians(4)
PERSON = {1: "person"}


class Detector(lightning.LightningModule):
    def __init__(self, overrides):
        super().__init__()
        self.model = fpn_det.build_model("laptop", overrides, classes=PERSON)

    def training_step(self, batch):
        loss = sum(self.model(batch).values())
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", sum(self.model(batch).values()))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 3e-3)


def build(*overrides, classes=PERSON):
    return fpn_det.build_model("laptop", [*TINY, *overrides], classes=classes)


def gradients(model):
    model.zero_grad()
    torch.manual_seed(0)
    losses = model(fpn_det.collate([DATA[0], DATA[1]]))
    return losses, lambda: {name: weight.grad for name, weight in model.named_parameters()}


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_short_lightning_module_trains_a_model_that_is_saved_and_scored(tmp_path):
    assert len(inspect.getsourcelines(Detector)[0]) < 30
    module = Detector([*TINY, *OTHER_DETECTORS["mask_rcnn"]])
    loader = DataLoader(DATA, 2, collate_fn=fpn_det.collate)
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=10, check_val_every_n_epoch=10, **quiet)
    [before] = trainer.validate(module, loader, verbose=False)
    trainer.fit(module, DataLoader(DATA, 2, collate_fn=fpn_det.collate, num_workers=1, persistent_workers=True), loader)
    assert trainer.callback_metrics["val_loss"] < before["val_loss"]

    saved = fpn_det.save(module, tmp_path / "mine.pt")
    torch.testing.assert_close(load(saved)["model"], dict(module.model.detector.state_dict()), rtol=0, atol=0)
    metrics = fpn_det.evaluate(saved, {"output": tmp_path / "eval"}, data=DATA, classes=PERSON)
    assert list(metrics["segm"]["per_class"]) == ["person"]


def test_steps_vary_in_size_and_sampling_and_evaluation_takes_the_saved_size(tmp_path):
    model = build()
    batches = []
    model.detector.register_forward_pre_hook(lambda _, inputs: batches.append(inputs[0]))
    batch = fpn_det.collate([DATA[0]])
    torch.manual_seed(0)
    with torch.no_grad():
        for _ in range(8):
            model(batch)
        model.eval()(batch)
    *steps, evaluated = batches
    assert {int(step.images.sizes[0, 0]) for step in steps} == {64, 80}
    assert len({int(step.seeds) for step in steps}) == 8
    assert evaluated.images.sizes.tolist() == [[80, 120]]
    assert load(fpn_det.save(model, tmp_path / "mine.pt"))["input"]["short_sides"] == [64, 80]
    torch.testing.assert_close(evaluated.targets.boxes[0], DATA[0][1]["boxes"].data * 1.25)
    assert evaluated.targets.labels.tolist() == [[0, 0]]


def test_weighted_losses_give_the_detectors_own_gradients_even_one_at_a_time():
    model = build()
    with mock.patch.object(custom_loop, "with_backward_fallback", lambda compute, _: compute()):
        direct = gradients(deepcopy(model))
    wrapped = gradients(model)
    for losses, _ in direct, wrapped:
        for weight, loss in enumerate(losses.values(), 1):
            (weight * loss).backward(retain_graph=True)
    torch.testing.assert_close(wrapped[1](), direct[1]())


@pytest.mark.skipif(not support.is_enabled(), reason="needs the CPU kernels")
def test_a_kernel_that_cannot_be_compiled_in_the_backward_pass_falls_back(messages):
    model = build()
    losses, expected = gradients(deepcopy(model))
    sum(losses.values()).backward()
    losses, read = gradients(model)
    call = jit.Kernel.__call__

    def uncompiled(kernel, *arguments):
        return call(jit.Kernel(kernel.function), *arguments)

    with (
        mock.patch.object(support, "_failures", []),
        mock.patch.object(jit.Kernel, "__call__", uncompiled),
        mock.patch.object(jit, "load_or_compile", side_effect=RuntimeError("no compiler")),
    ):
        sum(losses.values()).backward()
    assert "Using torch's own operators" in messages.text
    torch.testing.assert_close(read(), expected(), rtol=1e-3, atol=1e-4)  # other kernels round otherwise


def test_saving_warns_of_labels_that_may_count_from_one(tmp_path, messages):
    model = build(classes=["person", "bicycle"])
    model(fpn_det.collate([DATA[0]]))
    fpn_det.save(model, tmp_path / "mine.pt")
    assert "may be shifted by one" in messages.text


def test_mistakes_are_named(unbroken):
    image, target = DATA[0]
    boxes_only = {"boxes": target["boxes"], "labels": target["labels"]}
    mistakes = {
        "has the label 1": lambda: build(classes=["person"])(fpn_det.collate([DATA[0]])),
        "has no `masks`": lambda: build(*OTHER_DETECTORS["mask_rcnn"])(fpn_det.collate([(image, boxes_only)])),
        "between 0 and 1": lambda: fpn_det.collate([(image, boxes_only | {"boxes": target["boxes"].data / 96})]),
        "Give it fpn_det.collate": lambda: build()([DATA[0]]),
        "input.tile has no effect": lambda: build("input.tile=64"),
        "applies no augmentation": lambda: build("augment=strong"),
        "exactly one": lambda: fpn_det.save(torch.nn.Linear(1, 1), "mine.pt"),
        "would be lost": lambda: fpn_det.save(build(), unbroken / "best.pt"),
    }
    for words, mistake in mistakes.items():
        with pytest.raises(fpn_det.UserError, match=words):
            mistake()

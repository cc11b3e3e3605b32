"""What the benchmark times."""

from dataclasses import dataclass

# A row's word for its model: the preset, and the number of classes.
MODELS = {
    "resnet50": ("coco_r50_fpn_1x", 80),
    "retinanet": ("retinanet_r50_fpn_1x", 80),
    "mask": ("mask_r50_fpn_1x", 80),
    "default": ("default", 80),
    "convnext": ("coco_r50_fpn_1x", 80),
    "laptop": ("laptop", 3),
    "retinanet_laptop": ("retinanet_laptop", 3),
    "mask_laptop": ("mask_laptop", 3),
}

CONVNEXT = "model=convnext_tiny", "optim=adamw"


@dataclass(frozen=True)
class Row:
    task: str  # a function of both `ours` and `theirs`
    model: str
    size: tuple[int, int]  # height and width, as the network sees them
    batch: int = 1
    objects: int = 7  # in each image; about COCO's mean
    images: int = 0  # in one turn, where that is more than a batch
    rounds: int = 1  # times that a turn goes over its images; a GPU's would otherwise be too short to time
    overrides: tuple[str, ...] = ()
    precisions: tuple[str, str] = ("f32", "f32")  # of our exported file and of theirs
    # On a CPU, torchvision at its best: with channels-last, our allocator setting, and autocast to this precision.
    tuned: str | None = None

    @property
    def count(self) -> int:
        return self.images or self.batch

    @property
    def name(self) -> str:
        network = "" if self.task == "score" else f" {self.model} {self.size[0]}x{self.size[1]} batch={self.batch}"
        if self.task == "run":
            return f"{self.task} {self.model}"
        if self.task == "onnx":
            return f"{self.task}{network} ours={self.precisions[0]} theirs={self.precisions[1]}"
        if self.tuned:
            return f"{self.task}{network} tuned theirs={self.tuned}"
        if self.task == "folder":
            return f"{self.task}{network} images={self.images} theirs=bare"
        return f"{self.task}{network} objects={self.objects}" + (f" images={self.images}" if self.images else "")


HEADLINE = [
    Row("step", "resnet50", (800, 1216)),
    Row("step", "resnet50", (800, 1216), batch=2),
    Row("predict", "resnet50", (800, 1216)),
    Row("predict", "resnet50", (800, 1216), batch=2),
    Row("step", "resnet50", (800, 1216), tuned="float32"),
    Row("step", "resnet50", (800, 1216), tuned="bfloat16"),
    Row("predict", "resnet50", (800, 1216), tuned="float32"),
    Row("predict", "resnet50", (800, 1216), tuned="bfloat16"),
    Row("step", "laptop", (320, 426), batch=2, images=10),
    Row("predict", "laptop", (320, 426), images=10),
    Row("step", "retinanet", (800, 1216)),
    Row("predict", "retinanet", (800, 1216)),
    Row("step", "mask", (800, 1216)),
    Row("predict", "mask", (800, 1216)),
    Row("step", "convnext", (800, 1216), overrides=CONVNEXT),
    Row("predict", "convnext", (800, 1216), overrides=CONVNEXT),
]
BREADTH = [
    Row("step", "convnext", (800, 1216), overrides=CONVNEXT, tuned="bfloat16"),
    Row("predict", "convnext", (800, 1216), overrides=CONVNEXT, tuned="bfloat16"),
    Row("step", "retinanet", (800, 1216), batch=2),
    Row("predict", "retinanet", (800, 1216), batch=2),
    Row("step", "mask", (800, 1216), batch=2),
    Row("predict", "mask", (800, 1216), batch=2),
    Row("step", "retinanet_laptop", (333, 517), batch=2, images=6),
    Row("predict", "retinanet_laptop", (333, 517), images=6),
    Row("step", "mask_laptop", (333, 517), batch=2, images=6),
    Row("predict", "mask_laptop", (333, 517), images=6),
    Row("step", "resnet50", (320, 320), objects=3),
    Row("step", "resnet50", (333, 517), batch=4, objects=3),
    Row("step", "resnet50", (749, 1333), objects=500),
    Row("step", "laptop", (320, 320), objects=3, images=5),
    Row("step", "laptop", (333, 517), batch=4, objects=500),
    Row("step", "laptop", (749, 1333), objects=3),
    Row("predict", "resnet50", (320, 320)),
    Row("predict", "resnet50", (333, 517), batch=4),
    Row("predict", "resnet50", (749, 1333), objects=500),
    Row("predict", "laptop", (333, 517), batch=4),
    Row("predict", "laptop", (749, 1333), batch=2),
    Row("loader", "resnet50", (800, 1216), batch=2, images=20),
    Row("loader", "laptop", (320, 426), batch=4, objects=500, images=40),
    Row("evaluate", "resnet50", (480, 640), images=4),
    Row("evaluate", "laptop", (320, 426), images=40),
    Row("report", "laptop", (320, 426), images=40),
    Row("folder", "laptop", (120, 160), images=1000),
    Row("onnx", "resnet50", (800, 1216)),
    Row("onnx", "resnet50", (800, 1216), precisions=("int8", "f32")),
    Row("onnx", "resnet50", (800, 1216), precisions=("int8", "bf16")),
    Row("score", "resnet50", (480, 640), images=5000),
    Row("start", "resnet50", (800, 1216)),
    Row("start", "laptop", (320, 426)),
    Row("epoch", "resnet50", (480, 640), batch=2, images=16),
    Row("epoch", "laptop", (320, 426), batch=2, images=200),
]
GPU = [
    Row("step", "resnet50", (800, 1216), batch=2, images=4, rounds=10),
    Row("step", "resnet50", (800, 1216), batch=8, images=16, rounds=5),
    Row("step", "resnet50", (800, 1216), batch=16, rounds=6),
    Row("step", "mask", (800, 1216), batch=16, rounds=4),
    Row("step", "retinanet", (800, 1216), batch=8, rounds=6),
    Row("step", "convnext", (800, 1216), batch=8, rounds=6, overrides=CONVNEXT),
    Row("predict", "convnext", (800, 1216), batch=8, rounds=8, overrides=CONVNEXT),
    Row("predict", "resnet50", (800, 1216), images=4, rounds=10),
    Row("predict", "resnet50", (800, 1216), batch=8, rounds=8),
    Row("loader", "resnet50", (800, 1216), batch=8, images=64, rounds=16),
]
COUNTED = [Row("step", model, (800, 1216), batch=4) for model in ("resnet50", "retinanet", "mask")]
RUN = Row("run", "default", (800, 1333), batch=4)  # on the data that `--data` names

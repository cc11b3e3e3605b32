"""Imported by the server that forks the tests' child processes: one step here spares each of them the slow start."""

import io
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import torch

import fpn_det
from fpn_det.data.generated import write_shapes
from tests.runs.harness import TINY

torch.set_num_threads(1)
with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
    root = write_shapes(Path(folder, "shapes"), {"train": 2, "val": 1})
    short = "train.max_steps=1", "eval.protocol=voc07"  # the COCO scorer's threads would not survive a fork
    fpn_det.train("laptop", [*TINY, *short, f"data.root={root}", f"output={folder}/run"])

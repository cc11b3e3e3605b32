"""Scan a data set once, to collect what a format's reader and the image check collect from files."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass

import cv2
import msgspec
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from fpn_det.data.read.draft import Category, Draft, Entry, make_objects
from fpn_det.data.split.appearance import summarise
from fpn_det.data.torch_datasets.item import unknown_label
from fpn_det.data.torch_datasets.reader import ItemReader, digest_of
from fpn_det.data.verify.image_check import Facts
from fpn_det.errors import UserError
from fpn_det.masks.rle import encode
from fpn_det.progress import track
from fpn_det.records import Id, Objects

ITEMS_PER_WORKER = 200  # fewer are not worth a process
MOST_WORKERS = 8
SECOND_READINGS = 32  # to see whether the items repeat


@dataclass(frozen=True)
class Scanned:
    """An item without its pixels."""

    name: str
    id: Id | None
    facts: Facts
    objects: Objects
    segmentations: list[bytes]  # as COCO's JSON


@dataclass(frozen=True)
class _Scanner(Dataset[Scanned | UserError]):
    reader: ItemReader

    def __getitem__(self, index: int) -> Scanned | UserError:
        try:
            item = self.reader.read(index)
        except UserError as error:
            return error  # raised in a worker, it would arrive with a traceback in its message
        thumbnail, key = summarise(np.asarray(cv2.cvtColor(item.pixels, cv2.COLOR_RGB2GRAY), np.uint8))
        facts = Facts("", *item.size, digest_of(item.pixels), thumbnail, key=key)
        rles = [{"size": item.size, "counts": encode(patch, *item.size).decode()} for patch in item.masks or ()]
        segmentations = list(map(msgspec.json.encode, rles)) or [b"null"] * len(item.objects)
        return Scanned(item.name, item.id, facts, item.objects, segmentations)


def scan(reader: ItemReader, names: Mapping[int, str], workers: int | None) -> list[Scanned]:
    count = len(reader.dataset)
    if workers is None:
        workers = min(os.cpu_count() or 1, MOST_WORKERS)
    workers = min(workers, count // ITEMS_PER_WORKER) if sys.platform == "linux" else 0
    loader = DataLoader(
        _Scanner(reader),
        batch_size=None,
        sampler=range(count),
        num_workers=workers,
        multiprocessing_context="fork" if workers else None,
        generator=torch.Generator(),
    )
    items = []
    opencv_threads = cv2.getNumThreads()
    cv2.setNumThreads(0)  # they do not survive a fork
    try:
        for item in track(loader, f"Checking {reader.name}", count):
            if isinstance(item, UserError):
                raise item
            if unknown := set(item.objects.labels.tolist()) - names.keys():
                raise unknown_label(item.name, min(unknown), names)
            items.append(item)
    finally:
        cv2.setNumThreads(opencv_threads)
    return items


def repeats(reader: ItemReader, items: list[Scanned]) -> bool:
    """Whether the same seed gives the same images again."""
    indices = np.linspace(0, len(items) - 1, SECOND_READINGS).astype(int).tolist()
    return all(digest_of(reader.read(index).pixels) == items[index].facts.digest for index in indices)


def make_draft(source: str, items: list[Scanned], names: Mapping[int, str]) -> Draft:
    """Build a draft. Images keep their `image_id` if all are unique, and are otherwise identified by their index."""
    ids = [item.id for item in items if item.id is not None]
    if len(set(map(str, ids))) < len(items):
        ids = list(range(len(items)))
    entries = [
        Entry(id, item.name, source, item.name, height=item.facts.height, width=item.facts.width, facts=item.facts)
        for id, item in zip(ids, items, strict=True)
    ]
    boxes, labels, areas, crowd = (
        np.concatenate([getattr(item.objects, column) for item in items])
        for column in ("boxes", "labels", "areas", "crowd")
    )
    counts = [len(item.objects) for item in items]
    return Draft(
        source,
        entries,
        [Category(name, number) for number, name in names.items()],
        make_objects(boxes, np.searchsorted(list(names), labels), areas, crowd),
        owners=np.repeat(np.arange(len(items)), counts),
        marks=np.concatenate([np.arange(count) for count in counts]),
        unit="box",
        segmentations=np.array([text for item in items for text in item.segmentations], np.object_),
    )

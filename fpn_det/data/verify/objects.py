"""The checks of a draft's boxes and masks, in their order."""

from fpn_det.data.read.draft import Draft
from fpn_det.data.read.masks import draw_masks
from fpn_det.data.verify.checks import check_boxes
from fpn_det.data.verify.problems import Findings
from fpn_det.schema.data import DataSettings


def check_objects(draft: Draft, findings: Findings, settings: DataSettings, masks: bool, needs_masks: bool) -> None:
    if settings.crowds_as_objects:
        draft.objects.crowd[:] = False
    check_boxes(draft, findings)
    if masks:
        draw_masks(draft, needs_masks and findings.split == "train", findings)

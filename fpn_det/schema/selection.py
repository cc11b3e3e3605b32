"""Settings of the `select` command."""

from dataclasses import dataclass

from fpn_det.schema.section import Count, Section


@dataclass
class SelectSettings(Section):
    count: Count = 100
    """How many images and video frames to choose for labelling. The keys under `predict` control the draft labels."""

"""Settings of the training run."""

from dataclasses import dataclass

from fpn_det.schema.section import Count, Section


@dataclass
class TrainSettings(Section):
    batch_size: Count = 2
    """Images per optimiser step, over all processes."""

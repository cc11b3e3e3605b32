"""Settings of the `predict` command."""

from dataclasses import dataclass

from fpn_det.schema.section import Fraction, Section


@dataclass
class PredictSettings(Section):
    threshold: Fraction | None = None
    """The lowest score that is written and drawn."""

"""Settings of the `export` command."""

from dataclasses import dataclass

from fpn_det.schema.section import Section


@dataclass
class ExportSettings(Section):
    int8: bool = False
    """Quantise, calibrating on `data.root`."""

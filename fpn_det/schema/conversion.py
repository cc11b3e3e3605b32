"""Settings for reading another library's weights."""

from dataclasses import dataclass

from fpn_det.schema.section import Section


@dataclass
class ConvertSettings(Section):
    classes: list[str] | None = None
    """The names of the file's classes, in order."""

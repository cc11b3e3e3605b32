"""What every group of settings shares."""

from typing import Annotated, Any, ClassVar

from annotated_types import Ge, Gt, Le

Count = Annotated[int, Gt(0)]
Natural = Annotated[int, Ge(0)]
Positive = Annotated[float, Gt(0)]
NonNegative = Annotated[float, Ge(0)]
Fraction = Annotated[float, Ge(0), Le(1)]


class Section:
    """Base of the plain dataclasses. The string under a field is its entry in the manual."""

    __pydantic_config__: ClassVar[dict[str, Any]] = {
        "extra": "forbid",
        "allow_inf_nan": False,
        "use_attribute_docstrings": True,
    }

"""Turning a user's files into values, within limits. Whatever fails raises `Unreadable`."""

import csv
import io
import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import yaml
from lxml import etree

from fpn_det.errors import UserError

type Element = etree._Element

MB = 2**20
GLIMPSE = MB // 4  # of each end of a file, to tell its kind without parsing it
MAX_JSON_BYTES = 8192 * MB
MAX_TABLE_BYTES = 512 * MB
MAX_LIST_BYTES = 512 * MB
MAX_LABEL_BYTES = 8 * MB  # one image's XML or text
MAX_NAMES_BYTES = 1 * MB


class Unreadable(UserError):
    cure = "Fix the file, or export it again."

    def __init__(self, path: str | Path, reason: str, cure: str = cure) -> None:
        super().__init__(f"{path}: {reason}. {cure}")
        self.path = str(path)
        self.reason = reason
        self.cure = cure


@contextmanager
def _reading(path: str | Path, limit: int, language: str) -> Iterator[None]:
    try:
        if (size := Path(path).stat().st_size) > limit:
            raise Unreadable(path, f"its {size / MB:,.0f} MB exceed the limit of {limit // MB:,} MB for such a file")
        yield
    except OSError as error:
        raise Unreadable(path, error.strerror or str(error)) from None
    except UnicodeError as error:
        raise Unreadable(path, f"its encoding is not UTF-8 or UTF-16 ({error})") from None
    except RecursionError:
        raise Unreadable(path, "it is nested too deeply") from None
    except MemoryError:
        raise Unreadable(path, "it does not fit in memory") from None
    except msgspec.ValidationError as error:
        raise Unreadable(path, f"it does not have the expected structure ({error})") from None
    except (ValueError, LookupError, msgspec.DecodeError, etree.XMLSyntaxError, yaml.YAMLError) as error:
        raise Unreadable(path, f"it is not valid {language} ({' '.join(str(error).split())})") from None


def read_json[Value](path: str | Path, shape: type[Value], limit: int = MAX_JSON_BYTES) -> Value:
    """Decode into `shape`, a msgspec type. Fields that it lacks, such as polygons, are skipped and cost no memory."""
    with _reading(path, limit, "JSON"):
        data = np.fromfile(path, np.uint8).data  # NumPy asks for huge pages, which fill several times faster
        try:
            return msgspec.json.decode(data, type=shape)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            # The standard parser also takes a BOM, UTF-16 and NaN (which becomes null), and gives an error's line.
            return msgspec.json.decode(msgspec.json.encode(json.loads(bytes(data))), type=shape)


def _text(path: str | Path) -> str:
    data = Path(path).read_bytes()
    return data.decode(json.detect_encoding(data))


def read_lines(path: str | Path, limit: int) -> list[str]:
    with _reading(path, limit, "text"):
        return [line.strip() for line in _text(path).splitlines()]


def read_table(path: str | Path, separator: str) -> Iterator[tuple[int, list[str]]]:
    """The line and the cells of each row that is not empty."""
    with _reading(path, MAX_TABLE_BYTES, "CSV"):
        rows = csv.reader(io.StringIO(_text(path), newline=""), delimiter=separator, skipinitialspace=True, strict=True)
        try:
            for row in rows:
                if any(cells := [cell.strip() for cell in row]):
                    yield rows.line_num, cells
        except csv.Error as error:
            raise ValueError(f"line {rows.line_num}: {error}") from None


def read_yaml(path: str | Path) -> Any:
    """Read YAML with every scalar as a string, so that classes may be called `no` or `010`."""
    with _reading(path, MAX_NAMES_BYTES, "YAML"):
        return yaml.load(_text(path), yaml.BaseLoader)


def read_xml(path: str | Path, limit: int = MAX_LABEL_BYTES) -> Element:
    """Read XML with lxml, which supports the multi-byte encodings that the standard parser refuses."""
    with _reading(path, limit, "XML, in UTF-8 or the encoding that it declares"):
        data = Path(path).read_bytes()
        if b"<!DOCTYPE" in data.replace(b"\0", b""):
            raise ValueError("a DOCTYPE is refused, because its entities can expand without bound")
        parser = etree.XMLParser(resolve_entities=False, no_network=True, remove_comments=True, remove_pis=True)
        return etree.fromstring(data, parser)


def peek(path: str, size: int) -> bytes:
    """The start and the end of a file, enough to tell its kind by ASCII words in any Unicode encoding."""
    try:
        with Path(path).open("rb") as file:
            head = file.read(size)
            file.seek(max(file.seek(0, 2) - size, len(head)))
            return (head + file.read()).replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xfe\xff \t\r\n")
    except OSError:
        return b""


def to_number(value: float | str | None) -> float:
    """Parse a number, or return NaN if there is none.

    A decimal comma is accepted unless it could separate thousands.
    """
    try:
        return math.nan if value is None else float(value)
    except (ValueError, OverflowError):
        text = str(value).strip()
    if re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", text):
        raise ValueError(f"{text!r} could have a decimal comma or a thousands separator")
    try:
        return float(text.replace(",", ".") or "nan")
    except ValueError:
        raise ValueError(f"{text[:40]!r} is not a number") from None


def to_flag(value: float | str | None) -> bool:
    word = str(value or "").strip().casefold()
    return word in ("true", "yes") or (word not in ("false", "no", "unspecified") and to_number(word) > 0)


def to_side(value: float | str | None) -> int:
    """An image's annotated height or width, or 0 where there is none to trust."""
    try:
        side = to_number(value)
    except ValueError:
        return 0
    return round(side) if 0 < side < 2**31 else 0

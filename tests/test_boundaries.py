"""Only the model's own packages know the kinds of detector and the names of their layers. All else asks the parts."""

import ast
import re
from pathlib import Path

import pytest

import fpn_det

PACKAGE = Path(fpn_det.__file__).parent
INSIDE = "models/", "schema/", "weights/importers/"
# Each class there stands in for one exact class of the model, and so has that one's attributes.
STAND_INS = "fast/accelerate.py", "fast/modules/", "deploy/swaps.py"
# These choose a model or a setting. They ask nothing of one that they are given.
CHOICES = {
    "fast/gpu/trial.py": {"mask_rcnn"},
    "commands/ablate.py": {"model.rpn.test_candidates=1000", "model.rpn.test_proposals=1000"},
}

DETECTORS = {"FasterRCNN", "MaskRCNN", "RetinaNet", "RPN", "RoIHead", "ProposalsOnly"}
QUESTIONS = {"has_rpn", "has_box_head"}
SECTIONS = {"rpn", "roi", "retina", "roi_head", "mask_head"}
LAYERS = "backbone|neck|rpn|roi_head|mask_head|head|body"
TELLING_TEXT = re.compile(
    rf"(faster_rcnn|mask_rcnn|retinanet|rpn|roi|retina|objectness|deltas|mask_pool|(conv|bn|layer)\d)$"
    rf"|({LAYERS})\.[\w.]*$|model\.(kind|rpn|roi|retina)\b\S*$"
)
IN_A_PAGE = re.compile(r"\b(has_rpn|has_box_head|model\.(kind|rpn|roi|retina))\b")


def findings(source, is_stand_in=False):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and TELLING_TEXT.match(node.value):
            yield node.value
        elif isinstance(node, ast.Attribute):
            owner = ast.unparse(node.value)
            asks_kind = node.attr == "kind" and re.search(r"(model|model_settings|neck)$", owner)
            is_own = is_stand_in and owner == "self"
            if asks_kind or node.attr in QUESTIONS or (node.attr in SECTIONS and not is_own):
                yield ast.unparse(node)
        elif isinstance(node, ast.alias) and node.name in DETECTORS and not is_stand_in:
            yield node.name
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == "isinstance":
            yield from DETECTORS.intersection(re.findall(r"\w+", ast.unparse(node.args[1])))


def test_nothing_outside_the_model_asks_for_its_kind_or_matches_a_layers_name():
    found = {}
    for path in [*PACKAGE.rglob("*.py"), *PACKAGE.rglob("*.html")]:
        name = path.relative_to(PACKAGE).as_posix()
        text = path.read_text(encoding="utf-8")
        if path.suffix == ".html":
            found[name] = {match[0] for match in IN_A_PAGE.finditer(text)}
        elif not name.startswith(INSIDE):
            found[name] = set(findings(text, name.startswith(STAND_INS))) - CHOICES.get(name, set())
    assert len(found) > 100
    assert {name: words for name, words in found.items() if words} == {}


@pytest.mark.parametrize(
    "line",
    [
        "settings.model.has_rpn",
        "PARTS[saved.model_settings.kind]",
        "cap = model.rpn.test_proposals",
        "from fpn_det.models.retinanet import RetinaNet",
        "isinstance(model, models.FasterRCNN)",
        "name.startswith('backbone.')",
        "model.get_submodule('rpn.nms')",
        "OUTPUTS = 'objectness', 'deltas'",
        "told.get('model.kind')",
    ],
)
def test_the_scan_finds_each_way_of_asking(line):
    assert list(findings(line))

"""From the layouts of several roots to one draft for each split."""

from collections.abc import Sequence
from dataclasses import replace

from fpn_det.data.join.labels import Joined, join_members
from fpn_det.data.join.roots import JoinedLayout, Member
from fpn_det.data.join.sides import make_vals
from fpn_det.data.read.classes import Naming
from fpn_det.data.verify.objects import check_objects
from fpn_det.data.verify.problems import Findings
from fpn_det.schema.data import SPLITS, DataSettings


def read_joined(
    layout: JoinedLayout,
    wanted: set[str],
    settings: DataSettings,
    naming: Naming,
    held_out: Sequence[str] | None,
    masks: bool,
    training: bool,
    findings: Findings,
) -> tuple[Joined, DataSettings]:
    """The `wanted` splits with their objects checked, and the settings as the data spells its classes."""
    found = Findings()
    members = layout.read(wanted, settings, found)
    if not ("val" in wanted or held_out):  # as with one root, a run that is scored on test trains on all the rest
        members = [replace(member, needs_val=False) for member in members]
    make_vals(members, settings, held_out, naming.history, found.within("val"))
    settings = naming.apply([draft for member in members for draft in member.drafts.values()], settings, found)
    _check_members(members, settings, masks, training, found)
    joined = join_members(members, wanted, layout.name, found)

    is_divided = "val" in wanted and any(member.needs_val for member in members)
    unwanted = set(SPLITS) - wanted - ({"train"} if is_divided else set())
    for problem in found.problems:
        if problem.split not in unwanted:
            findings.problems.append(problem)
        elif problem.severity == "error":  # this does not stop the command, but may hide an image that two sets share
            findings.problems.append(replace(problem, severity="warning"))
    return joined, settings


def _check_members(
    members: Sequence[Member], settings: DataSettings, masks: bool, training: bool, findings: Findings
) -> None:
    """Check each set before joining, because a large one would hide the problems of a small one."""
    found = Findings()
    for member in members:
        for name, draft in member.drafts.items():
            check_objects(draft, found.within(name), settings, masks, training)
    trains = [member.drafts["train"] for member in members if "train" in member.drafts]
    has_masks = any(draft.objects.masks is not None for draft in trains)
    for problem in found.problems:
        if problem.kind == "no_masks" and has_masks:
            problem = replace(
                problem, severity="warning", action="Only the bounding boxes of this data set are trained on."
            )
        findings.problems.append(problem)

"""From each file's categories to one list of classes, matched by name."""

import difflib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import count

import numpy as np
from numpy.typing import NDArray

from fpn_det.data.read.draft import ONE_CLASS, Category, Draft, clean_name
from fpn_det.data.split.history import History
from fpn_det.data.verify.problems import Findings
from fpn_det.records import Classes, Id
from fpn_det.schema.data import DataSettings

_BACKGROUND = re.compile(r"_*(background|bg)_*", re.IGNORECASE)
# Soft hyphens, spaces of no width and marks of direction. Joiners are left out, since they change how a word looks.
_INVISIBLE = re.compile(r"[\u00ad\u200b\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff]")


def _box_counts(draft: Draft) -> list[int]:
    return np.bincount(draft.objects.labels, minlength=len(draft.categories)).tolist()


def _placeholders(draft: Draft) -> list[bool]:
    """Categories without boxes that stand for the background, or are the parent of others."""
    children = Counter(category.parent for category in draft.categories)
    return [
        not boxes and (not name or children[name] > (parent == name) or bool(_BACKGROUND.fullmatch(name)))
        for (name, _, parent), boxes in zip(draft.categories, _box_counts(draft), strict=True)
    ]


def class_names(draft: Draft) -> list[str]:
    return [category.name for category, empty in zip(draft.categories, _placeholders(draft), strict=True) if not empty]


def complete_categories(draft: Draft, train: Draft) -> None:
    """If files list no classes, give a split train's classes and then its own, numbered from 1 if they lack ids."""
    merged = {category.name: category for category in train.categories}
    merged |= {category.name: category for category in draft.categories if category.name not in merged}
    label_of = {name: label for label, name in enumerate(merged)}
    labels = np.array([label_of[category.name] for category in draft.categories], np.int64)
    draft.objects = replace(draft.objects, labels=labels[draft.objects.labels])
    first = 0 if _BACKGROUND.fullmatch(next(iter(merged), "")) else 1
    draft.categories = [c._replace(id=n) if c.id is None else c for n, c in enumerate(merged.values(), first)]


def _rename(draft: Draft, new_name: Callable[[str], str]) -> None:
    draft.categories = [Category(new_name(name), id, new_name(parent)) for name, id, parent in draft.categories]
    _rename_declared(draft, new_name)


def _rename_declared(draft: Draft, new_name: Callable[[str], str]) -> None:
    renamed = cache(lambda names: frozenset(map(new_name, names)))  # a file's images share one set
    for entry in draft.entries:
        if entry.declared:
            entry.declared = renamed(entry.declared)


def _as_seen(name: str) -> str:
    return " ".join(clean_name(_INVISIBLE.sub("", name)).replace("\u2011", "-").split())


def unify_spellings(
    drafts: Sequence[Draft], settings: DataSettings, trained: Sequence[str], keep_apart: bool
) -> DataSettings:
    """Give names that look the same, as with a no-break space, one spelling: the model's, else the plainest.

    Return the settings in that spelling. `keep_apart` leaves all the `trained` names as they are.
    """
    found = [category.name for draft in drafts for category in draft.categories]
    spellings: dict[str, str] = {}
    for names in trained, found:
        for name in sorted(names, key=lambda name: name != _as_seen(name)):
            spellings.setdefault(_as_seen(name), name)
    kept = set(trained if keep_apart else ())

    def spell(name: str) -> str:
        return name if name in kept else spellings.get(_as_seen(name), name)

    for draft in drafts:
        _rename(draft, spell)
    rename = {spell(old): spell(new) for old, new in settings.rename.items()}
    return replace(settings, rename=rename, classes=settings.classes and list(map(spell, settings.classes)))


def keep_numbers(names: tuple[str, ...], history: History) -> tuple[str, ...]:
    """Give each class the label that it had in an earlier model. New classes fill the remaining labels."""
    old = history.classes.names
    if not history.numbers(names):
        return names
    places = {place: name for place, name in enumerate(old[: len(names)]) if name in names}
    others = (name for name in names if name not in places.values())
    return tuple(places[place] if place in places else next(others) for place in range(len(names)))


def rename_categories(
    drafts: Sequence[Draft], settings: DataSettings, trained: Classes | None, findings: Findings
) -> None:
    """Apply `data.rename`. It and `data.classes` may only name classes of the data or of the checkpoint."""
    own = trained.names if trained else ()

    def check(key: str, names: Iterable[str]) -> None:
        known = list(dict.fromkeys([*own, *(category.name for draft in drafts for category in draft.categories)]))
        for name in names:
            if drafts and name not in known:
                nearest = ", ".join(map(repr, difflib.get_close_matches(name, known, 3, 0)))
                what = f"there is no class {name!r}; the nearest are {nearest}"
                findings.add("error", "unknown_class", key, what, "Correct the name.")

    rename = {clean_name(old): clean_name(new) for old, new in settings.rename.items()}
    if not trained:  # a checkpoint's own renames may refer to classes that only its training data had
        check("data.rename", rename)
    for name in own:
        if name in rename and name not in rename.values():
            what = f"the labels of {name!r} become {rename[name]!r}, but the model still detects them as two classes"
            action = (
                "Only labels are renamed. To merge detections too, evaluate predictions.json with the same data.rename."
            )
            findings.add("warning", "renamed_model_class", "data.rename", what, action)
    for draft in drafts:
        _rename(draft, lambda name: rename.get(name, name))
    check("data.classes", map(clean_name, settings.classes or []))


@dataclass(frozen=True)
class Naming:
    """The class names that a checkpoint requires."""

    classes: Classes | None
    history: History | None
    keep_apart: (
        bool  # a model that is scored or continued keeps all its classes, even two that only a space tells apart
    )

    def apply(self, drafts: Sequence[Draft], settings: DataSettings, findings: Findings) -> DataSettings:
        """Spell and rename the drafts' categories. Return the settings in that spelling."""
        spelled = self.classes or (self.history.classes if self.history else None)
        settings = unify_spellings(drafts, settings, spelled.names if spelled else (), self.keep_apart)
        rename_categories(drafts, settings, self.classes, findings)
        return settings


def merge_into_one(draft: Draft, settings: DataSettings) -> None:
    """Apply `data.one_class`, to what `data.classes` keeps."""
    unwanted = _unwanted(draft, settings)
    draft.drop_objects(unwanted[draft.objects.labels], "of classes that data.classes leaves out")
    kept = {category.name for category, left_out in zip(draft.categories, unwanted, strict=True) if not left_out}
    _rename_declared(draft, lambda name: ONE_CLASS if name in kept else name)
    draft.categories = [
        category if left_out else Category(ONE_CLASS, category.id)
        for category, left_out in zip(draft.categories, unwanted, strict=True)
    ]


def _unwanted(draft: Draft, settings: DataSettings) -> NDArray[np.bool_]:
    chosen = None if settings.classes is None else set(map(clean_name, settings.classes))
    return np.array([chosen is not None and category.name not in chosen for category in draft.categories], np.bool_)


def choose_classes(draft: Draft, settings: DataSettings, findings: Findings) -> tuple[str, ...]:
    """The classes of a data set, from its training split."""
    if settings.classes is not None:
        return tuple(dict.fromkeys(map(clean_name, settings.classes)))
    names = []
    for category, placeholder in zip(draft.categories, _placeholders(draft), strict=True):
        if placeholder:
            what = f"{category.name!r} has no boxes, and is a parent of others or the background"
            findings.add(
                "note",
                "placeholder_category",
                draft.source,
                what,
                "This category is dropped.",
                f"category {category.id}",
            )
        elif category.name:
            names.append(category.name)
    spellings = defaultdict(list)
    for name in dict.fromkeys(names):
        spellings[name.casefold()].append(name)
    for first, *others in spellings.values():
        if others:
            merge = json.dumps(dict.fromkeys(others, first), ensure_ascii=False)
            what = f"{' and '.join(map(repr, [first, *others]))} differ only in case; data.rename='{merge}' merges them"
            findings.add("warning", "similar_classes", draft.source, what, "They are kept as separate classes.")
    return tuple(dict.fromkeys(names))


def align_labels(
    draft: Draft, names: tuple[str, ...], settings: DataSettings, findings: Findings
) -> tuple[Classes, dict[str, int]]:
    """Make the draft's labels index `names`. Return those classes under its own ids, and each id's label."""
    label_of = {name: label for label, name in enumerate(names)}
    boxes = _box_counts(draft)
    is_placeholder = _placeholders(draft)
    unwanted = _unwanted(draft, settings)
    labels = np.array([label_of.get(category.name, -1) for category in draft.categories], np.int64)
    for index in np.flatnonzero((labels < 0) & ~unwanted).tolist():
        name, own, _ = draft.categories[index]
        if boxes[index] and not name:
            findings.add(
                "error",
                "bad_record",
                draft.source,
                "it has boxes but no name",
                "Give the category a name.",
                f"category {own}",
            )
        elif boxes[index]:
            what = f"{name!r} is not a class of the model (boxes here: {boxes[index]:,})"
            action = (
                "These boxes are left out of evaluation. If this is another name for one of the model's classes, "
                "merge the two with data.rename."
            )
            findings.add("warning", "class_not_in_training", draft.source, what, action)
    labels[unwanted] = -1
    draft.drop_objects(unwanted[draft.objects.labels], "of classes that data.classes leaves out")
    known = ", ".join(map(repr, names[:3]))
    if len(names) > 3:
        known += ", ..."
    reason = f"of classes that the model does not have (it has {known}; data.rename maps the data's names to those)"
    draft.drop_objects(labels[draft.objects.labels] < 0, reason)
    draft.objects = replace(draft.objects, labels=labels[draft.objects.labels])

    # Of merged categories, the first with boxes gives the id. A class that the file lacks gets an unused one.
    ids: dict[str, Id] = {}
    by_id: dict[str, int] = {}
    for index in sorted(range(len(boxes)), key=lambda index: (not boxes[index], is_placeholder[index])):
        name, own, _ = draft.categories[index]
        stands_for_nothing = is_placeholder[index] and (name in ids or name not in label_of)
        if own is not None and str(own) not in by_id and not stands_for_nothing:
            ids.setdefault(name, own)
            by_id[str(own)] = int(labels[index])
    taken = {str(category.id) for category in draft.categories}
    unused = (number for number in count(len(taken)) if str(number) not in taken)
    return Classes(names, tuple(ids[name] if name in ids else next(unused) for name in names)), by_id

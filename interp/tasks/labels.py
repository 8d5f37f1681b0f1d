"""Labels as files spell them: their normal form, missing values, and their class ids."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from typing import Any

# Such as #N/A, #DIV/0!, #NAME? and their translations, a narrow column, and LibreOffice's codes.
SPREADSHEET_ERROR = re.compile(r"#[¡¿]?[A-ZÀ-ÞА-Я/_0]+[!?]|#N/?[ABDV]( N/A)?|#{3,}|Err:5\d\d")
# "none" in lower case is a usual class name; Python writes a missing value as "None".
_MISSING_VALUE = re.compile(r"(?i:n/?a|n\.a\.?|-?nan|-?inf|null|<na>|nat)|None|\\N|[?.–—]|-{1,3}|")
_BOOLEAN_NAMES = (("false", "0", "no", "reject"), ("true", "1", "yes", "accept"))


def normalise_label(label: Any) -> str:
    """A label as text, with one spelling for each integer and Boolean. NaN and None become ""."""
    label = label.item() if hasattr(label, "item") else label
    name = unicodedata.normalize("NFKC", str(label)).strip()
    if not isinstance(label, str) and name in ("None", "nan", "<NA>", "NaT"):
        return ""
    if integer := re.fullmatch(r"(-?\d+)\.0*", name):
        return integer[1]
    return name.lower() if name.lower() in ("true", "false") else name


def find_missing_label(labels: Sequence[str], class_names: Collection[str] = ()) -> int | None:
    """The index of the first label that denotes a missing value and is not in `class_names`."""
    distinct_labels = dict.fromkeys(labels)
    for label in distinct_labels:
        is_class = label in class_names or (label == "-" and "+" in distinct_labels)
        if not is_class and (_MISSING_VALUE.fullmatch(label) or SPREADSHEET_ERROR.fullmatch(label)):
            return labels.index(label)
    return None


def require_consistent_spelling(names: Iterable[str], kind: str) -> None:
    """Raise ValueError for two names that differ only in case, width or a final full stop."""
    spellings: dict[str, str] = {}
    for name in dict.fromkeys(names):
        key = unicodedata.normalize("NFKC", name).lower().rstrip(".")
        if (other := spellings.setdefault(key, name)) != name:
            raise ValueError(
                f"The {kind} {other!r} and {name!r} differ only in case, character width or a full "
                "stop. Spell them alike or, if they are different, rename one."
            )


def expand_exponent(label: str) -> str:
    """An integer that a spreadsheet or `numpy.savetxt` wrote as 1.00E+00, in plain digits."""
    is_scientific = re.fullmatch(r"-?\d(\.\d+)?[eE]\+0\d", label)
    return str(int(float(label))) if is_scientific and float(label).is_integer() else label


def is_boolean_or_integer(label: str) -> bool:
    """Whether a label is recognisable without a list of class names."""
    return bool(re.fullmatch(r"true|false|[-+]?\d+", expand_exponent(normalise_label(label))))


def make_class_lookup(classes: Sequence[str], accept_ids: bool = True) -> dict[str, int]:
    """The class id of each normalised label that has one unambiguous meaning.

    A number is an id only if no class has a different number as its name. Of two classes, true
    selects the one named true, 1, yes or accept; with other names it is id 1.

    >>> make_class_lookup(["1", "2", "3"])
    {'1': 0, '2': 1, '3': 2}
    """
    names = [normalise_label(name) for name in classes]
    folded_names = [name.lower() for name in names]
    lookup: dict[str, int] = {}
    numbered = {name: id_ for id_, name in enumerate(names) if re.fullmatch(r"[-+]?[\d.]+", name)}
    if accept_ids and all(name == str(id_) for name, id_ in numbered.items()):
        lookup |= {str(id_): id_ for id_ in range(len(names))}
        if len(names) == 2:
            lookup |= {"false": 0, "true": 1}
    for false_name, true_name in zip(*_BOOLEAN_NAMES, strict=True):
        if sorted(folded_names) == sorted([false_name, true_name]):
            false_id, true_id = map(folded_names.index, (false_name, true_name))
            # With the true class first, 1 is true as a Boolean and false as an id.
            lookup = {"0": false_id, "1": true_id} if not lookup or true_id == 1 else {}
            lookup |= {"false": false_id, "true": true_id}
    for spellings in folded_names, names:
        lookup |= {name: id_ for id_, name in enumerate(spellings)}
    return lookup

"""Rules for values that kinds share: the spellings of a word, and what float32 can hold."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike

from raydata.core.config.base import Config

#: float32 holds every integer up to this, and only some beyond.
EXACT_IN_FLOAT32 = 1 << 24
#: Whole numbers with no more distinct values than this are classes, however they are written.
MOST_INTEGER_CLASSES = 20
LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
_STEPS_IN_A_SPREAD = 1024
#: One character, or a code of letters and digits. A numbered word such as `Type2` is no code.
_CODE = r"^(.|\S*\d\pL\S*|\pL{1,3}[-_]?\d\S*|\S*\p{Ll}\p{Lu}\S*\d\S*)$"


def listed(names: Sequence[str], most: int = 12) -> str:
    """Names for one line of a summary."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def warn_of_idle_options(
    warn: Callable[[str], None], config: Config, reasons: Mapping[str, str]
) -> None:
    """`reasons` says why some options can have no effect. Warn of those that were changed."""
    for option, reason in reasons.items():
        value = getattr(config, option)
        if value and value != type(config).model_fields[option].default:
            warn(f"`{option}` has no effect, because {reason}; remove it")


def fold_values(values: pa.Array) -> pa.Array:
    """Text in lower case and without padding, with accents joined to their letters."""
    return pc.utf8_normalize(pc.utf8_lower(pc.utf8_trim_whitespace(values)), "NFC")


def fold_words(values: pa.Array) -> pa.Array:
    """A key for each text, which is the same for words that differ only in case or padding.

    Single letters and codes keep their case, since `m` and `M`, or `a1B` and `A1b`, often mean
    different things. Columns of ids do not go through this at all.
    """
    trimmed = pc.utf8_normalize(pc.utf8_trim_whitespace(values), "NFC")
    return pc.if_else(pc.match_substring_regex(trimmed, _CODE), trimmed, pc.utf8_lower(trimmed))


def usual_spellings(counts: Mapping[str, int]) -> dict[str, str]:
    """For each text the commonest spelling of its word. Of equally common ones, the first in order.

    A spelling without padding goes before any that has some.
    """
    ranked = sorted(counts, key=lambda text: (text != text.strip(), -counts[text], text))
    keys = fold_words(pa.array(ranked, pa.large_string())).to_pylist()
    usual: dict[str, str] = {}
    return {text: usual.setdefault(key, text) for text, key in zip(ranked, keys, strict=True)}


def show_folded(show: Callable[[str], None], spellings: Mapping[str, str], where: str) -> None:
    """Say what `usual_spellings` joined, if anything. `where` is as in "the column 'city'"."""
    joined = [f"{text!r} as {usual!r}" for text, usual in spellings.items() if text != usual]
    if joined:
        show(f"in {where}, read {listed(joined, 4)}")


def warn_of_lookalikes(
    warn: Callable[[str], None],
    values: pa.Array | Iterable[str],
    where: str,
    remedy: str,
    fold: Callable[[pa.Array], pa.Array] = fold_values,
) -> None:
    """Warn if some of the distinct `values` differ only in case or padding.

    `where` names them, as in "the column 'city'". An array that is not text has no such values.
    """
    if not isinstance(values, pa.Array):
        values = pa.array(values, pa.large_string())
    if values.type not in (pa.string(), pa.large_string()):
        return
    folded = fold(values)
    counted = pc.value_counts(folded)
    repeated = counted.field("values").filter(pc.greater(counted.field("counts"), 1))
    if len(repeated):
        first, second = values.filter(pc.equal(folded, repeated[0])).sort()[:2].to_pylist()
        # macOS saves an accent apart from its letter. Only escapes show that.
        show = ascii if normalize("NFC", first) == normalize("NFC", second) else repr
        warn(
            f"values of {where} that differ only in case or padding were kept apart, "
            f"such as {show(first)} and {show(second)}; {remedy}"
        )


def float32_centre(mean: ArrayLike, spread: ArrayLike) -> np.ndarray:
    """What to subtract from columns, in float64, before they become float32. For most it is 0.

    `spread` is the standard deviation, or a quarter of the range where only that is known. A column
    is centred if float32 has fewer than 1,024 values within one spread of its mean.
    """
    rounded = np.clip(mean, -LARGEST_FLOAT32 / 2, LARGEST_FLOAT32 / 2).astype(np.float32)
    step = np.spacing(np.abs(rounded)).astype(np.float64)
    is_blurred = np.greater(spread, 0) & np.less(spread, step * _STEPS_IN_A_SPREAD)
    centre = np.where(np.less(spread, 1), mean, np.round(np.asarray(mean, np.float64)))
    return np.where(is_blurred, centre, 0)


def rounded_integer(values: pa.Array | np.ndarray) -> int | None:
    """One of these integers that float32 would change, if any. It is JSON, for a task's result.

    Floats count if all are whole, because integers with gaps are often stored so. One beyond
    float32's range always counts, and comes first.
    """
    if isinstance(values, pa.Array):
        if not (pa.types.is_integer(values.type) or pa.types.is_floating(values.type)):
            return None
        values = values.drop_null().to_numpy()
    large = values[(values > EXACT_IN_FLOAT32) | (values < -EXACT_IN_FLOAT32)]
    if values.dtype.kind == "f":
        sizes = np.where(np.isfinite(large), np.abs(large), 0).astype(np.float64)
        if sizes.max(initial=0) > LARGEST_FLOAT32:
            return int(large[sizes.argmax()])
        large = large[np.abs(large) < 2.0**64]
        if not len(large) or (values % 1 > 0).any():
            return None
    with np.errstate(invalid="ignore"):  # the largest integers round to beyond their own type
        changed = large[large.astype(np.float32).astype(large.dtype) != large]
    return int(changed[0]) if len(changed) else None


def keep_largest(total: dict[str, int], more: Mapping[str, int | None]) -> None:
    """Add what `rounded_integer` found in some columns to `total`, in place."""
    for name, integer in more.items():
        if integer is not None and abs(integer) > abs(total.get(name, 0)):
            total[name] = integer


def warn_of_rounding(
    warn: Callable[[str], None], integer: int | None, where: str, remedy: str
) -> None:
    """Warn of what `rounded_integer` found, if anything."""
    if integer is not None and abs(integer) > LARGEST_FLOAT32:
        warn(f"{where} has {integer:.3g}, which becomes infinite in float32; fix the value")
    elif integer is not None:
        warn(
            f"{where} has integers that float32 cannot hold: {integer} becomes "
            f"{int(np.float32(integer))}; {remedy}"
        )

"""What a parameter may be, and the points of a search space."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from raydata.core.errors import suggest

_FORMS = ("range", "uniform", "loguniform")
_MAX_RANGE = 100_000


@dataclass(frozen=True)
class Choice:
    values: tuple[Any, ...]


@dataclass(frozen=True)
class Interval:
    low: float
    high: float
    log: bool


Domain = Choice | Interval
#: For each family, the domain of each parameter.
Space = Mapping[str, Mapping[str, Domain]]


class Point(NamedTuple):
    """A place in the space, as JSON: an index for each choice, and a number for each interval."""

    family: str
    draws: dict[str, float]

    def params(self, space: Space) -> dict[str, Any]:
        return {
            name: domain.values[int(self.draws[name])]
            if isinstance(domain, Choice)
            else self.draws[name]
            for name, domain in space[self.family].items()
        }


def parse_domain(value: Any) -> Domain:
    """Raises ValueError. A mapping that is itself a value goes in a list."""
    value = _native(value)
    if isinstance(value, list | tuple | range):
        if not value:
            raise ValueError("is empty; list at least one value")
        return Choice(tuple(map(_native, value)))
    if not isinstance(value, Mapping):
        return Choice((value,))
    form = next(iter(value), "")
    if len(value) != 1 or form not in _FORMS:
        raise ValueError(f"should be a list or a range; {suggest(form, _FORMS)}")
    start, end, step = _bounds(form, value[form])
    if form != "range":
        if form == "loguniform" and not 0 < start < end:
            raise ValueError("`loguniform` needs 0 < start < end")
        if not start < end:
            raise ValueError("`uniform` needs start < end")
        return Interval(start, end, log=form == "loguniform")
    # In decimals, so that 0.1 to 0.4 by 0.1 is exactly 0.1, 0.2 and 0.3.
    first, last, stride = (Decimal(str(number)) for number in (start, end, step))
    count = math.ceil((last - first) / stride) if stride else 0
    if not 0 < count <= _MAX_RANGE:
        raise ValueError(
            f"the range has {max(count, 0):,} values, as `end` is left out; it needs 1 to "
            f"{_MAX_RANGE:,}"
        )
    kind = int if isinstance(start + step, int) else float
    return Choice(tuple(kind(first + stride * at) for at in range(count)))


def _native(value: Any) -> Any:
    """NumPy's numbers would get into checkpoints, which then could not be loaded safely."""
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _bounds(form: str, bounds: Any) -> tuple[float, float, float]:
    keys = ("start", "end", "step") if form == "range" else ("start", "end")
    if isinstance(bounds, list | tuple) and len(bounds) <= len(keys):
        bounds = dict(zip(keys, bounds, strict=False))
    if not (isinstance(bounds, Mapping) and {"start", "end"} <= bounds.keys() <= set(keys)):
        raise ValueError(f"`{form}` takes {', '.join(keys)}, as in {{start: 1, end: 10}}")
    if not all(isinstance(n, int | float) and math.isfinite(n) for n in bounds.values()):
        raise ValueError(f"`{form}` takes numbers, not {dict(bounds)}")
    return bounds["start"], bounds["end"], bounds.get("step", 1)


def size_of(domains: Mapping[str, Domain]) -> float:
    return math.prod(len(d.values) if isinstance(d, Choice) else math.inf for d in domains.values())


def _in_turn(streams: Sequence[Iterator[Point]]) -> Iterator[Point]:
    """Families alternate, so that a budget that ends early has seen them all."""
    return (point for row in itertools.zip_longest(*streams) for point in row if point)


def grid_points(space: Space) -> Iterator[Point]:
    def points(family: str, domains: Mapping[str, Any]) -> Iterator[Point]:
        for places in itertools.product(*(range(len(d.values)) for d in domains.values())):
            yield Point(family, dict(zip(domains, places, strict=True)))

    return _in_turn([points(*item) for item in space.items()])


def random_points(space: Space, seed: int) -> Iterator[Point]:
    """No point comes twice, so this ends if the space does."""

    def draw(domain: Domain, rng: np.random.Generator) -> float:
        if isinstance(domain, Choice):
            return int(rng.integers(len(domain.values)))
        if domain.log:
            return math.exp(rng.uniform(math.log(domain.low), math.log(domain.high)))
        return float(rng.uniform(domain.low, domain.high))

    def points(family: str, domains: Mapping[str, Domain]) -> Iterator[Point]:
        rng = np.random.default_rng([seed, *family.encode()])
        seen = set[Any]()
        while len(seen) < size_of(domains):
            draws = {name: draw(domain, rng) for name, domain in domains.items()}
            if (key := tuple(draws.values())) not in seen:
                seen.add(key)
                yield Point(family, draws)

    return _in_turn([points(*item) for item in space.items()])


class OptunaPoints:
    """One study over all families: it chooses a family, and then that family's parameters."""

    def __init__(self, space: Space, seed: int, mode: str, trials: int) -> None:
        import optuna

        self._space = space
        self._asked = dict[str, Any]()
        sampler = optuna.samplers.TPESampler(
            seed=seed % 2**32, n_startup_trials=min(10, max(2, trials // 3))
        )
        level = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._study = optuna.create_study(
            sampler=sampler, direction="maximize" if mode == "max" else "minimize"
        )
        optuna.logging.set_verbosity(level)

    def ask(self, name: str, known: Point | None = None) -> Point:
        """A `known` point, from an earlier run, is given again so that the study learns of it."""
        if known:
            fixed = {f"{known.family}/{key}": value for key, value in known.draws.items()}
            self._study.enqueue_trial({"family": known.family, **fixed})
        trial = self._asked[name] = self._study.ask()
        family = str(trial.suggest_categorical("family", list(self._space)))
        draws: dict[str, float] = {}
        for key, domain in self._space[family].items():
            label = f"{family}/{key}"
            if isinstance(domain, Interval):
                draws[key] = trial.suggest_float(label, domain.low, domain.high, log=domain.log)
            elif _is_ordered(domain.values):
                draws[key] = trial.suggest_int(label, 0, len(domain.values) - 1)
            else:
                draws[key] = trial.suggest_categorical(label, range(len(domain.values)))
        return Point(family, draws)

    def tell(self, name: str, score: float | None) -> None:
        from optuna.trial import TrialState

        state = TrialState.FAIL if score is None else TrialState.COMPLETE
        self._study.tell(self._asked.pop(name), score, state=state)


def _is_ordered(values: tuple[Any, ...]) -> bool:
    return all(type(value) in (int, float) for value in values) and list(values) == sorted(values)

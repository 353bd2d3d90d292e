"""Videos with a `shape_meta` among robots: they show the robots' times, and have no actions."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from raydata.core.errors import ConfigError
from raydata.core.store.base import AnyStore
from raydata.kinds.mixing.optional import chosen
from raydata.records.optional_keys import DIM_MASK, OBS

_ACTION = "action"


def is_action_free(config: Any) -> bool:
    return getattr(config, "kind", None) == "video" and config.shape_meta is not None


def _robots(stores: Mapping[str, AnyStore]) -> dict[str, Any]:
    return {
        name: store
        for name, store in stores.items()
        if store.kind == "episodes" and store.config.shape_meta
    }


def _timed_robots(stores: Mapping[str, AnyStore]) -> dict[str, Any]:
    """Those whose keys have times of their own. Under `clip_len` alone, videos keep theirs."""
    return {
        name: store
        for name, store in _robots(stores).items()
        if store.config.offsets or store.config.delta_timestamps
    }


def _view_times(views: list[str], stores: Mapping[str, AnyStore]) -> dict[str, list[float]]:
    """The seconds of each view's frames in the first robot that has it and a rate, if any is timed.

    A view that no robot has takes those of another view.
    """
    robots = _timed_robots(stores)
    if not robots:
        return {}
    times: dict[str, list[float]] = {}
    for robot in robots.values():
        for name, seconds in (robot.layout.seconds() or {}).items():
            if name in robot.config.shape_meta.views:
                times.setdefault(name, list(seconds))
    if not times:
        raise ConfigError(
            f"The videos follow the `offsets` of {next(iter(robots))}, whose steps have no times. "
            "Set its `fps`."
        )
    return {view: times.get(view, next(iter(times.values()))) for view in views}


def video_options(
    config: Any, stores: Mapping[str, AnyStore], optional: tuple[str, ...]
) -> dict[str, Any]:
    """The options that make an action-free video fit the robots among `stores`.

    It lacks the optional keys of its `shape_meta`, but for one view if all views are optional.
    """
    options: dict[str, Any] = {}
    meta = config.shape_meta
    absent = chosen(optional, list(meta.obs))
    views = [view for view in meta.views if view not in absent] or meta.views[:1]
    kept = {name: form for name, form in meta.obs.items() if name in views or name not in absent}
    if len(kept) < len(meta.obs):
        options["shape_meta"] = meta.model_copy(update={"obs": kept})
    if times := _view_times(views, stores):
        frame_times = tuple(sorted({time for seconds in times.values() for time in seconds}))
        if frame_times != config.frame_times:
            options["frame_times"] = frame_times
    return options


def following_robots(
    stores: Mapping[str, AnyStore], optional: tuple[str, ...]
) -> dict[str, AnyStore]:
    followed = dict(stores)
    for name, store in stores.items():
        if is_action_free(store.config) and (
            options := video_options(store.config, stores, optional)
        ):
            followed[name] = store.with_options(**options)
    return followed


class AsRobot:
    """Gives a video's sample the robots' steps for each key, and masks that hide its zeros."""

    def __init__(
        self, config: Any, stores: Mapping[str, AnyStore], optional: tuple[str, ...]
    ) -> None:
        meta = config.shape_meta
        self._has_action = not chosen(optional, [_ACTION])
        #: For the views that show only some of the clip's frames, which ones.
        self._frames: dict[str, list[int]] = {}
        for view, seconds in _view_times(meta.views, stores).items():
            if tuple(seconds) != config.frame_times:
                self._frames[view] = [config.frame_times.index(time) for time in seconds]
        #: The shapes of the zeros that stand for numbers, where robots have their own times.
        self._shapes: dict[str, tuple[int, ...]] = {}
        for robot in _timed_robots(stores).values():
            for name, field in robot.layout.named_fields.items():
                if not field.is_camera:
                    self._shapes.setdefault(name, field.sample_shape)
        names = [*meta.obs, *([_ACTION] if self._has_action else [])]
        self._masks: dict[str, np.ndarray] = {}
        for robot in _robots(stores).values():
            masks = robot.chain.masks()
            for name in names:
                if (mask := name + DIM_MASK) in masks:
                    self._masks.setdefault(mask, np.zeros_like(masks[mask]))

    def __call__(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        fitted = {**sample, **self._masks}
        if OBS in sample:
            fitted[OBS] = {name: self._fitted(name, value) for name, value in sample[OBS].items()}
        if _ACTION in sample:
            fitted[_ACTION] = self._fitted(_ACTION, sample[_ACTION])
            if not self._has_action:
                del fitted[_ACTION]
        return fitted

    def _fitted(self, name: str, values: np.ndarray) -> np.ndarray:
        if name in self._frames:
            return values[self._frames[name]]
        return np.zeros(self._shapes[name], np.float32) if name in self._shapes else values


def adapters_for(stores: Mapping[str, AnyStore], optional: tuple[str, ...]) -> dict[str, AsRobot]:
    return {
        name: AsRobot(store.config, stores, optional)
        for name, store in stores.items()
        if is_action_free(store.config)
    }

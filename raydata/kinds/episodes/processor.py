"""The loader's chain on a live observation, and its inverse on a policy's output.

This runs on the robot, so it imports neither Ray nor torch, and it reads no store.
"""

import contextlib
import dataclasses
import json
import math
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from raydata.core.errors import ConfigError, InputError, RaydataError
from raydata.core.io import storage
from raydata.core.loader.tensors import is_tensor
from raydata.core.store.shards import Format
from raydata.kinds.episodes.chain import Chain, Part, RawValues, SampleField
from raydata.kinds.episodes.keys import NEXT_OBSERVATION, is_action, is_recorded
from raydata.kinds.episodes.observations import (
    LiveHistory,
    LiveSteps,
    as_numbers,
    as_steps,
    frames_of,
    require_finite,
)
from raydata.records import optional_keys
from raydata.records.key_patterns import matching_keys

if TYPE_CHECKING:
    from raydata.kinds.episodes.store import EpisodeStore

PROCESSOR_FORMAT = Format("processor", 1, InputError)
_USUAL_DECODER = "h264"
_OUTCOME = re.compile(r"is_(first|last|terminal)|terminals?|terminated|truncated|timeouts|success")


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Processor:
    """Prepares live observations as the loader prepares samples, and restores a policy's actions.

    `data.processor()` and `raydata.load_processor` return one. It keeps no state between calls.
    """

    _chain: Chain
    #: The dataset's keys in which NaN means that the sensor has no reading.
    _depth_keys: tuple[str, ...]
    #: That of each camera, as the scaler rounds each kind of planes in another way.
    _decoders: dict[str, str]
    #: If frames went through a cache of another size, they are scaled twice here too.
    _cache_size: tuple[int, int] | None
    _optional_keys: tuple[optional_keys.OptionalKey, ...]
    #: The joined and derived columns of a batch, which an observation gives as they are.
    _columns: tuple[str, ...]
    #: Its name in a mix, and the mix's `drop_keys`.
    _source: str | None = None
    _drop_keys: tuple[str, ...] = ()

    @classmethod
    def of(cls, data: "EpisodeStore") -> Self:
        from raydata.records.curation.trained import columns_in_batches

        features = data.content["features"]
        return cls(
            _chain=data.chain,
            _decoders=_decoders_of(data),
            _columns=tuple(columns_in_batches(data)),
            _depth_keys=tuple(key for key in features if features[key].get("is_depth")),
            _cache_size=None if data.config.cache == "none" else data.config.cache_size,
            _optional_keys=tuple(optional_keys.of_store(data)),
        )

    def in_mix(self, source: str, drop_keys: Iterable[str]) -> Self:
        return dataclasses.replace(self, _source=source, _drop_keys=tuple(drop_keys))

    def __repr__(self) -> str:
        return f"<raydata processor of {', '.join(self.keys)}>"

    @property
    def keys(self) -> list[str]:
        """The dataset's keys that an observation must have."""
        fields = (field for field in self._inputs.values() if self._is_required(field))
        return _keys_behind(fields, self._chain.action)

    @property
    def accepted_keys(self) -> list[str]:
        """`keys`, and those that are used if they are given, such as `task` and `timestamp`."""
        return [*_keys_behind(self._inputs.values(), self._chain.action), *self._columns]

    @property
    def history(self) -> int:
        """How many of the latest observations the `offsets` reach, counting the present one."""
        return 1 - min(self._offsets)

    @property
    def rate(self) -> float | None:
        """The steps in a second of a history and of a chunk of actions, if that is known."""
        return self._chain.rate

    @property
    def action_offsets(self) -> list[int] | None:
        """For each action of a chunk, its step from the present. None if there is no chunk."""
        offsets = self._action.offsets
        return None if offsets is None else offsets.tolist()

    def __call__(self, observation: LiveSteps) -> dict[str, Any]:
        """Return what a loader's evaluation sample has for this step, apart from its actions.

        The values are NumPy arrays and text, without an axis for the batch. Steps before the first
        one given, and steps in the future, repeat the nearest one and are true in `KEY_is_pad`.

        Args:
            observation: One step's raw values, under the dataset's own keys. A camera's value is
                RGB `[height, width, 3]`, or the bytes of an image file. If `history` is more than
                1, give a list of the episode's latest observations, with the present one last.

        Raises:
            InputError: A key is missing, has another shape than in the dataset, or has a NaN.
        """
        history = self._history_of(observation)
        values = {}
        masks = self._chain.masks()
        for name, field in self._inputs.items():
            if self._is_required(field) or all(history.has(part.key) for part in field.parts):
                values[name], is_pad = self._prepare(field, history)
                if field.offsets is not None and not self._chain.is_nested:
                    masks[f"{name}_is_pad"] = is_pad
        sample = (self._nested(values, history) if self._chain.is_nested else values) | masks
        sample |= {name: history.column(name) for name in self._columns if history.has(name)}
        return self._as_in_mix(sample)

    def actions(
        self, output: Any, observation: LiveSteps | None = None
    ) -> np.ndarray | dict[str, np.ndarray]:
        """Return a policy's output as the robot's actions, in the dataset's units, order and type.

        If `rename` joins the actions from several keys, the result is a dict by those keys. If it
        leaves out dimensions of a key other than the last ones, the result is a dict too, by slices
        such as `action[2:4]`, so that no value stands in another's place.

        Args:
            output: An array or a tensor in the shape of one sample's actions. Axes before those,
                such as a batch's, are kept.
            observation: The observation that the policy was given. Relative actions need it. A
                list is one robot's history, and its last step applies to all of the output.

        Raises:
            InputError: The output has another shape, or a NaN.
        """
        action = self._action
        pieces = action.pieces
        by_name = action.split(self._inverse(output, observation))
        typed = {name: _as_type(values, pieces[name].dtype) for name, values in by_name.items()}
        key = action.parts[0].key
        return typed[key] if typed.keys() == {key} else typed

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it to one JSON file, which `raydata.load_processor` reads."""
        storage.write_bytes(storage.absolute(path), self.encode())

    def encode(self) -> bytes:
        content = {
            **PROCESSOR_FORMAT.header,
            "chain": self._chain.to_json(),
            "depth_keys": self._depth_keys,
            "decoders": self._decoders,
            "cache_size": self._cache_size,
            "optional_keys": self._optional_keys,
            "columns": self._columns,
            "source": self._source,
            "drop_keys": self._drop_keys,
        }
        return json.dumps(content).encode()

    @classmethod
    def decode(cls, content: bytes, where: str) -> Self:
        try:
            stored = json.loads(content)
            PROCESSOR_FORMAT.check(where, stored)
            cache_size = stored["cache_size"]
            return cls(
                _chain=Chain.from_json(stored["chain"]),
                _depth_keys=tuple(stored["depth_keys"]),
                _decoders=dict(stored["decoders"]),
                _cache_size=cache_size and tuple(cache_size),
                _optional_keys=tuple(stored["optional_keys"]),
                _columns=tuple(stored["columns"]),
                _source=stored["source"],
                _drop_keys=tuple(stored["drop_keys"]),
            )
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(
                f"{where} is no processor, or is damaged ({error!r:.200}). Write it with "
                "`data.processor().save(path)`."
            ) from error

    def frames(self, name: str, pixels: Any) -> Any:
        """A camera's frames with any leading axes, as a sample has them. A tensor stays one."""
        field = self._chain.fields[name]
        values = as_numbers(pixels, repr(name))
        leading = values.shape[:-3]
        prepared = np.empty((*leading, *field.shape), np.uint8)
        for place in np.ndindex(leading):
            frame = frames_of(values[place], field.parts[0].shape, f"A frame of {name!r}")
            prepared[place] = self._scaled(frame, field)
        return pixels.new_tensor(prepared).byte() if is_tensor(pixels) else prepared

    def prediction(self, output: Any, observation: LiveSteps) -> np.ndarray:
        """`actions` as one array of float64."""
        return as_prediction(self._action, self._inverse(output, observation))

    def unknown_actions(self) -> dict[str, np.ndarray]:
        """For a model or a transform that looks at the shape of a sample's actions."""
        action = self._action
        name = self._chain.action_name
        values = np.full(action.sample_shape, np.nan, np.result_type(action.dtype, np.float32))
        is_pad = np.zeros(() if action.offsets is None else len(action.offsets), bool)
        return {str(name): values, f"{name}_is_pad": is_pad}

    @property
    def _action(self) -> SampleField:
        if self._chain.action is None:
            raise ConfigError("The episodes have no `action`. Set `action_key` to their actions.")
        return self._chain.action

    @property
    def _inputs(self) -> dict[str, SampleField]:
        """The fields that can be known before the robot acts."""
        chain = self._chain
        if chain.is_nested:
            return chain.fields
        dropped = matching_keys(self._drop_keys, chain.fields)
        return {
            name: field
            for name, field in chain.fields.items()
            if name != chain.action_name and name not in dropped and not _is_to_come(field)
        }

    @property
    def _offsets(self) -> list[int]:
        offsets = (field.offsets for field in self._inputs.values() if field.offsets is not None)
        return [0, *(offset for of_field in offsets for offset in of_field.tolist())]

    def _is_required(self, field: SampleField) -> bool:
        """A robot has no rewards and no numbers of episodes, unless the config asks for them."""
        if self._chain.is_nested or field.is_camera or field.offsets is not None:
            return True
        key = field.parts[0].key
        is_observed = is_recorded(key) and not _OUTCOME.fullmatch(key)
        return field.form == "numbers" and (is_observed or key != field.key)

    def _as_in_mix(self, sample: dict[str, Any]) -> dict[str, Any]:
        """Zeros stand in for what the source never has, and not for a key that was not given."""
        absent = []
        for key in self._optional_keys:
            if key["name"] in (*self._chain.fields, self._chain.action_name, *self._columns):
                sample[key["name"] + optional_keys.PRESENT] = np.True_
            else:
                absent.append(key)
        sample = optional_keys.fill(sample, absent)
        for name in matching_keys(self._drop_keys, sample):
            del sample[name]
        return sample if self._source is None else sample | {"source": self._source}

    def _history_of(self, observation: LiveSteps) -> LiveHistory:
        steps = as_steps(observation)
        history = self.history
        if history > 1 and steps[0] is observation:
            raise InputError(
                f"The samples reach {history - 1} steps back, so one observation is not enough. "
                f"Give a list of the latest {history}, with the present one last. At the start of "
                "an episode, give those that there are."
            )
        if history == 1 and len(steps) > 1 and max(self._offsets) > 0:
            raise InputError(
                "The samples start at the present step, so they have no place for earlier ones. "
                "Give one observation, or train with `offsets` such as [-1, 0]."
            )
        return LiveHistory(steps, self._depth_keys)

    def _prepare(self, field: SampleField, history: LiveHistory) -> tuple[Any, np.ndarray]:
        """The field's value in a sample, and which of its steps are padding."""
        wanted = np.zeros(1, np.int64) if field.offsets is None else field.offsets
        nearest = wanted.clip(1 - len(history), 0)
        by_offset = {offset: self._step(field, history, offset) for offset in {*nearest.tolist()}}
        steps = [by_offset[offset] for offset in nearest.tolist()]
        is_pad = nearest != wanted
        if field.form == "text":
            return steps[0] if field.offsets is None else steps, is_pad
        values = np.stack(steps)
        if field.delta_dims:  # a robot's earlier actions were at the chain's rate already
            values = dataclasses.replace(field, stride=1).at_rate(values[:, None], ~is_pad[:, None])
        if field.offsets is None:
            values = values[0, ...]
        if not field.is_camera:
            values = np.asarray(field.forward(values, _reference_of(field, history)))
        return values, is_pad

    def _step(self, field: SampleField, history: LiveHistory, offset: int) -> Any:
        if field.form == "numbers":
            return field.join(_read(field.parts, history, offset))
        value = history.read(field.parts[0], field.form, offset)
        return self._scaled(value, field) if field.is_camera else value

    def _scaled(self, frame: np.ndarray | bytes, field: SampleField) -> np.ndarray:
        from raydata.media.ffmpeg import prepare_frame

        decoder = self._decoders.get(field.parts[0].key, _USUAL_DECODER)
        return prepare_frame(frame, field.size, self._chain.fit, self._cache_size, decoder)

    def _nested(self, values: dict[str, Any], history: LiveHistory) -> dict[str, Any]:
        sample: dict[str, Any] = {"obs": values, "action_mask": np.True_}
        if history.has("task"):
            sample["task"] = history.read(Part("task", (), "str"), "text", 0)
        return sample

    def _now(self, observation: LiveSteps | None, outputs: int) -> RawValues | None:
        reference = self._action.reference
        if reference is None:
            return None
        if observation is None:
            raise InputError(
                f"The actions are relative to {reference.parts[0].key!r}. Also give the "
                "observation that the policy saw, as in `actions(output, observation)`."
            )
        steps = as_steps(observation)
        if outputs > 1 and len(steps) > self.history:
            raise InputError(
                f"There are {outputs} outputs and {len(steps)} observations. A list is one robot's "
                "history, so all actions would count from its last state. Call `actions` for each "
                "output, with its own observation."
            )
        return _reference_of(self._action, LiveHistory(steps, self._depth_keys))

    def _inverse(self, output: Any, observation: LiveSteps | None) -> np.ndarray:
        action = self._action
        shape = action.sample_shape
        values = as_numbers(output, "The policy's output")
        if values.shape[max(values.ndim - len(shape), 0) :] != shape:
            raise InputError(
                f"The policy's output has the shape {list(values.shape)}, and a sample's actions "
                f"have {list(shape)}. Give the whole output, and take steps from the result."
            )
        now = self._now(observation, outputs=values.size // math.prod(shape))
        restored = action.inverse(values, now)
        require_finite(restored, "The policy's output")
        return restored


def load_processor(path: str | os.PathLike[str]) -> Processor:
    """Return the processor that `processor.save` wrote. It needs neither Ray, torch nor the store.

    Raises:
        InputError: The file is missing, or is no processor that this release can read.
    """
    uri = storage.absolute(path)
    storage.require(uri)
    return Processor.decode(storage.read_bytes(uri), uri)


def _decoders_of(data: "EpisodeStore") -> dict[str, str]:
    """The manifests of releases lack them, and a registered model's store may be gone."""
    from raydata.kinds.episodes.catalog import EpisodeCatalog

    if "decoders" in data.content:
        return data.content["decoders"]
    with contextlib.suppress(RaydataError):
        catalog = EpisodeCatalog(data.shards, data.content, next(iter(data.splits)))
        episode = catalog.episode(0)
        cameras = episode.cameras.items()
        return {key: catalog.source(episode, camera).index.decoder for key, camera in cameras}
    return {}


def as_prediction(action: SampleField, joined: np.ndarray) -> np.ndarray:
    """The actions of one key in the dataset's order. Several keys, or slices, stay joined."""
    by_name = action.split(joined)
    key = action.parts[0].key
    return by_name[key] if by_name.keys() == {key} else joined


def _is_to_come(field: SampleField) -> bool:
    """An action, or the observation after it. Those of earlier steps are known."""
    keys = [part.key for part in field.parts]
    follows = any(is_action(key) or key.startswith(NEXT_OBSERVATION) for key in keys)
    return follows and (field.offsets is None or bool(field.offsets.max() >= 0))


def _keys_behind(fields: Iterable[SampleField], action: SampleField | None) -> list[str]:
    inputs = list(fields)
    parts = [part for field in inputs for part in field.parts]
    for field in (*inputs, action):
        if field is not None and field.reference is not None:
            parts += field.reference.parts
    return list(dict.fromkeys(part.key for part in parts))


def _read(parts: Iterable[Part], history: LiveHistory, offset: int) -> RawValues:
    return {part.key: history.read(part, "numbers", offset) for part in parts}


def _reference_of(field: SampleField, history: LiveHistory) -> RawValues | None:
    return None if field.reference is None else _read(field.reference.parts, history, 0)


def _as_type(values: np.ndarray, dtype: str) -> np.ndarray:
    """Whole numbers and flags are rounded to the nearest that their type holds."""
    kind = np.dtype(dtype).kind
    if kind == "b":
        return np.asarray(values > 0.5)
    if kind != "f":
        values = np.rint(values).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.asarray(values, dtype)

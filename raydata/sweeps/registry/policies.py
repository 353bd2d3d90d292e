"""A saved model on live observations, through the processors of its store."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from raydata.core.errors import ConfigError, InputError, suggest
from raydata.core.loader import tensors
from raydata.sweeps.registry.cells import Request
from raydata.tasks.base import Column
from raydata.tasks.jobs import TrainedModel
from raydata.tasks.requests import FILE, PATH

if TYPE_CHECKING:
    from raydata.kinds.episodes.observations import LiveStep, LiveSteps
    from raydata.kinds.episodes.processor import Processor

#: The columns of a request for the earlier observations, and for the source of a mix.
HISTORY = "history"
SOURCE = "source"


class LivePolicy:
    """It has no processors if its kind has no live observations."""

    def __init__(self, trained: TrainedModel) -> None:
        self._trained = trained
        self._objective = trained.objective()
        #: By a mix's source, or else under "".
        self.processors = self._objective.processors()

    def processor(self, source: str | None) -> "Processor":
        processors = self.processors
        if not processors:
            raise ConfigError(f"{self._trained!r} was not trained on episodes. Use `predict`.")
        if source is None and len(processors) == 1:
            return next(iter(processors.values()))
        if "" in processors:
            raise ConfigError(f"{self._trained!r} was not trained on a mix. Remove `{SOURCE}`.")
        if source is None:
            raise ConfigError(
                f"{self._trained!r} was trained on several robots, each with its own keys and "
                f"units. Set `{SOURCE}` to one of: {', '.join(processors)}"
            )
        if not isinstance(source, str) or source not in processors:
            raise ConfigError(f"There is no source {source!r:.60}; {suggest(source, processors)}")
        return processors[source]

    def files(self) -> dict[str, bytes]:
        """For a robot that takes them from the registry, and runs the model in another way."""
        return {
            f"processors/{source}.json" if source else "processor.json": processor.encode()
            for source, processor in self.processors.items()
        }

    def request_columns(self) -> list[Column]:
        names = [key for processor in self.processors.values() for key in processor.accepted_keys]
        if any(processor.history > 1 for processor in self.processors.values()):
            names.append(HISTORY)
        if any(self.processors):
            names.append(SOURCE)
        return [Column(name) for name in dict.fromkeys(names) if name not in (PATH, FILE)]

    def output(self, processor: "Processor", observation: "LiveSteps") -> np.ndarray:
        """The model's, without the axis of its batch."""
        sample = processor(observation) | processor.unknown_actions()
        try:
            if transform := self._trained.transform:
                sample = tensors.without_torch(transform(sample, np.random.default_rng(0)))
            output = self._trained(tensors.to_torch(tensors.stack([sample])))
        except KeyError as error:
            raise InputError(
                f"The model or its transform reads {error}, which the observation does not give. "
                "Add it. If the robot cannot know it, train a model that does not read it."
            ) from error
        values = tensors.to_numpy(output) if tensors.is_tensor(output) else None
        if values is None or values.shape[:1] != (1,):
            raise InputError(f"The model returned {output!r:.60}. Return the batch's actions.")
        return np.asarray(values[0])

    def observations_in(self, data: Any) -> list["LiveStep"]:
        """The rows of a request, unless it is for files. A dict is one row."""
        if not self.processors:
            return []
        rows = [data] if isinstance(data, Mapping) else data
        if not (isinstance(rows, list | tuple) and all(isinstance(row, Mapping) for row in rows)):
            signature = [Column(PATH), Column(FILE), *self.request_columns()]
            request = data if isinstance(data, Request) else Request.parse(data, signature)
            by_row = zip(*request.columns.values(), strict=True)
            rows = [dict(zip(request.columns, cells, strict=True)) for cells in by_row]
        return [] if any(PATH in row or FILE in row for row in rows) else list(rows)

    def answer(self, rows: Sequence["LiveStep"]) -> pa.Table:
        """Each row is a batch of its own, as rows may be of different robots."""
        answers = []
        for number, row in enumerate(rows, 1):
            try:
                actions = self._prediction(row)
            except (InputError, ConfigError) as error:
                raise InputError(
                    f"Row {number}: {error}" if len(rows) > 1 else str(error)
                ) from error
            answers.append(pa.table(self._objective.task.describe(actions[None], 1)))
        return pa.concat_tables(answers)

    def _prediction(self, row: "LiveStep") -> np.ndarray:
        processor = self.processor(row.get(SOURCE) if any(self.processors) else None)
        earlier = row.get(HISTORY)
        if earlier is None and processor.history == 1:
            earlier = []
        if not isinstance(earlier, list | tuple):
            raise InputError(
                f"The model looks {processor.history - 1} steps back. Set `{HISTORY}` to a list of "
                "the earlier observations, the oldest first. At an episode's start it is empty."
            )
        steps = [*earlier, row]
        return processor.prediction(self.output(processor, steps), steps)

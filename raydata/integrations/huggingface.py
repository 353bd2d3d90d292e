"""Hugging Face's `Trainer` on raydata's loaders."""

import contextlib
import copy
import dataclasses
import functools
import json
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers
from accelerate.utils import recursively_apply

from raydata.core.errors import ConfigError
from raydata.core.loader import tensors
from raydata.core.loader.loader import Loader
from raydata.core.loader.ranks import Placement
from raydata.core.order.positions import Place

_STATE_KEY = "raydata.Loader"


class Trainer(transformers.Trainer):
    """A `transformers.Trainer` whose `train_dataset` and `eval_dataset` are `raydata.Loader`s.

    The loaders set the batch size and the order. A batch that is a mapping becomes the model's
    keyword arguments, and any other is passed as `batch=`. Short batches are weighted by their
    samples, so losses and metrics are those of a single process.
    """

    model: Any
    train_dataset: Any
    eval_dataset: Any
    #: The optimizer's steps before the loader's place, in a run that has gone on over other data.
    _steps_before: int | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if not hasattr(transformers.Trainer, "get_resumed_dataloader"):
            raise ConfigError(
                f"transformers {transformers.__version__} cannot resume a loader. Upgrade it."
            )
        super().__init__(*args, **kwargs)
        self.add_callback(_KeepLoaderState)

    def get_train_dataloader(self) -> Any:
        if self.get_sp_size() > 1:
            raise ConfigError(
                "DeepSpeed's sequence parallelism cuts up the batches of a torch DataLoader, and "
                "cannot take a raydata.Loader. Use `cp_size` in place of `sp_size`."
            )
        return self._epoch_of(self.train_dataset)

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        """The state comes first, since the lengths of the epochs may depend on it."""
        self._steps_before = None
        checkpoint = kwargs.get("resume_from_checkpoint")
        path = os.path.join(checkpoint or "", transformers.trainer.TRAINER_STATE_NAME)
        if checkpoint and os.path.isfile(path) and not self.args.ignore_data_skip:
            with open(path, encoding="utf-8") as file:
                saved = json.load(file)
            if _STATE_KEY in saved.get("stateful_callbacks", ()):
                loader = self._epoch_of(self.train_dataset).loader
                loader.load_state_dict(saved["stateful_callbacks"][_STATE_KEY])
                self._steps_before = saved["global_step"] if loader.has_changed else None
        return super()._inner_training_loop(*args, **kwargs)

    def _updates(self, batches: int) -> int:
        return math.ceil(batches / self.args.gradient_accumulation_steps)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        """`Trainer` takes all epochs to be equally long, which after a change they are not."""
        values = super().set_initial_training_values(args, dataloader)
        if self._steps_before is None:
            return values
        epochs, *others, max_steps = values
        loader = dataloader.loader
        steps = self._steps_before - self._updates(loader.step)
        if args.max_steps > 0:
            epochs = loader.epoch
            while steps < max_steps:
                steps += self._updates(loader.steps_in(epochs))
                epochs += 1
            return epochs, *others, max_steps
        for epoch in range(loader.epoch, epochs):
            share = min(args.num_train_epochs - epoch, 1)
            steps += math.ceil(share * self._updates(loader.steps_in(epoch)))
        return epochs, *others, steps

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        place = Place(*super()._init_training_state(*args, **kwargs))
        return place if self._steps_before is None else self.train_dataset.place

    def _run_epoch(self, *args: Any, **kwargs: Any) -> Any:
        if self._steps_before is not None:
            steps = self.train_dataset.steps_in(kwargs["epoch"])
            kwargs |= {"steps_in_epoch": steps, "num_update_steps_per_epoch": self._updates(steps)}
        return super()._run_epoch(*args, **kwargs)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return dataclasses.replace(dataloader, first_step=num_batches)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        if isinstance(eval_dataset, str):
            eval_dataset = self.eval_dataset[eval_dataset]
        return self._epoch_of(self.eval_dataset if eval_dataset is None else eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return self._epoch_of(test_dataset)

    def get_total_train_batch_size(self, args: transformers.TrainingArguments) -> int:
        return self.train_dataset.global_batch_size * args.gradient_accumulation_steps

    def _epoch_of(self, loader: object) -> "_Epoch":
        if not isinstance(loader, Loader):
            raise ConfigError(
                f"This Trainer takes raydata.Loader objects as its datasets, not {loader!r:.60}."
            )
        if loader.even_batches:
            raise ConfigError("This Trainer weighs short batches itself; drop even_batches=True.")
        group = self._data_parallel()
        if self.args.world_size > 1:
            loader.ranks.data_parallel = group
        if loader.world_size > group.world_size:
            remedy = "On CPUs, pass TrainingArguments(use_cpu=True)"
            if self.args.world_size > 1:
                remedy = "Leave out the loader's `rank` and `world_size`"
            raise ConfigError(
                f"The loader splits batches over {loader.world_size} ranks, and the Trainer has "
                f"{group.world_size} that take different batches. {remedy}."
            )
        keys = None
        if self.args.remove_unused_columns:
            self._set_signature_columns_if_needed()
            keys = self._signature_columns
        return _Epoch(loader, keys, self.args.device)

    def _data_parallel(self) -> Placement:
        """Ranks are laid out by pipeline stage, then by data, then by context and tensor."""
        distributed = getattr(getattr(self.model, "config", None), "distributed_config", None)
        stages = getattr(distributed, "pp_size", 1)
        ranks_of_stage = self.args.world_size // stages
        in_stage = Placement(self.args.process_index % ranks_of_stage, ranks_of_stage)
        return in_stage.without_replicas(self.get_tp_size() * self.get_cp_size())

    def training_step(
        self, model: torch.nn.Module, inputs: Any, num_items_in_batch: Any = None
    ) -> Any:
        # A loss that is divided by the items of all ranks needs no weight, unless it has none.
        weight = inputs.weight if num_items_in_batch is None or not inputs.samples else 1
        if weight == 1:
            return super().training_step(model, inputs, num_items_in_batch)
        compute_loss = self.compute_loss  # which a subclass may have replaced

        def weighted(*args: Any, **kwargs: Any) -> Any:
            return compute_loss(*args, **kwargs) * weight

        self.compute_loss = weighted  # type: ignore[method-assign]
        try:
            return super().training_step(model, inputs, num_items_in_batch)
        finally:
            del self.compute_loss

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        counted = [
            _emptied(dict(inputs)) if getattr(inputs, "samples", None) == 0 else inputs
            for inputs in batch_samples
        ]
        items = super()._get_num_items_in_batch(counted, device)
        if items is None or self.args.average_tokens_across_devices:
            return items
        # `Trainer` divides by the ranks that share a batch, even where it has not summed over them.
        unsplit = 1 if self.model.training else self.get_cp_size() * self.get_sp_size()
        return items * self.get_tp_size() * unsplit

    def _prepare_context_parallel_inputs(self, model: torch.nn.Module, inputs: Any) -> Any:
        if not model.training:  # metrics need the outputs of whole sequences
            return contextlib.nullcontext, inputs
        return super()._prepare_context_parallel_inputs(model, inputs)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if self.args.batch_eval_metrics:
            raise ConfigError("batch_eval_metrics needs a torch DataLoader; leave it off.")
        if self.compute_metrics is not None and not self.label_names:
            raise ConfigError(
                "compute_metrics needs labels. Name the batch's keys that hold them, as in "
                "TrainingArguments(label_names=['target'])."
            )
        original_args = self.args
        could_return_loss = self.can_return_loss
        # Each rank's loss is then its own batch's, and counts once for each of its samples.
        self.args = copy.copy(self.args)
        self.args.per_device_eval_batch_size = 1
        self.args.average_tokens_across_devices = False
        self.can_return_loss = True
        self.gather_function = functools.partial(self._gather_uneven, dataloader.loader.rank)
        try:
            return super().evaluation_loop(dataloader, *args, **kwargs)
        finally:
            self.args = original_args
            self.can_return_loss = could_return_loss

    def prediction_step(
        self, model: torch.nn.Module, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        loss, *outputs = super().prediction_step(model, inputs, *args, **kwargs)
        if loss is not None:
            loss = loss.repeat(inputs.samples)
        return loss, *(outputs if inputs.samples else _emptied(outputs))

    def _gather_uneven(self, share: int, outputs: Any) -> Any:
        """The tensors of each share of a batch, once and in order, though they differ in length."""

        def gather(tensor: torch.Tensor) -> torch.Tensor:
            tensor = torch.atleast_1d(tensor)
            ours = torch.tensor([[share, len(tensor)]], device=tensor.device)
            shares, lengths = self.accelerator.gather(ours).T.tolist()
            padded = tensor.new_zeros((max(lengths), *tensor.shape[1:]))
            padded[: len(tensor)] = tensor
            parts = self.accelerator.gather(padded).tensor_split(len(lengths))
            first_ranks = [shares.index(number) for number in sorted(set(shares))]
            return torch.cat([parts[rank][: lengths[rank]] for rank in first_ranks])

        return recursively_apply(gather, outputs)


def _emptied(value: Any) -> Any:
    return recursively_apply(lambda tensor: torch.atleast_1d(tensor)[:0], value)


class _Inputs(dict[str, Any]):
    """The model's arguments for one batch."""

    #: With none, the batch is a stand-in that must not count.
    samples: int
    #: This rank's samples, over those of the average rank.
    weight: float


@dataclasses.dataclass
class _Epoch:
    """What `Trainer` needs of a DataLoader. Each pass starts at `first_step` of `epoch`."""

    loader: Loader
    #: The keys that the model takes, or None for all.
    keys: list[str] | None
    device: torch.device
    epoch: int = 0
    first_step: int = 0

    def __len__(self) -> int:
        return len(self.loader)

    @property
    def dataset(self) -> range:
        """`Trainer` asks only for its length."""
        return range(self.loader.num_samples)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[_Inputs]:
        loader = self.loader
        loader.seek(self.epoch, self.first_step)
        for batch in loader:
            inputs = self._as_inputs(batch if loader.local_count else self._stand_in())
            inputs.samples = loader.local_count
            inputs.weight = loader.local_count * loader.world_size / max(loader.global_count, 1)
            yield inputs

    def _stand_in(self) -> Any:
        """For an empty batch, which few models take. A rank cannot sit out a step."""
        loader = self.loader
        assert loader.last_place is not None
        # First from the same step, whose bucket gives the shapes that the other ranks have.
        for place in (loader.last_place, Place(loader.epoch if loader.has_changed else 0, 0)):
            with copy.copy(loader) as spare:
                spare.rank = 0
                spare.world_size = loader.world_size
                spare.seek(*place)
                for batch in spare:
                    if spare.local_count:
                        return batch
        return None

    def _as_inputs(self, batch: Any) -> _Inputs:
        arguments = batch if isinstance(batch, Mapping) else {"batch": batch}
        taken = {key: arguments[key] for key in arguments if self.keys is None or key in self.keys}
        if not taken:
            raise ConfigError(
                f"The model's `forward` takes none of {', '.join(arguments)}. Name its arguments "
                "so, or rename the batch's keys with the loader's `collate_fn`."
            )
        return _Inputs(tensors.to_device(taken, self.device))


class _KeepLoaderState(transformers.TrainerCallback):
    """Puts the loader's state in each checkpoint, so that other data or batching is noticed.

    The `stateful_callbacks` of a `TrainerState` are declared as a list, and are a dict by now.
    """

    def on_step_end(
        self,
        args: transformers.TrainingArguments,
        state: Any,
        control: transformers.TrainerControl,
        **kwargs: Any,
    ) -> None:
        state.stateful_callbacks[_STATE_KEY] = kwargs["train_dataloader"].loader.state_dict()

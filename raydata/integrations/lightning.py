"""The callback that tells raydata's loaders what a Lightning `Trainer` has done with their batches.

Lightning adds it to every `Trainer`, through an entry point. A loader alone cannot know whether a
step finished, and gets no state if Lightning asked for it before it read the checkpoint.
"""

import importlib
import inspect
import math
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from raydata.core.errors import StateError
from raydata.core.loader.loader import Loader
from raydata.core.loader.ranks import Placement
from raydata.core.loader.state import HISTORY
from raydata.core.order.positions import Place

if TYPE_CHECKING:
    from lightning.pytorch import Callback, LightningModule, Trainer


def callback(package: str = "lightning.pytorch") -> "Callback":
    """Return the callback that lets a Lightning `Trainer` save and resume raydata's loaders.

    Lightning adds it by itself if raydata is installed. Pass it in `callbacks` if raydata is only
    on the import path.

    Args:
        package: The name under which you import Lightning, which may also be `pytorch_lightning`.
    """
    base = importlib.import_module(package).Callback
    return type("RaydataLoaders", (_Hooks, base), {})(package)


def standalone_callback() -> "Callback":
    return callback("pytorch_lightning")


class _Hooks:
    def __init__(self, package: str) -> None:
        self._package = package
        #: The checkpoint's states of all training loaders that have one, until they are loaded.
        self._saved: list[Any] = []
        #: The trainer's collection of training loaders, and raydata's among them.
        self._collection: Any = None
        self._loaders: list[Loader] = []
        #: How many steps had finished when the current one began, if there is one.
        self._steps_before: int | None = None
        #: Whether `training_step` takes its batches from an iterator, as many as it likes.
        self._step_fetches = False

    def __reduce__(self) -> tuple[Any, ...]:
        return callback, (self._package,)

    def setup(self, trainer: Any, module: "LightningModule", stage: str) -> None:
        self._saved = []
        # First, so that the loaders are right when another callback reads or saves them.
        trainer.callbacks = [self, *(other for other in trainer.callbacks if other is not self)]

    def on_load_checkpoint(
        self, trainer: "Trainer", module: "LightningModule", checkpoint: dict[str, Any]
    ) -> None:
        fit_loop = checkpoint.get("loops", {}).get("fit_loop", {})
        if trainer.state.fn == "fit":
            self._saved = fit_loop.get("state_dict", {}).get("combined_loader", [])

    def on_train_start(self, trainer: "Trainer", module: "LightningModule") -> None:
        loaders = self._join(trainer, trainer.train_dataloader)
        if not loaders:
            return
        self._step_fetches = "dataloader_iter" in inspect.signature(module.training_step).parameters
        _forget_unfinished_step(trainer)
        if self._reads_ahead(trainer):
            self._start_one_batch_ahead(trainer, loaders)
        else:
            self._load_states(trainer)
            self._follow(trainer)
            self._fit_lengths(trainer)
            self._leave_finished_epoch(trainer)

    def on_train_epoch_start(self, trainer: "Trainer", module: "LightningModule") -> None:
        self._follow(trainer)
        self._fit_lengths(trainer)

    def on_train_batch_start(self, trainer: "Trainer", *_: object) -> None:
        # After a checkpoint of an epoch's last batch, `on_train_epoch_start` is not called.
        self._follow(trainer, taken=int(not self._step_fetches))
        if not self._loaders:
            return
        _count_epoch_as_begun(trainer)
        self._steps_before = _progress(trainer).total.processed
        if not self._step_fetches:
            for loader in self._loaders:
                loader.trainer_epochs.held = loader.place

    def on_train_batch_end(self, trainer: "Trainer", *_: object) -> None:
        self._finish_step(trainer)

    def on_train_epoch_end(self, trainer: "Trainer", module: "LightningModule") -> None:
        self._finish_step(trainer)  # of a batch for which `on_train_batch_start` returned -1

    def on_exception(self, trainer: "Trainer", *_: object) -> None:
        self._finish_step(trainer)  # if the error came after it, as from a scheduler
        self._release()

    def on_train_end(self, trainer: "Trainer", module: "LightningModule") -> None:
        self._release()

    def on_fit_end(self, trainer: "Trainer", module: "LightningModule") -> None:
        self._load_states(trainer)  # if there was nothing left to train, for a later checkpoint

    def on_validation_start(self, trainer: "Trainer", module: "LightningModule") -> None:
        self._join(trainer, trainer.val_dataloaders)

    def on_test_start(self, trainer: "Trainer", module: "LightningModule") -> None:
        self._join(trainer, trainer.test_dataloaders)

    def on_predict_start(self, trainer: "Trainer", module: "LightningModule") -> None:
        self._join(trainer, trainer.predict_dataloaders)

    def _flattened(self, collection: Any) -> list[Any]:
        utilities = importlib.import_module(f"{self._package}.utilities")
        return list(utilities.CombinedLoader(collection).flattened)

    def _join(self, trainer: "Trainer", collection: Any) -> list[Loader]:
        """raydata's loaders in a collection, which now know the trainer's ranks."""
        loaders = [loader for loader in self._flattened(collection) if isinstance(loader, Loader)]
        if loaders and trainer.world_size > 1:
            os.environ.setdefault("LOCAL_WORLD_SIZE", str(trainer.num_devices))
            group = trainer.distributed_sampler_kwargs
            assert group is not None
            for loader in loaders:
                loader.ranks.data_parallel = Placement(group["rank"], group["num_replicas"])
        return loaders

    def _load_states(self, trainer: "Trainer") -> None:
        """Lightning does not, if `estimated_stepping_batches` made it set up its data early."""
        states = self._saved
        self._saved = []
        loaders = self._flattened(trainer.train_dataloader)
        ours = [loader for loader in loaders if isinstance(loader, Loader)]
        if not states or not ours:
            return
        # After a whole epoch any data will do, unless exclusions or statistics must be kept.
        has_history = any(isinstance(state, Mapping) and HISTORY in state for state in states)
        goes_on = any(loader.on_change == "continue" for loader in ours)
        if not (trainer.fit_loop.restarting or has_history or goes_on):
            return
        stateful = [loader for loader in loaders if hasattr(loader, "load_state_dict")]
        if len(stateful) != len(states):
            raise StateError(
                f"The checkpoint has the states of {len(states)} training loaders, and the trainer "
                f"has {len(stateful)} that take one. Resume with the same loaders."
            )
        for loader, state in zip(stateful, states, strict=True):
            if isinstance(loader, Loader):
                loader.load_state_dict(state)

    def _fit_lengths(self, trainer: Any) -> None:
        """Lightning asks for a loader's length once, and after a change its epochs differ."""
        if not any(loader.has_changed for loader in self._loaders) or self._reads_ahead(trainer):
            return
        connector = importlib.import_module(f"{self._package}.trainer.connectors.data_connector")
        combined = trainer.fit_loop._combined_loader
        for number, loader in enumerate(combined.flattened):
            if isinstance(loader, Loader):
                # In place, since an iterator that is under way has the same list.
                combined.limits[number] = connector._parse_num_batches(
                    trainer.state.stage, len(loader), trainer.limit_train_batches
                )
        _set_epoch_length(trainer, len(combined))

    def _leave_finished_epoch(self, trainer: Any) -> None:
        """Lightning tells that a checkpoint ended its epoch by a length that may have changed."""
        changed = [loader for loader in self._loaders if loader.has_changed]
        progress = _progress(trainer)
        is_at_start = all(loader.step == loader.trainer_epochs.laps == 0 for loader in changed)
        if not (changed and is_at_start and progress.current.ready):
            return
        loop = trainer.fit_loop
        was_cut_short = not progress.is_last_batch  # by a change that has left it no more steps
        if was_cut_short:
            loop.epoch_progress.increment_processed()
            loop.epoch_progress.increment_completed()
        if loop.epoch_loop.restarted_on_train_batch_end:
            progress.current.completed = loop.max_batches
        elif was_cut_short:
            progress.reset_on_run()
        elif loop.restarted_mid_epoch:  # its validation is still to be finished
            _set_epoch_length(trainer, progress.current.ready)

    def _reads_ahead(self, trainer: "Trainer") -> bool:
        """Beside a loader without a length, Lightning holds one batch more than it trains on."""
        return math.isinf(trainer.num_training_batches) and not self._step_fetches

    def _start_one_batch_ahead(self, trainer: "Trainer", loaders: list[Loader]) -> None:
        places = [loader.place for loader in loaders]
        for loader in loaders:
            loader.seek(*_previous(loader, loader.place))
        self._load_states(trainer)
        self._follow(trainer)
        for loader, place in zip(loaders, places, strict=True):
            if loader.place != _previous(loader, place):
                raise StateError(
                    "Lightning took a batch before it read the checkpoint, since another training "
                    "loader has no length. Set `limit_train_batches` to the steps of an epoch, or "
                    "do not read `trainer.estimated_stepping_batches`."
                )
            loader.trainer_epochs.held = place

    def _follow(self, trainer: "Trainer", taken: int = 0) -> None:
        """Take up the loaders, which are new after a reload and have given `taken` batches."""
        if trainer.train_dataloader is self._collection:
            return
        self._release()
        self._collection = trainer.train_dataloader
        self._loaders = self._join(trainer, self._collection)
        for loader in self._loaders:
            loader.trainer_epochs.trained = (
                _previous(loader, loader.place) if taken else loader.place
            )
            loader.trainer_epochs.held = None if self._step_fetches else loader.place

    def _finish_step(self, trainer: "Trainer") -> None:
        if self._steps_before in (None, _progress(trainer).total.processed):
            return
        self._steps_before = None
        for loader in self._loaders:
            place = loader.trainer_epochs.held or loader.place
            if self._reads_ahead(trainer):
                place = _previous(loader, place)
            loader.trainer_epochs.finish_step(place, ends_epoch=trainer.is_last_batch)

    def _release(self) -> None:
        for loader in self._loaders:
            loader.leave_trainer()
        self._collection = None
        self._loaders = []
        self._steps_before = None


def _progress(trainer: "Trainer") -> Any:
    return trainer.fit_loop.epoch_loop.batch_progress


def _set_epoch_length(trainer: Any, batches: int) -> None:
    trainer.fit_loop.max_batches = batches
    trainer.fit_loop._data_fetcher.length = batches
    if trainer.val_check_batch is not None and isinstance(trainer.val_check_interval, float):
        trainer.val_check_batch = max(1, int(batches * trainer.val_check_interval))


def _previous(loader: Loader, place: Place) -> Place:
    if place.step:
        return Place(place.epoch, place.step - 1)
    return Place(place.epoch - 1, loader.steps_in(max(place.epoch - 1, 0)) - 1)


def _count_epoch_as_begun(trainer: "Trainer") -> None:
    """Lightning does not, after a checkpoint of a last batch, and later ones then lose the step."""
    epochs: Any = trainer.fit_loop.epoch_progress
    if epochs.current.started == epochs.current.processed:
        epochs.increment_ready()
        epochs.increment_started()


def _forget_unfinished_step(trainer: "Trainer") -> None:
    """Lightning would go on counting a step that raised, and misread every later checkpoint."""
    total = _progress(trainer).total
    total.ready = total.processed
    total.started = total.processed

"""How a trainer's count of epochs maps to a loader's."""

from dataclasses import dataclass


@dataclass
class TrainerEpochs:
    """Where a loader goes when a trainer announces an epoch through `sampler.set_epoch`.

    Usually that is the epoch's first step, so that a pass which was cut short starts again. But a
    restored place is kept, and later epochs count on from it: Lightning counts an epoch that
    `max_steps` cut short as finished, and may announce one in which it then takes no batch.
    """

    #: The loader's epoch minus the trainer's.
    offset: int = 0
    #: How many batches the loader had handed out when its place was last restored.
    restored_at: int | None = None
    #: The latest epoch announced since then.
    announced: int | None = None

    def restore(self, batches: int) -> None:
        self.restored_at, self.announced = batches, None

    def begin(self, announced: int, epoch: int, step: int, batches: int) -> tuple[int, int]:
        """The new place of a loader that is at `epoch` and `step`, and has handed out `batches`."""
        if batches != self.restored_at:
            return max(announced + self.offset, 0), 0
        if step and self.announced not in (None, announced):  # the trainer wants no more of it
            epoch, step = epoch + 1, 0
        self.announced, self.offset = announced, epoch - announced
        return epoch, step

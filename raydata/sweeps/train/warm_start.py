"""Starting a trial from the weights of a registered version."""

from dataclasses import dataclass
from typing import Any

from raydata.core.errors import RunError
from raydata.core.io import storage
from raydata.records.value_checks import listed


@dataclass(frozen=True, repr=False)
class WarmStart:
    #: `NAME@VERSION`, since an alias may move.
    version: str
    #: The sweep's copy of its weights is in `file(out)`, as workers do not see the registry.
    checksum: str
    #: Whether the store kept its numbers, so that an embedding's old rows mean what they meant.
    ids_last: bool

    def __repr__(self) -> str:
        return self.version

    def file(self, out: str) -> str:
        return storage.join(out, "warm_starts", f"{self.checksum}.pt")

    def load_into(self, model: Any, out: str) -> list[str]:
        """Returns warnings about the weights that do not fit."""
        import torch

        from raydata.sweeps.train import checkpoints

        theirs = checkpoints.decode(self.version, storage.read_bytes(self.file(out)))["model"]
        ours = model.state_dict()
        fitting = {}
        grown = []
        for name in ours.keys() & theirs.keys():
            new = ours[name]
            old = theirs[name]
            if (
                not torch.is_tensor(new)
                or torch.nn.parameter.is_lazy(new)
                or new.shape == old.shape
            ):
                fitting[name] = old
            elif self.ids_last and new.shape[1:] == old.shape[1:] and new.shape > old.shape:
                fitting[name] = torch.cat([old.to(new), new[len(old) :]])
                grown.append(name)
        if not fitting:
            raise RunError(
                f"no weight of {self} has the name and the shape of one of this model's. Use its "
                "class and its sizes, or remove `warm_start`"
            )
        model.load_state_dict(fitting, strict=False)
        told = {
            "start fresh, as it has none of that name and shape": ours.keys() - fitting.keys(),
            "have new rows, which start fresh": grown,
            "are left out, as the model has none of that name": theirs.keys() - ours.keys(),
        }
        return [
            f"warm start from {self}: these weights {what}: {listed(sorted(names))}"
            for what, names in told.items()
            if names
        ]

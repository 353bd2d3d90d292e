"""Models whose weights record what they are trained on, and hand that on to a warm start.

Their metric `learned` is the share of the scored samples that they have on that record.
"""

import torch

from raydata.models import ClipClassifier, GraphSAGE, SASRec

USERS = 64
MOVIES = 1024


class Histories(SASRec):
    def __init__(self, data):
        super().__init__(data, dim=8, layers=1)
        self.movies = torch.tensor([int(movie or 0) for movie in [*data.id_map(), None]])
        self.register_buffer("record", torch.zeros(USERS, MOVIES, dtype=torch.bool))

    def _events(self, batch):
        inputs, targets = batch
        users = torch.as_tensor(inputs.user_id_list)[targets.label_location[self.field][:, 0]]
        return users, self.movies[targets.labels[self.field]]

    def loss(self, batch):
        self.record[self._events(batch)] = True
        return super().loss(batch)

    def metrics(self, batch):
        return {"learned": self.record[self._events(batch)].float()}


class Ratings(GraphSAGE):
    def __init__(self, data):
        super().__init__(data, hidden=8)
        self.ids = [torch.tensor(data.node_ids(name).to_pylist()) for name in ("user", "movie")]
        self.register_buffer("record", torch.zeros(USERS, MOVIES, dtype=torch.bool))

    def _edges(self, batch):
        """A node that the model lacks is the id 0, which nothing has."""
        seeds = batch["user", "rates", "movie"]
        ends = seeds.edge_label_index[:, : seeds.batch_size]
        numbers = [batch[name].n_id[end] for name, end in zip(("user", "movie"), ends, strict=True)]
        return tuple(ids[end] * (end >= 0) for ids, end in zip(self.ids, numbers, strict=True))

    def forward(self, batch):
        if self.training:
            self.record[self._edges(batch)] = True
        return super().forward(batch)

    def metrics(self, batch):
        return {"learned": self.record[self._edges(batch)].float()}


class Clips(ClipClassifier):
    """A video is known by a checksum of its pixels, as it has one frame and is not augmented."""

    def __init__(self, data):
        super().__init__(data, width=4)
        self.register_buffer("record", torch.zeros(1 << 18, dtype=torch.bool))

    def _videos(self, batch):
        pixels = batch["video"].flatten(1).long()
        return (pixels * torch.arange(pixels.shape[1])).sum(1) % len(self.record)

    def forward(self, batch):
        if self.training:
            self.record[self._videos(batch)] = True
        return super().forward(batch)

    def metrics(self, batch):
        return {"learned": self.record[self._videos(batch)].float()}

"""Models on graphs, for the labels of nodes or of edges, or for links."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from raydata.core.errors import ConfigError, InputError
from raydata.core.loader.tensors import to_torch
from raydata.core.order.hashing import mix
from raydata.core.store.shards import shards_in
from raydata.formats.columns import hash_ids
from raydata.kinds.graphs.predicting import GraphPredictor, id_columns, named_columns
from raydata.kinds.graphs.remapping import AsInTraining, node_types
from raydata.kinds.graphs.reseeding import (
    with_all_seeds,
    with_labelled_nodes,
    with_labelled_pairs,
    with_only,
)
from raydata.kinds.graphs.sample.subgraphs import fanouts_of
from raydata.kinds.graphs.store import GraphStore
from raydata.records.table import IdFiles
from raydata.records.vocabulary import Vocabulary
from raydata.tasks.base import Column, LearningTask
from raydata.tasks.classification import Classes
from raydata.tasks.jobs import Job, Plan, TrainedModel
from raydata.tasks.objective import (
    Evaluation,
    Incomparable,
    Renumbering,
    SampleKeys,
)
from raydata.tasks.ranking import (
    EMBEDDING,
    RankedLinks,
)
from raydata.tasks.supervised import Supervised

if TYPE_CHECKING:
    from torch import Tensor
    from torch_geometric.data import Data, HeteroData
    from torch_geometric.data.storage import BaseStorage

    Subgraph: TypeAlias = Data | HeteroData


class GraphObjective(Supervised):
    data: GraphStore
    needs_store = True
    takes_rows = True
    judged_by = ("num_negatives", "num_eval_negatives", "negative_sampling")

    @property
    def _of_links(self) -> bool:
        return bool(self.data.config.num_negatives)

    @property
    def classes(self) -> Classes:
        if self._of_links:
            return []
        seed_type = self.data.graph.seed_type
        if "y" not in seed_type or np.prod(seed_type["y"][0]["shape"][1:]) != 1:
            raise ConfigError(
                f"A sweep needs one label for each seed in {self.data.uri}. Set `label_column` or "
                "`labels`; to predict links, set `num_negatives`."
            )
        return self.data.classes or list(range(self.data.num_classes))

    @functools.cached_property
    def task(self) -> LearningTask:
        if self._of_links:
            return RankedLinks(self.wanted, negatives=self.data.config.negatives("val"))
        return super().task

    def _seeds(self, batch: "Subgraph") -> "BaseStorage":
        graph = self.data.graph
        stores = batch.edge_stores if graph.seeds_are_edges else batch.node_stores
        return stores[graph.seeds["type"]]

    @property
    def _label_key(self) -> str:
        return "edge_label" if self.data.graph.seeds_are_edges else "y"

    def targets(self, batch: "Subgraph") -> "Tensor":
        labels = self._seeds(batch)[self._label_key]
        if self._of_links:
            return labels
        labels = labels[: self.size(batch)].reshape(-1)
        return labels.long() if self.data.num_classes else labels.float()

    def size(self, batch: "Subgraph") -> int:
        return int(self._seeds(batch).batch_size)

    @property
    def for_evaluation(self) -> GraphStore:
        fanouts = fanouts_of(self.data.config, self.data.graph)
        is_drawn = any(fanout > 0 for hops in fanouts for fanout in hops)
        if not is_drawn:
            return self.data
        if self._of_links and all(len(set(hops)) == 1 for hops in fanouts):
            # A node then has the same neighbours wherever it is reached, so many negatives can
            # share a subgraph.
            return self.data.with_options(fixed_neighbors=True)
        return self.data.with_options(disjoint=True)

    def kept_shards(self) -> object:
        graph = self.data.graph
        # The labels of nodes say how many classes there are.
        labels = None if graph.seeds_are_edges else graph.seed_type["y"]
        return [labels, *(nodes["ids"] for nodes in graph.nodes)]

    def batches_for(self, trained: TrainedModel, split: str, job: Job) -> Iterator["Subgraph"]:
        theirs: GraphStore = trained.data
        as_in_training = AsInTraining(self.data, theirs)
        columns = to_torch(self.columns_in(GraphObjective(theirs).classes))
        for batch in map(as_in_training, super().batches_for(trained, split, job)):
            if self.classes:
                labelled = self._seeds(batch)
                labelled[self._label_key] = columns[labelled[self._label_key].long().clamp(min=-1)]
            yield batch

    def score(self, trained: TrainedModel, split: str, job: Job) -> Evaluation:
        """A rank among fewer negatives would only look better, so it is left out."""
        if job.only is not None:
            data = with_only(self.data, split, job.only)
            objective = GraphObjective(data, self.wanted, self.exclude_seen, self.decision)
            return objective.score(trained, split, replace(job, only=None))
        evaluation = super().score(trained, split, job)
        if self.data.config.negatives(split) == self.data.config.negatives("test"):
            return evaluation
        metrics = evaluation.metrics.items()
        unranked = {name: value for name, value in metrics if not RankedLinks.needs_ranks(name)}
        return replace(evaluation, metrics=unranked)

    def sample_keys(self, split: str, earlier: GraphStore, job: Job) -> SampleKeys:
        """A seed is known by the user's ids. Within one type, an edge is the same both ways."""
        graph = self.data.graph
        chosen = graph.split(split)
        if not graph.seeds_are_edges:
            return {"id": hash_ids(graph.ids_of(graph.nodes[graph.seeds["type"]]).take(chosen))}
        types = graph.ends_of(graph.seed_type)
        ends = graph.rows(graph.seed_type, "ends").read()[chosen].T
        ids = [graph.ids_of(graph.nodes[number]) for number in types]
        hashes = np.stack([hash_ids(ids[side].take(ends[side])) for side in (0, 1)])
        if types[0] == types[1]:
            hashes = np.sort(hashes, axis=0)
        return {"id": mix(*hashes)}

    def renumberings(self, earlier: GraphStore) -> list[Renumbering]:
        renumberings = [] if earlier.config.num_negatives else super().renumberings(earlier)
        for name in filter(node_types(earlier).__contains__, node_types(self.data)):
            known = earlier.node_ids(name)
            places = Vocabulary(known).numbers(self.data.node_ids(name)).astype(np.int64)
            renumbering = Renumbering(
                name=f"the {name} nodes", role="ids", places=places, earlier_count=len(known)
            )
            renumberings.append(renumbering)
        return renumberings

    def all_in_train(self) -> GraphStore:
        return with_all_seeds(self.data)

    def labelled(self, trained: TrainedModel, path: str, job: Job) -> GraphStore:
        """Rows of ids and labels, or of links, in the graph that the model would predict on."""
        predictor = self._predictor(trained, job)
        data = predictor.data
        graph = data.graph
        tables = data.config.edges if graph.seeds_are_edges else data.config.nodes
        label = {"label": named_columns([table.label_column for table in tables])}
        if graph.seeds_are_edges:
            files, types = predictor.edge_files(path, {} if self._of_links else label)
        else:
            types = {"id": graph.seed_type["name"]}
            files = IdFiles(
                path, {"id": id_columns(data.config, types["id"])} | label, job.ingestion()
            )
        columns = files.read(list(types) if self._of_links else [*types, "label"])
        numbers = predictor.numbers_of(files, columns, types)
        if graph.seeds_are_edges:
            return with_labelled_pairs(data, numbers, columns.get("label"), path)
        return with_labelled_nodes(data, numbers[0], columns["label"], path)

    def plan_predictions(self, trained: TrainedModel, path: str, job: Job) -> Plan:
        describe = self.task.describe if self._of_links else self.describer(job)
        predictor = self._predictor(trained, job)
        if self.data.graph.seeds_are_edges:
            return predictor.plan_edges(path, describe)
        return predictor.plan_nodes(path, describe)

    def plan_embeddings(self, trained: TrainedModel, path: str | None, job: Job) -> Plan:
        return self._predictor(trained, job).plan_embeddings(path)

    def _predictor(self, trained: TrainedModel, job: Job) -> GraphPredictor:
        """On the store that the user gave, unless the model has no weights for its new nodes."""
        other: GraphStore | None = trained.other_store
        if other is None:
            return GraphPredictor(self.for_evaluation, trained, job)
        options = {key: getattr(self.data.config, key) for key in self.data.batch_options}
        data = GraphObjective(other.with_options(**options)).for_evaluation
        title = f"version {other.version} of {other.uri}"
        try:
            as_in_training = AsInTraining(data, self.data)
        except Incomparable as error:
            raise InputError(f"The model cannot read {title}: {error}. Sweep on it.") from error
        predictor = GraphPredictor(data, trained, job, as_in_training, title)
        numbered = predictor.numbered_types()
        if not numbered:
            return predictor
        cause = f"has an embedding for each {numbered[0]}, and none for the new ones in {title}"
        if not shards_in(self.data.content).keys() <= self.data.shards.sizes().keys():
            raise InputError(f"The model {cause}. Sweep on that store, with a `warm_start`.")
        job.findings.warn(f"the model {cause}, so it reads the version that it was trained on")
        return GraphPredictor(
            self.for_evaluation, trained, job, title=f"the model {cause}, so its graph"
        )

    def request_columns(self, job: Job) -> list[Column]:
        """Those by which an input's ids are found."""
        config = self.data.config
        names = ["id"]
        if self.data.graph.seeds_are_edges:
            names += ["source", "target"]
            for edges in config.edges:
                names += named_columns([edges.source_column, edges.target_column])
        for node_type in node_types(self.data):
            names += id_columns(config, node_type)
        return list(map(Column, dict.fromkeys(names)))

    def answer_columns(self) -> list[Column]:
        columns = self.task.answer_columns()
        if self._of_links:
            return columns
        return [*(column._replace(required=False) for column in columns), EMBEDDING]

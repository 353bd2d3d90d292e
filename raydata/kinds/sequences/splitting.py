"""Splits that are given by names, or drawn by a hash of the id."""

from collections.abc import Iterable

import pyarrow as pa

from raydata.core.errors import ConfigError, InputError
from raydata.core.io.storage import File
from raydata.core.order.hashing import mix
from raydata.core.order.positions import SPLITS
from raydata.core.store.ingestion import Ingestion
from raydata.formats.columns import hash_values
from raydata.kinds.sequences.config import FieldsConfig, SequencesConfig
from raydata.records.listing import SplitNaming, list_data
from raydata.records.splits import split_by_hash


def files_by_split(config: FieldsConfig, run: Ingestion) -> dict[str, list[File]]:
    made_by = {split: f"{split}_ratio" for split in _splits_by_ratio(config)}
    cuts_histories = isinstance(config, SequencesConfig) and config.split is not None
    if cuts_histories:
        made_by = dict.fromkeys(SPLITS, "split")
    naming = SplitNaming(by_name=config.split_by_name, made_by=made_by)
    files = list_data(config.data_folder, run, config.file_format, config.limit_files, naming)
    if cuts_histories and len(files) > 1:
        raise ConfigError(
            f"{config.data_folder} has split folders or files, so `split` cannot be set. "
            "Remove it, or set `split_by_name: false`."
        )
    return files


def _splits_by_ratio(config: FieldsConfig) -> list[str]:
    ratios = {"val": config.val_ratio, "test": config.test_ratio}
    return [split for split, ratio in ratios.items() if ratio]


def split_rows(
    table: pa.Table, ids: pa.Array, group: str, config: FieldsConfig
) -> dict[str, pa.Table]:
    """Move some of the training rows to `val` and `test`, by their ids."""
    if group != "train" or not (config.val_ratio or config.test_ratio):
        return {group: table}
    hashes = mix(config.split_seed, hash_values(ids))
    chosen = split_by_hash(hashes, config.val_ratio, config.test_ratio)
    return {split: table.filter(chosen == number) for number, split in enumerate(SPLITS)}


def require_splits(config: FieldsConfig, splits: Iterable[str], also: Iterable[str] = ()) -> None:
    asked = {*also, *_splits_by_ratio(config)}
    if asked and (empty := {"train", *asked} - set(splits)):
        raise InputError(
            f"No row of {config.data_folder} falls into {min(empty, key=SPLITS.index)}. Change the "
            "split's ratio or start, or add data."
        )

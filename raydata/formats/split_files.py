"""Splits that are given by the names of files and folders."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from raydata.core.io import storage
from raydata.core.io.storage import File
from raydata.core.order.positions import SPLIT_NAMES, SPLITS

_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])")
_SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(SPLIT_NAMES)})(?:set|data)?(?![a-z])")
_SPLIT_FOLDER = re.compile(rf"(?:split[-=])?({'|'.join(SPLIT_NAMES)})/")
_CHECKSUM = re.compile(r"[0-9a-f]{8,}")
_FILLER_WORDS = {"of", "part", "shard", "chunk", "split", "set", "subset", "data", "dataset"}


@dataclass(frozen=True, kw_only=True)
class SplitNaming:
    """How far a kind and its config let names decide."""

    #: True takes every name with a split's word in it, and leaves the other files in `train`.
    #: False takes none. None takes the names that leave no doubt, and warns of the others.
    by_name: bool | None = None
    #: Whether files' names count, or only folders'.
    file_names: bool = True
    #: For each split that the config makes in another way, the option that makes it.
    made_by: Mapping[str, str] = field(default_factory=dict)
    #: The end of each warning: how this kind's config settles the matter.
    remedy: str = "set `split_by_name` to true or false"


class _Mention(NamedTuple):
    """A split's word in one part of a path."""

    word: str
    depth: int
    #: What else that part says, less numbers and suffixes: "sales" in `sales_test_2.csv`.
    rest: str

    @property
    def split(self) -> str:
        return SPLIT_NAMES[self.word]


def split_files(
    files: Sequence[File], root: str, warn: Callable[[str], None], naming: SplitNaming
) -> dict[str, list[File]]:
    """The files of each split, in their order. If names give no split, all are `train`.

    A folder directly in `root` that bears a split's name is that split. Other names are splits if
    they differ in little but that word, as `data_train.csv` and `data_val.csv` do.
    """
    if naming.by_name is False:
        return {"train": list(files)}
    paths = {file: storage.relative(file.uri, root) for file in files}
    mentions = {file: _mentions(path, naming.file_names) for file, path in paths.items()}
    if naming.by_name:
        chosen = _matching(mentions)
        words = {file: found[0].word if found else "train" for file, found in mentions.items()}
        return _grouped(files, words | chosen, warn, naming)
    folders = {file: _SPLIT_FOLDER.match(path.lower()) for file, path in paths.items()}
    if words := {file: match[1] for file, match in folders.items() if match}:
        return _grouped(files, words, warn, naming)
    words = _matching(mentions)
    named = {SPLIT_NAMES[word] for word in words.values()}
    if options := [option for split, option in naming.made_by.items() if split in named]:
        warn(
            f"the names in {root} give splits, but `{options[0]}` is set, so all files were read "
            f"as one; remove it, or {naming.remedy}"
        )
    elif words:
        return _grouped(files, words, warn, naming)
    else:
        _warn_of_doubts(mentions, warn, naming)
    return {"train": list(files)}


def other_folders(path: str, split: str) -> list[str]:
    """The folders of a relative path, without the one that most plainly names `split`."""
    folders = path.split("/")[:-1]
    if own := [mention for mention in _mentions(path, False) if mention.split == split]:
        del folders[min(own, key=lambda mention: bool(mention.rest)).depth]
    return folders


def _mentions(path: str, file_names: bool) -> list[_Mention]:
    parts = _HUMP.sub("_", path).lower().split("/")
    mentions = []
    for depth, part in enumerate(parts if file_names else parts[:-1]):
        matches = list(_SPLIT_WORD.finditer(part))
        if len(matches) != 1:
            continue
        before = part[: matches[0].start()]
        after = part[matches[0].end() :]
        others = re.findall("[a-z]+", _CHECKSUM.sub(" ", f"{before} {after.partition('.')[0]}"))
        rest = " ".join(word for word in others if word not in _FILLER_WORDS)
        mentions.append(_Mention(matches[0][1], depth, rest))
    return mentions


def _matching(mentions: Mapping[File, list[_Mention]]) -> dict[File, str]:
    """The split's word of each file whose name has a counterpart for another split."""
    splits = defaultdict[tuple[int, str], set[str]](set)
    for found in mentions.values():
        for mention in found:
            splits[mention.depth, mention.rest].add(mention.split)
    patterns = {(depth, rest) for (depth, rest), own in splits.items() if len(own) > 1}
    # Beside `train.txt` and `test.txt`, `train_labels.txt` and `test_labels.txt` are other data.
    bare = {pattern for pattern in patterns if not pattern[1]}
    # Without a `train`, `env=dev` and `env=test` are hardly splits.
    patterns = bare or {pattern for pattern in patterns if "train" in splits[pattern]}
    words: dict[File, str] = {}
    for file, found in mentions.items():
        for mention in found:
            if (mention.depth, mention.rest) in patterns:
                words.setdefault(file, mention.word)
    return words


def _grouped(
    files: Sequence[File],
    words: Mapping[File, str],
    warn: Callable[[str], None],
    naming: SplitNaming,
) -> dict[str, list[File]]:
    if outside := [file.uri for file in files if file not in words]:
        warn(
            f"{len(outside):,} files lie outside the named splits and were left out, such as "
            f"{outside[0]}; move them, or {naming.remedy}"
        )
    for split in SPLITS[1:]:
        spellings = sorted({word for word in words.values() if SPLIT_NAMES[word] == split})
        if len(spellings) > 1 and not naming.by_name:
            warn(
                f"the names {' and '.join(spellings)} were all read as {split}; "
                f"rename one, or {naming.remedy}"
            )
    splits = defaultdict[str, list[File]](list)
    for file in files:
        if file in words:
            splits[SPLIT_NAMES[words[file]]].append(file)
    return dict(splits)


def _warn_of_doubts(
    mentions: Mapping[File, list[_Mention]], warn: Callable[[str], None], naming: SplitNaming
) -> None:
    """A word that every path has, as in `blood_test_1.csv` and `blood_test_2.csv`, is no split."""
    splits = {file: {mention.split for mention in found} for file, found in mentions.items()}
    usual = set(SPLITS).intersection(*splits.values()) | {"train"}
    if doubtful := [file.uri for file, own in splits.items() if own - usual]:
        warn(
            f"{len(doubtful):,} files were read as training data though their names may mean "
            f"another split, such as {doubtful[0]}; {naming.remedy}"
        )

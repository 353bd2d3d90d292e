"""The data files that a path means: their splits, and the columns that their folders hold."""

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import unquote

import pyarrow as pa

from raydata.core.errors import ConfigError, InputError
from raydata.core.findings import Findings
from raydata.core.io import storage
from raydata.core.io.inputs import expand, glob_to_regex
from raydata.core.io.storage import File
from raydata.core.order.positions import SPLIT_NAMES, SPLITS
from raydata.formats.dialect import has_even_rows
from raydata.formats.options import TextOptions
from raydata.formats.streams import read_blocks
from raydata.formats.table_folders import PARTITION, PartitionedFile, current_files
from raydata.formats.values import convert

_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])")
_SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(SPLIT_NAMES)})(?:set|data)?(?![a-z])")
_SPLIT_FOLDER = re.compile(rf"(?:split[-=])?({'|'.join(SPLIT_NAMES)})/")
#: Such a file may be for `val` or for `test`.
_HOLDOUT = re.compile(r"(?<![a-z])h[eo]ld[-_ ]?out(?:set|data)?(?![a-z])")
_CHECKSUM = re.compile(r"[0-9a-f]{8,}")
_FILLER_WORDS = {"of", "part", "shard", "chunk", "split", "set", "subset", "data", "dataset"}
# UCI's and MovieLens' suffixes for the counterpart of `.test`.
_TRAINING_SUFFIX = re.compile(r"\.(?:data|base)(?=(\.\w+)?$)")
_NOT_DATA = re.compile(r"(?i)\.(md|rst|pdf|html|names|crc|py|ipynb|ya?ml)$")
_NOTICE = re.compile(r"(?i)(^|[/.])(readme|licen[cs]e|copying|notice)([-_][^/.]*)?(\.txt)?$")


@dataclass(frozen=True, kw_only=True)
class SplitNaming:
    """How far a kind and its config let names decide."""

    #: True takes every name with a split's word in it, and leaves the other files in `train`.
    #: False takes none. None takes the names that leave no doubt, and refuses the others.
    by_name: bool | None = None
    #: Whether files' names count, or only folders'.
    file_names: bool = True
    #: For each split that the config makes in another way, the option that makes it.
    made_by: Mapping[str, str] = field(default_factory=dict)


class _Mention(NamedTuple):
    """A split's word in one part of a path."""

    word: str
    depth: int
    #: What else that part says, less numbers and suffixes: "sales" in `sales_test_2.csv`.
    rest: str

    @property
    def split(self) -> str:
        return SPLIT_NAMES[self.word]


class UnplacedFiles(InputError):
    """Files lie beside named splits, and their own names give none."""

    #: A path that names only the files of the splits.
    pattern: str


def named_splits(files: Sequence[File], root: str, naming: SplitNaming) -> dict[File, str]:
    """The split of each file whose name gives one."""
    words = _split_words(files, root, naming)
    return {file: SPLIT_NAMES[word] for file, word in words.items()}


def split_files(files: Sequence[File], root: str, naming: SplitNaming) -> dict[str, list[File]]:
    """The files of each split, in their order. If names give no split, all are `train`.

    A folder directly in `root` that bears a split's name is that split. Other names are splits if
    they differ in little but that word, as `data_train.csv` and `data_val.csv` do. Names that
    leave a doubt are refused.
    """
    words = _split_words(files, root, naming)
    if not words:
        if naming.by_name is None:
            _refuse_doubtful_names(files, root, naming)
        return {"train": list(files)}
    _refuse_unplaced(files, words, root)
    if naming.by_name is None:
        _refuse_two_spellings(words, root)
    splits: dict[str, list[File]] = {}
    for file in files:
        splits.setdefault(SPLIT_NAMES[words[file]], []).append(file)
    for split in SPLITS[1:]:
        if split in splits and split in naming.made_by:
            raise ConfigError(
                f"{root} has a {split} split already: {splits[split][0].uri}. Remove "
                f"`{naming.made_by[split]}`, or set `split_by_name: false` to read all files as "
                "one."
            )
    require_apart(splits)
    return splits


def require_apart(splits: Mapping[str, Sequence[File]]) -> None:
    """Refuse a file that is in two splits, by its path or a link, and a split that is a copy."""
    for first, second in itertools.permutations(splits, 2):
        twins = _shared_file(splits[first], splits[second])
        twins = twins or _copied_split(splits[first], splits[second])
        if twins:
            alias = "" if twins[0].uri == twins[1].uri else f" (as {twins[1].uri})"
            raise InputError(
                f"{twins[0].uri} is in {first} and also in {second}{alias}, so scores would come "
                "from rows that the model has seen. Give each split its own files."
            )


def _shared_file(files: Sequence[File], others: Sequence[File]) -> tuple[File, File] | None:
    def identity(file: File) -> str:
        return os.path.realpath(file.uri) if storage.is_local(file.uri) else file.uri

    # A link has the size and the time of its target, so few paths need to be resolved.
    stamps = {file[1:] for file in files} & {file[1:] for file in others}
    by_identity = {identity(file): file for file in others if file[1:] in stamps}
    for file in files:
        if file[1:] in stamps and identity(file) in by_identity:
            return file, by_identity[identity(file)]
    return None


def _copied_split(files: Sequence[File], others: Sequence[File]) -> tuple[File, File] | None:
    """A file and its twin, if all `files` have one. Some may be equal by chance, as empty parts."""
    by_size = defaultdict[int, list[File]](list)
    for file in others:
        by_size[file.size].append(file)
    if not all(file.size and file.size in by_size for file in files):
        return None
    twins = None
    for file in files:
        equal = (other for other in by_size[file.size] if _same_bytes(file, other))
        twin = next(equal, None)
        if twin is None:
            return None
        twins = twins or (file, twin)
    return twins


def _same_bytes(file: File, other: File) -> bool:
    if getattr(file, "partitions", None) != getattr(other, "partitions", None):
        return False
    blocks = (read_blocks(uri, None, block_bytes=1 << 18) for uri in (file.uri, other.uri))
    return all(left == right for left, right in zip(*blocks, strict=False))


def _split_words(files: Sequence[File], root: str, naming: SplitNaming) -> dict[File, str]:
    """The word that names each file's split, for the files that have one."""
    if naming.by_name is False:
        return {}
    paths = {file: storage.relative(file.uri, root) for file in files}
    folders = {file: _SPLIT_FOLDER.match(path.lower()) for file, path in paths.items()}
    words = {file: match[1] for file, match in folders.items() if match}
    if words and not naming.by_name:
        return words
    mentions = {file: _mentions(path, naming.file_names) for file, path in paths.items()}
    if naming.file_names:
        for file in _unmarked_training_files(paths):
            name = _TRAINING_SUFFIX.sub(".train", paths[file])
            mentions[file] = _mentions(name, file_names=True)
    if not naming.by_name:
        return _matching(mentions)
    first = {file: in_path[0].word if in_path else "train" for file, in_path in mentions.items()}
    return first | _matching(mentions) | words


def _unmarked_training_files(paths: Mapping[File, str]) -> list[File]:
    """`adult.data` is the training set if there is an `adult.test`, and no `adult.train`."""
    names = set(paths.values())

    def has_sibling(path: str, word: str) -> bool:
        return _TRAINING_SUFFIX.sub(f".{word}", path) in names

    return [
        file
        for file, path in paths.items()
        if _TRAINING_SUFFIX.search(path)
        and has_sibling(path, "test")
        and not has_sibling(path, "train")
    ]


def other_folders(path: str, split: str) -> list[str]:
    """The folders of a relative path, without the one that most plainly names `split`."""
    folders = path.split("/")[:-1]
    if naming_it := [mention for mention in _mentions(path, False) if mention.split == split]:
        del folders[min(naming_it, key=lambda mention: bool(mention.rest)).depth]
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
    for in_path in mentions.values():
        for mention in in_path:
            splits[mention.depth, mention.rest].add(mention.split)
    patterns = {(depth, rest) for (depth, rest), named in splits.items() if len(named) > 1}
    # Beside `train.txt` and `test.txt`, `train_labels.txt` and `test_labels.txt` are other data.
    bare = {pattern for pattern in patterns if not pattern[1]}
    # Without a `train`, `env=dev` and `env=test` are hardly splits.
    patterns = bare or {pattern for pattern in patterns if "train" in splits[pattern]}
    words: dict[File, str] = {}
    for file, in_path in mentions.items():
        for mention in in_path:
            if (mention.depth, mention.rest) in patterns:
                words.setdefault(file, mention.word)
    return words


def _refuse_unplaced(files: Sequence[File], words: Mapping[File, str], root: str) -> None:
    unplaced = [file for file in files if file not in words]
    if not unplaced:
        return
    pattern = _pattern_for(list(words), unplaced, root)
    more = f" and {len(unplaced) - 1:,} more" if len(unplaced) > 1 else ""
    error = UnplacedFiles(
        f"{unplaced[0].uri}{more}: the name gives no split, unlike that of "
        f'{next(iter(words)).uri}. To leave such files out, give the path "{pattern}". To train '
        "on them, set `split_by_name: true`."
    )
    error.pattern = pattern
    raise error


def _pattern_for(files: Sequence[File], others: Sequence[File], root: str) -> str:
    """A short path that names `files` and none of the `others`."""
    paths = [storage.relative(file.uri, root) for file in files]
    unwanted = [storage.relative(file.uri, root) for file in others]
    by_folder = [re.sub("/.*", "/**", path) for path in paths]
    by_stem = [re.sub(r"\d[^/]*", "*", path) for path in paths]
    globs = sorted(paths)
    for candidates in (sorted(set(by_folder)), sorted(set(by_stem))):
        matchers = map(glob_to_regex, candidates)
        if not any(matcher.fullmatch(path) for matcher in matchers for path in unwanted):
            globs = min(globs, candidates, key=len)
    return storage.join(root, f"{{{','.join(globs)}}}" if len(globs) > 1 else globs[0])


def _refuse_two_spellings(words: Mapping[File, str], root: str) -> None:
    """Beside `dev`, `eval` is often the test set."""
    spellings = sorted({word for word in words.values() if SPLIT_NAMES[word] == "val"})
    if len({word[:3] for word in spellings}) > 1:
        raise InputError(
            f"{root} has both {' and '.join(spellings)}, which all mean val. Rename the one that "
            "is the test set to `test`, or set `split_by_name: true` to join them."
        )


def _refuse_doubtful_names(files: Sequence[File], root: str, naming: SplitNaming) -> None:
    """A word that every path has, as in `blood_test_1.csv` and `blood_test_2.csv`, is no split."""
    _refuse_holdout(files, root, naming)
    splits = {}
    for file in files:
        mentions = _mentions(storage.relative(file.uri, root), naming.file_names)
        splits[file] = {mention.split for mention in mentions}
    usual = set(SPLITS).intersection(*splits.values()) | {"train"}
    for file, named in splits.items():
        if named - usual:
            raise InputError(
                f"{file.uri} may be held-out data, by its name. Set `split_by_name: true` to read "
                f"it as {min(named - usual)}, or `split_by_name: false` to train on it."
            )


def _refuse_holdout(files: Sequence[File], root: str, naming: SplitNaming) -> None:
    def is_holdout(file: File) -> bool:
        path = _HUMP.sub("_", storage.relative(file.uri, root)).lower()
        return bool(_HOLDOUT.search(path if naming.file_names else path.rpartition("/")[0]))

    held_out = list(filter(is_holdout, files))
    if 0 < len(held_out) < len(files):
        raise InputError(
            f"{held_out[0].uri} may be held-out data, by its name. Name it for `val` or `test` and "
            "the others for `train`, or set `split_by_name: false` to train on it."
        )


def list_data(
    pattern: str,
    findings: Findings,
    file_format: str | None = None,
    limit: int | None = None,
    naming: SplitNaming | None = None,
) -> dict[str, list[File]]:
    """The files of each split. If no names give splits, all are `train`."""
    root, files = expand(pattern)
    if [file.uri for file in files] != [pattern]:
        files = current_files(root, files, findings)
    kept = []
    for file in files:
        path = storage.relative(file.uri, root)
        if file_format and not _has_format(path, file_format):
            continue
        if not file_format and len(files) > 1 and _is_documentation(file, path):
            findings.show_guess(f"{file.uri}: not data, and passed over")
        elif file.size == 0:
            findings.reject(file.uri, "empty: it has 0 bytes")
        else:
            kept.append(file)
    if not files:
        raise InputError(f"{pattern} names no file that holds current rows. Check the path.")
    if not kept:
        cause = f"no file that matches {file_format=}" if file_format else "only empty files"
        raise InputError(f"{pattern} has {cause}. Check the path.")
    splits = split_files(kept, root, naming or SplitNaming())
    splits = _with_partitions(splits, root)
    return {split: files[:limit] for split, files in splits.items()}


def files_of(pattern: str, findings: Findings) -> list[File]:
    """The files of one table, whatever splits their names suggest."""
    return list_data(pattern, findings, naming=SplitNaming(by_name=False))["train"]


def _is_documentation(file: File, path: str) -> bool:
    """`license.csv` is data, and so is a `license.txt` that has rows."""
    if _NOT_DATA.search(path):
        return True
    return bool(_NOTICE.search(path)) and not has_even_rows(file.uri)


def _has_format(path: str, file_format: str) -> bool:
    # "tfrecord.gz" is a suffix, and "*/*tfrecord.gz" a glob, which may start in a split's folder.
    glob = glob_to_regex(file_format if "*" in file_format else f"**/*{file_format}")
    folder, _, below = path.partition("/")
    in_split = re.sub("^split[-=]", "", folder.lower()) in SPLIT_NAMES
    return bool(glob.fullmatch(path) or (in_split and glob.fullmatch(below)))


def _with_partitions(splits: dict[str, list[File]], root: str) -> dict[str, list[File]]:
    """A `key=value` folder is a column, unless it names the split. A table's own values hold."""
    texts: dict[File, dict[str, str]] = {}
    stated: dict[File, dict[str, object]] = {}
    for split, files in splits.items():
        for file in files:
            path = storage.relative(file.uri, root)
            all_keys = _partition_texts(path.split("/")[:-1])
            texts[file] = (
                _partition_texts(other_folders(path, split)) if len(splits) > 1 else all_keys
            )
            split_keys = all_keys.keys() - texts[file].keys()
            of_table = getattr(file, "partitions", {})
            stated[file] = {key: of_table[key] for key in of_table if key not in split_keys}
    keys = dict.fromkeys(key for folders_of_file in texts.values() for key in folders_of_file)
    values = {
        key: _folder_values({folders_of_file.get(key, "") for folders_of_file in texts.values()})
        for key in keys
    }

    def partitioned(file: File) -> File:
        if not keys and not isinstance(file, PartitionedFile):
            return file
        of_folders = {key: values[key][texts[file].get(key, "")] for key in keys}
        return PartitionedFile.of(file, of_folders | stated[file])

    return {split: [partitioned(file) for file in files] for split, files in splits.items()}


def _partition_texts(folders: Sequence[str]) -> dict[str, str]:
    matches = filter(None, map(PARTITION.fullmatch, folders))
    return {unquote(match[1]): unquote(match[2]) for match in matches}


def _folder_values(texts: set[str]) -> dict[str, object]:
    """What each folder's text stands for: numbers if all of them are, and else text."""
    missing = dict.fromkeys(["", "__HIVE_DEFAULT_PARTITION__"])
    present = sorted(texts - missing.keys())
    for reading in ("integer", "decimal point"):
        numbers = convert(pa.array(present, pa.string()), reading, TextOptions())
        if not numbers.null_count:
            return missing | dict(zip(present, numbers.to_pylist(), strict=True))
    return missing | {text: text for text in present}

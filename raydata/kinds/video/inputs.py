"""From index files, folders, tars and globs to a list of videos with labels and splits."""

import os
import posixpath
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from raydata.core.errors import ConfigError, InputError
from raydata.core.io import storage
from raydata.core.io.inputs import expand
from raydata.core.io.storage import File
from raydata.core.order.positions import SPLIT_NAMES, SPLITS
from raydata.core.store.folder import is_saved_frame
from raydata.core.store.ingestion import Ingestion, Scan
from raydata.kinds.video.captions import CAPTION, add_captions, caption_files
from raydata.kinds.video.config import TIME_OPTIONS, VideoConfig
from raydata.kinds.video.embedded import BytesColumn, copy_videos
from raydata.kinds.video.entries import Entry, IndexEntries, conditions_for_samples, entries_of
from raydata.kinds.video.index_files import read_index
from raydata.kinds.video.index_table import SET_IMAGES, VideoQuestion, is_video, is_video_or_still
from raydata.kinds.video.splitting import naming_of, split_by_ratio, splits_by_path
from raydata.kinds.video.tars import TarSurvey, count_lost, survey_tars, tar_entries
from raydata.media.recordings import Member, is_image, is_tar, split_member
from raydata.media.stills import has_still_suffix
from raydata.records.listing import other_folders, split_files
from raydata.records.value_checks import listed, warn_of_idle_options

_INDEX_OPTIONS = ("video_root", "path_template", "records_key")
_COLUMN_OPTIONS = ("path_column", "label_column", "drop_columns", *TIME_OPTIONS)


class _EmbeddedIndex(NamedTuple):
    column: BytesColumn
    entries: list[Entry]
    #: For each row the name that its video had as a file, if the index says.
    names: list[str] | None


@dataclass
class VideoInputs:
    entries: list[Entry] = field(default_factory=list)
    index_files: list[File] = field(default_factory=list)
    caption_files: list[File] = field(default_factory=list)
    #: For each index file, what was detected about its form.
    detected: dict[str, dict[str, object]] = field(default_factory=dict)
    surveys: dict[File, TarSurvey] = field(default_factory=dict)
    embedded: list[_EmbeddedIndex] = field(default_factory=list)
    filtered_out: int = 0
    #: The conditions of `filter` that are to be tested on the samples.
    conditions_left: list[str] = field(default_factory=list)
    #: For each split, about how many samples lay in the parts of tars that cannot be read.
    lost_samples: Counter[str] = field(default_factory=Counter)

    def add(self, index: IndexEntries) -> None:
        self.entries += index.entries
        self.filtered_out += index.filtered_out
        self.conditions_left = list(dict.fromkeys([*self.conditions_left, *index.conditions_left]))

    @property
    def faults(self) -> dict[str, str]:
        """What is wrong with each tar that cannot be read to its end."""
        return {tar.uri: survey["fault"] for tar, survey in self.surveys.items() if survey["fault"]}


def gather(config: VideoConfig, run: Scan | None = None) -> VideoInputs:
    """Without a `run`, nobody hears of the guesses and the warnings."""
    run = run or Scan()
    inputs = VideoInputs()
    lists = (config.index_paths, config.val_index_paths, config.test_index_paths)
    for split, patterns in zip(SPLITS, lists, strict=True):
        for pattern in patterns:
            _add(inputs, pattern, split, config, run)
    if not inputs.entries:
        raise _no_videos(inputs, ", ".join(sum(lists, ())))
    if not inputs.index_files:
        _check_options_without_index(inputs, config, run)
    _label_by_folder(inputs.entries, config, run)
    if inputs.embedded and isinstance(run, Ingestion):
        _copy_embedded(inputs.embedded, config, run)
    split_by_ratio(inputs.entries, config)
    return inputs


def given_splits(config: VideoConfig) -> set[str]:
    unsplit = config.model_copy(update={"val_ratio": 0, "test_ratio": 0})
    return {entry.split for entry in gather(unsplit).entries}


def _no_videos(inputs: VideoInputs, paths: str) -> InputError:
    if inputs.filtered_out:
        return InputError(
            f"{paths}: none of the {inputs.filtered_out:,} rows passes `filter`. Loosen it."
        )
    fault = next((f" {uri} is {fault}." for uri, fault in inputs.faults.items()), "")
    return InputError(f"{paths}: no video is listed.{fault} Check `index_paths`.")


def _add(inputs: VideoInputs, pattern: str, split: str, config: VideoConfig, run: Scan) -> None:
    """A folder or a glob means its videos and stills, or its tars, or else its frames."""
    root, files = expand(pattern)
    is_sample = is_video_or_still if config.images else is_video
    if samples := [file for file in files if is_sample(file.uri)]:
        _refuse_tars_among_videos(root, files, samples, split)
        captions = caption_files(samples, files, config)
        entries = _from_folders(root, samples, split, config, run)
        add_captions(entries, captions, config, run)
        left = conditions_for_samples(config, also=[CAPTION] if captions else [])
        inputs.add(IndexEntries(entries, conditions_left=left))
        inputs.caption_files += dict.fromkeys(captions.values())
        used = {*samples, *captions.values()}
        others = [file for file in files if file not in used]
        _only(is_sample, "video or image" if config.images else "video", others, run)
    elif any(is_tar(file.uri) for file in files):
        _add_tars(inputs, root, _only(is_tar, "tar", files, run), split, config, run)
    elif any(is_image(file.uri) for file in files):
        folders = defaultdict(list)
        for image in _only(is_image, "image", files, run):
            folders[storage.parent(image.uri)].append(image)
        start = storage.parent(root) if root in folders and len(folders) == 1 else root
        entries = _from_folders(start, [File(uri, 0, 0) for uri in folders], split, config, run)
        for entry in entries:
            entry.file = None
            entry.images = folders[entry.uri]
        inputs.add(IndexEntries(entries, conditions_left=conditions_for_samples(config)))
        if not config.source_fps:
            run.show_guess(
                f"the images in {entries[0].uri} are the frames of one video; or {SET_IMAGES}"
            )
    elif still := next((file.uri for file in files if has_still_suffix(file.uri)), None):
        raise VideoQuestion(f"{still} is an image; {SET_IMAGES}.", {"images": True})
    elif storage.is_folder(pattern):
        _only(is_video, "video", files, run)
    else:
        _add_indexes(inputs, root, files, split, config, run)


def _only(is_wanted: Callable[[str], bool], what: str, files: list[File], run: Scan) -> list[File]:
    if others := [file.uri for file in files if not is_wanted(file.uri)]:
        warning = f"{len(others):,} files have no {what} suffix and were left out, such as "
        if stills := list(filter(has_still_suffix, others)):
            run.warn(f"{warning}{stills[0]}; {len(stills):,} of them are images: {SET_IMAGES}")
        else:
            run.warn(f"{warning}{others[0]}")
    return [file for file in files if is_wanted(file.uri)]


def _refuse_tars_among_videos(
    root: str, files: list[File], samples: list[File], split: str
) -> None:
    """They may be the archives that the videos came out of, or hold more."""
    tar = next((file.uri for file in files if is_tar(file.uri)), None)
    if tar is None:
        return
    suffixes = sorted({posixpath.splitext(file.uri)[1] for file in samples})
    ending = suffixes[0] if len(suffixes) == 1 else f"{{{','.join(suffixes)}}}"
    videos = storage.join(root, f"**/*{ending}")
    option = "index_paths" if split == "train" else f"{split}_index_paths"
    raise VideoQuestion(
        f"{root} holds videos and also tars, such as {tar}. Choose with a glob in `{option}`, "
        f"such as '{videos}', or give one for each to read both.",
        {option: [videos]},
    )


def _check_options_without_index(inputs: VideoInputs, config: VideoConfig, run: Scan) -> None:
    reason = "`index_paths` names videos and no index file"
    if config.split_column and not inputs.surveys:
        raise ConfigError(f"`split_column` needs columns, and {reason}. Remove it, or name one.")
    others = [test for test in config.filter if test not in inputs.conditions_left]
    if others and not inputs.surveys:
        raise ConfigError(
            f"`filter` needs columns for `{others[0]}`, and {reason}. Name one, or test a column "
            "of `data.samples()`, such as `duration` or `height`."
        )
    idle = _INDEX_OPTIONS if inputs.surveys else (*_INDEX_OPTIONS, *_COLUMN_OPTIONS)
    warn_of_idle_options(run.warn, config, dict.fromkeys(idle, reason))


def _by_split(
    root: str, files: list[File], split: str, config: VideoConfig, run: Scan
) -> dict[str, list[File]]:
    if split == "train" and len(files) > 1:
        return split_files(files, root, naming_of(config, file_names=True))
    return {split: files}


def _add_tars(
    inputs: VideoInputs, root: str, files: list[File], split: str, config: VideoConfig, run: Scan
) -> None:
    # Without a store, the caller only asks which splits and columns there are.
    needs_all = isinstance(run, Ingestion) or config.split_column or config.filter
    by_split = _by_split(root, files, split, config, run)
    for named_split, tars in by_split.items():
        surveys = survey_tars(tars if needs_all else tars[:1], config, run)
        if not needs_all and surveys[tars[0]]["has_split_field"]:
            surveys |= survey_tars(tars[1:], config, run)
        inputs.surveys |= surveys
        inputs.lost_samples[named_split] += count_lost(list(surveys.values()))
        index = tar_entries(surveys, root, named_split, config, run)
        if by_split.keys() == {"train"}:
            _split_listed(index, root, config, run)
        inputs.add(index)
        if all(len(names) == 1 for survey in surveys.values() for _, names in survey["samples"]):
            _note_folders_in_tars(index.entries)


def _note_folders_in_tars(entries: list[Entry]) -> None:
    """Tars that hold nothing but videos are packed folders, whose names may be classes."""
    names = [(split_member(entry.uri) or ("", ""))[1] for entry in entries]
    folders = [name.split("/")[:-1] for name in names]
    others = [other_folders(name, entry.split) for name, entry in zip(names, entries, strict=True)]
    if all(len(rest) < len(whole) for rest, whole in zip(others, folders, strict=True)):
        folders = others
    if len({tuple(path) for path in folders if path}) > 1:
        for entry, path in zip(entries, folders, strict=True):
            entry.folders = path


def _add_indexes(
    inputs: VideoInputs, root: str, files: list[File], split: str, config: VideoConfig, run: Scan
) -> None:
    by_split = _by_split(root, files, split, config, run)
    for named_split, indexes in by_split.items():
        for file in indexes:
            base = config.video_root or _start_of_paths(file.uri)
            table, inputs.detected[file.uri] = read_index(file, base, config, run)
            index = entries_of(table, base, named_split, config, run)
            if table.bytes_column:
                paths = table.match(f"{table.bytes_column.removesuffix('.bytes')}.path")
                column = BytesColumn(table.data, table.bytes_column)
                names = table.texts(paths) if paths else None
                inputs.embedded.append(_EmbeddedIndex(column, index.entries, names))
            elif by_split.keys() == {"train"}:
                _split_listed(index, base, config, run)
            inputs.index_files.append(file)
            inputs.add(index)


def _start_of_paths(index: str) -> str:
    return os.getcwd() if is_saved_frame(index) else storage.parent(index)


def _copy_embedded(indexes: list[_EmbeddedIndex], config: VideoConfig, run: Ingestion) -> None:
    """A video is then known by its name or its checksum, since its row's number may change."""
    copies = copy_videos([index.column for index in indexes], config, run)
    for index, copy in zip(indexes, copies, strict=True):
        stills = set(copy.get("stills", ()))
        for entry in index.entries:
            row = int(storage.name(entry.uri))
            entry.is_copy_of_still = row in stills
            offset, size, checksum = copy["videos"][row]
            entry.copy = copy["shard"], Member(offset, size)
            entry.name = (index.names and index.names[row]) or checksum


def _split_listed(index: IndexEntries, base: str, config: VideoConfig, run: Scan) -> None:
    """The videos of an index, or of a tar, may lie in the folders of several splits."""
    if index.has_splits or not index.entries:
        return
    # What all have in common, such as a folder outside of `base`, names no split.
    shared = posixpath.commonprefix([entry.uri for entry in index.entries]).rpartition("/")[0]
    root = shared if storage.is_local(shared) and shared else base
    splits = splits_by_path([entry.uri for entry in index.entries], root, config, run, listed=True)
    if splits:
        for entry in index.entries:
            entry.split = splits[entry.uri]
        run.show_guess(f"{root}: the names in the videos' paths give the splits")


def _from_folders(
    root: str, videos: list[File], split: str, config: VideoConfig, run: Scan
) -> list[Entry]:
    """root/train/cat/a.mp4 gives a split and a class; root/cat/a.mp4 only a class."""
    uris = [file.uri for file in videos]
    named = splits_by_path(uris, root, config, run) if split == "train" else None
    tops = {storage.relative(uri, root).partition("/")[0].lower() for uri in uris}
    only_this_split = all(SPLIT_NAMES.get(top) == split for top in tops)
    has_split_folders = named or (only_this_split and config.split_by_name is not False)
    entries = []
    for file in videos:
        name = storage.relative(file.uri, root)
        entry = Entry(file.uri, name, named[file.uri] if named else split, label=None, file=file)
        entry.folders = (
            other_folders(name, entry.split) if has_split_folders else name.split("/")[:-1]
        )
        entries.append(entry)
    return entries


def _label_by_folder(entries: list[Entry], config: VideoConfig, run: Scan) -> None:
    """The class is a video's first folder, after those that all have and that hold more."""
    listed_entries = [entry for entry in entries if entry.place is None or entry.folders]
    if not listed_entries or config.label_type == "none":
        return
    paths = [entry.folders for entry in listed_entries if entry.folders]
    depth = 0
    while len({path[depth] for path in paths}) == 1 and min(map(len, paths)) > depth + 1:
        if paths[0][depth] in config.classes:
            break
        depth += 1
    for entry in listed_entries:
        entry.label = entry.folders[depth] if entry.folders else None
    _refuse_photos([entry for entry in listed_entries if entry.images], config)
    first = listed_entries[0]
    if first.label or any(entry.split != "train" for entry in listed_entries):
        shown = f"the class {first.label!r}" if first.label else "no class"
        run.show_guess(f"by its names, {first.name} is in {first.split} and has {shown}")


def _refuse_photos(folders: list[Entry], config: VideoConfig) -> None:
    """`cat/1.jpg` and `dog/1.jpg` are laid out as the frames of two videos without a class are."""
    if len(folders) < 2 or config.source_fps or len({entry.label for entry in folders}) > 1:
        return
    raise VideoQuestion(
        f"The images in {listed([entry.uri for entry in folders], 2)} may be photos by class. If "
        "so, set `images: true`. If each folder holds the frames of one video, set "
        "`label_type: none`.",
        {"label_type": "none"},
    )

"""Finds the files that a user's function reads, since its results hold only while they do.

Python tells an audit hook of each file that it opens. Native code, such as that of safetensors,
tells nobody. Its files are found by tracing: they are handed to a library, tested for, or open or
mapped between two lines of the user's code. Tracing slows Python, so it ends with the first batch
in which it finds nothing.
"""

import contextlib
import functools
import os
import re
import socket
import stat
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

import pyarrow as pa

from raydata.core.config.fingerprints import is_installed, is_library
from raydata.core.store.shards import Shard, Shards
from raydata.records.derived.file_states import ABSENT, FILE_STATE, FileState, state_of

#: Code, the system's files, credentials, compilers' caches, the Hugging Face cache, and Ray's files
#: other than the copies of a job's own folders.
_IGNORED = re.compile(
    r"\.(py|pyc|so(\.\d+)*|lock)$|^/(proc|sys|dev(?!/shm/)|etc|usr/(share|lib\w*))/"
    r"|\.(egg|dist)-info(/|$)|/__pycache__/|/\.(aws|config|netrc|nv|triton)(/|$)|/torchinductor_"
    r"|/models--|/huggingface/(token|stored_tokens|xet|modules)|/raydata-cache-\d+/"
    r"|/python\d+\.zip$|^/tmp/ray/(?!.*/(working_dir|py_modules)_files/)"
)
_WRITING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_STANDARD = ("<frozen ", os.path.dirname(os.__file__))
_PATH_MODULES = re.compile("genericpath|pathlib")
_PATH_TESTS = {"exists", "isfile", "is_file"}
_MAX_PATH = 4096


class _WatchedCall:
    """The files of one call, each as it was when it was first touched."""

    def __init__(self, store_root: str, known: dict[str, FileState]) -> None:
        self.files: dict[str, FileState] = {}
        #: Whether tracing has seen a file.
        self.needs_tracing = False
        self._store_root = os.path.join(os.path.abspath(store_root), "")
        self._known = known
        self._busy_threads: set[int] = set()
        self._lines: set[tuple[CodeType, int]] = set()
        self._held: set[tuple[str, str]] = set()

    def note(self, name: Any) -> bool:
        """Returns whether the file counts."""
        thread = threading.get_ident()
        if thread in self._busy_threads or not isinstance(name, str | bytes | os.PathLike):
            return False
        self._busy_threads.add(thread)  # a checksum opens files too
        try:
            path = os.fsdecode(name)
            whole = os.path.abspath(path)
            if _IGNORED.search(whole) or is_library(whole) or whole.startswith(self._store_root):
                return False
            path.encode()
            if path not in self.files:
                self.files[path] = state_of(path, self._known.get(path))
            return True
        except UnicodeEncodeError:  # Arrow cannot hold its name
            return False
        finally:
            self._busy_threads.remove(thread)

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """A debugger keeps its place. Then the profiler's is taken, which is told of no lines."""
        is_taken = sys.gettrace() is not None
        current: Any = sys.getprofile if is_taken else sys.gettrace
        install: Any = sys.setprofile if is_taken else sys.settrace
        self._held = _held_files()
        if current() is None:
            install(self._trace)
        try:
            yield
        finally:
            if current() == self._trace:
                install(None)
            self._note_held_files()

    def _trace(self, frame: FrameType, event: str, _: Any) -> Any:
        code = frame.f_code
        if _is_users(frame):
            if (code, frame.f_lineno) not in self._lines:
                self._lines.add((code, frame.f_lineno))
                self._note_held_files()
            return self._trace
        if event != "call" or frame.f_back is None:
            return None
        if code.co_name in _PATH_TESTS and _PATH_MODULES.search(code.co_filename):
            self._note_arguments(frame, even_absent=_is_for_the_user(frame))
        elif _is_users(frame.f_back) and not _is_standard(code.co_filename):
            self._note_arguments(frame, even_absent=False)
        return None

    def _note_arguments(self, frame: FrameType, even_absent: bool) -> None:
        code = frame.f_code
        values = frame.f_locals
        for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
            value: Any = values.get(name)
            is_text = isinstance(value, str) and len(value) < _MAX_PATH
            if not is_text and not issubclass(type(value), os.PathLike):
                continue
            if os.path.isfile(value) or (even_absent and not os.path.exists(value)):
                self.needs_tracing |= self.note(value)

    def _note_held_files(self) -> None:
        earlier = self._held
        self._held = _held_files()
        for _, path in self._held - earlier:
            if os.path.isfile(path):
                self.needs_tracing |= self.note(path)


_calls: list[_WatchedCall] = []


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if not _calls:
        return
    if event == "open":
        path, _, flags = arguments
        if not flags & _WRITING and not isinstance(path, int) and not os.path.isdir(path):
            _calls[-1].note(path)
    elif event in ("os.listdir", "os.scandir") and _is_for_the_user(sys._getframe(1)):
        _calls[-1].note(arguments[0] or ".")


@functools.cache
def _add_hook() -> None:
    """Python has no way to remove it."""
    sys.addaudithook(_audit)


@functools.cache
def _is_standard(file_name: str) -> bool:
    return file_name.startswith(_STANDARD) and not is_installed(file_name)


@functools.cache
def _is_users_file(file_name: str) -> bool:
    return not (_is_standard(file_name) or is_library(file_name))


def _is_users(frame: FrameType) -> bool:
    """Code without a file was typed in, or else generated by a library, as for a dataclass."""
    file_name = frame.f_code.co_filename
    if not _is_users_file(file_name):
        return False
    return not file_name.startswith("<") or frame.f_globals.get("__name__") == "__main__"


def _is_for_the_user(frame: FrameType | None) -> bool:
    """Whether the user's code has called this part of the standard library, and not to import."""
    while frame and _is_standard(frame.f_code.co_filename):
        if "importlib" in frame.f_code.co_filename:
            return False
        frame = frame.f_back
    return frame is not None and _is_users(frame)


def _held_files() -> set[tuple[str, str]]:
    """The address or descriptor, and the path, of what Linux has mapped or open for reading."""
    held = set()
    with contextlib.suppress(OSError):
        with open("/proc/self/maps", errors="surrogateescape") as maps:
            held.update(re.findall(r"(?m)^(\w+)-[^/\n]*(/.*)", maps.read()))
        for descriptor in os.listdir("/proc/self/fd"):
            link = f"/proc/self/fd/{descriptor}"
            with contextlib.suppress(OSError):
                if not os.lstat(link).st_mode & stat.S_IWUSR:
                    held.add((descriptor, os.readlink(link)))
    return held


def _without_suffixes(path: str) -> Iterator[str]:
    """`a/b.mp4` and `a/b` for `a/b.mp4.txt`."""
    path, suffix = os.path.splitext(path)
    while suffix:
        yield path
        path, suffix = os.path.splitext(path)


class FileWatch:
    """The files that one worker's function has read so far.

    The function may keep what it has read, so a file counts for all later results. Only one that
    is named after a video counts for that video alone.
    """

    def __init__(self, shards: Shards, shared: dict[str, FileState]) -> None:
        self._shards = shards
        #: By path, the files that count for all results.
        self.shared = shared
        #: The others, by their video's path or name, without its suffix.
        self._of_videos = defaultdict[str, dict[str, FileState]](dict)
        self._first_of_pattern: dict[tuple[str, str], str] = {}
        self._driver_host = socket.gethostname()
        self._is_tracing = True
        #: Tables of the first so many of `shared`, with their lengths.
        self._tables: list[tuple[Shard, int]] = []

    @contextlib.contextmanager
    def watching(self, videos: Sequence[str] | None = None) -> Iterator[None]:
        """Around the constructor, or with the paths of a batch's videos around a call."""
        _add_hook()
        call = _WatchedCall(self._shards.root, self.shared)
        _calls.append(call)
        try:
            with call.tracing() if self._is_tracing else contextlib.nullcontext():
                yield
        finally:
            _calls.remove(call)
            stems = {os.path.splitext(video)[0] for video in videos or ()}
            for state in call.files.values():
                self._keep(state, stems)
        if videos is not None:
            self._is_tracing = call.needs_tracing

    def _keep(self, state: FileState, stems: set[str]) -> None:
        path = state["path"]
        if state["checksum"] == ABSENT:
            state = state_of(path)  # the function may have made it since
        elif not os.path.exists(path):
            return  # a temporary file
        state["is_remote"] = socket.gethostname() != self._driver_host
        video = self._video_of(path, stems)
        if video is not None:
            self._of_videos[video][path] = state
        elif self.shared.setdefault(path, state)["checksum"] != state["checksum"]:
            self.shared[path] = state
            self._tables = []

    def _video_of(self, path: str, stems: set[str]) -> str | None:
        for stem in _without_suffixes(os.path.abspath(path)):
            folder, name = os.path.split(stem)
            if stem in stems:
                return stem
            if name in map(os.path.basename, stems):
                # In another folder, the first match may be chance: `0.mp4` and `weights/0.pt`.
                pattern = (folder, os.path.basename(path).removeprefix(name))
                is_first = self._first_of_pattern.setdefault(pattern, name) == name
                return None if is_first else name
        return None

    def files_of(self, video: str) -> list[FileState]:
        stem = os.path.splitext(video)[0]
        names = (stem, os.path.basename(stem))
        return [state for name in names for state in self._of_videos.get(name, {}).values()]

    def shared_tables(self) -> list[Shard]:
        """Each is over twice as long as the next, so they stay few and are seldom written again."""
        count = len(self.shared) - sum(length for _, length in self._tables)
        if count:
            while self._tables and self._tables[-1][1] <= 2 * count:
                count += self._tables.pop()[1]
            states = pa.array(list(self.shared.values())[-count:], FILE_STATE)
            self._tables.append((self._shards.put_table(pa.table({"file": states})), count))
        return [table for table, _ in self._tables]

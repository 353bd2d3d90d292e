"""What the names of files and columns usually mean."""

import re

VIDEO_SUFFIX = r"\.(?i:mp4|m4v|mov|mkv|webm|avi|mpe?g|m2?ts|ts|flv|wmv|ogv|3gp|mxf|ivf|y4m|gif)"
PATH_NAMES = ("path", "video_path", "file_path", "video", "file", "filename", "video_name", "uri")
LABEL_NAMES = ("label", "class", "class_name", "class_id", "label_id", "category", "target", "tag")
#: Columns of where a segment starts and ends.
TIME_NAMES = (
    ("start", "end"),
    ("start", "stop"),
    ("start_time", "end_time"),
    ("start_timestamp", "stop_timestamp"),
    ("start_timestamp", "end_timestamp"),
    ("start_sec", "end_sec"),
    ("time_start", "time_end"),
    ("start_frame", "end_frame"),
    ("start_frame", "stop_frame"),
)

_VIDEO = re.compile(rf"{VIDEO_SUFFIX}(\?\w[\w-]*=.*)?$")


def is_video(path: str) -> bool:
    return _VIDEO.search(path) is not None

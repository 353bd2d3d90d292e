"""Which keys are depth maps. Those keep their own type, unit and size."""

import re
from collections.abc import Collection, Mapping

from raydata.kinds.episodes.catalog import Feature

_NAME = re.compile(r"(?i)depth")
#: Of a picture's height and width. Anything smaller is a matrix, such as a camera's intrinsics.
_SMALLEST_SIDE = 8


def marked(features: Mapping[str, Feature], declared: Collection[str]) -> dict[str, Feature]:
    """With `is_depth` on the maps that the dataset has `declared` as depth, or has named so."""
    marked_features = {}
    for key, feature in features.items():
        is_depth = key in declared or (_NAME.search(key) and _is_map(feature))
        marked_features[key] = feature | {"is_depth": True} if is_depth else feature
    return marked_features


def _is_map(feature: Feature) -> bool:
    sides = [side for side in feature["shape"] if side >= _SMALLEST_SIDE]
    return feature["form"] == "numbers" and len(sides) >= 2

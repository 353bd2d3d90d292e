"""Seeded damage to files, and what an ingest may make of it."""

import json
import random

from helpers import ingest

import raydata

_MARK = "the odd value"
#: As JSON. The nested lists lie on either side of what Python's own parser takes.
ODD_VALUES = [
    *map(json.dumps, [None, True, -1, 0, 1.5, 10**12, 10**30, "", "x", "\0", "\ud800", "x" * 300]),
    *map(json.dumps, ["1000000000000", [], [[1]], [-1], [10**12], {}, {"a": {}}, float("nan")]),
    *("[" * depth + "]" * depth for depth in (150, 600, 100_000)),
]


def flipped(content, seed, places=None):
    """`content` with one byte changed, at one of `places` or anywhere."""
    rng = random.Random(seed)
    changed = bytearray(content)
    changed[rng.choice(places or range(len(content)))] ^= rng.choice([1, 16, 128, 255])
    return bytes(changed)


def _paths(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from _paths(value[key], (*path, key))


def with_odd_value(text, seed):
    """The JSON document `text`, with one of its values replaced."""
    rng = random.Random(seed)
    holder = [json.loads(text)]
    *way, last = rng.choice([*_paths(holder)][1:])
    inner = holder
    for key in way:
        inner = inner[key]
    inner[last] = _MARK
    return json.dumps(holder[0]).replace(json.dumps(_MARK), rng.choice(ODD_VALUES))


def reasons_told(config, out):
    """Why inputs were refused. Anything but a store or a refusal raises."""
    try:
        return [
            item["reason"]
            for item in ingest({"max_bad_fraction": 0.5} | config, out).report["rejected"]
        ]
    except (raydata.InputError, raydata.ConfigError) as error:
        return [str(error)]
    except raydata.RunError as error:
        if "usable" not in str(error).partition("\n")[0]:
            raise
        return [str(error)]

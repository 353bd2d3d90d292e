"""What the name of a key says about its values."""

import re
from collections.abc import Iterable

#: robomimic keeps each observation a second time, as the next one of the step before.
NEXT_OBSERVATION = "next_obs/"
#: LeRobot's number for the text of a step's task.
TASK_INDEX = "task_index"
_ACTION = re.compile(r"(actions?|action_dict|base_action|joint_action)([./].*)?")
_OUTCOME = re.compile(r"(reward|discount)(/.*)?")
_OBSERVATION = re.compile(r"(obs|observations?|env_states)(/.*)?")
_BOOKKEEPING = re.compile(
    r"timestamp|rewards?|discount|dones?|next\..*|episode_metadata/.*|.*embedding"
)
_NUMBERING = re.compile(r"index|task_index|annotation\..*|meta/.*")


def keys_ending_in(name: str, keys: Iterable[str]) -> list[str]:
    """The keys that an `obs` of `shape_meta` may stand for."""
    fitting = [key for key in keys if re.search(rf"(^|[./]){re.escape(name)}$", key)]
    return [key for key in fitting if not key.startswith(NEXT_OBSERVATION)] or fitting


def is_action(key: str) -> bool:
    return _ACTION.fullmatch(key) is not None


def is_observation(key: str) -> bool:
    return _OBSERVATION.fullmatch(key) is not None


def follows_observation(key: str) -> bool:
    """Such a key has no value on a step that only holds an episode's last observation."""
    return is_action(key) or _OUTCOME.fullmatch(key) is not None


def is_bookkeeping(key: str) -> bool:
    """Floats that are neither observed nor acted."""
    return _BOOKKEEPING.fullmatch(key) is not None


def is_position(key: str) -> bool:
    """Whether its values change when other episodes are deleted."""
    return key in ("index", TASK_INDEX)


def is_recorded(key: str) -> bool:
    """Whether a copy of an episode has the same values, wherever it lies and however labelled."""
    return not is_bookkeeping(key) and _NUMBERING.fullmatch(key) is None

"""What the ingest of episodes tells its user: its guesses, its changes and its warnings."""

from raydata.core.findings import Findings
from raydata.kinds.episodes.cameras import Cameras, UsableEpisode
from raydata.kinds.episodes.catalog import EpisodeContent
from raydata.kinds.episodes.fitting import KeyStatistics
from raydata.kinds.episodes.layout import SampleLayout
from raydata.kinds.episodes.readers.base import EpisodeListing
from raydata.records.value_checks import listed, warn_of_idle_options


def show_findings(
    listing: EpisodeListing,
    usable: list[UsableEpisode],
    cameras: Cameras,
    layout: SampleLayout,
    content: EpisodeContent,
    findings: Findings,
) -> None:
    statistics = KeyStatistics(layout, content)
    _show_guesses(layout, findings)
    _show_chain(layout, statistics, content, findings)
    _show_changes(usable, content["padded"], statistics, layout, findings)
    _warn_of_values(usable, findings)
    _warn_of_frames(usable, cameras, findings)
    _warn_of_options(listing, layout, findings)


def _show_guesses(layout: SampleLayout, findings: Findings) -> None:
    features = layout.features
    shown = [f"{key} {feature['dtype']} {feature['shape']}" for key, feature in features.items()]
    findings.show_guess(f"keys: {listed(shown, 30)}")
    if layout.config.shape_meta:
        findings.show_guess(
            ", ".join(f"obs {name} from {field.key}" for name, field in layout.fields.items())
        )
    if layout.scalings:
        findings.show_guess(f"normalised: {listed(list(layout.scalings))}")


def _show_chain(
    layout: SampleLayout, statistics: KeyStatistics, content: EpisodeContent, findings: Findings
) -> None:
    used = {part.key for parts in layout.keys.parts.values() for part in parts}
    if replaced := [key for key in layout.features if key in content["features"].keys() - used]:
        findings.show_guess(f"the dataset's own keys that `rename` replaces: {listed(replaced)}")
    if statistics.from_config:
        fitted = [key for key in layout.scalings if key not in statistics.from_config]
        others = f"; fitted: {listed(fitted)}" if fitted else ""
        findings.show_guess(f"statistics given: {listed(list(statistics.from_config))}{others}")
    action = layout.action
    if action and action.stride > 1 and not (action.delta_dims or action.reference):
        findings.show_guess(
            f"`rate` takes one in {action.stride} of {action.key!r}, as positions or velocities; "
            "if they are changes, list the key in `deltas`"
        )


def _show_changes(
    usable: list[UsableEpisode],
    padded: list[str],
    statistics: KeyStatistics,
    layout: SampleLayout,
    findings: Findings,
) -> None:
    """Where a batch has other values than the files."""
    if padded:
        findings.show_guess(
            f"padding on `is_last` steps, as RLDS defines them: {listed(padded)}; if this dataset "
            "has true values there, set `last_step: keep`"
        )
    if swapped := [key for key, frames in usable[0].cameras.items() if frames.is_bgr]:
        findings.show_guess(f"red and blue swapped back: {listed(swapped)}; `bgr_keys` chooses")
    if constants := usable[0].read["constants"]:
        findings.show_guess(f"the same at each step of an episode: {listed(constants)}")
    shown = (field.key for field in layout.named_fields.values())
    unscaled = (key for key in shown if key not in layout.scalings)
    if centred := [key for key in unscaled if statistics.scaler(key)]:
        findings.show_guess(
            f"centred, since float32 would blur them: {listed(centred)}; `data.normalize` "
            "does that to live values, and `data.unnormalize` undoes it"
        )


def _warn_of_values(usable: list[UsableEpisode], findings: Findings) -> None:
    flawed = {key: entry.listed.name for entry in usable[::-1] for key in entry.read["not_finite"]}
    for key, name in sorted(flawed.items()):
        findings.warn(
            f"{key!r} has NaN or infinite values, as in {name}. They stay so in batches and out "
            "of the statistics; replace them in a `transform`, or list the key in `drop_keys`"
        )


def _warn_of_frames(usable: list[UsableEpisode], cameras: Cameras, findings: Findings) -> None:
    if cameras.too_long:
        findings.warn(
            f"{len(cameras.too_long):,} videos run on a little after their episode, whose steps "
            f"have the first frames, such as {cameras.too_long[0]}"
        )
    for key in usable[0].cameras:
        if len({tuple(episode.cameras[key].summary["shown_size"]) for episode in usable}) > 1:
            findings.warn(
                f"{key!r} differs in size between episodes; all are scaled and cropped to one"
            )


def _warn_of_options(listing: EpisodeListing, layout: SampleLayout, findings: Findings) -> None:
    config = layout.config
    idle = {}
    if listing.fps and listing.fps != config.fps:
        idle["fps"] = f"the dataset has its own rate, {listing.fps:g}"
    if not layout.cameras:
        idle["cache"] = idle["fit"] = "there is no camera"
    if config.cache == "none":
        idle["cache_size"] = "no `cache` is set"
    warn_of_idle_options(findings.warn, config, idle)

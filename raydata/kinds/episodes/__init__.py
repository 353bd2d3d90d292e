"""Robot episodes: every step is a sample."""

from raydata.kinds import Kind

KIND = Kind(
    store="raydata.kinds.episodes.store:EpisodeStore",
    objective="raydata.kinds.episodes.view:CloningObjective",
    starter="raydata.kinds.episodes.detect:EpisodeStarter",
    advice="raydata.kinds.episodes.advice:advise",
)

"""The `episodes` kind."""

from raydata.core.kind import Kind

KIND = Kind(
    store="raydata.episodes.store:EpisodeStore",
    objective="raydata.episodes.objective:CloningObjective",
    starter="raydata.episodes.starter:EpisodeStarter",
    advice="raydata.episodes.advice:advise",
)

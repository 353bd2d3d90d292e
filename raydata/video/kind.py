"""The `video` kind."""

from raydata.core.kind import Kind

KIND = Kind(
    store="raydata.video.store:VideoStore",
    objective="raydata.video.objective:VideoObjective",
    starter="raydata.video.starter:VideoStarter",
    advice="raydata.video.advice:advise",
)

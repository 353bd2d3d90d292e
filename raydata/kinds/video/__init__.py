"""The `video` kind: an index of frames at ingest, clips decoded in actors at load time."""

from raydata.kinds import Kind

KIND = Kind(
    store="raydata.kinds.video.store:VideoStore",
    objective="raydata.kinds.video.view:VideoObjective",
    starter="raydata.kinds.video.detect:VideoStarter",
    advice="raydata.kinds.video.advice:advise",
)

import pytest
from curation_cases import config_of, write_videos
from helpers import ingest


@pytest.fixture(scope="package")
def videos(tmp_path_factory):
    """A store of the videos 0 to 17, and their scores."""
    folder = tmp_path_factory.mktemp("curation")
    scores = write_videos(folder / "videos", range(18))
    config = config_of(folder / "videos", val_ratio=0.2, test_ratio=0.2)
    return ingest(config, folder / "store"), scores

import pytest

from monet_ds.data.media import MediaStream
from tests.support.media import AUDIO, AV, IMAGE, VIDEO, Pitch, settings, write_mix


@pytest.fixture(scope="session")
def mix(tmp_path_factory):
    """Opens a stream with every kind of weight and bucket at once."""
    folder = tmp_path_factory.mktemp("mix")
    sources = write_mix(folder)

    def stream(media=None, **options):
        own = {
            "aspect_buckets": True,
            "audio": {"max_seconds": 2},
            "speaker": {"encoder": Pitch(), "probability": 0.5},
        }
        usual = {
            "sources": sources,
            "batch_size": 3,
            "steps": 24,
            "buckets": {"by_length": 2},
            "modality_weights": {AUDIO: 2, IMAGE: 1, VIDEO: 1, AV: 1},
        }
        return MediaStream(media=settings(folder, **own | (media or {})), **usual | options)

    stream.sources, stream.folder = sources, folder
    return stream

import pytest

from monet_ds.benchmarks import media


@pytest.mark.slow
@pytest.mark.example
def test_the_benchmark_measures_every_case(tmp_path, monkeypatch):
    for name, value in {"FILES": 1, "BATCH_SIZE": 1, "SIZE": 32, "FRAMES": 5, "SOUND_SECONDS": 0.2}.items():
        monkeypatch.setattr(media, name, value)
    monkeypatch.setattr(media, "VIDEO_SIZE", (32, 32))
    monkeypatch.setattr(media, "IMAGE_SIZE", (32, 32))
    results = list(media.measure(tmp_path, list(media.MODALITIES), workers=[1], seconds=0, repeats=1))
    assert len({result[:2] for result in results}) == 16 and all(min(rates) > 0 for *_, rates in results)

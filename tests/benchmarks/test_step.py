import pytest

from monet_ds.benchmarks.launching import figures_from
from monet_ds.presets.catalogue import write_preset


@pytest.mark.slow
@pytest.mark.example
def test_transformers_trainer_does_the_work_that_we_do(tmp_path):
    config = write_preset("tiny-llada", tmp_path)
    ours, stock = (
        figures_from(2, "monet_ds.benchmarks.step", [config, "train.max_steps=3", "--trainer", trainer])
        for trainer in ("monet-ds", "transformers")
    )
    assert stock["first_loss"] == pytest.approx(ours["first_loss"], rel=1e-4)
    assert stock["flops"] > ours["flops"] > 0.5 * stock["flops"]
    assert stock["reduced_bytes"] == pytest.approx(ours["reduced_bytes"], rel=0.05)
    assert not (tmp_path / "run").exists()

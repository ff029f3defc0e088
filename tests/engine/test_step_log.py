from types import SimpleNamespace

from monet_ds.engine.loop import Trainer


def test_a_late_record_keeps_its_place_and_is_in_the_log_before_a_checkpoint(tmp_path):
    lines, tracked = [], []
    folder = SimpleNamespace(log=lines.append, stop_file=tmp_path / "STOP", held_out_records=list)
    saver = SimpleNamespace(save=lambda state: list(lines))
    trainer = Trainer(
        None, None, None, {}, folder, saver, SimpleNamespace(log=tracked.append), None, None, None
    )

    trainer.log.write({"step": 1}, lambda: {"rank": 3})
    assert lines == []
    trainer.log.write({"step": 2})
    trainer.log.write({"step": 3}, lambda: {"rank": 5})
    expected = [{"step": 1, "train/rank": 3}, {"step": 2}, {"step": 3, "train/rank": 5}]
    assert trainer.save() == tracked == expected

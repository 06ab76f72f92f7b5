from lightning.pytorch import Trainer

from lit_difrl.trainer.root_dir import set_root_dir


def test_lightning_still_reads_its_folder_from_where_we_set_it(tmp_path):
    trainer = Trainer(default_root_dir=tmp_path, logger=False, accelerator="cpu")
    set_root_dir(trainer, tmp_path / "moved")
    assert trainer.default_root_dir == str(tmp_path / "moved")

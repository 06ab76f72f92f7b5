import shutil

import pytest

from tests.runs import Run

SETTINGS = {
    "trainer.max_steps": 6,
    "checkpoints.keep": None,
    "checkpoints.every_n_steps": 1,
    "samples.every_n_steps": 1,
    "schedules.length": {"start": 4, "end": 8},
}


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """Six steps, into the third epoch, with a checkpoint after each. Tests only read it."""
    run = Run(tmp_path_factory.mktemp("unbroken"), SETTINGS)
    run.fit()
    return run


@pytest.fixture
def run(unbroken, tmp_path):
    """The same config, model and data, with a folder of its own that does not exist yet."""
    twin = Run.__new__(Run)
    vars(twin).update(vars(unbroken), folder=tmp_path / "run", config=tmp_path / "tiny.yaml")
    twin.config.write_text(
        unbroken.config.read_text().replace(str(unbroken.folder), str(twin.folder))
    )
    return twin


@pytest.fixture
def killed(unbroken, run):
    """As a kill in step 6 would leave it, had its last checkpoint been that of step 3."""
    shutil.copytree(unbroken.folder, run.folder)
    shutil.rmtree(run.folder / "final")
    for step in (1, 4, 5, 6):
        (run.folder / f"checkpoints/step-{step:06d}.ckpt").unlink()
    return run

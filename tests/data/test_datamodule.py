import pytest
import torch
from jsonargparse import ArgumentParser
from lightning.pytorch import LightningModule, Trainer

from lit_difrl.data import DataModule, Source, Stage
from lit_difrl.errors import UserError
from lit_difrl.types import Grade, Response
from tests.data.helpers import load, numbered, write

STAGES = """
prompts_per_step: 2
stages:
  - {name: first, steps: 2, train: [{source: a.jsonl, graders: [exact]}]}
  - name: second
    epochs: 1
    train: [{source: b.jsonl, graders: [exact]}, {source: a.jsonl, graders: [exact]}]
eval:
  facts: {source: lookup, limit: 3, samples_per_prompt: 4, max_new_tokens: 12}
"""


class Recorder(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.batches, self.sets = [], []

    def training_step(self, batch):
        self.batches.append(batch)
        return self.weight * 1

    def validation_step(self, sets):
        self.sets.append(sets)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def fit(steps, checkpoint=None):
    parser = ArgumentParser()
    parser.add_class_arguments(DataModule)
    data, model = DataModule(**parser.instantiate(parser.parse_string(STAGES))), Recorder()
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    trainer = Trainer(
        accelerator="cpu",
        max_steps=steps,
        val_check_interval=3,
        check_val_every_n_epoch=None,
        num_sanity_val_steps=0,
        **dict.fromkeys(quiet, False),
    )
    trainer.fit(model, datamodule=data, ckpt_path=checkpoint)
    trainer.save_checkpoint(f"{steps}.ckpt")
    return model


@pytest.mark.filterwarnings("ignore")
def test_a_resumed_run_of_stages_sees_the_batches_of_a_straight_one(caplog):
    for name in "ab":
        write(numbered(4, name), f"{name}.jsonl")
    straight = fit(6)
    assert [batch.stage for batch in straight.batches] == ["first"] * 2 + ["second"] * 4
    assert fit(3).batches + fit(6, "3.ckpt").batches == straight.batches
    (facts,), _ = straight.sets
    assert (len(facts.rows), facts.samples_per_prompt, facts.max_new_tokens) == (3, 4, 12)
    assert "duplicates" not in caplog.text


def test_setup_counts_duplicates_leaks_and_gold_that_cannot_be_parsed(caplog):
    train = write([*numbered(3), *numbered(2), {"question": "x", "answer": "\\frac{1}{"}])
    test = write([*numbered(1), *numbered(3, "new")], "test.jsonl")
    data = DataModule([Source(train)], {"quiz": Source(test, template="Solve: {question}")})
    data.setup("fit")
    data.teardown("fit")
    assert "2 of 6 training prompts are duplicates" in caplog.text
    assert "1 of 4 prompts in evaluation set 'quiz' are also in the training data" in caplog.text
    assert "1 of 6 answers checked cannot be parsed" in caplog.text


def test_a_leak_is_counted_once_however_many_sources_hold_it(caplog):
    quiz = Source([*numbered(2), *numbered(1), *numbered(1, "new")])
    data = DataModule([Source(numbered(1)), Source(numbered(2))], {"quiz": quiz})
    data.setup("fit")
    data.teardown("fit")
    assert caplog.messages == [
        "1 of 3 training prompts are duplicates",
        "1 of 4 prompts in evaluation set 'quiz' are duplicates",
        "3 of 4 prompts in evaluation set 'quiz' are also in the training data",
    ]


def test_grading_can_be_off_for_a_domain_in_training_only():
    data = DataModule([Source("lookup", limit=2)], ungraded_domains=["lookup"])
    data.setup("fit")
    rows = [*data.stream.batch(1).rows[:1], load("samples/prompts")[0]]
    responses = [Response(row.answer or "") for row in rows]
    assert data.grade(rows, responses, training=True) == [Grade(), Grade()]
    assert [grade.correct for grade in data.grade(rows, responses, training=False)] == [True, None]
    assert [data.stream.has(field) for field in ("graders", "response", "chosen")] == [0, 2, 0]
    data.teardown("fit")


def test_the_strict_lookup_wants_one_fact_and_a_stop(pool):
    row = load("lookup_strict")[0]
    both = f"{row.answer}, in {row.columns['city']}"
    responses = [row.response, both, f"{row.answer}0"]
    responses = [*map(Response, responses), Response(row.response, truncated=True)]
    grades = pool.grade([row] * 4, responses)
    assert [grade.reward for grade in grades] == pytest.approx([1, 0.3, 0, 0.3])
    assert [grade.correct for grade in grades] == [True, False, False, False]


@pytest.mark.parametrize(
    ("text", "correct"),
    [
        ("Eva is is {}.", False),
        ("{0} {0}", False),
        ("Eva is {}..", False),
        ("This is {}.", True),
        ("Eva is **{}**.", True),
        ("She is {}, and so on.\n\n", True),
    ],
)
def test_the_strict_lookup_refuses_a_stutter(pool, text, correct):
    row = load("lookup_strict")[0]
    assert pool.grade([row], [Response(text.format(row.answer))])[0].correct is correct


def test_validation_loads_no_training_data():
    data = DataModule([Source("absent.jsonl")], {"open": Source("samples/prompts")})
    data.setup("validate")
    assert len(data.eval_sets[0].rows) == 4
    with pytest.raises(UserError, match="absent.jsonl does not exist"):
        data.setup("fit")


def test_a_grader_that_cannot_be_imported_stops_setup():
    data = DataModule([Source("samples/prompts", graders=["nowhere.judge"])])
    with pytest.raises(UserError, match="nowhere.judge"):
        data.setup("fit")
    data.teardown("fit")


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: DataModule(prompts_per_step=0), "prompts_per_step must be at least 1"),
        (lambda: DataModule().setup("fit"), "data.train is empty"),
        (lambda: DataModule(eval={"../x": Source("a")}), "may hold only letters"),
        (lambda: DataModule(eval={"x": Source("a", repeat=2)}), "repeat is for training"),
        (lambda: DataModule([Source("a")], stages=[Stage("s", [Source("a")], 1)]), "not both"),
        (lambda: DataModule(stages=[Stage("s", [Source("a")], 1)] * 2), "a name of its own"),
        (lambda: Stage("s", [Source("a")]), "either steps or epochs"),
        (lambda: Source("a", limit=0), "limit must be at least 1"),
    ],
)
def test_settings_that_cannot_work_are_refused(build, message):
    with pytest.raises(UserError, match=message):
        build()

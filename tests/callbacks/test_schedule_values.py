"""The learning rate's and the settings' schedules, against values worked out by hand."""

import pytest

from lit_difrl.errors import UserError
from lit_difrl.schedules import Constant, Cosine, Linear, Ramp


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        (Constant(), [1, 1, 1, 1, 1, 1]),
        (Constant(warmup_steps=4), [0.25, 0.5, 0.75, 1, 1, 1]),
        (Linear(warmup_steps=1.5), [2 / 3, 1, 8 / 9, 6 / 9, 4 / 9, 2 / 9]),
        (Linear(warmup_steps=2), [0.5, 1, 1, 0.75, 0.5, 0.25]),
        (Linear(floor=0.4), [1, 0.9, 0.8, 0.7, 0.6, 0.5]),
        (Cosine(warmup_steps=3, floor=0.2), [1 / 3, 2 / 3, 1, 1, 0.8, 0.4]),
        (Cosine(warmup_steps=12), [1 / 12, 2 / 12, 3 / 12, 4 / 12, 5 / 12, 6 / 12]),
    ],
)
def test_learning_rate_factors(schedule, factors):
    assert [schedule(step, 6) for step in range(1, 7)] == pytest.approx(factors)


@pytest.mark.parametrize("decay", [Cosine, Linear])
def test_a_decay_stays_at_its_floor_and_needs_an_end(decay):
    assert [decay(floor=0.1)(step, 6) for step in (7, 50)] == pytest.approx([0.1, 0.1])
    with pytest.raises(UserError, match="max_steps"):
        decay().check(None)
    Constant().check(None)


@pytest.mark.parametrize("arguments", [{"warmup_steps": -1}, {"floor": 1.5}, {"floor": -0.1}])
def test_impossible_learning_rate_settings_are_refused(arguments):
    with pytest.raises(UserError, match=next(iter(arguments))):
        Cosine(**arguments)


def test_a_ramp_holds_and_then_runs_to_the_last_step():
    ramp = Ramp(0.9, 0.7, hold_steps=150)
    values = [ramp(step, 250) for step in (1, 150, 200, 250, 300)]
    assert values == pytest.approx([0.9, 0.9, 0.8, 0.7, 0.7])


@pytest.mark.parametrize(("curve", "third"), [("linear", 1 / 3), ("sin", 0.5), ("cos", 0.133975)])
def test_curves(curve, third):
    ramp = Ramp(0, 1, curve, ramp_steps=3)
    assert [ramp(step, None) for step in (1, 3, 4)] == pytest.approx([third, 1, 1], abs=1e-6)


@pytest.mark.parametrize(
    ("ramp", "total_steps", "cause"),
    [
        (Ramp(1, 2), None, "no last step"),
        (Ramp(1, 2, hold_steps=10), 10, "hold_steps"),
        (Ramp(1, 2, hold_steps=-1), 10, "hold_steps must be 0 or more"),
        (Ramp(1, 2, ramp_steps=0), 10, "ramp_steps"),
        (Ramp(1, float("nan")), 10, "finite"),
        (Ramp(1, 2, "square"), 10, "curve"),
    ],
)
def test_impossible_ramps_are_refused(ramp, total_steps, cause):
    with pytest.raises(UserError, match=cause):
        ramp.check("length", total_steps)

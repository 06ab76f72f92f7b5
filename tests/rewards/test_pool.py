import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from lit_difrl.errors import UserError
from lit_difrl.rewards import Grade, GraderPool, GraderSpec, Response, cpus
from tests.rewards.helpers import is_alive, row, wait_until

HELPERS = "tests.rewards.helpers"
EVALUATE = f"{HELPERS}.evaluate"


def evaluate(pool, *expressions, poll=None, **spec):
    rows = [row({"name": EVALUATE, **spec}, columns={"level": 3})] * len(expressions)
    return pool.grade(rows, [Response(each) for each in expressions], poll)


def constant(value, weight=1.0):
    return {"class_path": f"{HELPERS}.constant", "init_args": {"value": value}, "weight": weight}


def assert_cleared(note):
    *pids, file = note.read_text().split(maxsplit=2)
    wait_until(lambda: not any(is_alive(int(pid)) for pid in pids) and not os.path.exists(file))


def test_grades_keep_their_order_over_several_workers():
    with GraderPool(2) as pool:
        grades = evaluate(pool, "time.sleep(0.2) or 0", *map(str, range(1, 20)))
        pids = {int(grade.reward) for grade in evaluate(pool, "os.getpid()", "os.getpid()")}
    assert [grade.reward for grade in grades] == list(range(20))
    assert len(pids) == 2
    assert not any(map(is_alive, pids))


@pytest.mark.parametrize(
    "expression, grade",
    [
        ("True", Grade(1.0, True)),
        ("0.5", Grade(0.5, False)),
        ("1", Grade(1.0, True)),
        ("None", Grade()),
        ("Grade(0.25, True, 'x')", Grade(0.25, True, "x")),
        ("row.columns['level']", Grade(3.0, True)),
        ("__import__('numpy').float32(0.5)", Grade(0.5, False)),
        ("'torch' in sys.modules", Grade(0.0, False)),
    ],
)
def test_what_a_grader_may_return(pool, expression, grade):
    assert evaluate(pool, expression) == [grade]


@pytest.mark.parametrize(
    "expression, cause",
    [
        ("1 / 0", "ZeroDivisionError: division by zero (helpers.py, line"),
        ("float('nan')", "returned nan"),
        ("'1'", "returned '1'"),
        ("sys.exit(0)", "SystemExit"),
        ("die()", "the grading process died"),
    ],
)
def test_a_graders_failure_is_no_verdict_and_spares_the_next_row(pool, expression, cause):
    failed, after = evaluate(pool, expression, "True")
    assert (failed.reward, failed.correct) == (None, None)
    assert cause in failed.failure
    assert after == Grade(1.0, True)


@pytest.mark.parametrize("expression", ["spin()", "time.sleep(300)"])
def test_a_slow_grader_is_stopped_and_scores_zero(pool, expression):
    assert evaluate(pool, expression, timeout=0.05) == [
        Grade(0, False, None, f"{EVALUATE}: timed out")
    ]


def test_a_tower_of_powers_scores_zero_and_the_next_row_grades_normally(pool):
    rows = [row({"name": "math", "timeout": limit}, answer=r"\frac12") for limit in (1, None)]
    tower, after = pool.grade(rows, [Response(r"\boxed{7^{7^{7^{7^7}}}}"), Response("0.5")])
    assert (tower.reward, tower.correct, after.correct) == (0, False, True)
    golds = ["12", r"\frac{1}{2}", r"\frac{1}{", r"\frac{1}{", r"\text{Evelyn}"]
    assert pool.unparsable_answers(golds) == [r"\frac{1}{"]


def test_rewards_are_weighted_and_the_first_verdict_decides_accuracy(pool):
    rows = [
        row(constant(0.5, weight=4), "exact", answer="no"),
        row({"name": "exact", "weight": 0.5}, constant(2, weight=-1), constant(None), answer="yes"),
        row("exact", constant("broken"), answer="yes"),
        row(),
    ]
    shaped, penalised, failed, ungraded = pool.grade(rows, [Response("yes")] * 4)
    assert (shaped.reward, shaped.correct) == (2, False)
    assert (penalised.reward, penalised.correct) == (-1.5, True)
    assert failed.reward is None and "broken" in failed.failure
    assert ungraded == Grade()


def test_a_class_is_built_once_for_each_set_of_arguments(pool):
    rows = [row({"name": f"{HELPERS}.Counter", "args": {"start": n}}) for n in (0, 10, 0)]
    assert [grade.reward for grade in pool.grade(rows, [Response("")] * 3)] == [1, 11, 2]


@pytest.mark.parametrize(
    "spec, message",
    [
        ("maths", "Unknown grader 'maths'. Use math"),
        ("no_such_module.f", "Cannot import grader 'no_such_module.f'"),
        (f"{HELPERS}.one_argument", r"callable as f\(response, row\)"),
        (f"{HELPERS}.Counter", "Cannot build grader .*'start'"),
        ({"name": "code", "args": {"memory_mb": 1}}, "memory_mb must be"),
        ({"name": "exact", "ignore_case": True}, "go under init_args"),
        ({"name": "exact", "weight": float("nan")}, "weight must be a finite number"),
    ],
)
def test_a_bad_grader_is_refused_before_any_row(pool, spec, message):
    with pytest.raises(UserError, match=message):
        pool.check([GraderSpec.parse(spec)])


def test_an_interruption_kills_the_work_and_keeps_the_pool_usable(pool, tmp_path):
    note = tmp_path / "note"

    def poll():
        if note.exists():
            raise InterruptedError

    with pytest.raises(InterruptedError):
        evaluate(pool, f"hang({str(note)!r})", poll=poll)
    assert_cleared(note)
    assert evaluate(pool, "True")[0].correct


def test_nothing_outlives_a_killed_trainer(tmp_path):
    note = tmp_path / "note"
    script = f"""
from lit_difrl.rewards import GraderPool, Response
from {HELPERS} import row
GraderPool(1).grade([row({EVALUATE!r})], [Response({f"hang({str(note)!r})"!r})])
"""
    with subprocess.Popen([sys.executable, "-c", script], cwd=Path(__file__).parents[2]) as trainer:
        try:
            wait_until(note.exists)
        finally:
            trainer.kill()
    assert_cleared(note)


def test_a_worker_outlasts_a_schedulers_signals_and_is_replaced_if_killed(pool):
    pid = int(evaluate(pool, "os.getpid()")[0].reward)
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
        os.kill(pid, number)
    assert evaluate(pool, "os.getpid()")[0].reward == pid
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not is_alive(pid))
    assert evaluate(pool, "True") == [Grade(1.0, True)]


def test_a_running_pool_can_be_pickled(pool):
    evaluate(pool, "True")
    with pickle.loads(pickle.dumps(pool)) as copy:
        assert evaluate(copy, "True")[0].correct


@pytest.mark.parametrize(
    "usable, environment, workers",
    [
        (16, {}, 16),
        (16, {"WORLD_SIZE": "4"}, 4),
        (16, {"WORLD_SIZE": "64", "LOCAL_WORLD_SIZE": "8"}, 2),
        (64, {"SLURM_NTASKS_PER_NODE": "8", "SLURM_CPUS_ON_NODE": "64"}, 8),
        (8, {"SLURM_NTASKS_PER_NODE": "8", "SLURM_CPUS_ON_NODE": "64"}, 8),
        (2, {"LOCAL_WORLD_SIZE": "8"}, 1),
        (256, {}, 32),
    ],
)
def test_ranks_share_the_nodes_cpus(usable, environment, workers):
    assert cpus.workers_per_rank(usable, environment) == workers

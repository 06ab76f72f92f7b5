import csv
import random

from lit_difrl.runs.metrics import MetricsFile


def read(folder):
    with (folder / "metrics.csv").open(newline="", encoding="utf-8") as file:
        return [{k: float(v) for k, v in row.items() if v} for row in csv.DictReader(file)]


def test_the_file_equals_a_plain_table_under_any_order_of_logs_and_resumes(tmp_path):
    draw, table, step = random.Random(0), {}, 0
    logger = MetricsFile(tmp_path)
    logger.open(None)
    for number in range(600):
        step += draw.random() < 0.3
        at = step if draw.random() < 0.95 else draw.randint(0, step)
        name = draw.choice(["a", 'b,"c"', "é", f"late/{number // 100}"])
        value = draw.choice([0, 12, draw.random(), 1e-300, 1e22])
        logger.log_metrics({name: value}, at)
        table.setdefault(at, {"step": at})[name] = value
        if draw.random() < 0.7:
            logger.save()
            assert read(tmp_path) == [table[n] for n in sorted(table)]
            if draw.random() < 0.05:
                step = max(0, step - 2)
                table = {n: row for n, row in table.items() if n <= step}
                logger = MetricsFile(tmp_path)
                logger.open(step)


def test_rows_wait_while_the_file_cannot_be_written(tmp_path, caplog):
    folder = tmp_path / "run"
    logger = MetricsFile(folder)
    logger.open(None)
    folder.rename(tmp_path / "away")
    folder.touch()
    for step in (1, 2):
        logger.log_metrics({"a": step}, step)
        logger.save()
    assert caplog.text.count("Cannot write") == 1
    folder.unlink()
    (tmp_path / "away").rename(folder)
    logger.finalize("success")
    assert read(folder) == [{"step": 1, "a": 1}, {"step": 2, "a": 2}]

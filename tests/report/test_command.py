"""`lit-difrl report`, on whole, damaged and very long runs."""

import json
import re
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lit_difrl.cli.report import main
from lit_difrl.errors import UserError
from lit_difrl.report import charts
from lit_difrl.report.excerpts import read_excerpts
from lit_difrl.runs.files import read_metrics
from lit_difrl.runs.samples import samples_path
from tests.report.folders import finished_run, sample, validation, write_metrics, write_samples


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_it_writes_the_page_and_prints_its_path_without_torch(tmp_path):
    finished_run(tmp_path / "run")
    script = "import sys, lit_difrl.cli as cli; cli.main(); assert 'torch' not in sys.modules"
    printed = subprocess.check_output([sys.executable, "-c", script, "report", "run"], text=True)
    assert printed == "run/report.html\n"
    assert "80.0%" in (tmp_path / "run/report.html").read_text()


def test_several_runs_go_into_the_current_folder_or_where_out_says(tmp_path):
    runs = [str(finished_run(tmp_path / name)) for name in "ab"]
    for _ in range(2):
        main(runs)
    main([*runs, "--out", "new/both.html"])
    assert "2 runs" in (tmp_path / "report.html").read_text()
    assert (tmp_path / "new/both.html").read_text() == (tmp_path / "report.html").read_text()
    assert not list(tmp_path.glob("[ab]/report.html"))


@pytest.mark.parametrize("command", ["validate", "test"])
@pytest.mark.parametrize("given", ["scores", "scores/{}"])
def test_a_folder_of_validations_stands_for_them_all(tmp_path, given, command):
    given = given.format(command)
    for name in ("first", "second"):
        validation(tmp_path / "scores" / command / name, f"<{name}>")
    main([given])
    assert "<title>&lt;first&gt;, &lt;second&gt;" in (tmp_path / given / "report.html").read_text()


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("results.json", '{"version": 1', "results.json is damaged"),
        ("results.json", '{"version": 2}', "from a newer lit-difrl"),
        ("unfinished-0.jsonl", "", "has not finished"),
    ],
)
def test_a_validation_that_cannot_be_shown_says_why(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=message):
        main(["."])


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["nowhere"], "nowhere does not exist"),
        (["runs"], "Did you mean runs/a or runs/b"),
        (["runs/a/samples"], r"Did you mean runs/a\?"),
        (["runs/a", "--out", "runs/a/metrics.csv"], "is not a lit-difrl report"),
        (["runs/a", "runs/b"], "report.html exists, and is not a lit-difrl report"),
        (["runs/a", "--out", "runs"], "is not a lit-difrl report"),
        (["runs/a", "--out", "report.html/page.html"], "Cannot write"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_overwritten(tmp_path, argv, message):
    for name in "ab":
        finished_run(tmp_path / "runs" / name)
    (tmp_path / "report.html").write_text("<p>Someone else's")

    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    before = contents()
    with pytest.raises(UserError, match=message):
        main(argv)
    assert contents() == before


def test_half_written_rows_and_values_that_are_not_finite_are_left_out(tmp_path):
    (tmp_path / "metrics.csv").write_text("\ufeffstep,a,b\n2,nan,2\n1,1,\n3,inf,x\n4,4")
    assert read_metrics(tmp_path) == {"a": [(1, 1)], "b": [(2, 2)]}


def test_a_damaged_or_newer_sample_line_costs_only_itself(tmp_path):
    write_samples(tmp_path, 1, {"greedy": [sample("kept")]})
    path = samples_path(tmp_path, "eval", 1)
    good = json.loads(line := path.read_text())
    changes = ({"version": 2}, {"rounds": None}, {"settings": {"block_size": 0}})
    damaged = [json.dumps(good | change) + "\n" for change in changes]
    path.write_text("".join([*damaged, "[]\n", line, line[:40]]))
    [excerpt] = read_excerpts(tmp_path)["lookup / greedy"][1]
    assert "".join(excerpt["tokens"]) == "kept"


def test_the_first_rows_and_then_wrong_ones_are_shown_at_a_few_steps(tmp_path):
    samples = [sample("x", prompt=str(n), correct=n % 10 != 9) for n in range(40)]
    for step in range(9):
        write_samples(tmp_path, step, {"greedy": samples})
    shown = read_excerpts(tmp_path)["lookup / greedy"]
    assert list(shown) == [0, 2, 4, 6, 8]
    assert [int(excerpt["prompt"]) for excerpt in shown[8]] == [0, 1, 2, 3, 4, 5, 9, 19, 29]


def test_a_long_run_gives_a_small_page_that_keeps_a_gradient_spike(tmp_path):
    flat = dict.fromkeys(range(1, 20_001), 1.0)
    write_metrics(tmp_path, {"train/loss": flat, "train/grad_norm": flat | {12_345: 987.0}})
    main(["."])
    page = (tmp_path / "report.html").read_text()
    assert len(page) < 60_000 and '["12,345","987"]' in page


def test_only_the_model_and_objective_are_taken_from_the_config(tmp_path):
    model = {"policy": {"name": "a/b"}, "objective": {"class_path": "x.SFT", "init_args": "secret"}}
    (finished_run(tmp_path) / "config.yaml").write_text(json.dumps({"model": model}))
    main(["."])
    page = (tmp_path / "report.html").read_text()
    assert "SFT · a/b" in page and "secret" not in page
    assert not re.search(r"https?:|\b(src|href)=|url\(|@import", page)


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.lists(st.floats(-1e300, 1e300), min_size=1, max_size=5))
def test_any_finite_curve_stays_inside_its_frame(values):
    series = charts.Series("", list(enumerate(values)))
    chart = charts.Chart("", [series])
    assert 2 <= len(chart.y.ticks) <= 8
    for x, y in chart.path(series.points):
        assert charts.LEFT <= x <= charts.RIGHT and charts.TOP <= y <= charts.BOTTOM

"""The report in a real browser."""

import json
import re
from itertools import pairwise

import pytest

from lit_difrl.report.page import write_report
from lit_difrl.types import Grade
from tests.report.folders import (
    drafter_run,
    finished_run,
    sample,
    validation,
    write_metrics,
    write_samples,
)

MARKUP = "</script><!--<script><b id=injected>'\"&amp; {{ 7 * 7 }}"


def report(*folders):
    page = folders[0].parent / "report.html"
    write_report(list(folders), page)
    return page


def chart(page, title):
    return page.locator("figure", has=page.get_by_role("heading", name=title, exact=True))


def curves(page, title):
    """What hovering says of each point, by the curve's label."""
    return {
        series.get_attribute("data-label"): json.loads(series.get_attribute("data-readings"))
        for series in chart(page, title).locator(".series").all()
    }


def visible_text(page):
    return "".join(page.locator(".token:not(.masked)").all_text_contents())


def test_one_run_shows_its_scores_curves_schedules_and_time(tmp_path, visit):
    page = visit(report(finished_run(tmp_path / "first")))
    assert page.locator("h1").inner_text() == "first"
    headlines = " ".join(page.locator(".headlines").inner_text().split())
    assert "0.0% → 80.0% step 0 to 4 Best accuracy 90.0% at step 2" in headlines

    by_step, by_hour = (curves(page, f"Accuracy by {unit}") for unit in ("step", "GPU hour"))
    assert by_step["lookup / greedy"] == [["0", "0.0%"], ["2", "90.0%"], ["4", "80.0%"]]
    assert by_hour["lookup / fast"] == [["0", "0.0%"], ["4", "45.0%"], ["8", "40.0%"]]
    assert curves(page, "Accuracy against speed") == {
        "lookup": [["1", "80.0%", "greedy"], ["2.5", "40.0%", "fast"]]
    }
    last = {"Loss": "2", "Reward": "0.8", "Learning rate": "4e-5", "rollout.temperature": "0.25"}
    assert {title: curves(page, title)[""][-1][1] for title in last} == last
    assert curves(page, "Tokens sampled a second")[""][0] == ["1", "15"]
    titles = ["Learning rate", "Length limit, in tokens", "rollout.temperature"]
    assert page.locator("#schedules h3").all_inner_texts() == titles
    shares = page.locator(".shares li").all_inner_texts()
    assert shares == ["sampling 60%, 6.00s", "grading 10%, 1.00s", "updating 30%, 3.00s"]

    assert not chart(page, "train/logprob_gap").is_visible()
    page.locator("summary").click()
    assert chart(page, "train/logprob_gap").is_visible()


def test_the_scores_have_a_column_for_each_figure_that_any_run_has(tmp_path, visit):
    folders = [finished_run(tmp_path / "run"), validation(tmp_path / "scores", "model")]
    write_report(folders, tmp_path / "both.html")
    rows = visit(tmp_path / "both.html").locator("#evaluation tr").all()
    assert [row.locator("th, td").all_text_contents() for row in rows] == [
        ["Run", "Set", "Decoding", "Accuracy", "Tokens a round", "Tokens a forward"],
        ["run", "lookup", "greedy", "80.0%", "1", "–"],
        ["run", "lookup", "fast", "40.0%", "2.5", "–"],
        ["model", "lookup", "greedy", "50.0%", "3", "2"],
    ]


def test_a_point_is_drawn_at_its_value_and_hovering_reads_it(tmp_path, visit):
    page = visit(report(finished_run(tmp_path / "run")))
    loss = chart(page, "Loss")
    loss.scroll_into_view_if_needed()
    point = loss.locator("circle").nth(1).bounding_box()
    rule = loss.locator(".rule").nth(2)
    assert loss.locator("text").nth(2).text_content() == "4"
    centres = [box["y"] + box["height"] / 2 for box in (point, rule.bounding_box())]
    assert centres[0] == pytest.approx(centres[1], abs=1)
    page.mouse.move(point["x"], point["y"])
    assert page.locator("#tip").inner_text() == "4 (step: 2)"


def test_tokens_are_coloured_by_round_and_replayed_in_order(tmp_path, visit):
    page = visit(report(finished_run(tmp_path / "run")))
    tokens = page.locator(".token")
    assert visible_text(page) == "abcdef"
    assert page.locator(".token.opens").all_text_contents() == ["c"]
    colour = "all => all.map(token => getComputedStyle(token).backgroundColor)"
    a, b, c, d, e, f = tokens.evaluate_all(colour)
    assert b == c == e and a == f and len({a, b, d}) == 3
    page.locator("#colouring").select_option("response")
    assert len(set(tokens.evaluate_all(colour))) == 5

    page.locator("#round").fill("3")
    assert visible_text(page) == "abce"
    assert page.locator("#position").inner_text() == "round 3 of 5"

    page.locator("#round").fill("5")
    page.clock.install(time=0)
    page.clock.pause_at(3600)
    page.get_by_role("button", name="Replay").click()
    frames = [visible_text(page)]
    for _ in range(5):
        page.clock.run_for(350)
        frames.append(visible_text(page))
    assert frames == ["", "b", "ab", "abce", "abcef", "abcdef"]
    page.get_by_role("button", name="Replay").click()
    page.clock.run_for(350)
    page.get_by_role("button", name="Pause").click()
    page.clock.run_for(2000)
    assert visible_text(page) == "b"

    page.get_by_role("button", name="step 0").click()
    assert visible_text(page) == "the the" and "wrong" in page.locator(".verdict").inner_text()
    page.locator("#group").select_option("lookup / fast")
    assert visible_text(page) == "wxyz"


def test_a_drafter_run_leads_with_its_speed_and_has_no_empty_panel(tmp_path, visit):
    page = visit(report(drafter_run(tmp_path / "run")))
    assert " ".join(page.locator(".headlines").inner_text().split()).startswith(
        "Tokens a forward 1 → 1.7 step 0 to 4 Best tokens a forward 1.8 at step 2 "
        "Acceptance at depth 1 10.0% → 40.0%"
    )
    titles = ["Tokens a forward by step", "Acceptance by depth"]
    assert page.locator("#evaluation h3").all_inner_texts() == titles
    assert curves(page, titles[0]) == {"chat / greedy": [["0", "1"], ["2", "1.8"], ["4", "1.7"]]}
    last = [(label, points[-1][1]) for label, points in curves(page, titles[1]).items()]
    assert last == [("depth 1", "40.0%"), ("depth 2", "20.0%"), ("depth 10", "4.0%")]
    assert page.locator("#training h3").all_inner_texts() == ["Loss"]
    assert "rollout/tokens_per_forward" in page.locator("#others h3").all_text_contents()
    assert "ccuracy" not in page.locator("main").inner_text()


def test_the_tokens_of_one_forward_share_a_colour_and_stand_apart(tmp_path, visit):
    page = visit(report(drafter_run(tmp_path / "run")))
    tokens = page.locator(".token")
    colours = tokens.evaluate_all("all => all.map(e => getComputedStyle(e).backgroundColor)")
    assert [colours.index(colour) for colour in colours] == [0, 1, 1, 3, 3, 5, 5, 5, 5, 5]
    boxes = [token.bounding_box() for token in tokens.all()]
    gaps = [after["x"] - box["x"] - box["width"] > 2 for box, after in pairwise(boxes)]
    assert [place for place, gap in enumerate(gaps, 1) if gap] == [1, 3, 5]
    assert page.locator(".verdict").inner_text() == "10 tokens in 4 forwards"
    page.locator("#round").fill("2")
    assert (visible_text(page), page.locator("#position").inner_text()) == ("abc", "forward 2 of 4")


def test_validations_are_points_named_by_their_models(tmp_path, visit):
    first = validation(tmp_path / "0a1", "/models/org/teacher", 0.9, 1.0)
    page = visit(report(first))
    assert page.locator("h1").inner_text() == "org/teacher" and visible_text(page) == "scored"
    assert page.locator("h3").all_inner_texts() == ["Accuracy against speed"]
    assert "step" not in page.locator("main").inner_text().lower()

    others = [validation(tmp_path / n, "runs/a/best", 0.5, s) for n, s in (("1b2", 2), ("2c3", 4))]
    page = visit(report(first, *others))
    assert chart(page, "Accuracy against speed").get_attribute("data-x-label") == "tokens a forward"
    assert curves(page, "Accuracy against speed") == {
        "org/teacher: lookup": [["1", "90.0%", "greedy"]],
        "a/best (1b2): lookup": [["2", "50.0%", "greedy"]],
        "a/best (2c3): lookup": [["4", "50.0%", "greedy"]],
    }


def test_beside_a_run_that_counted_no_forwards_all_speeds_are_in_rounds(tmp_path, visit):
    page = visit(report(finished_run(tmp_path / "run"), validation(tmp_path / "0a1", "teacher")))
    assert chart(page, "Accuracy against speed").get_attribute("data-x-label") == "tokens a round"
    assert curves(page, "Accuracy against speed")["teacher: lookup"] == [["3", "50.0%", "greedy"]]
    assert list(curves(page, "Accuracy by GPU hour")) == ["run"]


def test_whatever_a_run_holds_stays_text(tmp_path, visit):
    name = MARKUP.replace("/", "")
    metrics = [MARKUP, f"eval/{name}/{name}/accuracy", f"eval/{name}/{name}/tokens_per_round"]
    folder = write_metrics(tmp_path / name, dict.fromkeys(metrics, {1: 0.5}))
    (folder / "config.yaml").write_text(json.dumps({"model": {"policy": {"name": MARKUP}}}))
    text = f"{MARKUP}\x1b[2J\x00 é🙂"
    wrong = sample(text, prompt=text, answer=text)
    wrong.grade = Grade(0.0, False, reason=text)
    write_samples(folder, 1, {name: [wrong]}, name)
    page, spelled = visit(report(folder)), MARKUP + r"\x1b[2J\x00 é🙂"
    assert page.locator("#injected").count() == 0 and page.locator("script").count() == 2
    assert page.locator(".prompt").text_content() == visible_text(page) == spelled
    assert f"expected {spelled}" in page.locator(".verdict").text_content()
    assert spelled in page.locator(".verdict span").all_text_contents()
    assert page.locator("h1").text_content() == name
    assert MARKUP in page.locator(".about").first.text_content()
    assert curves(page, "Accuracy against speed") == {name: [["0.5", "50.0%", name]]}
    assert page.locator("#others h3").all_text_contents() == [MARKUP]


def test_several_runs_share_the_charts_and_keep_their_colours(tmp_path, visit):
    first = finished_run(tmp_path / "a/run")
    second = finished_run(tmp_path / "b/run", (0.1, 0.2, 0.3), gpus=0)
    third = write_metrics(tmp_path / "c/young", {"rollout/reward": {1: 0.5}})
    page = visit(report(first, second, third))
    assert page.locator("h2.run").all_inner_texts() == ["a/run", "b/run", "c/young"]
    hours = {name: points[-1] for name, points in curves(page, "Accuracy by device hour").items()}
    assert hours == {"a/run": ["8", "80.0%"], "b/run": ["1", "30.0%"]}
    stroke = "all => all.map(line => getComputedStyle(line).stroke)"
    loss, reward = (
        chart(page, t).locator("polyline").evaluate_all(stroke) for t in ("Loss", "Reward")
    )
    assert loss == reward[:2] and len(set(reward)) == 3
    assert "b/run: lookup / fast" in page.locator("#group option").all_inner_texts()


def luminance(colour):
    channels = [int(channel) / 255 for channel in re.findall(r"\d+", colour)[:3]]
    linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels]
    return sum(w * c for w, c in zip((0.2126, 0.7152, 0.0722), linear, strict=True))


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_it_is_readable_in_both_schemes_and_on_a_phone(tmp_path, visit, scheme):
    folder = finished_run(tmp_path / ("long" * 30))
    write_samples(folder, 4, {"greedy": [sample("x" * 200, prompt="y" * 200)]})
    page = visit(report(folder), color_scheme=scheme, viewport={"width": 360, "height": 700})
    page.locator("#colouring").select_option("response")  # every hue of the ramp
    colours = "all => all.map(e => getComputedStyle(e)).map(s => [s.color, s.backgroundColor])"
    for pair in page.locator("body, .token, .together, #play").evaluate_all(colours):
        dark, light = sorted(map(luminance, pair))
        assert (light + 0.05) / (dark + 0.05) >= 4.5  # WCAG's least contrast for text
    [(ink, paper)] = page.locator("body").evaluate_all(colours)
    assert (luminance(ink) > luminance(paper)) == (scheme == "dark")
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_the_charts_need_no_script(tmp_path, visit):
    page = visit(report(finished_run(tmp_path / "run")), java_script_enabled=False)
    assert chart(page, "Loss").locator("polyline").is_visible()


def test_a_run_with_nothing_logged_says_so(tmp_path, visit):
    page = visit(report(write_metrics(tmp_path / "run", {})))
    assert page.get_by_text("no metrics yet").is_visible()

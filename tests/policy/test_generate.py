import io
import json
import re
from dataclasses import fields

import pytest
from rich.console import Console
from transformers import AutoModelForCausalLM, AutoTokenizer

from lit_difrl.cli.generate import main
from lit_difrl.cli.responses import COLOURS, coloured, print_response, speed_line
from lit_difrl.display.text import printable
from lit_difrl.errors import UserError
from lit_difrl.policy import save_policy
from lit_difrl.report.terminal import DenoisingView
from lit_difrl.sampling import Decoding
from lit_difrl.sampling.generation import load
from lit_difrl.types import Trajectory
from tests.report.terminal import left_on_screen, received, terminal
from tests.tiny import FAMILIES, TURN_END, tiny_model, tiny_tokenizer

PROMPTS = ["Hi", "{a: [1]}", "null", "What is 2+2? é"]
HOSTILE = "[red]\x1b]0;title\x07\x1b[2J\x9b\r\u202e"


@pytest.fixture(scope="module")
def student(tmp_path_factory):
    folder = tmp_path_factory.mktemp("student")
    save_policy(load(tiny_model(folder / "source", "qwen2"), block_size=4).policy, folder / "best")
    return str(folder / "best")


@pytest.fixture
def run(capsys):
    def run(*argv):
        capsys.readouterr()
        main([*map(str, argv)])
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("family", FAMILIES)
def test_shifted_blocks_of_one_equal_transformers_greedy_generate(tmp_path, run, family):
    tiny_model(tmp_path, family, eos_token_id=[258, *range(0, 256, 16)])
    options = "--json", "--temperature", 0, "--max_new_tokens", 16
    printed = run(tmp_path, *PROMPTS, "--block_size", 1, "--shift", "true", *options)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    for prompt, line in zip(PROMPTS, printed.splitlines(), strict=True):
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
        )
        output = model.generate(**inputs, do_sample=False, max_new_tokens=16)
        assert json.loads(line)["token_ids"] == output[0, inputs.input_ids.shape[1] :].tolist()
    assert run(tmp_path, *PROMPTS, *options) == printed  # an unconverted model's default


def test_json_and_piped_output_are_the_python_results(student, run):
    settings = {"max_new_tokens": 30, "steps_per_block": 2, "top_k": 50, "seed": 3}
    expected = load(student).generate(PROMPTS, **settings)
    options = [f"--{name}={value}" for name, value in settings.items()]
    assert list(map(json.loads, run(student, *PROMPTS, *options, "--json").splitlines())) == [
        {
            "text": t.text,
            "token_ids": t.token_ids[: t.length],
            "rounds": t.rounds[: t.length],
            "forwards": t.forwards,
            "stop_reason": t.stop_reason,
        }
        for t in expected
    ]
    assert any(printable(t.text) != t.text for t in expected)
    piped = "\n\n".join(printable(t.text) for t in expected) + "\n"
    assert run(student, *PROMPTS, *options) == piped


def test_the_seed_and_the_place_in_the_list_decide_the_draws(student):
    model = load(student)
    first, again, other = (model.generate(["a", "a"], max_new_tokens=8, seed=s) for s in (0, 0, 1))
    assert first == again
    assert len({tuple(t.token_ids) for t in first + other}) == 4


def test_stop_strings_are_repeated_or_listed(student, run):
    def text(*options):
        return json.loads(run(student, "Hi", "--json", "--max_new_tokens=40", *options))["text"]

    whole = text()
    stop = re.findall("[a-zA-Z]", whole)[1]
    cut = whole[: whole.index(stop)]
    assert text("--stop", stop, "--stop", "[1]") == text("--stop", f'["zzz", "{stop}"]') == cut


def test_system_turns_chats_and_template_options_reach_the_prompt(student):
    model = load(student)
    tokenizer = model.policy.tokenizer
    tokenizer.chat_template = "{{ mood }}{% for m in messages %} {{ m.content }}{% endfor %}"
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    results = model.generate(["q", chat], system="s", chat_options={"mood": "m"}, max_new_tokens=1)
    assert [tokenizer.decode(t.prompt_ids) for t in results] == ["m s q", "m s a b"]


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["Hi", "--steps_per_block", 5], r"block size \(4\)"),
        (["Hi", "--block_size", 0], "block_size must be"),
        (["Hi", "--max_new_tokens", 5000], "context of 2048"),
        (["Hi", "--device", "cuda:99"], "'cuda:99' is not available"),
        (["Hi", "--device", "gpu"], "'gpu' is not available"),
        (["\udcff"], "UTF-8"),
    ],
)
def test_a_mistake_on_the_command_line_is_named(student, run, argv, message):
    with pytest.raises(UserError, match=message):
        run(student, *argv)


def test_a_mistake_in_python_is_named(student):
    with pytest.raises(UserError, match="Unknown decoding setting do_sample"):
        load(student).generate("Hi", do_sample=True)
    with pytest.raises(UserError, match=r"generate\(\[chat\]\)"):
        load(student).generate([{"role": "user", "content": "Hi"}])


def test_help_explains_every_decoding_field(capsys):
    with pytest.raises(SystemExit):
        main(["--help"])
    shown = capsys.readouterr().out
    assert all(f"--{field.name} " in shown for field in fields(Decoding))
    assert "0 is greedy" in shown


def drawn(draw, **settings):
    console = Console(file=io.StringIO(), width=40, height=12, **settings)
    draw(console)
    return console.file.getvalue()


def view_of(prompts):
    return DenoisingView(prompts, lambda ids: "".join(map(chr, ids)), {0}, max_new_tokens=5000)


def test_the_view_shades_masks_highlights_new_tokens_and_hides_what_follows_a_stop():
    view = view_of(["Hi"])
    view.update({0: [97, None, None, None, None, None]})
    view.update({0: [97, None, 98, 0, 99, None]})
    assert drawn(lambda console: console.print(view)) == "> Hi\na░b\n\n"
    coloured = drawn(lambda c: c.print(view), force_terminal=True, color_system="standard")
    assert re.search(r"\na\x1b\[2m░\x1b\[0m\x1b\[1;7[;\d]*mb\x1b\[0m\n", coloured)


@pytest.mark.parametrize("count", [1, 2, 30])
def test_the_view_fits_the_screen_and_follows_the_newest_block(count):
    view = view_of(["a long\nprompt " * 20] * count)
    view.update({index: [97] * 4500 + [None] for index in range(count)})
    shown = drawn(lambda console: console.print(view))
    assert len(shown.splitlines()) < 12 and shown.count("░") == min(count, 3)
    assert ("and 27 more" in shown) == (count == 30)


def test_prompts_and_responses_stay_text_in_a_terminal():
    spelled = r"[red]\x1b]0;title\x07\x1b[2J\x9b\r\u202e"
    assert printable(HOSTILE + "é\t\r\n") == spelled + "é\t\n"
    view = view_of([HOSTILE[:15]])
    view.update({0: list(map(ord, HOSTILE))})
    assert drawn(lambda console: console.print(view)) == f"> {spelled[:21]}\n{spelled}\n\n"
    tokenizer = tiny_tokenizer()
    ids = tokenizer.encode(HOSTILE)
    trajectory = Trajectory([1], ids, list(range(len(ids))), [], len(ids), "length", HOSTILE)
    shown = drawn(lambda console: print_response(console, HOSTILE, trajectory, tokenizer))
    assert shown == f"> {spelled}\n{spelled}\n(cut off by --max_new_tokens)\n\n"


def test_the_speed_is_in_rounds_for_blocks_and_otherwise_in_forwards():
    made = [Trajectory([1], [2] * 8, [0, 1, 1, 0, 2, 2, 3, 4], [], 6, "length", forwards=4)]
    assert speed_line(made, 0.5, True) == "6 tokens in 3 rounds: 2.00 tokens a round, 12.0 tokens/s"
    assert speed_line(made * 2, 0.5, False) == (
        "12 tokens in 8 forwards: 1.50 tokens a forward, 24.0 tokens/s"
    )


@pytest.mark.parametrize(("text", "shown"), [("aé€\r\nb", "aé€\nb"), ("aé€", "aé€")])
def test_a_character_has_the_colour_of_the_forward_that_completed_it(text, shown):
    tokenizer = tiny_tokenizer()
    ids = [*tokenizer.encode("aé€\r\nb"), TURN_END]  # a token a byte
    forwards = [0, 0, 1, 1, 2, 2, 2, 3, 4, 4]
    result = coloured(Trajectory([1], ids, forwards, [], 10, "stop_token", text), tokenizer)
    assert result.plain == shown
    colours = [span.style for span in result.spans for _ in range(span.start, span.end)]
    assert colours == [COLOURS[n] for n in (0, 1, 2, 3, 0)][: len(shown)]


@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_terminal_colours_by_forward_unless_told_not_to(folders, monkeypatch, no_color):
    monkeypatch.setenv("NO_COLOR", no_color)
    settings = {"max_new_tokens": 40, "temperature": 0.0, "draft": "lookup"}
    [expected] = load(folders["qwen3"]).generate("Hi", **settings)
    with terminal():
        main([str(folders["qwen3"]), "Hi", *(f"--{k}={v}" for k, v in settings.items())])
    _, *response, _, _, speed = left_on_screen().split("\n")
    assert "".join(response).split() == printable(expected.text).replace("\n", "").split()
    assert speed.startswith(f"40 tokens in {expected.forwards} forwards: ")
    colours = set(re.findall(r"\x1b\[(3\d)m", received()))
    assert colours == (set() if no_color else {"32", "33", "35", "36"})

import pytest

from lit_difrl.data import Demonstration
from lit_difrl.data.encoding import encode_prompt, encode_response
from lit_difrl.errors import UserError
from tests.data.helpers import load, prompt, refusal
from tests.tiny import CHAT_TEMPLATE, END_OF_TEXT, TURN_END, tiny_tokenizer

WITH_OWN_SYSTEM = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nBe nice.<|im_end|>\n{% endif %}"
    + CHAT_TEMPLATE
)


def test_a_string_and_its_one_message_form_give_the_same_ids_with_one_bos():
    tokenizer = tiny_tokenizer()
    tokenizer.bos_token, tokenizer.add_bos_token = "<|endoftext|>", True
    tokenizer.chat_template = "{{ bos_token }}" + CHAT_TEMPLATE
    assert tokenizer.encode("x")[0] == END_OF_TEXT
    rows = load([{"prompt": "Hi {0}"}, {"messages": [{"role": "user", "content": "Hi {0}"}]}])
    text, chat = (encode_prompt(tokenizer, row) for row in rows)
    assert text == chat and text.count(END_OF_TEXT) == 1


def test_braces_are_text_unless_they_name_a_column():
    record = {"question": "Is {unit} in {1, 2}? {", "answer": "7", "unit": "kg"}
    template = "{question} ({unit}) \\boxed{} \\boxed{answer} \\frac{a}{b} {{}}"
    (row,) = load([record], template=template)
    assert prompt(row) == "Is {unit} in {1, 2}? { (kg) \\boxed{} \\boxed{answer} \\frac{a}{b} {{}}"


def test_a_misspelt_placeholder_is_reported(caplog):
    assert "every row the same prompt" in refusal("samples/gsm8k", template="{questoin}")
    load("samples/gsm8k", template="{question} {hint}")
    assert "{hint} is not a column" in caplog.text


def test_system_prompt_examples_options_and_prefill_come_in_order(tokenizer):
    (row,) = load(
        [{"question": "2+2?"}],
        system="Count.",
        template="Q: {question}",
        few_shot=[Demonstration("1+1?", "2")],
        prefill="It is",
        chat_options={
            "chat_template": CHAT_TEMPLATE + "{% if enable_thinking is false %}<no>{% endif %}",
            "enable_thinking": False,
        },
    )
    assert tokenizer.decode(encode_prompt(tokenizer, row)) == (
        "<|im_start|>system\nCount.<|im_end|>\n<|im_start|>user\nQ: 1+1?<|im_end|>\n"
        "<|im_start|>assistant\n2<|im_end|>\n<|im_start|>user\nQ: 2+2?<|im_end|>\n"
        "<|im_start|>assistant\n<no>It is"
    )


@pytest.mark.parametrize(("system", "turns"), [(None, 3), ("", 2)])
def test_an_empty_system_prompt_removes_the_templates_own(tokenizer, system, turns):
    (row,) = load([{"prompt": "x"}], system=system, chat_options={"chat_template": WITH_OWN_SYSTEM})
    assert tokenizer.decode(encode_prompt(tokenizer, row)).count("<|im_start|>") == turns


def test_chat_template_mistakes_are_explained(tokenizer, caplog):
    encode_prompt(tokenizer, load("samples/gsm8k", chat_options={"enable_thinkng": True})[0])
    assert "does not use 'enable_thinkng'" in caplog.text
    strict = {"chat_template": "{{ raise_exception('no users') }}"}
    with pytest.raises(UserError, match="refuses row 'gsm8k:1': no users"):
        encode_prompt(tokenizer, load("samples/gsm8k", chat_options=strict)[0])


@pytest.mark.parametrize("text", ["ab", "ab<|im_end|>"])
def test_a_reference_ends_in_one_stop_token(tokenizer, text):
    assert encode_response(tokenizer, text, TURN_END) == [*tokenizer.encode("ab"), TURN_END]

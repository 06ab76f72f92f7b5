import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from lit_difrl.sampling import Decoding, Request
from lit_difrl.sampling.sequence import Sequence
from lit_difrl.serving.text import TextStream
from tests.tiny import TURN_END, tiny_tokenizer

TOKENIZER = tiny_tokenizer()
ALPHABET = "ab é€😀\ufffd"


class Model:
    tokenizer, stop_ids = TOKENIZER, (TURN_END,)


def streamed(token_ids, stops, sizes, model=Model):
    """The pieces of each round, and the engine's own ending of the same tokens."""
    decoding = Decoding(max_new_tokens=len(token_ids), stop=stops)
    sequence = Sequence(0, Request([0], decoding=decoding), 1, 1)
    stream, rounds = TextStream(model.tokenizer, stops), []
    while True:
        new = token_ids[len(sequence.token_ids) :][: sizes[len(rounds) % len(sizes)]]
        sequence.token_ids += new
        sequence.logprobs += [-1.0] * len(new)
        if trajectory := sequence.ending(len(new), model):
            return [*rounds, stream.finish(trajectory)], trajectory
        rounds.append(stream.extend(sequence.token_ids, sequence.logprobs))


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    st.lists(
        st.text(ALPHABET, min_size=1, max_size=3).map(TOKENIZER.encode)
        | st.lists(st.integers(0, TURN_END), min_size=1, max_size=1),
        min_size=1,
        max_size=12,
    ),
    st.lists(st.text(ALPHABET[:-1], min_size=1, max_size=3), max_size=3),
    st.lists(st.integers(1, 5), min_size=1, max_size=4),
)
def test_the_pieces_add_up_to_the_whole_text(parts, stops, sizes):
    rounds, trajectory = streamed([token for part in parts for token in part], stops, sizes)
    pieces = [piece for some in rounds for piece in some]
    assert "".join(piece.text for piece in pieces) == trajectory.text
    assert all(trajectory.text.startswith(piece.text, piece.offset) for piece in pieces)
    if trajectory.stop_reason != "stop_string":
        assert len(pieces) == trajectory.length - (trajectory.stop_reason == "stop_token")


@pytest.mark.parametrize(
    ("text", "stops", "shown"),
    [
        ("a€b", [], ["a", "", "", "€", "b"]),
        ("abacd", ["abc"], ["", "", "ab", "ac", "d"]),
        ("xabc!", ["abc"], ["x", "", "", ""]),
    ],
)
def test_text_is_held_only_while_it_is_in_doubt(text, stops, shown):
    rounds, _ = streamed(TOKENIZER.encode(text), stops, [1])
    assert ["".join(piece.text for piece in some) for some in rounds] == shown


def test_sentencepiece_keeps_its_spaces():
    backend = Tokenizer(models.WordLevel({"▁one": 0, "▁two": 1, "s": 2}, "s"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()

    class Spaced(Model):
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)

    rounds, _ = streamed([0, 1, 2, 0], [], [1], Spaced)
    assert [piece.text for some in rounds for piece in some] == ["one", " two", "s", " one"]

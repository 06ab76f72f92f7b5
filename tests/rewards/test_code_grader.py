import base64
import json
import pickle
import zlib
from pathlib import PurePath

import pytest

from lit_difrl.errors import UserError
from lit_difrl.rewards import code_tests
from lit_difrl.rewards.outputs import same_output, same_value
from tests.rewards.helpers import grade_code, stdio

# Each shape tests a doubling on 2 and on 3, so that squaring passes half of its tests.
FUNCTION = "def double(n):\n    return n {}\n"
SCRIPT = "n = int(input())\nprint(n {})\n"
METHOD = "class Solution:\n    def double(self, n: Optional[int]):\n        return n {}\n"
ASSERTS = ["assert double(2) == 4", "assert double(3) == 6"]
STREAMS = [{"input": "2", "output": "4"}, {"input": "3\r\n", "output": "6\n"}]
CALLS = [{"args": [2], "expected": 4}, {"args": [3], "expected": [6]}]
PYTEST = """
import pytest
from solution import double

@pytest.mark.parametrize("n", [2, 3])
def test_double(n):
    assert double(n) == n + n
"""
HUMANEVAL = {
    "prompt": 'import math\n\ndef double(n):\n    """Twice n."""\n',
    "test": "def check(candidate):\n    assert candidate(2) == 4\n    assert candidate(3) == 6\n",
    "entry_point": "double",
}


def packed(value):
    return base64.b64encode(zlib.compress(pickle.dumps(value))).decode()


def typed(**tests):
    return {"tests_json": json.dumps(tests)}


SHAPES = {
    "mbpp": (
        FUNCTION,
        {"test_list": [ASSERTS[0], "assert double(3) == isqrt(36)"]}
        | {"test_imports": ["from math import isqrt"]},
    ),
    "stdio": (SCRIPT, {"test_input": ["2", "3"], "test_output": ["4", "6"], "test_time_limit": 2}),
    "test_method": (FUNCTION, {"test_method": "function", "test_list": ASSERTS, "test_input": "x"}),
    "assert list": (FUNCTION, {"tests_json": json.dumps(["three = 3", *ASSERTS])}),
    "pytest": (FUNCTION, typed(type="pytest", test_code=PYTEST)),
    "calls": (FUNCTION, typed(type="fn_call", fn_name="double", cases=CALLS)),
    "typed stdio": (SCRIPT, typed(type="stdio", cases=STREAMS)),
    "apps": (SCRIPT, {"input_output": json.dumps({"inputs": ["2", "3"], "outputs": ["4", "6"]})}),
    "livecodebench": (
        METHOD,
        {
            "public_test_cases": json.dumps(STREAMS[:1]),
            "private_test_cases": packed(json.dumps(STREAMS[1:])),
            "metadata": '{"func_name": "double"}',
        },
    ),
}


def verdicts(grades):
    assert [grade.failure for grade in grades] == [None] * len(grades)
    return [(grade.reward, grade.correct) for grade in grades]


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_gives_the_share_of_tests_passed(pool, shape):
    program, record = SHAPES[shape]
    grades = grade_code(pool, record, program.format("* 2"), program.format("** 2"))
    assert verdicts(grades) == [(1, True), (0.5, False)]


def test_partial_credit_can_be_turned_off(pool):
    programs = FUNCTION.format("* 2"), FUNCTION.format("** 2")
    grades = grade_code(pool, {"test_list": ASSERTS}, *programs, partial_credit=False)
    assert verdicts(grades) == [(1, True), (0, False)]


RIGHT, WRONG = FUNCTION.format("* 2"), FUNCTION.format("** 2")


@pytest.mark.parametrize(
    "text",
    [
        "    return n * 2\n",
        "return n * 2",
        "def double(n):\n    return math.floor(n * 2)",
        f"Sure:\r\n```python\r\n{RIGHT}```\r\nDone.",
        f"```\n{RIGHT}```",
        f"Cut off:\n```python\n{RIGHT}",
        f"```python\n{WRONG}```\nNo, rather:\n```python\n{RIGHT}```",
        f"```python\n{RIGHT}```\nUse it so:\n```python\nprint(double(int(input())))\n```",
        "```python\nTWO = 2\n```\nThen:\n```python\ndef double(n):\n    return n * TWO\n```",
        f"<think>```python\n{WRONG}```</think>{RIGHT}",
        f"{RIGHT}\nif __name__ == '__main__':\n    input()",
    ],
)
def test_the_program_is_found_in_the_response(pool, text):
    assert verdicts(grade_code(pool, HUMANEVAL, text)) == [(1, True)]


def test_a_response_continues_its_prefill(pool):
    prefill = "Here it is:\n```python\ndef double(n):\n"
    grades = grade_code(
        pool, {"test_list": ASSERTS}, "    return 2 * n\n```\nDone", prefill=prefill
    )
    assert verdicts(grades) == [(1, True)]


def test_prose_and_wrong_code_score_nothing(pool):
    grades = grade_code(pool, HUMANEVAL, "", "I cannot do that.", "def double(n:", WRONG, "pass")
    assert verdicts(grades) == [(0, False)] * 5


@pytest.mark.parametrize("shape", ["mbpp", "calls", "pytest"])
def test_a_program_that_ends_before_its_tests_passes_none(pool, shape):
    programs = [
        f"import sys\n{RIGHT}sys.exit(0)",
        f"import os\n{RIGHT}os._exit(0)",
        "import sys\ndef double(n):\n    sys.exit(0)",
        "import os\ndef double(n):\n    os._exit(0)",
    ]
    assert verdicts(grade_code(pool, SHAPES[shape][1], *programs)) == [(0, False)] * 4


def test_the_tests_after_one_that_ends_the_program_still_run(pool):
    program = "import os\ndef double(n):\n    return 6 if n == 3 else os._exit(0)"
    assert verdicts(grade_code(pool, {"test_list": ASSERTS}, program)) == [(0.5, False)]


def test_an_object_that_equals_everything_passes_nothing(pool):
    program = (
        "class Any:\n    def __eq__(self, other):\n        return True\ndouble = lambda n: Any()"
    )
    record = {"test_list": [ASSERTS[0], "assert 6 == double(3)"]}
    assert verdicts(grade_code(pool, record, program)) == [(0, False)]


@pytest.mark.parametrize(
    "program, correct",
    [
        ("import sys\nprint(4)\nsys.exit(0)", True),
        ("print(4)\nexit()", True),
        ("import os\nprint(4, flush=True)\nos._exit(0)", True),
        ("import sys\nsys.stdout.buffer.write(b'%d' % (2 * int(sys.stdin.buffer.read())))", True),
        ("print(2 * int(open(0).read()))", True),
        ("if __name__ == '__main__':\n    print(4)", True),
        ("import threading\nthreading.Timer(0.05, print, [4]).start()", True),
        ("import sys\nprint('debug', file=sys.stderr)\nprint(4)", True),
        ("import asyncio\nprint(asyncio.run(asyncio.sleep(0, 4)))", True),
        ("import numpy\nprint(numpy.ones(4, int).sum())", True),
        ("print(4)\nraise ValueError", False),
        ("import sys\nsys.exit(0)", False),
    ],
)
def test_stdin_programs_run_as_scripts(pool, program, correct):
    assert verdicts(grade_code(pool, stdio("4", "2"), program)) == [(correct, correct)]


@pytest.mark.parametrize(
    "output, expected, same",
    [
        ("1  2\r\n3\n\n", "1 2 3", True),
        ("0.6666667", "0.666666666667", True),
        ("2.0", "2", True),
        ("0.667", "0.666666666667", False),
        ("90000000000000001", "90000000000000000", False),
        ("90000000000000001.0", "90000000000000000", False),
        ("007", "7", False),
        ("1 2 3", "1 2", False),
        ("1", "1 2", False),
        ("nan", "0.5", False),
        ("yes", "YES", False),
    ],
)
def test_output_is_compared_by_tokens(output, expected, same):
    assert same_output(output, expected) is same


def test_returned_values_are_compared_in_the_same_way():
    assert same_value({"a": [0.6666667, "x"]}, {"a": [2 / 3, "x"]})
    assert not same_value([10**17 + 1], [10**17])
    assert not same_value("1", 1)
    assert not same_value([1], [1, 1])


@pytest.mark.parametrize(
    "record, message",
    [
        ({"test_input": ["1", "2"], "test_output": ["1"]}, "'test_input' has 2 inputs for 1"),
        ({"test_list": ["assert ("]}, "'test_list' is not valid Python"),
        ({"tests_json": "{oops"}, "'tests_json' is neither JSON"),
        (typed(type="other"), "'tests_json' must be a list of asserts"),
        (typed(type="fn_call", cases=CALLS), "no fn_name"),
        (stdio("1") | {"test_time_limit": "soon"}, "'test_time_limit' must be a number"),
        (HUMANEVAL | {"entry_point": "a.b"}, "'entry_point' must be a function's name"),
        ({"private_test_cases": packed(PurePath("a"))}, "holds objects, which are never loaded"),
    ],
)
def test_malformed_tests_are_refused_by_field(record, message):
    with pytest.raises(UserError, match=message):
        code_tests.tests_from_record(record)


def test_an_empty_list_of_tests_is_no_tests():
    assert code_tests.tests_from_record({"test_list": []}) is None
    assert code_tests.tests_from_record({"tests_json": "[]"}) is None

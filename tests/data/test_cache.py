import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.data.helpers import load, numbered, refusal, write

RANK = """
import sys, psutil
from lit_difrl.data import Source
from lit_difrl.data.loading import load_rows
rows = load_rows(Source("rows.jsonl"))
(items,) = {m.path for m in psutil.Process().memory_maps() if m.path.endswith("/items")}
print(rows[-1].id, "torch" in sys.modules, items)
"""


@pytest.fixture
def large():
    return write([record | {"notes": "x" * 50_000} for record in numbered(100)])


def stamp():
    (items,) = Path("cache").glob("*/*/items")
    return items.stat().st_mtime_ns


def test_ranks_that_start_together_map_one_copy_without_torch(large):
    ranks = [subprocess.Popen([sys.executable, "-c", RANK], stdout=subprocess.PIPE) for _ in "ab"]
    first, second = (rank.communicate()[0].decode() for rank in ranks)
    assert first == second and first.startswith(f"q99 False {Path('cache').resolve()}")


def test_the_cache_gives_the_same_rows_and_serves_any_prompt_format(large):
    rows = load(large)
    written = stamp()
    assert load(large, system="Be brief.")[0].messages[0]["content"] == "Be brief."
    assert stamp() == written
    first_lines = Path(large).read_text().splitlines(keepends=True)[:3]
    assert rows[:3] == list(load(write("".join(first_lines), "small.jsonl")))
    assert len(load(large, where={"answer": {"to": 9}})) == 10


def test_an_edit_of_the_same_size_and_date_is_seen(large):
    load(large)
    before = os.stat(large)
    write(Path(large).read_text().replace('"answer": 0', '"answer": 5'))
    os.utime(large, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert load(large)[0].answer == "5"


@pytest.mark.parametrize("part", ["items", "index", "summary.json"])
def test_a_cache_that_was_cut_short_is_written_again(large, part):
    load(large)
    (path,) = Path("cache").glob(f"*/*/{part}")
    os.truncate(path, path.stat().st_size // 2)
    assert load(large)[-1].id == "q99"


def test_a_cache_that_cannot_be_written_names_the_fix(large):
    write("", "cache")
    assert "set LIT_DIFRL_CACHE" in refusal(large)

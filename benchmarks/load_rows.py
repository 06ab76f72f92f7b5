"""How loading scales: the time and memory to read a file, and what each further rank costs.

    python -m benchmarks.load_rows [--rows 100000 300000 1000000] [--ranks 2]

Every figure comes from a fresh process. The shared memory is read from /proc, so this needs Linux.
"""

import argparse
import json
import multiprocessing
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from threading import Barrier

import psutil

from lit_difrl.data import Source
from lit_difrl.data.checks import find_repeats
from lit_difrl.data.loading import load_rows
from lit_difrl.data.stream import Mixture, PromptStream

MB = 1e6
STORY = "A depot stores crates of apples, pears and plums, and sends a lorry out each morning. " * 2


def write_file(path: Path, rows: int) -> None:
    with path.open("w") as file:
        for n in range(rows):
            question = f"{STORY}It has {n} crates and gets 7 more. How many has it now?"
            answer = f"It had {n} crates and got 7, so it has {n} + 7 = {n + 7}.\n#### {n + 7}"
            print(json.dumps({"question": question, "answer": answer}), file=file)


def first_batch(path: Path) -> tuple[PromptStream, float]:
    """All that stands between a file and the rows of step 1, and its seconds."""
    start = time.perf_counter()
    rows = load_rows(Source(str(path)))
    assert not list(find_repeats([rows], {}))
    stream = PromptStream([Mixture([rows])], prompts_per_step=128)
    stream.batch(1)
    return stream, time.perf_counter() - start


def first_rank(path: Path) -> tuple[float, float]:
    """Seconds and peak megabytes, with nothing cached."""
    _, seconds = first_batch(path)
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / MB


def later_rank(path: Path, cache: str, barrier: Barrier) -> tuple[float, float, float, float]:
    """Seconds; then, with all pages touched, the cache's size, this rank's share, and its heap."""
    stream, seconds = first_batch(path)
    table = stream.sources[0].table
    for number in range(0, len(table), 50):  # The kernel maps 64 kB around each page fault.
        table[number]
    barrier.wait()
    maps = psutil.Process().memory_maps()
    barrier.wait()
    cached = [each for each in maps if each.path.startswith(cache)]
    resident, share = (sum(getattr(each, size) for each in cached) for size in ("rss", "pss"))
    return seconds, resident / MB, share / MB, sum(each.anonymous for each in maps) / MB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 300_000, 1_000_000])
    parser.add_argument("--ranks", type=int, default=2)
    args = parser.parse_args()
    spawn = multiprocessing.get_context("spawn")
    print("     rows  file MB | first: s  peak MB | cached: s  mapped MB  share MB  private MB")
    for rows in args.rows:
        with (
            tempfile.TemporaryDirectory() as folder,
            ProcessPoolExecutor(args.ranks, spawn, max_tasks_per_child=1) as pool,
            spawn.Manager() as manager,
        ):
            os.environ["LIT_DIFRL_CACHE"] = folder
            path = Path(folder) / "rows.jsonl"
            write_file(path, rows)
            cold, peak = pool.submit(first_rank, path).result()
            barrier = manager.Barrier(args.ranks)
            ranks = [pool.submit(later_rank, path, folder, barrier) for _ in range(args.ranks)]
            warm, mapped, share, private = map(max, *(rank.result() for rank in ranks), [0] * 4)
            print(
                f"{rows:9,} {path.stat().st_size / MB:8.0f} | {cold:8.1f} {peak:8.0f} |"
                f" {warm:9.2f} {mapped:10.0f} {share:9.0f} {private:11.0f}",
                flush=True,
            )


if __name__ == "__main__":
    main()

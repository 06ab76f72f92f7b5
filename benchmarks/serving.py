"""`lit-difrl serve` under 32 streaming clients, which share this machine's cores.

    python -m benchmarks.serving throughput HuggingFaceTB/SmolLM2-135M-Instruct
    python -m benchmarks.serving soak

`throughput` takes turns with the same greedy requests on an engine in this process, 32 at a time,
and stops unless the texts agree. `soak` sends 2,000 requests to a tiny model, drops every tenth
after its first text, and prints the server's memory and cache as it goes.
"""

from __future__ import annotations

import argparse
import asyncio
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Thread
from typing import Any

import aiohttp
import httpx
from prometheus_client.parser import text_string_to_metric_families

import lit_difrl
from benchmarks import measure
from lit_difrl.data.loading import load_rows
from tests.tiny import tiny_model

CLIENTS = 32
Body = dict[str, Any]


@contextmanager
def server(model: str) -> Iterator[str]:
    command = [sys.executable, "-m", "lit_difrl", "serve", model, "--port", "0"]
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, **pipes) as process:
        try:
            for line in process.stdout or ():
                if address := re.search(r"Serving .* at (\S+)/v1", line):
                    break
                print(line, end="", file=sys.stderr)
            else:
                sys.exit("The server did not start.")
            # A full pipe would stop the server at its next log line.
            Thread(target=sys.stderr.writelines, args=[process.stdout], daemon=True).start()
            yield address[1]
        finally:
            process.terminate()


async def ask(url: str, bodies: list[Body], drop_every: int | None = None) -> list[str]:
    texts, queue = [""] * len(bodies), iter(enumerate(bodies))

    async def client(session: aiohttp.ClientSession) -> None:
        for index, body in queue:
            async with session.post("/v1/chat/completions", json=body | {"stream": True}) as reply:
                async for line in reply.content:
                    if line.startswith(b"data: {"):
                        texts[index] += json.loads(line[6:])["choices"][0]["delta"]["content"]
                    if texts[index] and drop_every and index % drop_every == 0:
                        break

    async with aiohttp.ClientSession(url, raise_for_status=True) as session:
        await asyncio.gather(*(client(session) for _ in range(CLIENTS)))
    return texts


def throughput(name: str, count: int, tokens: int, repeats: int) -> None:
    chats = [row.messages for row in load_rows(lit_difrl.Source("everyday", limit=count))[:]]
    decoding: Body = {"max_new_tokens": tokens, "temperature": 0.0}
    bodies = [{"messages": chat, **decoding} for chat in chats]
    model = lit_difrl.load(name, engine=lit_difrl.EngineConfig(max_active=CLIENTS))
    made = model.generate(chats, **decoding)
    with server(name) as url:

        def served() -> None:
            if asyncio.run(ask(url, bodies)) != [trajectory.text for trajectory in made]:
                sys.exit("The server's texts are not the engine's.")

        sides = {"engine": lambda: model.generate(chats, **decoding), "server": served}
        seconds = measure.medians(sides, repeats)
    total = sum(trajectory.length for trajectory in made)
    print(f"{measure.hardware()}; {len(chats)} requests, {total} tokens")
    for side, taken in seconds.items():
        print(f"{side}: {total / taken:.1f} tokens/s, {seconds['engine'] / taken:.1%}")


def metrics_when_idle(url: str) -> dict[str, float]:
    for _ in range(60):
        time.sleep(0.5)  # for the last dropped connections to be noticed
        families = text_string_to_metric_families(httpx.get(f"{url}/metrics").text)
        found = {s.name.removeprefix("lit_difrl_"): s.value for f in families for s in f.samples}
        if not found["running_responses"]:
            return found
    sys.exit("The server still decodes, though every client has left.")


def soak(count: int = 2000, part: int = 200) -> None:
    print("| Sent | Finished | Dropped | Pages in use | Resident MB |")
    with tempfile.TemporaryDirectory() as folder, server(str(tiny_model(Path(folder)))) as url:
        for first in range(0, count, part):
            bodies = [
                {"messages": [{"role": "user", "content": f"{n} " * (1 + n % 17)}], "seed": n}
                for n in range(first, first + part)
            ]
            asyncio.run(ask(url, [body | {"max_tokens": 64} for body in bodies], drop_every=10))
            now = metrics_when_idle(url)
            names = "responses_total", "dropped_responses_total", "cache_pages_used"
            cells = [first + part, *(int(now[name]) for name in names)]
            megabytes = now["process_resident_memory_bytes"] / 1e6
            print(f"| {' | '.join(map(str, cells))} | {megabytes:.1f} |", flush=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("work", choices=["throughput", "soak"])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=measure.positive, default=64, help="At most 64.")
    parser.add_argument("--tokens", type=measure.positive, default=64)
    parser.add_argument("--repeats", type=measure.positive, default=9)
    args = parser.parse_args(argv)
    if args.work == "soak":
        soak()
    else:
        throughput(args.model, args.requests, args.tokens, args.repeats)


if __name__ == "__main__":
    main()

"""The official client against a real server process."""

import json
import random
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import openai
import pytest
import torch
from safetensors.torch import load_file, save_file

import lit_difrl
from lit_difrl.sampling import Decoding, Request
from lit_difrl.sampling.generation import response_key
from tests.runs import lit_difrl as command
from tests.serving.server import KEY, serving
from tests.tiny import tiny_model, tiny_tokenizer

HELLO = [{"role": "user", "content": "Hello"}]
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
ENDLESS = {"messages": HELLO, "temperature": 0, "max_tokens": 100_000}
"""For the model of `endless`."""


@pytest.fixture(scope="module")
def server(models):
    limits = "--limits.body_bytes", 20_000, "--limits.n", 4
    with serving(models["diffusion"], "--api_key", KEY, *limits) as running:
        yield running


@pytest.fixture(scope="module")
def local(models):
    return lit_difrl.load(models["diffusion"])


def text_of(chunks):
    return "".join(chunk.choices[0].delta.content for chunk in chunks if chunk.choices)


@contextmanager
def held_open(server, body):
    """A client that sends a request, reads nothing, and then leaves."""
    content = json.dumps(body).encode()
    head = f"POST {CHAT} HTTP/1.1\r\nHost: here\r\nContent-Type: application/json\r\n"
    with socket.create_connection(("127.0.0.1", server.port)) as client:
        client.sendall(f"{head}Content-Length: {len(content)}\r\n\r\n".encode() + content)
        yield


def assert_error(response, status, words):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert words in error["message"]


@pytest.mark.parametrize("kind", ["plain", "diffusion", "drafted"])
def test_32_clients_with_their_own_settings_get_the_text_of_generate(models, kind):
    local, choose = lit_difrl.load(models[kind]), random.Random(0).choice
    extras = [{}, {"top_k": 20}, {"top_p": 0.8}]
    if kind == "diffusion":
        extras += [{"unmasking": "static", "steps_per_block": 2}, {"threshold": 0.05}]
        extras += [{"block_size": 4}]
    else:
        extras += [{"draft": "lookup", "draft_rows": 4}]
    cases = [
        {"seed": n, "temperature": choose([0, 0.7, 1.0]), "max_new_tokens": choose([5, 30, 70])}
        | {"stop": choose([[], ["e", "A!"]]), **choose(extras)}
        for n in range(32)
    ]

    def ask(n):
        if n % 2:
            return text_of(server.chat(f"Question {n}", stream=True, extra_body=cases[n]))
        return server.chat(f"Question {n}", extra_body=cases[n]).choices[0].message.content

    expected = [local.generate(f"Question {n}", **case)[0].text for n, case in enumerate(cases)]
    with serving(models[kind]) as server, ThreadPoolExecutor(32) as clients:
        assert [ask(0), ask(1)] == expected[:2]
        assert list(clients.map(ask, range(32))) == expected
        server.wait_for(responses_total=34, cache_pages_used=0)
        ratio = server.metric("generated_tokens_total") / server.metric("forwards_total")
        assert server.metric("tokens_per_forward") == pytest.approx(ratio)


def test_n_usage_and_logprobs_whole_and_streamed(server, local):
    expected = local.generate(["Hello"] * 3, seed=5, max_new_tokens=40)
    fields = {"n": 3, "seed": 5, "logprobs": True}
    whole = server.chat("Hello", max_tokens=40, **fields)
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = server.chat("Hello", max_completion_tokens=40, **fields, **options)

    assert whole.usage == last.usage and not last.choices
    assert whole.usage.prompt_tokens == len(expected[0].prompt_ids)
    assert whole.usage.completion_tokens == sum(made.length for made in expected)
    assert len({made.text for made in expected}) == 3
    for choice, made in zip(whole.choices, expected, strict=True):
        tokens = choice.logprobs.content
        assert choice.message.content == made.text == "".join(token.token for token in tokens)
        shown = made.length - (made.stop_reason == "stop_token")
        assert [x.logprob for x in tokens] == pytest.approx(made.logprobs[:shown], abs=1e-4)
        assert choice.finish_reason == ("length" if made.truncated else "stop")
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert own[0].delta.role == "assistant"
        assert [x.finish_reason for x in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        assert [x.token for part in own for x in part.logprobs.content] == [x.token for x in tokens]
    assert len(chunks) > 12


def test_a_completion_continues_text_or_token_ids(server, local):
    ids = [local.policy.tokenizer.encode(text) for text in ("Once", "upon a")]
    requests = [Request(ids[i // 2], response_key(1, i)) for i in range(4)]
    expected = [made.text for made in local.engine.generate(requests, Decoding(max_new_tokens=16))]

    def complete(prompt, **fields):
        return server.client.completions.create(model="tiny", prompt=prompt, seed=1, **fields)

    for prompt in (["Once", "upon a"], ids):
        reply = complete(prompt, n=2, logprobs=0)
        assert [choice.text for choice in reply.choices] == expected
        assert ["".join(choice.logprobs.tokens) for choice in reply.choices] == expected
        assert reply.usage.prompt_tokens == 10
    assert complete(ids[0]).choices[0].text == expected[0]
    assert "".join(chunk.choices[0].text for chunk in complete("Once", stream=True)) == expected[0]


def test_parts_roles_and_fields_that_ask_for_nothing(server, local):
    parts = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]
    reply = server.chat("Hello", max_tokens=3).choices[0].message
    turns = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]
    neutral = {"frequency_penalty": 0.0, "tools": [], "user": "me", "top_p": None}
    got = server.chat([*turns, reply.model_dump(), *HELLO], seed=2, max_tokens=9, **neutral)
    chat = [*HELLO, {"role": "assistant", "content": reply.content}, *HELLO]
    (expected,) = local.generate([chat], system="Be brief.", seed=2, max_new_tokens=9)
    assert got.choices[0].message.content == expected.text


def test_requests_with_no_seed_differ(server):
    assert len({server.chat("Hi", max_tokens=20).choices[0].message.content for _ in "abc"}) > 1


@pytest.mark.parametrize(
    "fields", [{"temperature": 1e-300}, {"top_p": 1e-300}, {"top_k": 1, "entropy_bound": 1e300}]
)
def test_settings_beyond_fp32_are_greedy_and_fail_no_batch(server, fields):
    common = {"max_tokens": 12, "unmasking": "entropy", "entropy_bound": 1e9, "seed": 2**80}
    greedy, got = (server.chat("Hi", extra_body=common | x) for x in ({"temperature": 0}, fields))
    assert got.choices[0].message.content == greedy.choices[0].message.content


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"frequency_penalty": 0.5}, 400, "frequency_penalty is not supported"),
        ({"top_logprobs": 2}, 400, "top_logprobs is not supported"),
        ({"response_format": {"type": "json_object"}}, 400, "response_format is not supported"),
        ({"temprature": 0}, 400, "temprature is not supported"),
        ({"temperature": "hot"}, 400, "temperature: Input should be a valid number"),
        ({"temperature": -1}, 400, "temperature must be 0 or more"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, 400, "two values"),
        ({"max_tokens": 2048}, 400, "context of 2048"),
        ({"n": 5}, 400, "may have 4"),
        ({"n": 10**30}, 400, "may have 4"),
        ({"stop": [""]}, 400, "stop"),
        ({"stop": ["a"] * 17}, 400, "stop: List should have at most 16"),
        ({"block_size": 8}, 400, "This server's block_size is 4"),
        ({"block_size": 0}, 400, "This server's block_size is 4"),
        ({"draft": "lookup"}, 400, "decoded by block diffusion"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "tool", "content": "1"}]}, 400, "messages.0.role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "0.type"),
        ({"messages": [{"role": "user", "content": "x" * 3000}]}, 400, "prompt has 3019 tokens"),
        ({"messages": [{"role": "user", "content": "x" * 20_000}]}, 413, "20000 bytes"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, 400, "no option 'chat_template'"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, 400, "no option 'enable_thinking'"),
        ({"model": "other"}, 404, "This server has 'tiny'"),
    ],
)
def test_what_cannot_be_honoured_is_refused(server, fields, status, words):
    for stream in (False, True):
        body = {"messages": HELLO, "stream": stream} | fields
        assert_error(server.http.post(CHAT, json=body), status, words)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"prompt": ""}, "empty"),
        ({"prompt": []}, "empty"),
        ({"prompt": [10**6]}, "token id 1000000"),
        ({"prompt": ["a"] * 5}, "may have 4"),
        ({"prompt": "a", "logprobs": 5}, "logprobs above 0"),
        ({"prompt": "a", "echo": True}, "echo is not supported"),
        ({}, "prompt: Field required"),
    ],
)
def test_a_bad_completion_is_refused(server, fields, words):
    assert_error(server.http.post(TEXT, json=fields), 400, words)


def test_bodies_and_routes_that_are_not_the_apis(server):
    def post(content, kind="application/json"):
        return server.http.post(TEXT, content=content, headers={"Content-Type": kind})

    for content in (b"", b"{", b'{"prompt": "\xff"}', rb'{"prompt": "\ud800"}', b"[" * 5000):
        assert_error(post(content), 400, "not JSON")
    assert_error(post(b"[]"), 400, "The body")
    assert_error(post(b'{"prompt": "a", "temperature": NaN}'), 400, "finite")
    assert_error(post(b'{"prompt": "a"}', "text/plain"), 415, "Content-Type")
    assert_error(post(b" " * 1000 for _ in range(21)), 413, "20000 bytes")
    assert_error(server.http.get("/chat/completions"), 404, "under /v1")
    assert_error(server.http.get(CHAT), 405, "Method Not Allowed")
    assert [model.id for model in server.client.models.list()] == ["tiny"]
    assert server.client.models.retrieve("tiny").id == "tiny"
    assert "Traceback" not in server.job.output


@pytest.mark.parametrize("key", [None, b"Bearer wrong", b"Bearer ", KEY.encode(), b"Bearer \xe9"])
def test_every_route_but_health_needs_the_key(server, key):
    headers = {"Authorization": key.strip()} if key else {}
    with httpx.Client(base_url=server.http.base_url, headers=headers, trust_env=False) as client:
        for path in ("/v1/models", "/v1/models/tiny", "/metrics", "/docs", "/health/"):
            assert_error(client.get(path), 401, "API key")
        for path in (CHAT, TEXT):
            assert_error(client.post(path, json={"messages": HELLO}), 401, "API key")
        assert client.get("/health").status_code == 200


def test_a_full_queue_refuses_at_once_and_a_client_that_leaves_frees_its_place(endless):
    limits = "--engine.max_active", 2, "--limits.queue", 1, "--limits.prompt_tokens", 40
    with serving(endless, *limits) as server:
        with (
            held_open(server, ENDLESS),
            held_open(server, ENDLESS | {"stream": True, "n": 2}),
        ):
            server.wait_for(running_responses=2, waiting_responses=1)
            with pytest.raises(openai.RateLimitError):
                server.chat("Hi")
            with pytest.raises(openai.BadRequestError, match="at most 40"):
                server.chat("x" * 40)
            assert server.metric("running_responses") == 2 and server.metric("cache_pages_used")
        server.wait_for(dropped_responses_total=3, running_responses=0, cache_pages_used=0)
        usage = [
            server.chat("Hi", max_tokens=1, extra_body={"chat_template_kwargs": options}).usage
            for options in ({}, {"greeting": "Hey"})
        ]
        assert usage[1].prompt_tokens == usage[0].prompt_tokens + 3
        assert "Traceback" not in server.job.output


@pytest.mark.parametrize("stop, code", [(signal.SIGTERM, 0), (signal.SIGINT, -signal.SIGINT)])
def test_a_signal_lets_running_requests_finish(endless, stop, code):
    with serving(endless, environment={"LIT_DIFRL_API_KEY": KEY}) as server:
        assert server.http.get("/metrics", headers={"Authorization": "x"}).status_code == 401
        chunks = iter(server.chat("Hi", stream=True, temperature=0, max_tokens=1000))
        next(chunks)
        server.job.signal(stop)
        assert len(text_of(chunks)) == 1000
        assert server.job.wait() == code and "Traceback" not in server.job.output


def test_a_stalled_body_is_refused_and_chat_options_are_defaults(endless):
    options = "--limits.body_seconds", 1, "--chat_options", "{greeting: Hey}"
    head = f"POST {CHAT} HTTP/1.1\r\nHost: here\r\nContent-Type: application/json\r\n"
    with serving(endless, *options) as server:
        with socket.create_connection(("127.0.0.1", server.port), timeout=120) as client:
            client.sendall(f"{head}Content-Length: 50\r\n\r\n{{".encode())
            assert client.recv(100).startswith(b"HTTP/1.1 408")
        default, own = (
            server.chat("Hi", max_tokens=1, extra_body={"chat_template_kwargs": options}).usage
            for options in ({}, {"greeting": ""})
        )
        assert default.prompt_tokens == own.prompt_tokens + 3
        assert server.chat([{"role": "system", "content": ""}], max_tokens=1).usage.prompt_tokens


def test_a_failed_round_is_a_500_and_the_server_goes_on(tmp_path):
    folder = tiny_model(tmp_path, "qwen2")
    weights = load_file(folder / "model.safetensors")
    (poison,) = tiny_tokenizer().encode("~")
    weights["model.embed_tokens.weight"][poison] = torch.nan
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    with serving(folder, "--engine.cache_gb", 1e-4) as server:
        with pytest.raises(openai.InternalServerError, match="not finite"):
            server.chat("~", max_tokens=4)
        with pytest.raises(openai.APIError, match="not finite"):
            list(server.chat("~", max_tokens=4, stream=True))
        with pytest.raises(openai.BadRequestError, match="cannot hold one sequence"):
            server.chat("Hi", max_tokens=2000, stream=True)
        assert server.chat("Hi", max_tokens=1).usage.completion_tokens == 1


def test_it_warns_when_exposed_without_a_key():
    # The warning comes before the model is looked for, so nothing is ever served.
    for options, warns in [([], False), (["--host", "0.0.0.0"], True)]:
        code, output = command("serve", "/no/model", "--port", 0, *options)
        assert code == 2 and "does not exist" in output
        assert ("Anyone who can reach" in output) == warns


def test_a_start_that_cannot_work_says_why(models):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for options, words in [
            (["--port", taken.getsockname()[1]], "already in use"),
            (["--port", 70000], "0-65535"),
            (["--api_key", ""], "key is empty"),
            (["--limits.n", 0], "at least 1"),
            (["--port", 0, "--draft", "model"], "needs a drafter"),
        ]:
            code, output = command("serve", models["plain"], *options)
            assert code == 2 and words in output, output

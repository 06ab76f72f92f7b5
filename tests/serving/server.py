"""A real `lit-difrl serve` process on a free port of this machine."""

import re
from contextlib import contextmanager

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from tests.runs import Job

KEY = "a-key"


class Server:
    def __init__(self, job):
        self.job = job
        job.wait_until(lambda: re.search(r"Serving .*:(\d+)/v1", job.output))
        self.port = int(re.search(r":(\d+)/v1", job.output)[1])
        url, headers = f"http://127.0.0.1:{self.port}", {"Authorization": f"Bearer {KEY}"}
        self.http = httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False)
        direct = openai.DefaultHttpxClient(trust_env=False)
        self.client = openai.OpenAI(
            base_url=f"{url}/v1", api_key=KEY, max_retries=0, http_client=direct
        )

    def chat(self, prompt, **fields):
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return self.client.chat.completions.create(model="tiny", messages=messages, **fields)

    def metric(self, name):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return sum(s.value for f in families for s in f.samples if s.name == f"lit_difrl_{name}")

    def wait_for(self, **metrics):
        self.job.wait_until(lambda: all(self.metric(k) == v for k, v in metrics.items()))


@contextmanager
def serving(model, *options, environment=None):
    arguments = "serve", model, "--port", 0, "--name", "tiny", *options
    with Job(*arguments, environment=environment) as job:
        server = Server(job)
        with server.http, server.client:
            yield server

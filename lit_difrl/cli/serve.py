"""`lit-difrl serve`: a model behind OpenAI's HTTP API."""

from __future__ import annotations

import ipaddress
import logging
import os
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

from lit_difrl.cli import model_options
from lit_difrl.cli.messages import plain_messages
from lit_difrl.errors import UserError, require
from lit_difrl.sampling import EngineConfig
from lit_difrl.serving.limits import Limits

log = logging.getLogger(__name__)

KEY_VARIABLE = "LIT_DIFRL_API_KEY"


def main(argv: list[str]) -> None:
    description = "Serve a model over OpenAI's HTTP API. Decoding options are a request's defaults."
    parser = model_options.model_parser("serve", "MODEL", description, 2048)
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="The address to listen on. 0.0.0.0: all of them.")
    add("--port", type=int, default=8000, help="0: any free one.")
    add("--api_key", help=f"What clients must send as their key. null: ${KEY_VARIABLE}, or none.")
    add("--name", help="What requests call the model. null: MODEL, as you typed it.")
    parser.add_class_arguments(Limits, "limits")
    parser.add_class_arguments(EngineConfig, "engine")
    args = parser.parse_args(argv)
    key = os.environ.get(KEY_VARIABLE) if args.api_key is None else args.api_key
    require("serve", (key is None or bool(key.strip()), "the API key is empty. Set or remove it"))
    decoding = model_options.decoding_of(args, "serve")
    limits, engine = Limits(**args.limits), EngineConfig(**args.engine)
    try:
        import uvicorn

        from lit_difrl.serving.app import build_app
    except ModuleNotFoundError as error:
        raise UserError(f"serve needs {error.name}: pip install 'lit-difrl[serve]'") from None

    # One thread loads and decodes. A second would bring its own OpenMP pool, and OpenMP's workers
    # sleep at every barrier once they outnumber the cores.
    thread = ThreadPoolExecutor(1, "engine")
    with plain_messages(), _listen(args.host, args.port) as listener, thread:
        host, port = listener.getsockname()[:2]
        if key is None and not ipaddress.ip_address(host).is_loopback:
            message = "Anyone who can reach port %d can use this model. Set --api_key or %s."
            log.warning(message, port, KEY_VARIABLE)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # or Ctrl-C would wait for a long download
        model = thread.submit(model_options.load_model, args, engine).result()
        thread.submit(model_options.warm_up, model, decoding).result()
        name = args.name or args.model
        app = build_app(
            model, thread, name, decoding, args.chat_options, limits, key and key.strip()
        )
        # uvicorn lets running requests finish, and then raises the signal again.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        log.info("Serving %s at http://%s:%d/v1", name, f"[{host}]" if ":" in host else host, port)
        uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])


def _listen(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a port in use is refused at once."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError, TypeError) as error:
        raise UserError(f"Cannot listen on --host {host} --port {port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or small chunks would wait
    return listener

"""The command, and our part in the process that answers HTTP."""

import asyncio
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import typer
from transformers.cli.serve import Serve
from transformers.cli.serving import model_manager
from transformers.cli.serving.utils import prompt_length

from cgbackend.config import Config
from cgbackend.integrations.transformers.serving import engine

_HELP = """`transformers serve`, with the model enabled and warmed up, and with continuous batching by default.

Beside its options, `--compilation-config JSON` takes those of cgbackend.enable().
"""


def serve(config: Config, arguments: Sequence[str]) -> None:
    """`arguments` are those of `transformers serve`."""
    _Server.options = engine.Options(config, must_batch="--continuous-batching" in arguments)
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command(help=_HELP)(_Server)
    command = typer.main.get_command(app)
    next(option for option in command.params if option.name == "continuous_batching").default = True
    try:
        command(list(arguments), prog_name="cgbackend serve")
    except OSError as error:  # such as a model that is not there, or a port in use
        sys.exit(f"cgbackend serve: {error}")


class _Server(Serve):
    options: engine.Options

    def run(self, *args: Any) -> None:
        if not args:  # else it has been given its socket
            asyncio.run(self._try_the_port())
        self._take_over()
        super().run(*args)

    def run_api_servers(self, count: int) -> None:
        self._take_over()
        super().run_api_servers(count)

    async def _try_the_port(self) -> None:
        """Before the warm-up, which can take minutes."""
        loop = asyncio.get_running_loop()
        (await loop.create_server(asyncio.Protocol, self.host, self.port, start_serving=False)).close()

    def _take_over(self) -> None:
        """In each process that answers HTTP. The state is what the server sends to the processes that it starts."""
        model_manager.EngineClient = _Client
        if not hasattr(self.generation_state, "cgbackend"):
            self.generation_state.cgbackend = self.options


class _Client(model_manager.EngineClient):
    async def _send_request(self, method: str, args: tuple[Any, ...], streamer: Any = None) -> Any:
        if method == "generate":
            self._adjust(*args)
        return await super()._send_request(method, args, streamer)

    def _adjust(self, inputs: dict[str, Any], settings: dict[str, Any]) -> None:
        """In place, since the server reads `finish_reason` from these settings."""
        limit, new_tokens = self.generation_state.context_length(self.model_config), settings["max_new_tokens"]
        if limit is not None and (new_tokens is None or isinstance(new_tokens, int | float)):
            room = limit - prompt_length(inputs)  # past its last position a model may raise, and end the whole batch
            settings["max_new_tokens"] = room if new_tokens is None else min(new_tokens, room)
        usual = self.generation_config
        if settings["temperature"] not in (None, 0, usual.temperature) and settings["do_sample"] == usual.do_sample:
            settings["do_sample"] = True  # OpenAI's clients have no other way to ask for it
        for name in ("stop_strings", "sequence_bias"):  # they send empty ones for none, which generate() refuses
            if not settings.get(name):
                settings.pop(name, None)
        if isinstance(bias := settings.get("sequence_bias"), dict):  # they send whole numbers, which generate() refuses
            settings["sequence_bias"] = {tokens: float(value) for tokens, value in bias.items()}

    @staticmethod
    def run_engine(load: Callable[..., Any], generation_state: Any, *args: Any) -> None:
        """The model's process. The server takes it for ready once its runner has been made."""
        options = generation_state.cgbackend
        model_manager.GenerateRunner = functools.partial(engine.OneAtATime.make, options, generation_state)
        model_manager.CBGenerateRunner = functools.partial(engine.make_batching, options, generation_state)
        super(_Client, _Client).run_engine(load, generation_state, *args)

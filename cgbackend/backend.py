"""The callable that `torch.compile(backend="cgbackend")` finds."""

import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx
from torch.nn import Parameter

from cgbackend import _torch, counters, registry, scope
from cgbackend.config import Config
from cgbackend.dropin import DropIn, compile_graph


def backend(
    gm: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | str | None = None,
) -> Callable[..., Any]:
    config = Config.from_options(options if mode is None else {"compilation_config": options, "mode": mode})
    registry.check_ops_exist(config.splitting_ops)
    weight = next((index for index, value in enumerate(example_inputs) if isinstance(value, Parameter)), None)
    with scope.entered(_scope(config, example_inputs, weight)):
        return _Compiled(compile_graph(gm, example_inputs, config), config, weight)


def _scope(config: Config, args: Sequence[Any], weight: int | None) -> scope.Scope:
    """Dynamo shows a backend no model, and gives one graph to all models of a class. A weight tells them apart."""
    return scope.Scope(() if weight is None else (counters.of(args[weight]),), config.strict, config.progress)


class _Compiled(_torch.SerializableCallable):
    """What Dynamo calls. `weight` is the position of the first parameter among its inputs."""

    def __init__(self, run: Callable[..., Any], config: Config, weight: int | None) -> None:
        self.run, self.config, self.weight = run, config, weight

    def __call__(self, *args: Any) -> Any:
        token = scope.CURRENT.set(_scope(self.config, args, self.weight))
        try:
            return self.run(*args)
        finally:
            scope.CURRENT.reset(token)

    @classmethod
    def serialize_compile_artifacts(cls, fn: Any) -> bytes:
        if not isinstance(fn.run, DropIn):
            raise RuntimeError("this graph cannot be cut into pieces, so it cannot be saved; explain() says why")
        return pickle.dumps((DropIn.serialize_compile_artifacts(fn.run), fn.weight))

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> "_Compiled":
        saved, weight = pickle.loads(data)
        run = DropIn.deserialize_compile_artifacts(saved)
        return cls(run, run.config, weight)

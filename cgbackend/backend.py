"""The callable that `torch.compile(backend="cgbackend")` finds."""

import functools
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx
from torch.nn import Parameter
from torch.utils.weak import WeakIdKeyDictionary

from cgbackend import _torch, scope
from cgbackend.config import Config
from cgbackend.dropin.graph import DropIn, compile_graph
from cgbackend.ops import registry
from cgbackend.scope import Scope
from cgbackend.session import Session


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
    with scope.entered(_session_for(config).scope_for(example_inputs, weight)):
        return _Compiled(compile_graph(gm, example_inputs, config), config, weight)


class _SharedSession(Session):
    """Dynamo shows a backend no model, and gives one graph to all models of a class. A weight tells them apart."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.without_weights = self.new_scope()
        self.by_weight = WeakIdKeyDictionary()

    def scope_for(self, args: Sequence[Any], weight: int | None) -> Scope:
        if weight is None:
            return self.without_weights
        return self.by_weight.get(args[weight]) or self.by_weight.setdefault(args[weight], self.new_scope(args[weight]))


_session_for = functools.lru_cache(64)(_SharedSession)


class _Compiled(_torch.SerializableCallable):
    """What Dynamo calls. `weight` is the position of the first parameter among its inputs."""

    def __init__(self, run: Callable[..., Any], config: Config, weight: int | None) -> None:
        self.run, self.session, self.weight = run, _session_for(config), weight

    def __call__(self, *args: Any) -> Any:
        with scope.entered(self.session.scope_for(args, self.weight)):
            return self.run(*args)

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

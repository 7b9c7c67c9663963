"""The callable that `torch.compile(backend="cgbackend")` finds."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx
from torch.nn import Parameter
from torch.utils.weak import WeakIdKeyDictionary

from cgbackend import _torch, scope
from cgbackend.cache_dir.describe import NotPortable
from cgbackend.cache_dir.folder import seal, unseal
from cgbackend.config import Config
from cgbackend.dropin.graph import DropIn, compile_graph
from cgbackend.ops import registry
from cgbackend.scope import Scope
from cgbackend.session import Session
from cgbackend.traces import pickling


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
        """For torch's ahead-of-time compilation, which checks the trace's assumptions itself."""
        graph = fn.run
        if not isinstance(graph, DropIn):
            raise RuntimeError("this graph cannot be cut into pieces, so it cannot be saved; explain() says why")
        if keys := pickling.split_op_keys(graph.trace):
            raise NotPortable(
                f"{registry.SPLIT_OPS[keys.pop()].name} is a Python function or module declared with split_op, which a "
                "saved graph cannot find again. Make it a custom op, or use cache_dir"
            )
        saved = pickling.dumps_trace(graph.trace), graph.config, graph.executor.name, fn.weight
        return seal("a graph", pickling.dumps(saved))

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> "_Compiled":
        contents = unseal("a graph", data)
        if contents is None:
            raise RuntimeError(
                "this graph was saved by another version of cgbackend, torch or Python; compile it again"
            )
        trace, config, name, weight = pickling.loads(contents)
        return cls(DropIn(pickling.loads_trace(trace, {}), config, name), config, weight)

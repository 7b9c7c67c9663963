"""The callable that `torch.compile(backend="cgbackend")` finds."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx
from torch.nn import Parameter
from torch.utils.weak import WeakIdKeyDictionary

from cgbackend import _torch, background, scope
from cgbackend.cache_dir.describe import NotPortable
from cgbackend.cache_dir.folder import seal, unseal
from cgbackend.config import Config
from cgbackend.dropin.graph import DropIn, compile_graph
from cgbackend.ops import registry
from cgbackend.program import pickling
from cgbackend.program.schedule import picker
from cgbackend.scope import Scope, strict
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
    positions = [index for index, value in enumerate(example_inputs) if isinstance(value, Parameter)]
    weights = [example_inputs[index] for index in positions]
    model = _session_for(config).model_with(weights)
    with scope.entered(model.scope_for(weights)):
        error = functools.partial(_torch.passed_on_by_dynamo, strict.StrictError)
        strict.refuse_preparing("trace the model", model.why_tracing, error)
        return _Compiled(compile_graph(gm, example_inputs, config), config, positions, _torch.trace_label())


class _Model:
    """What has run with one first weight. That is several models if they share it, as a draft and its target may."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.scopes: dict[tuple[int, ...], Scope] = {}
        self.trace_labels: set[str] = set()

    def scope_for(self, weights: Sequence[Any]) -> Scope:
        key = tuple(map(id, weights))
        if key not in self.scopes:
            self.scopes[key] = self.session.new_scope(*weights[:1], only_with=weights)
        return self.scopes[key]

    def why_tracing(self) -> str:
        return _torch.why_recompiling(self.trace_labels) or "it has not been traced yet"


class _SharedSession(Session):
    """Dynamo shows a backend no model, and gives one graph to all models of a class. Their weights tell them apart."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.without_weights = _Model(self)
        self.by_first_weight = WeakIdKeyDictionary()

    def model_with(self, weights: Sequence[Any]) -> _Model:
        if not weights:
            return self.without_weights
        return self.by_first_weight.get(weights[0]) or self.by_first_weight.setdefault(weights[0], _Model(self))


_session_for = functools.lru_cache(64)(_SharedSession)


class _Compiled(_torch.SerializableCallable):
    """What Dynamo calls. `positions` are those of the weights among its inputs."""

    def __init__(self, run: Callable[..., Any], config: Config, positions: list[int], label: str = "") -> None:
        self.run, self.positions, self.label = run, positions, label
        self.session, self.pick_weights = _session_for(config), picker(positions)

    def __call__(self, *args: Any) -> Any:
        background.collect()
        weights = self.pick_weights(args)
        model = self.session.model_with(weights)
        model.trace_labels.add(self.label)
        with scope.entered(model.scope_for(weights)):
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
        saved = pickling.dumps_trace(graph.trace), graph.config, graph.executor.name, fn.positions
        return seal("a graph", pickling.dumps(saved))

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> "_Compiled":
        contents = unseal("a graph", data)
        if contents is None:
            raise RuntimeError(
                "this graph was saved by another version of cgbackend, torch or Python; compile it again"
            )
        trace, config, name, positions = pickling.loads(contents)
        return cls(DropIn(pickling.loads_trace(trace, {}), config, name), config, positions)

"""Dynamo's guards as Python expressions, which we can evaluate, split up and save without Dynamo.

An expression reads the traced function's locals `L` and globals `G`. The trace is valid while each one gives what it
gave when the trace was made.
"""

import collections
import dis
import enum
import functools
import re
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

Layout = tuple[list[int | None], list[int | None]]
"""A tensor's sizes and strides, with None for those that may vary."""


class Compare(enum.Enum):
    VALUE = "by equality"
    OBJECT = "by identity"
    TENSOR = "by type, device and layout"


class Check(NamedTuple):
    text: str
    compare: Compare = Compare.VALUE
    layout: Layout | None = None


class UnknownGuard(Exception):
    pass


_AMBIENT = (
    "torch.is_grad_enabled()",
    "torch.is_inference_mode_enabled()",
    "torch.is_autocast_enabled('cpu')",
    "torch.is_autocast_enabled('cuda')",
    "torch.get_autocast_dtype('cpu')",  # even while it is off, since the model may turn it on
    "torch.get_autocast_dtype('cuda')",
    "torch.get_default_dtype()",
    "torch.get_num_threads()",
    "torch.utils._device.CURRENT_DEVICE",
    "torch._C._get_deterministic_algorithms()",
    "torch._C._get_fp32_precision_getter('cuda', 'matmul')",
    "torch._C._get_fp32_precision_getter('mkldnn', 'matmul')",
    "torch._C._get_cublas_allow_fp16_reduced_precision_reduction()",
    "torch._C._get_cublas_allow_bf16_reduced_precision_reduction()",
    "torch._C._is_torch_function_enabled()",
    "torch._C._len_torch_function_stack()",
    "torch._C._len_torch_dispatch_stack()",
    "torch._C._functorch.peek_interpreter_stack() is None",
    "torch.autograd.forward_ad._current_level",
    "torch._dynamo.eval_frame._stance.stance == 'force_eager'",
    "len(torch.nn.modules.module._global_forward_hooks)",
    "len(torch.nn.modules.module._global_forward_pre_hooks)",
)
"""The settings of the thread and the process. They stand in for the guards that have no source."""
_AMBIENT_GUARDS = frozenset({
    "GRAD_MODE", "DETERMINISTIC_ALGORITHMS", "GLOBAL_STATE", "TORCH_FUNCTION_STATE", "DEFAULT_DEVICE", "DUAL_LEVEL",
    "FUNCTORCH_STACK_MATCH", "AUTOGRAD_SAVED_TENSORS_HOOKS", "FSDP_TRAINING_STATE", "SHAPE_ENV",
})  # fmt: skip
_MODULE_TABLES = ("._modules", "._parameters", "._buffers")
_HOOKS = ("._forward_hooks", "._forward_pre_hooks")
_OTHER_HOOKS = re.compile(r"_hooks_with_kwargs|_hooks_always_called|_backward_(pre_)?hooks")
"""Without gradients, backward hooks do nothing. The other tables are keyed by a hook's number, which is new each time
that it is registered, so `hook_order` covers them."""
_INHERITED = re.compile(r"(?:\.__mro__\[\d+\]\.__dict__\)?\['|\.__mro__\[\d+\]\.(?!__dict__))(\w+)")
"""The name in an expression that reads an attribute from one of a class's bases."""
_IMMUTABLE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_INTERCEPTORS = ("__call__", "__getattr__", "__getattribute__")
_EQUAL_ONLY_TO_ITSELF = (type, types.ModuleType, types.CodeType, types.BuiltinFunctionType, enum.Enum, types.NoneType)


def hook_order(hooks: dict[int, Any], with_kwargs: dict[int, bool]) -> list[tuple[int, bool]]:
    """For each hook in the order of calling: its place in the order of registering, and whether it takes keywords."""
    registered = list(dict.keys(hooks))
    return [(registered.index(number), number in with_kwargs) for number in hooks]


def opaque_state(value: Any) -> Any:
    """What a trace may assume of an object that graphs take whole, such as a process group."""
    about: Any = torch._library.opaque_object.get_opaque_obj_info(type(value))
    return about.guard_fn(value) if about and about.guard_fn else None


def names_in(value: Any) -> str:
    """An object's own attributes, and those of its keys that are names. Imports add to some tables, at any time."""
    own = getattr(value, "__dict__", {}) if type(value).__dictoffset__ else {}
    tables = [own, *(own.get(table[1:], ()) for table in _MODULE_TABLES)]
    if isinstance(value, dict) and value is not sys.modules and not dict.__contains__(value, "__builtins__"):
        tables.append(dict.keys(value))
    slots = [name for name in getattr(type(value), "__slots__", ()) if hasattr(value, name)]
    return repr([sorted(name for name in table if type(name) is str) for table in (*tables, slots)])


def guard_scope(frame_globals: dict[str, Any]) -> dict[str, Any]:
    """The globals in which expressions are evaluated."""
    from torch._dynamo.guards import _get_closure_vars
    from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

    helpers = {"hook_order": hook_order, "opaque_state": opaque_state, "names_in": names_in}
    return {**SYMPY_INTERP, **_get_closure_vars(), **helpers, "G": frame_globals}


def tensor_checker(tensors: Sequence[Tensor], layouts: Sequence[Layout]) -> Callable[..., bool]:
    """One C++ call that says whether tensors are distinct, and have these ones' types, devices and layouts."""
    sizes, strides = [layout[0] for layout in layouts], [layout[1] for layout in layouts]
    checker: Any = torch._C._dynamo.guards.TensorGuards
    return checker(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def tensor_kind(tensor: Tensor) -> tuple[Any, ...]:
    """What `tensor_checker` compares besides the layout."""
    return type(tensor), tensor.dtype, tensor.device, tensor.requires_grad, str(torch._C._dispatch_keys(tensor))


def ambient_checks() -> list[Check]:
    modes = (f"type(torch._C._get_function_stack_at({i}))" for i in range(torch._C._len_torch_function_stack()))
    return [Check(text) for text in (*_AMBIENT, *modes)]


def thread_settings() -> list[Any]:
    """Their values now. Dynamo changes them as the code that it traces would."""
    backends = torch.backends.cuda
    attention = backends.flash_sdp_enabled(), backends.mem_efficient_sdp_enabled(), backends.cudnn_sdp_enabled()
    return [eval(text) for text in _AMBIENT] + [*attention, backends.math_sdp_enabled()]


def value_at(output: Any, source: Any) -> Any:
    """What a source leads to, in the call that this OutputGraph is tracing."""
    from torch._dynamo.guards import _get_closure_vars

    return source.get_value({"L": output.local_scope, "G": output.global_scope}, _get_closure_vars(), {})


def split_guards(output: Any) -> tuple[list[Any], list[Any]]:
    """The guards of a finished trace: those that Dynamo would keep, and those that it would drop."""
    from torch._dynamo.source import is_from_skip_guard_source

    kept: list[Any] = []
    dropped: list[Any] = []
    for guard in sorted(output.guards, key=lambda guard: (len(guard.name), guard.name, guard.create_fn_name())):
        other = getattr(guard.create_fn, "keywords", {}).get("source_b", guard.originating_source)
        is_dropped = is_from_skip_guard_source(guard.originating_source) or is_from_skip_guard_source(other)
        (dropped if is_dropped else kept).append(guard)
    return kept, dropped


def checks_of(output: Any, guards: list[Any], frame_locals: Any, frame_globals: dict[str, Any]) -> list[Check]:
    """For guards of the OutputGraph of a finished trace. Raises UnknownGuard."""
    from torch._dynamo.guards import _get_closure_vars

    scope, seen = {"L": frame_locals, "G": frame_globals}, {}  # type: ignore[var-annotated]
    ordered = {id(source.get_value(scope, _get_closure_vars(), seen)) for source in output.guard_on_key_order}
    translate = _Translator(output, frame_globals, ordered)
    checks: dict[tuple[str, Compare], Check] = {}
    classes: dict[type, str] = {}
    for guard in guards:
        kind, source = guard.create_fn_name(), guard.name
        if kind in _AMBIENT_GUARDS or _OTHER_HOOKS.search(source):
            continue
        if kind == "HASATTR" and not hasattr(guard.create_fn, "keywords"):  # torch 2.11 guards on the attribute itself
            text = f"hasattr({guard.originating_source.base.name}, {guard.originating_source.member!r})"
            checks[text, Compare.VALUE] = Check(text)
            continue
        try:
            value = guard.originating_source.get_value(scope, _get_closure_vars(), seen)
            checks |= {(check.text, check.compare): check for check in translate(kind, guard, value)}
        except Exception as error:
            raise UnknownGuard(f"{kind} on {source}") from error
        if isinstance(value, type):
            classes.setdefault(value, source)
        else:
            classes.setdefault(type(value), f"type({source})")
    inherited = {name for text, _ in checks for name in _INHERITED.findall(text)}
    more = *_method_checks(classes, set(output.traced_code)), *_override_checks(classes, inherited)
    found = [*checks.values(), *more]
    return [*found, *_globals_checks(found, guard_scope(frame_globals) | {"L": frame_locals})]


def _globals_checks(checks: list[Check], scope: dict[str, Any]) -> Iterator[Check]:
    """Functions with equal code may have different globals, and a trace goes on reading the first one's."""
    for check in checks:
        if check.text.endswith(".__code__") and _uses_globals(eval(check.text, scope)):
            yield Check(check.text.removesuffix("__code__") + "__globals__", Compare.OBJECT)


@functools.lru_cache(4096)
def _uses_globals(code: types.CodeType) -> bool:
    inner = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    names = {instruction.opname for instruction in dis.get_instructions(code)}
    return any(name.endswith("_GLOBAL") for name in names) or "IMPORT_NAME" in names or any(map(_uses_globals, inner))


class _Translator:
    def __init__(self, output: Any, frame_globals: dict[str, Any], ordered: set[int]) -> None:
        """`ordered` has the ids of the dicts whose order the trace depends on."""
        self.layouts, self.globals, self.ordered = output.input_source_to_sizes_strides, frame_globals, ordered

    def __call__(self, kind: str, guard: Any, value: Any) -> Iterable[Check]:
        source, options = guard.name, getattr(guard.create_fn, "keywords", {})
        match kind:
            case _ if source.endswith(_HOOKS):
                return [Check(f"hook_order({source}, {source}_with_kwargs)" if value else f"len({source})")]
            case "TYPE_MATCH" if source.endswith(_MODULE_TABLES):  # whatever is read from one has its own check
                return []
            case "TYPE_MATCH" | "FAKE_SCRIPT_TYPE_MATCH":
                return [Check(f"type({source})")]
            case "TENSOR_MATCH" if not (guard.is_specialized_nn_module() or guard.originating_source.is_dict_key()):
                return [Check(source, Compare.TENSOR, self._layout(guard))]
            case "CLOSURE_MATCH" if type(value) is types.FunctionType:
                return [Check(f"type({source})"), Check(f"{source}.__code__")]
            case "CLOSURE_MATCH" | "FUNCTION_MATCH" | "CLASS_MATCH" | "MODULE_MATCH" | "BUILTIN_MATCH":
                return [_same(source, value)]
            case "ID_MATCH" | "NN_MODULE" | "TENSOR_MATCH" | "NONE_MATCH":
                return [_same(source, value)]
            case "CONSTANT_MATCH" | "EQUALS_MATCH" | "BOOL_MATCH" | "CONSTANT_SUBCLASS_MATCH" | "DTENSOR_SPEC_MATCH":
                return _equal(source, value)
            case "NOT_NONE_MATCH" | "WEAKREF_ALIVE":
                return [Check(f"{source} is None")]
            case "HASATTR":
                return [Check(f"hasattr({source}, {options['attr']!r})")]
            case "NOT_PRESENT_IN_GENERIC_DICT":
                return [Check(f"{options['attr']!r} in {source}.__dict__")]
            case "DICT_CONTAINS" | "DICT_NOT_CONTAINS" | "SET_CONTAINS" | "SET_NOT_CONTAINS":
                return [Check(_contains(source, value, self._text(options["key"])))]
            case "SEQUENCE_LENGTH" | "EMPTY_NN_MODULE_HOOKS_DICT":
                return [Check(f"type({source})"), Check(f"len({source})")]
            case "DICT_KEYS_MATCH" if type(value) is dict and id(value) not in self.ordered and _are_literal(value):
                return [Check(f"set({source})")]
            case "DICT_KEYS_MATCH" | "DICT_VERSION" | "MAPPING_KEYS_CHECK":
                return _keys(source, value)
            case "DUPLICATE_INPUT":
                return [Check(f"{source} is {options['source_b'].name}")]
            case "TUPLE_ITERATOR_LEN":
                return [Check(f"___tuple_iterator_len({source})")]
            case "RANGE_ITERATOR_MATCH":
                return [Check(f"___normalize_range_iter({source})")]
            case "COUNT_ITERATOR_MATCH":
                return [Check(f"type({source})"), Check(f"repr({source})")]
            case "DISPATCH_KEY_SET_MATCH":
                return [Check(f"{source}.raw_repr()")]
            case "OPAQUE_OBJ_GUARD_FN_MATCH":
                return [Check(f"opaque_state({source})")]
            case "TENSOR_SUBCLASS_METADATA_MATCH":
                return [Check(f"{source}.__tensor_flatten__()[1]")]
        raise NotImplementedError(kind)

    def _layout(self, guard: Any) -> Layout:
        from torch._dynamo.guards import convert_to_concrete_values

        known = self.layouts[guard.originating_source]
        return convert_to_concrete_values(known["size"]), convert_to_concrete_values(known["stride"])

    def _text(self, key: Any) -> str:
        if _is_literal(key):
            return repr(key)
        name = f"key_{len(self.globals)}"
        self.globals[name] = key
        return f"G[{name!r}]"


def _same(source: str, value: Any) -> Check:
    plain = isinstance(value, _EQUAL_ONLY_TO_ITSELF)
    return Check(source, Compare.VALUE if plain else Compare.OBJECT)


def _equal(source: str, value: Any) -> list[Check]:
    if value is None or isinstance(value, bool):
        return [Check(f"{source} is {value}")]
    is_nan = value != value
    return [Check(f"type({source})"), Check(f"{source} != {source}" if is_nan else source)]


def _contains(source: str, container: Any, key: str) -> str:
    if type(container) in (dict, set, frozenset):
        return f"{key} in {source}"
    base = next(base for base in (dict, set, frozenset) if isinstance(container, base))
    return f"{base.__name__}.__contains__({source}, {key})"


def _keys(source: str, mapping: Any) -> list[Check]:
    plain = type(mapping) in (dict, collections.OrderedDict, types.MappingProxyType)
    text, keys = (source, mapping) if plain else (f"dict.keys({source})", dict.keys(mapping))
    if _are_literal(keys):
        return [Check(f"list({text})")]
    each = (_same(f"list({text})[{index}]", key) for index, key in enumerate(keys))
    return [Check(f"len({text})"), *(Check(c.text) if _is_literal(k) else c for c, k in zip(each, keys, strict=True))]


def _are_literal(values: Iterable[Any]) -> bool:
    return all(map(_is_literal, values))


def _is_literal(value: Any) -> bool:
    if type(value) is tuple:
        return _are_literal(value)
    return value is None or type(value) in (str, bytes, int, bool, torch.dtype)


def _inlined_methods(cls: type, traced: set[types.CodeType]) -> Iterator[str]:
    """Dynamo guards an object's class, but not the methods that it then inlines, which can be replaced as well."""
    members: Any = collections.ChainMap(*(vars(base) for base in cls.__mro__))  # type: ignore[arg-type]
    for name, member in members.items():
        function, path = (member.fget, f"{name}.fget") if isinstance(member, property) else (member, name)
        function = function.__func__ if isinstance(function, staticmethod | classmethod) else function
        inlined = isinstance(function, types.FunctionType) and function.__code__ in traced
        # FX replaces Module's own methods for a while, whenever any thread compiles.
        if inlined and member is not vars(nn.Module).get(name):
            yield path


def _method_checks(classes: dict[type, str], traced: set[types.CodeType]) -> Iterator[Check]:
    for cls, source in classes.items():
        yield from (Check(f"{source}.{path}.__code__") for path in _inlined_methods(cls, traced))


def _override_checks(classes: dict[type, str], inherited: set[str]) -> Iterator[Check]:
    """A class may gain an attribute that hides its base's, or a method that takes over its calls."""
    seen: set[tuple[type, str]] = set()
    for cls, source in classes.items():
        names = [name for name in sorted(inherited) if hasattr(cls, name)]
        for index, base in enumerate(cls.__mro__):
            can_change = not base.__flags__ & _IMMUTABLE and base not in (nn.Module, Tensor)
            for name in (*_INTERCEPTORS, *names) if can_change else ():
                if (base, name) not in seen:
                    seen.add((base, name))
                    yield Check(f"{name!r} in {source}.__mro__[{index}].__dict__")


def tensor_method_checks(names: Iterable[str]) -> list[Check]:
    """A graph calls these by name."""
    return [Check(f"torch.Tensor.{name}") for name in sorted(set(names)) if hasattr(Tensor, name)]


def size_checks(output: Any) -> Iterator[Check]:
    tracked = output.shape_env.tracked_fakes or []
    (conditions,) = output.shape_env.produce_guards_verbose(
        [item.fake for item in tracked],
        [item.source for item in tracked],
        input_contexts=[item.symbolic_context for item in tracked],
        source_ref=lambda source: source.name,
        ignore_static=True,
        langs=("python",),
    )
    return (Check(text) for text in conditions.exprs)


def autocast_dtypes() -> tuple[torch.dtype, torch.dtype]:
    return torch.get_autocast_dtype("cpu"), torch.get_autocast_dtype("cuda")


def name_autocast_dtypes(graph: fx.Graph) -> None:
    """`torch.autocast("cpu")` means the dtype that is set now. Pieces that are equal but for it must not share code."""
    scopes = [dict(zip(("cpu", "cuda"), autocast_dtypes(), strict=True))]
    for node in graph.nodes:
        if node.target is torch.amp._enter_autocast:
            device, dtype = node.args[:2]
            node.update_arg(1, dtype or scopes[-1].get(device))
            scopes.append(scopes[-1] | {device: node.args[1]})
        elif node.target is torch.amp._exit_autocast:
            scopes.pop()


def tighten_guards() -> None:
    """For a frame that Dynamo will call itself: guard against changes that it otherwise overlooks."""
    from torch._dynamo.guards import GuardBuilder, _get_closure_vars, install_guard
    from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource, TypeSource
    from torch._dynamo.symbolic_convert import InstructionTranslator

    if torch._guards.TracingContext.try_get() is None or not torch._guards.TracingContext.get().traced_code:
        return
    output = InstructionTranslator.current_tx().output
    name_autocast_dtypes(output.graph)
    dtypes = CallFunctionNoArgsSource(AttrSource(output.root_tx.import_source(__name__), autocast_dtypes.__name__))
    install_guard(dtypes.make_guard(GuardBuilder.EQUALS_MATCH))
    scope, seen = {"L": output.local_scope, "G": output.global_scope}, {}  # type: ignore[var-annotated]
    classes: dict[type, Any] = {}
    for guard in list(output.guards):
        kind, source = guard.create_fn_name(), guard.originating_source
        if kind == "EMPTY_NN_MODULE_HOOKS_DICT" and guard.name.endswith(_HOOKS):
            install_guard(source.make_guard(GuardBuilder.SEQUENCE_LENGTH))
        elif kind == "TENSOR_MATCH" and torch.__version__ < "2.12":
            # These releases skip a tensor in a dict that has not changed, unless a guard reads one of its attributes.
            install_guard(AttrSource(source, "dtype").make_guard(GuardBuilder.EQUALS_MATCH))
        elif kind == "CLOSURE_MATCH":
            function = source.get_value(scope, _get_closure_vars(), seen)
            if type(function) is types.FunctionType and _uses_globals(function.__code__):
                install_guard(AttrSource(source, "__globals__").make_guard(GuardBuilder.ID_MATCH))
        elif kind == "TYPE_MATCH" and isinstance(
            value := source.get_value(scope, _get_closure_vars(), seen), nn.Module
        ):
            classes.setdefault(type(value), TypeSource(source))
    for cls, source in classes.items():
        for name in _inlined_methods(cls, set(output.traced_code)):
            if isinstance(getattr(cls, name, None), types.FunctionType):
                install_guard(AttrSource(source, name).make_guard(GuardBuilder.CLOSURE_MATCH))

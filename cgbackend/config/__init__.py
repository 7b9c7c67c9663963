"""Every option, checked and brought to one spelling."""

import dataclasses
import difflib
import enum
import functools
import itertools
import operator
import os
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from cgbackend import _torch
from cgbackend.config import pasted
from cgbackend.config.modes import CUDAGraphMode

DEFAULT_MODE = CUDAGraphMode.FULL_AND_PIECEWISE
DEFAULT_MAX_SIZE = 512
MAX_SIZE = 65536
MAX_NUM_SIZES = 8192
OFF = "off"
COMPILERS = ("inductor", "eager")
COMPILE_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


@dataclass(frozen=True)
class Config:
    """The annotations give each field's stored form; looser spellings are accepted and converted."""

    cudagraph_mode: CUDAGraphMode | None = None
    """A mode or its name. None picks the default, which is downgraded without a warning."""
    cudagraph_capture_sizes: tuple[int, ...] | None = None
    """Token counts to capture. Read `sizes` for the ones in effect."""
    max_cudagraph_capture_size: int | None = None
    """Where the default sizes end."""
    splitting_ops: tuple[str, ...] = ()
    """Further ops to treat as attention, as `namespace::op`."""
    max_graphs: int = 8192
    """The bound on live graphs."""
    max_num_seqs: int = 256
    """The most requests in one batch."""
    num_speculative_tokens: int = 0
    """A uniform decode has at most one more token per request than this."""
    decode_context_parallel_size: int = 1
    """The number of ranks that share each request's keys."""
    capture_collectives: bool = False
    """Let collectives sit inside graphs, which all ranks must then capture together."""
    compiler: str = "inductor"
    """Or "eager", to capture without generating code."""
    rewrites: bool = True
    """Apply the speed rewrites."""
    verify: bool = False
    """Check replays against the uncaptured run."""
    cache_dir: str | None = None
    """Where traces and compiled pieces are kept for other processes: None for the user's own folder, or "off"."""
    inductor_compile_config: tuple[tuple[str, Any], ...] = ()
    """Inductor's own options for the pieces, given as a dict."""
    max_graph_bytes: int | None = None
    """The bound on graph memory, for each device."""
    strict: bool = False
    """Raise where a step would trace, compile or run in a weaker mode."""
    progress: bool = True
    """Show or log what is being traced, compiled and captured."""

    def __post_init__(self) -> None:
        for name, parse in _PARSERS.items():
            object.__setattr__(self, name, parse(name, getattr(self, name)))
        sizes, largest = self.cudagraph_capture_sizes, self.max_cudagraph_capture_size
        if sizes is not None and largest not in (None, sizes[-1]):
            raise ValueError(
                f"max_cudagraph_capture_size={largest} differs from the largest of cudagraph_capture_sizes, "
                f"{sizes[-1]}; leave it out or set it to {sizes[-1]}"
            )

    def __hash__(self) -> int:
        return hash(repr(self))  # some of Inductor's options are lists or dicts

    @functools.cached_property
    def sizes(self) -> tuple[int, ...]:
        """The token counts that get a graph, in rising order; never empty."""
        if self.cudagraph_capture_sizes is not None:
            return self.cudagraph_capture_sizes
        largest = self.max_cudagraph_capture_size or DEFAULT_MAX_SIZE
        steps = (1, 2, 4, *range(8, 256, 8), *range(256, largest, 16))
        return (*(size for size in steps if size < largest), largest)

    def shared(self) -> dict[str, Any]:
        """The options that processes must have in common to share traces, or to run as ranks of one group."""
        local = ("cache_dir", "max_graph_bytes", "strict", "progress")
        return {name: value for name, value in dataclasses.asdict(self).items() if name not in local}

    @classmethod
    def from_options(cls, options: Mapping[str, Any] | str | None) -> Self:
        """Build a Config from a dict or its JSON. Beside our options it may have Inductor's, vLLM's and a `mode`."""
        given_options, implied = pasted.translate(_by_name(options), flag)
        values: dict[str, Any] = {}
        of_mode, for_inductor = {}, {}
        for key, value in given_options.items():
            if _word(key) == "mode":
                of_mode = _options_of_mode(value)
            elif _word(key) not in _PARSERS and _word(key) in map(str.lower, _torch.inductor_defaults()):
                for_inductor[key] = value
            else:
                values[_choose("option", key, _PARSERS, also=_torch.inductor_defaults)] = value
        given = _inductor_options("inductor_compile_config", values.get("inductor_compile_config"))
        values["inductor_compile_config"] = of_mode | dict(given) | for_inductor
        return cls(**values | {name: value for name, value in implied.items() if values.get(name) is None})


def _by_name(options: Any) -> dict[Any, Any]:
    """The options with one spelling for each known name, and with those under `compilation_config` among them."""
    if isinstance(options, str):
        options = pasted.read(options)
    if options is None:
        return {}
    if not isinstance(options, Mapping):
        raise ValueError(f"options must be JSON or a mapping with keys from {', '.join(_PARSERS)}; got {options!r}")
    named: dict[Any, Any] = {}
    for key, value in options.items():
        is_known = _word(key) in _PARSERS or _word(key) in pasted.KEYS
        name = _word(key) if is_known else key
        if name in named:
            raise ValueError(f"option {name} is given twice, the second time as {key!r}")
        named[name] = value
    return _by_name(named.pop("compilation_config")) | named if "compilation_config" in named else named


def _options_of_mode(mode: object) -> dict[str, Any]:
    if mode is None:
        return {}
    spelled = _word(mode).replace("_", "-")
    if spelled not in COMPILE_MODES:
        raise ValueError(
            f"unknown mode {mode!r}; choose from {', '.join(COMPILE_MODES)}. "
            f'To choose which steps are replayed, pass options={{"cudagraph_mode": ...}}'
        )
    return _torch.options_of_mode(spelled)


def _word(value: object) -> str:
    return re.sub(r"[\s-]+", "_", value.strip().lower()) if isinstance(value, str) else ""


def _choose(what: str, value: object, choices: Iterable[str], also: Callable[[], Iterable[str]] = tuple) -> str:
    """The choice that `value` spells, whatever its case, spaces and hyphens. A hint may `also` name others."""
    by_word = {choice.lower(): choice for choice in choices}
    if _word(value) in by_word:
        return by_word[_word(value)]
    known = {name.lower(): name for name in also()} | by_word
    hint = "".join(f" (did you mean {known[close]}?)" for close in difflib.get_close_matches(_word(value), known, n=1))
    listed = f"choose from {', '.join(by_word.values())}" if len(by_word) < 30 else "see torch._inductor.list_options()"
    raise ValueError(f"unknown {what} {value!r}{hint}; {listed}")


def _mode(name: str, value: object) -> CUDAGraphMode | None:
    if value is None:
        return None
    if isinstance(value, enum.Enum):  # ours, or the enum of the same names that an engine already has
        value = value.name
    elif isinstance(value, str):
        value = re.sub(r"(?i)^\s*CUDAGraphMode\.", "", value)
    return CUDAGraphMode[_choose(name, value, CUDAGraphMode.__members__)]


_FLAGS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


def flag(name: str, value: Any) -> bool:
    """Read any flag of the public API. Text means what it says, so "false" is off, and so is None."""
    if value is None or isinstance(value, bool):
        return bool(value)
    if getattr(value, "ndim", None) == 0:  # a NumPy scalar or a 0-d tensor
        value = value.item()
    word = str(value).strip().lower()
    if word not in _FLAGS:
        raise ValueError(f"{name} must be True or False; got {value!r}")
    return _FLAGS[word]


def whole_number(name: str, value: Any, low: int = 1, high: int = 2**31 - 1) -> int:
    spells_int = isinstance(value, str) or (isinstance(value, float) and value.is_integer())
    try:
        count = int(value) if spells_int else operator.index(value)
    except (TypeError, ValueError):
        count = None
    if count is None or isinstance(value, bool) or not low <= count <= high:
        raise ValueError(f"{name} must be a whole number from {low} to {high}; got {reprlib.repr(value)}")
    return count


def _items(value: Any) -> Iterable[Any]:
    """The members of a collection or of a comma-separated string; anything else is one member."""
    if isinstance(value, str):
        return re.findall(r"""[^\s,'"]+""", value.strip().strip("[](){}"))
    if isinstance(value, bytes) or callable(value):  # an op packet iterates over its overloads' names
        return [value]
    try:
        return iter(value)
    except TypeError:
        return [value]


def _largest_size(name: str, value: object) -> int | None:
    return None if value is None else whole_number(name, value, high=MAX_SIZE)


_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


def _bytes(name: str, value: Any) -> int | None:
    if value is None:
        return None
    match = re.fullmatch(
        r"(\d+\.?\d*(?:e\+?\d\d?)?) *([kmgt]i?)?b?", re.sub(r"_|,(?=\d{3})", "", str(value)).strip().lower()
    )
    count = int(float(match[1]) * _UNITS[match[2] or ""]) if match else 0
    if count < 1:
        raise ValueError(f'{name} must be a number of bytes, at least 1, or text such as "512 MiB"; got {value!r}')
    return count


def _sizes(name: str, value: object) -> tuple[int, ...] | None:
    if value is None:
        return None
    items = list(itertools.islice(_items(value), MAX_NUM_SIZES + 1))
    if len(items) > MAX_NUM_SIZES:
        raise ValueError(f"{name} may list at most {MAX_NUM_SIZES} sizes; batches are padded, so fewer will do")
    if not items:
        raise ValueError(f'{name} is empty; leave it out for the default sizes, or set cudagraph_mode="NONE"')
    return tuple(sorted({whole_number(f"each of {name}", item, high=MAX_SIZE) for item in items}))


def _op_name(name: str, op: object) -> str:
    # Op objects have no public name attribute in common, but each prints its qualified name.
    text = re.sub(r"^<CustomOpDef\((.*)\)>$", r"\1", str(op).strip()).removeprefix("torch.ops.")
    match = re.fullmatch(r"((?!\d)\w+)(?:::|\.)(\w+)(?:\.\w+)?", text)
    if match is None:
        raise ValueError(
            f'each of {name} must be a name such as "namespace::op", an op from torch.ops or a '
            f"torch.library.custom_op; got {op!r}"
        )
    return f"{match[1]}::{match[2]}"


def _op_names(name: str, value: object) -> tuple[str, ...]:
    return () if value is None else tuple(sorted({_op_name(name, op) for op in _items(value)}))


def _folder(name: str, value: Any) -> str | None:
    if value is False or _word(value) == OFF:
        return OFF
    if value is not None and not isinstance(value, str | os.PathLike):
        raise ValueError(f'{name} must be the path of a folder, or "off"; got {value!r}')
    text = "" if value is None else os.fspath(value).strip()
    if not text:
        return None
    path = os.path.abspath(os.path.expanduser(text))
    if os.path.exists(path) and not os.path.isdir(path):
        raise ValueError(f"{name} must be a folder, but {path} is a file")
    return path


def _inductor_options(name: str, value: Any) -> tuple[tuple[str, Any], ...]:
    try:
        given = dict(value or ())
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be a dict of Inductor's options; got {value!r}") from None
    options: dict[str, Any] = {}
    for key, item in given.items():
        option = _choose("option of Inductor", key, _torch.inductor_defaults())
        default = _torch.inductor_defaults()[option]
        is_flag = isinstance(default, bool) or (default is None and _word(item) in ("true", "false"))
        if is_flag and isinstance(item, str):
            item = flag(option, item)
        elif type(default) is int and isinstance(item, str):
            item = whole_number(option, item, low=-1)
        options[option] = item
    options.pop("triton.cudagraphs", None)  # it asks for graphs, and we make them
    if options:
        _torch.check_inductor_options(options)
    return tuple(sorted(options.items()))


_PARSERS: dict[str, Callable[[str, Any], Any]] = {
    "cudagraph_mode": _mode,
    "cudagraph_capture_sizes": _sizes,
    "max_cudagraph_capture_size": _largest_size,
    "splitting_ops": _op_names,
    "max_graphs": whole_number,
    "max_num_seqs": whole_number,
    "num_speculative_tokens": functools.partial(whole_number, low=0),
    "decode_context_parallel_size": whole_number,
    "capture_collectives": flag,
    "compiler": functools.partial(_choose, choices=COMPILERS),
    "rewrites": flag,
    "verify": flag,
    "cache_dir": _folder,
    "inductor_compile_config": _inductor_options,
    "max_graph_bytes": _bytes,
    "strict": flag,
    "progress": flag,
}

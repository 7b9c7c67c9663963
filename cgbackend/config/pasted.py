"""vLLM's `--compilation-config`, as people paste it, turned into our options."""

import ast
import json
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from cgbackend import _torch

_FLAG = re.compile(r"(?:--compilation[-_]config|-cc|-O)[\s=\\]*")
_MODES = ("NONE", "STOCK_TORCH_COMPILE", "DYNAMO_TRACE_ONCE", "VLLM_COMPILE")
_COMPILERS = {"": "inductor", "inductor": "inductor", "cgbackend": "inductor", "eager": "eager"}
_WITHOUT_EFFECT = frozenset(
    [
        "compilation_time",
        "compile_cache_save_format",
        "compile_mm_encoder",
        "compile_ranges_endpoints",
        "compile_ranges_split_points",
        "compile_sizes",
        "cudagraph_copy_inputs",
        "cudagraph_decoder_replay",
        "cudagraph_mm_encoder",
        "cudagraph_num_of_warmups",
        "cudagraph_specialize_lora",
        "custom_ops",
        "debug_dump_path",
        "decode_cudagraph_capture_request_sizes",
        "decoder_replay_cudagraph_capture_sizes",
        "decoder_replay_trim_threshold",
        "disabled_custom_ops",
        "dynamic_shapes_config",
        "enabled_custom_ops",
        "encoder_compilation_time",
        "encoder_cudagraph_max_frames_per_batch",
        "encoder_cudagraph_max_token_budget",
        "encoder_cudagraph_max_vision_items_per_batch",
        "encoder_cudagraph_token_budgets",
        "fast_moe_cold_start",
        "inductor_passes",
        "ir_enable_torch_wrap",
        "local_cache_dir",
        "max_decode_cudagraph_capture_requests",
        "max_decode_cudagraph_capture_tokens",
        "max_prefill_cudagraph_capture_tokens",
        "pass_config",
        "prefill_cudagraph_capture_token_sizes",
        "static_all_moe_layers",
        "static_forward_context",
        "traced_files",
        "use_breakable_cudagraph",
        "use_inductor_graph_partition",
    ]
)
"""The keys of vLLM's CompilationConfig that steer parts of vLLM which have no counterpart here."""
KEYS = _WITHOUT_EFFECT | {
    *("compilation_config", "mode", "level", "backend", "use_inductor", "use_cudagraph", "full_cuda_graph")
}


def read(text: str) -> Any:
    """JSON or a Python dict, with or without the flag and the shell's quotes. Other text is returned as it is."""
    body = text.strip("\ufeff \t\r\n\\")
    if flag := _FLAG.match(body):
        body = body[flag.end() :]
    if body[:1] == body[-1:] == "'":
        body = body[1:-1].strip()
    elif body[:1] == body[-1:] == '"':
        body = body[1:-1].replace('\\"', '"').strip()
    if not body.startswith("{"):
        return text
    try:
        return json.loads(body)
    except json.JSONDecodeError as error:
        try:
            return ast.literal_eval(body)
        except (SyntaxError, TypeError, ValueError):
            raise ValueError(f"the options are not valid JSON: {error}") from None


def translate(options: Mapping[str, Any], flag: Callable[[str, Any], bool]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the options that are not vLLM's alone, and those of ours that vLLM's stand for.

    `flag` reads a value that is true or false.
    """
    rest, implied, ignored = {}, {}, []
    for key, value in options.items():
        if key in _WITHOUT_EFFECT:
            ignored.append(key)
        elif key in ("mode", "level") and (number := _mode_number(value)) is not None:
            if number == 0:
                implied["compiler"] = "eager"
        elif key == "backend":
            compiler = _COMPILERS.get(str(value or "").strip().lower())
            if compiler is None:
                raise ValueError(f"backend must be inductor or eager, which is what compiles the pieces; got {value!r}")
            implied.setdefault("compiler", compiler)
        elif key == "use_inductor":
            if value is not None and not flag(key, value):
                implied["compiler"] = "eager"
        elif key == "use_cudagraph":
            if value is not None and not flag(key, value):
                implied["cudagraph_mode"] = "NONE"
        elif key == "full_cuda_graph":
            if flag(key, value):
                implied.setdefault("cudagraph_mode", "FULL")
        elif key == "splitting_ops" and isinstance(value, list):
            absent = [op for op in value if _is_absent_op_of_vllm(op)]
            rest[key] = [op for op in value if op not in absent]
            ignored += [f"{op} in splitting_ops" for op in absent]
        elif not (key == "level" and value is None):
            rest[key] = value
    if ignored:
        warnings.warn(f"these options of vLLM's have no effect in cgbackend: {', '.join(ignored)}", stacklevel=4)
    return rest, implied


def _mode_number(value: Any) -> int | None:
    """None for anything but one of vLLM's compilation modes, such as a mode of `torch.compile`."""
    if value is None:
        return None
    word = str(getattr(value, "name", value)).strip().upper().removeprefix("COMPILATIONMODE.")
    return next((number for number, name in enumerate(_MODES) if word in (name, str(number))), None)


def _is_absent_op_of_vllm(op: Any) -> bool:
    if not isinstance(op, str) or not op.startswith(("vllm::", "vllm.")):
        return False
    return not _torch.op_overloads(op.replace("vllm.", "vllm::", 1))

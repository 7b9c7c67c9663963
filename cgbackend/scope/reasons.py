"""Why a step ran in the mode that it did, and what to do about it."""

import enum
from typing import Self

DEFAULT_FIX = "None needed, unless this is the model's main path: then remove the cause."


class Reason(enum.StrEnum):
    """Each is its text, and has a fix. The texts are the keys of `stats().reasons`, so they must never change."""

    fix: str

    def __new__(cls, text: str, fix: str = DEFAULT_FIX) -> Self:
        reason = str.__new__(cls, text)
        reason._value_, reason.fix = text, fix
        return reason

    def __repr__(self) -> str:
        return repr(self.value)

    # The dispatcher's.
    IDLE = "idle"
    OVERSIZE = "more tokens than the largest size", "Raise max_cudagraph_capture_size, or prefill in chunks."
    UNIFORM = "uniform decode"
    NOT_UNIFORM = "not a uniform decode"
    LONG_QUERY = "more tokens per request than num_speculative_tokens allows", "Raise num_speculative_tokens."
    MULTIMODAL = "live multimodal inputs", "Stage the embeddings and their mask as declared inputs."
    SINGLE_TOKEN_ONLY = (
        "attention captures only single-token decode",
        "Use attention with support UNIFORM_BATCH or ALWAYS.",
    )
    RANKS_DIFFER = "ranks do not share one uniform decode"
    RANK_NOT_READY = "a rank lacks the FULL graph", "Call runner.capture() on all ranks together."
    ATTENTION = (
        "attention cannot be captured",
        "Use attention that reads its lengths on the device, and declare its support.",
    )
    ATTENTION_UNIFORM_ONLY = "attention captures only uniform decode"
    DCP = "decode context parallelism keeps collectives outside graphs", "Set capture_collectives=True."

    # The executor's and the table's.
    WARM_UP = (
        "warm-up",
        "None needed: each graph's first call runs uncaptured. warm_up() and Runner.capture() do this ahead of time.",
    )
    GROWING = (
        "the context's shape changes from step to step",
        "Use a cache of fixed size that is written in place, such as transformers' static cache.",
    )
    NOTHING = "no part of the graph can be captured", "See the cuts of this graph."
    NESTED = "called inside another capture or step", "None needed: the outer capture or step takes in this work."
    CAPTURE_FAILED = "the capture failed", "Remove the cause, or declare the op that has it with support NEVER."
    PIECE_NOT_CAPTURED = (
        "a piece could not be captured, and runs between the others",
        "Remove the cause from that piece.",
    )
    OUT_OF_MEMORY = "out of memory during capture", "Lower max_cudagraph_capture_size, or leave more memory free."
    ALLOCATOR = (
        "graphs cannot keep their memory under this CUDA allocator",
        "Use torch's own caching allocator: take `backend:` out of PYTORCH_CUDA_ALLOC_CONF.",
    )
    STEP_OUT_OF_MEMORY = "the step ran out of memory, so it ran uncompiled", "Use a smaller batch, or free some memory."
    COMPILE_FAILED = (
        "a piece failed to compile and runs eagerly",
        "See the warning that was logged. If it names the cache folder, empty it or make it writable.",
    )
    GIVEN_UP = (
        "graphs keep being dropped before they are replayed",
        "Keep caches and weights alive between calls, or raise max_graphs.",
    )
    TOO_MANY_GRAPHS = "the step needs more graphs than max_graphs", "Raise max_graphs."
    TOO_MANY_BYTES = (
        "the step's graphs need more memory than max_graph_bytes",
        "Raise max_graph_bytes, or lower max_cudagraph_capture_size.",
    )
    NO_ROOM = (
        "a strict model's graphs leave no room within this one's limits",
        "Raise max_graphs or max_graph_bytes. They count the graphs of all models.",
    )
    HIDDEN = (
        "a split op keeps state that a FULL graph cannot follow",
        "Keep it in a tensor that is written in place, and pass that to the op or declare it as a Runner's input.",
    )
    EXACT_SIZES = (
        "the model is not safe to pad, so it runs at exact sizes",
        "Move the node into an op declared with split_op(filler_safe=True), or out of the model.",
    )
    SIZE_BRANCH = (
        "the model branches on a size that padding would change",
        "Make the size at which the model branches a capture size.",
    )
    NOT_AGREED = (
        "graphs with collectives need a plan that the ranks agreed on",
        "Give the Runner group=, or pass it Plans from agree().",
    )
    NOT_CAPTURED = "graphs with collectives exist only for 1 and 1 + num_speculative_tokens tokens a request"
    TOO_MANY_TRACES = (
        "the model has used up its traces, so this step runs uncompiled",
        "Pass what varies as a tensor, or use fewer variants.",
    )
    SELF_CHANGING = (
        "each step changes a Python value that the next one reads, so it runs uncompiled",
        "Keep the value in a tensor that is written in place. Appending to a list is fine.",
    )
    KEEPS_CHANGING = (
        "the model changes too often for a trace to pay off, so this step runs uncompiled",
        "Keep what changes in a tensor that is written in place, or make the calls inside warming_up().",
    )
    UNCHECKABLE = "the trace's assumptions cannot be checked without Dynamo"
    GRAPH_BREAK = (
        "the model has a graph break, so each step runs as several graphs",
        "Move what Dynamo cannot trace out of the model's forward, or into a split_op.",
    )
    COMPILER_OFF = "torch's compiler is turned off"
    OFFLOADED = (
        "the model's weights are offloaded, so it runs uncompiled",
        "Keep all weights on the device, quantised if need be. Fetching them takes longer than all that a graph saves.",
    )
    PYTHON_INPUT = "an input is a Python object", "Pass tensors and ints only."

    # Why a graph cannot be cut into pieces, and runs whole and uncaptured.
    NO_TENSORS = "the graph has no tensors that Dynamo traced"
    NOT_DENSE = (
        "a tensor is not a plain dense tensor",
        "Move sparse or nested tensors, and code that uses vmap, such as making a BlockMask, out of the compiled call.",
    )
    DEVICES = "the graph is not on the CPU or on one CUDA device"
    GLOBAL_MODE = "the graph changes a global mode for part of its work or for its caller"
    OWN_STATE = "the graph holds a module or a tensor of its own"
    NOT_AN_OP = "the graph calls something that is not a tensor op"
    SHARED_OUTPUTS = "outputs share storage in a way that cannot be rebuilt"
    RESHAPED = "a tensor's shape is changed in place"
    REBOUND = (
        "a tensor is given other memory, as by `tensor.data = other`, so the graph runs uncompiled",
        "Write it in place, as with `tensor.copy_(other)`.",
    )
    RAW_STORAGE = "a tensor's storage is addressed directly"
    SUBCLASS = (
        "a tensor subclass cannot be replaced by the tensors inside it",
        "Let the model take plain tensors out of it before they reach a split op or the result.",
    )
    SUBCLASS_CHANGES = (
        "an op changes what a tensor subclass holds, so the graph runs uncompiled",
        "Let the subclass write its inner tensors in place, or run that op outside the model.",
    )
    GRADIENTS = "the call needs gradients", "Call the model under torch.no_grad() or torch.inference_mode()."

    # What rules out FULL for every call of a trace.
    UNDECLARED_OP = (
        "FULL is ruled out by an undeclared op",
        "If the op keeps no state on the host, name it in splitting_ops or use split_op.",
    )
    COLLECTIVE = "FULL is ruled out by a collective", "Use a Runner with capture_collectives=True."
    HOST_READ = (
        "FULL is ruled out by a read of a tensor's value on the host",
        "Keep the value on the device. Use a changing float in arithmetic or comparisons only, or make it a tensor.",
    )
    OTHER_DEVICE = "FULL is ruled out by work on another device", "Move the tensor to the model's device."

    # Why `enable` replays nothing in continuous batching.
    NOT_BATCHED = (
        "continuous batching cannot use our paged attention, so transformers' own step runs",
        "Remove the cause, or call generate().",
    )
    BATCH_UNTRACED = (
        "the model is not one graph, so continuous batching runs it uncompiled",
        "Move what Dynamo cannot trace out of the model's forward and hooks, or into a split_op.",
    )

    # Why `enable` decodes on the growing cache.
    CACHE_CHOSEN = (
        "cache_implementation asks for a growing cache",
        "Leave cache_implementation out, also in the model's generation_config.",
    )
    LONG_STEP = (
        "a decode step has more tokens than a static cache takes at once",
        "Pass use_cache=True, or draft fewer tokens. A model that reads its whole sequence in each step is never FULL.",
    )
    NO_ROOM_FOR_CACHE = "there is no memory for a static cache", "Use a smaller batch, or free some memory."
    LARGE_CACHE_LEAVES = (
        "a large cache is taken out of static memory after every step",
        "Ask for `cache.get_seq_length()` and leave `cache.layers` alone between steps. Or run the loop once inside "
        "`warming_up()`, which keeps a second copy of the cache.",
    )
    CACHE_KIND = (
        "this kind of cache has no static form",
        "Pass no cache or a plain DynamicCache. If the model makes this kind itself, decode stays PIECEWISE.",
    )
    CACHE_SHAPE_SEEN = (
        "the step's inputs or outputs have the cache's length",
        "Let hooks and outputs leave the cache, masks and attention's weights alone, and pass a [batch, length] mask.",
    )
    ATTENTION_KIND = (
        "this attention cannot read a static cache",
        'Load the model with attn_implementation="sdpa" or "eager".',
    )
    STATIC_CACHE_DIFFERS = (
        "the model gives other results on a static cache",
        "The model's code must take positions and masks from the cache, not from its keys' shape.",
    )
    STATIC_CACHE_UNTRIED = (
        "the model does not say that a static cache suits it, and could not be tried on one",
        "If hooks are the cause, make the same call once before adding them.",
    )
    STATIC_CACHE_UNTRACED = (
        "the step is not one graph on a static cache, so what it would do with that cache is not known",
        "Remove the graph break. On a static cache the cache's length is a tensor, and cannot be branched on.",
    )


EXPECTED = frozenset({Reason.UNIFORM, Reason.NOT_UNIFORM, Reason.RANKS_DIFFER})
"""These explain a replay that is the best there is, so they are not counted as fallbacks."""
CHOSEN = frozenset(
    f"cudagraph_mode is {mode}" for mode in ("NONE", "PIECEWISE", "FULL", "FULL_DECODE_ONLY", "FULL_AND_PIECEWISE")
)
"""These only repeat the setting."""


def fix_for(reason: str, default: str = DEFAULT_FIX) -> str:
    """`default` is for reasons with no fix of their own, and for those that a caller of `without_full` made up."""
    return next((known.fix for known in Reason if known == reason and known.fix != DEFAULT_FIX), default)

"""From one traced prompt, compile and capture for prompts of every length, without running them."""

from collections.abc import Sequence
from typing import Any

from cgbackend.dispatch.rules import FULL, PIECEWISE
from cgbackend.dispatch.sizes import best_sizes
from cgbackend.dropin.graph import DropIn
from cgbackend.graphs import verify
from cgbackend.graphs.routes import Route
from cgbackend.passes.shapes import condition_test, symbols_in
from cgbackend.program.schedule import Sizes


def prepare(graph: DropIn, args: Sequence[Any], extra_tokens: range, most_graphs: int) -> list[int]:
    """`args` are the inputs of one prompt. Others may be longer by any of `extra_tokens`, which starts at 0.

    Returns those of them that are now prepared for. Fewer capture sizes are used if all would pass `most_graphs`.
    """
    executor, sizes = graph.executor, graph.executor.read_sizes(args)
    longer = _longer_sizes(graph, sizes, extra_tokens)
    if len(longer) > 1:
        _choose_capture_sizes(graph, args, list(longer.values()), most_graphs)
    routes: dict[Any, Route] = {}
    with graph.without_autograd():
        for other in longer.values():
            step = graph.plan_step(other, True, True)
            route = step.routes[0]
            executor.refuse_fallback(step.reason)
            if (route.mode, route.key) not in routes:
                routes[route.mode, route.key] = route
                program = executor.variants.get(route.mode, route.whole, args).program
                distinct = list({id(each.code): each for each in program.stages}.values())
            for each in distinct:  # Inductor's code may hold for only some of the lengths that the trace does
                each.code.at(each.sizes((each.captured and route.padded) or other))
        for route in reversed(routes.values()):  # the largest first, so that the others fit in its part of the pool
            written = [args[index] for index in executor.variants.written]
            executor.capture_ahead(args, sizes, route, verify.preserved(written, graph.trace.device))
    return list(longer)


def order_code(graph: DropIn, args: Sequence[Any]) -> None:
    """Ask for the code of a prompt's pieces."""
    sizes = graph.executor.read_sizes(args)
    route = graph.plan_step(sizes, True, True).routes[0]
    with graph.without_autograd():
        graph.executor.variants.get(route.mode, route.whole, args).program.functions(sizes, route.padded or sizes)


def _longer_sizes(graph: DropIn, sizes: Sizes, extra_tokens: range) -> dict[int, Sizes]:
    """The sizes of each longer prompt for which the trace holds. The mask's length grows along with the tokens'."""
    symbols, index = list(graph.trace.symbols), graph.padded_index
    batch = symbols_in([graph.axes.batch])
    # A FULL graph of a prompt is for its exact sizes, and so needs that very prompt's inputs.
    if index is None or symbols[index] in batch or graph.dispatcher.mode is FULL:
        return {0: sizes}
    grows = [size == sizes[index] and symbol not in batch for symbol, size in zip(symbols, sizes, strict=True)]
    holds = condition_test(symbols, graph.trace.conditions)
    each = {
        extra: tuple(size + extra * grown for size, grown in zip(sizes, grows, strict=True)) for extra in extra_tokens
    }
    return {extra: other for extra, other in each.items() if extra == 0 or holds(*other)}


def _choose_capture_sizes(graph: DropIn, args: Sequence[Any], prompts: list[Sizes], most_graphs: int) -> None:
    index, batch = graph.padded_index, graph.token_counts(*prompts[0])[0]
    assert index is not None
    routes = [(sizes, graph.plan_step(sizes, True, True).routes[0]) for sizes in prompts]
    padded = [
        (sizes[index], route.padded[index]) for sizes, route in routes if route.mode is PIECEWISE and route.padded
    ]
    if not padded or batch in graph.fewer_sizes:
        return
    pieces = graph.executor.variants.get(PIECEWISE, False, args).program.num_graphs
    affordable = max(most_graphs // max(pieces, 1), 1)
    if len({size for _, size in padded}) > affordable:
        # Weighting by 1 / length keeps the padding small in proportion, and not just in tokens.
        traffic = dict.fromkeys((size for _, size in padded), 0)
        for length, size in padded:
            traffic[size] += padded[-1][0] // length
        graph.fewer_sizes[batch] = best_sizes(traffic, affordable)
        graph.plan_step.cache_clear()

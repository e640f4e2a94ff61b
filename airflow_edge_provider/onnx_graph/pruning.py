"""Removing what no output depends on. ONNX Runtime's optimizer keeps such nodes, and runs them."""

from __future__ import annotations

from onnx import GraphProto


def prune(graph: GraphProto) -> bool:
    """Drop dead nodes, in the bodies of control flow too, and their weights. True if there were any."""
    return _prune(graph)[1]


def _prune(graph: GraphProto) -> tuple[set[str], bool]:
    """The names that the graph still reads, and whether it changed."""
    # Files are not always in topological order, whatever the standard says.
    makers = {name: index for index, node in enumerate(graph.node) for name in node.output if name}
    needed = {value.name for value in graph.output}
    pending, alive, changed = list(needed), set(), False
    while pending:
        index = makers.get(pending.pop())
        if index is None or index in alive:
            continue
        alive.add(index)
        reads = set(graph.node[index].input)
        for attribute in graph.node[index].attribute:
            for body in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                inner, pruned = _prune(body)
                reads, changed = reads | inner, changed or pruned
        pending += reads - needed
        needed |= reads
    for index in sorted(set(range(len(graph.node))) - alive, reverse=True):
        del graph.node[index]
        changed = True
    kept = needed | {value.name for value in graph.input}
    for items in (graph.initializer, graph.value_info):
        for index in reversed(range(len(items))):
            if items[index].name not in kept:
                del items[index]
    return needed, changed

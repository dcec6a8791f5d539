"""Decides which values are materialized. All others are inlined into the kernels that need them.

Inlining is always legal, since a fusible primitive is a pure function of an index. So legality
is only the short list in `_must_store`. The rest is a score: inlining saves a store and a load,
and costs the work that it repeats, which `recomputation` measures on the scheduled kernel.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from anyshape.fusion.cpu_templates import AttentionGroup, MatmulGroup
from anyshape.fusion.device_templates import BlockAttentionGroup, BlockMatmulGroup
from anyshape.fusion.elements import Elements, MustStoreError
from anyshape.fusion.gathered_rows import gathered_rows
from anyshape.fusion.groups import ConcatGroup, Group, LoopGroup, StandaloneGroup
from anyshape.fusion.masks import cheap_masks
from anyshape.fusion.materialization import Materialization
from anyshape.fusion.patterns import Patterns
from anyshape.fusion.recomputation import recomputed_values
from anyshape.fusion.structural_keys import Lowered, structural_key
from anyshape.fusion.window_layouts import is_read_piecemeal, stored_for_windows
from anyshape.graph import Graph, Kind, Module, Node, Value
from anyshape.loops import Buffer, Kernel
from anyshape.loops.broadcasts import broadcast_scalars
from anyshape.loops.terms import Checked, postorder, walk
from anyshape.loops.verifier import verify_terms
from anyshape.primitives.base import Fusible, Standalone
from anyshape.primitives.control import Control
from anyshape.primitives.indexing import Gather, Take
from anyshape.primitives.linear_quantization import dequantizes_bytes
from anyshape.primitives.matmul import BlockMatMul, MatMul, StridedMatMul, TiledMatMul, VisibleKeys
from anyshape.primitives.pointwise import Bitcast, Cast, Pointwise
from anyshape.primitives.sources import Constant
from anyshape.primitives.views import (
    Broadcast,
    Concat,
    Copy,
    Reshape,
    Transpose,
    View,
    Window,
    behind_reshapes,
    unbroadcast,
)
from anyshape.target import TargetMachine

_DEEPEST_INLINING = 40
_MOST_INLINED_PIECES = 4
_MOST_SIBLINGS = 4
_SIBLING_DISTANCE = 4


@dataclass(frozen=True)
class Fused:
    """A fused group. Its kernel is None if all its results are empty in every call."""

    roots: tuple[Value, ...]
    members: tuple[Value, ...]
    kernel: Kernel | None  # groups with the same structural key share one
    values: dict[Buffer, Value]  # what its buffers hold here


@dataclass(frozen=True)
class FusedGraph:
    graph: Graph
    storage: Materialization
    steps: list[Fused | Node]  # the nodes are control operations
    regions: dict[Graph, FusedGraph]  # those of the control operations


@dataclass(frozen=True)
class FusedModule:
    module: Module
    main: FusedGraph


def fuse(module: Module, target: TargetMachine) -> FusedModule:
    """Each output must be, but for reshapes, a value of its own that a kernel can compute."""
    # A kernel relies on its graph's facts, so only graphs that know the same share kernels.
    kernel_caches: dict[Hashable, dict[Hashable, Lowered]] = {}

    def fused(graph: Graph) -> FusedGraph:
        fuser = _Fuser(graph, target, kernel_caches.setdefault(graph.facts.knowledge, {}))
        steps = fuser.run()
        regions = {region: fused(region) for node in graph.nodes for region in node.op.regions}
        return FusedGraph(graph, fuser.storage, steps, regions)

    return FusedModule(module, fused(module.graph))


def _is_short_chain(value: Value, steps: int = 2) -> bool:
    """Whether `value` follows from inputs and constants in so many steps."""
    return not value.operands or (
        steps > 0 and all(_is_short_chain(x, steps - 1) for x in value.operands)
    )


def _shows_a_copy(value: Value) -> bool:
    """A copy has its layout on purpose, so its views are not stored a second time."""
    while isinstance(value.op, View) and len(value.operands) == 1:
        value = value.operands[0]
    return isinstance(value.op, Copy)


def _is_weight_read_across(value: Value) -> bool:
    """Whether `value` views a live weight against its layout, as depthwise filters do."""
    if value.kind != Kind.PARAMETER:
        return False
    while isinstance(value.op, Reshape | Cast):
        value = value.operands[0]
    if not isinstance(value.op, Transpose):
        return False
    moved = [axis for axis, size in zip(value.op.order, value.shape, strict=True) if size != 1]
    return bool(moved) and moved[-1] != max(moved)


def _is_free_to_repeat(value: Value) -> bool:
    op = value.op
    if isinstance(op, Pointwise):
        widens = (
            isinstance(op, Cast | Bitcast)
            and value.operands[0].dtype.itemsize <= value.dtype.itemsize
        )
        return widens or dequantizes_bytes(value) or (value.count == 1 and _is_short_chain(value))
    return not value.operands or (
        isinstance(op, Fusible) and op.is_view and not isinstance(op, Concat)
    )


class _Fuser:
    def __init__(
        self, graph: Graph, target: TargetMachine, kernel_cache: dict[Hashable, Lowered]
    ) -> None:
        self.graph, self.target, self._kernel_cache = graph, target, kernel_cache
        self.patterns = Patterns(graph)
        self.users = self.patterns.users
        self.storage = Materialization(graph, self.users)
        self.templates: dict[Value, Group] = {}
        self.inside_templates: set[Value] = set()
        self.masks: set[Value] = set()
        self._gathered = gathered_rows(graph)
        self._lowered: dict[tuple[Group, tuple[Value, ...]], tuple[Fused, list[Value]]] = {}

    def run(self) -> list[Fused | Node]:
        self._find_templates()
        for value, reason in self._must_store():
            self.storage.store(value, reason)
        while True:
            self._store_shared_values()
            order = [
                node.results[0] for node in self.graph.nodes if not isinstance(node.op, Control)
            ]
            lowered = {
                root: self._lower(self._group(root))
                for root in order
                if root in self.storage.reasons
            }
            # A root may look wasteful too, by poor estimates. Each round must store something new.
            recomputed = [x for _, values in lowered.values() for x in values if x not in lowered]
            if not recomputed:
                break
            for value in recomputed:
                self.storage.store(value, "inlining it would compute each element many times")
        steps: list[Fused | Node] = []
        for node in self.graph.nodes:
            if isinstance(node.op, Control):
                steps.append(node)
            elif node.results[0] in lowered:
                self._append(steps, lowered[node.results[0]][0])
        # Init runs first, and `_append` relies on that when it moves a step past a static one.
        steps.sort(key=lambda step: not (isinstance(step, Fused) and step.roots[0].is_static))
        return steps

    def _find_templates(self) -> None:
        attention_group = BlockAttentionGroup if self.target.device else AttentionGroup
        matmul_group = BlockMatmulGroup if self.target.device else MatmulGroup
        attentions = {match.result: match for match in self.patterns.attentions()}
        claimed = {value for match in attentions.values() for value in (match.scores, *match.chain)}
        for node in self.graph.nodes:
            if isinstance(node.op, TiledMatMul | BlockMatMul) or any(
                value in attentions for value in node.results
            ):
                (matmul,) = node.results
                chain = [matmul, *self.patterns.epilogue(matmul, claimed)]
                claimed.update(chain)
                roots, match = (chain[-1],), attentions.get(matmul)
                self.templates[chain[-1]] = (
                    attention_group(roots, match) if match else matmul_group(roots, matmul)
                )
        self.inside_templates = claimed.difference(self.templates)
        self.masks = cheap_masks(attentions.values())

    def _must_store(self) -> Iterator[tuple[Value, str]]:
        for output in self.graph.outputs:
            yield behind_reshapes(output), "it is an output"
        for root in self.templates:
            yield root, "it ends the epilogue of a matmul"
        for node in self.graph.nodes:
            if isinstance(node.op, Control):
                for operand in map(behind_reshapes, node.op.native_operands(node.operands)):
                    if not (self.storage.is_stored(operand) or isinstance(operand.op, Constant)):
                        yield operand, "the host program reads it"
            elif isinstance(node.op, Standalone | Copy):
                yield node.results[0], "it is written in an order of its own"
            elif isinstance(node.op, StridedMatMul):
                if not self.storage.is_stored(node.operands[1]):
                    yield node.operands[1], "a matmul reads it in place"
            elif node.op == VisibleKeys():
                ends = unbroadcast(node.operands[1])
                if ends.operands and not self.target.device:  # whose pass stores them itself
                    yield ends, "it tells attention which keys to skip"

    def _store_shared_values(self) -> None:
        """Walks from the outputs back, knowing for each value the kernels that it would join."""
        kernels: dict[Value, set[Value]] = {}
        depth: dict[Value, int] = {}
        reread: set[Value] = set()  # read an unknown number of times per element
        windowed: set[Value] = set()  # read through windows
        for node in reversed(self.graph.nodes):
            if isinstance(node.op, Control):
                continue
            (value,) = node.results
            if value not in self.inside_templates and (
                reason := self._reason_to_store(
                    value,
                    kernels.get(value, set()),
                    depth.get(value, 0),
                    value in reread,
                    value in windowed,
                )
            ):
                self.storage.store(value, reason)
            if kernels.get(value):
                roots, users = kernels[value], self.users[value]
                for x in stored_for_windows(value, users, roots, value in reread, self.target):
                    if x not in self.inside_templates:
                        self.storage.store(x, "windows need it in this layout")
            if value in self.storage.reasons:
                kernels[value], depth[value] = {value}, 0
                reread.discard(value)
                windowed.discard(value)
            if value in windowed or (isinstance(node.op, Window) and node.op.size != 1):
                windowed.update(node.operands)
            for operand in node.operands:
                kernels.setdefault(operand, set()).update(kernels.get(value, ()))
                depth[operand] = max(depth.get(operand, 0), depth.get(value, 0) + 1)
            if value in reread:
                reread.update(node.operands)
            elif isinstance(node.op, TiledMatMul | Gather | Take):
                reread.add(node.operands[0])
            elif isinstance(node.op, BlockMatMul):
                reread.update(node.operands)
            elif self.target.device and isinstance(node.op, MatMul):
                reread.add(node.operands[1])  # attention reads its keys for each block of rows

    def _reason_to_store(
        self, value: Value, kernels: set[Value], depth: int, reread: bool, in_windows: bool
    ) -> str:
        op = value.op
        if not kernels or not value.operands:
            return ""
        computes = not _is_free_to_repeat(value)
        feeds_main = value.is_static and not all(root.is_static for root in kernels)
        if (
            feeds_main
            and (computes or isinstance(op, Transpose | Pointwise))
            and not _shows_a_copy(value)
        ):
            return "it is the same in every call"
        if _is_weight_read_across(value) and all(
            isinstance(user.op, Broadcast) for user in self.users[value]
        ):
            return "each row would gather it again"
        if (
            computes
            and len(kernels) > 1
            and value not in self.masks
            and value not in self._gathered
        ):
            return "several kernels need it"
        if computes and reread and not isinstance(op, Concat | Gather):
            return "a matmul or a gather reads it many times"
        if in_windows and is_read_piecemeal(value, reread, self.target):
            return "windows would read it piecemeal"
        if isinstance(op, Concat) and len(value.operands) > _MOST_INLINED_PIECES:
            return "it joins many pieces"
        return "the kernel is large enough" if depth > _DEEPEST_INLINING else ""

    def _group(self, root: Value) -> Group:
        if isinstance(root.op, Standalone):
            return StandaloneGroup((root,))
        if isinstance(root.op, Concat):
            return ConcatGroup((root,))
        return self.templates.get(root) or LoopGroup((root,))

    def _lower(self, group: Group) -> tuple[Fused, list[Value]]:
        """Returns the group's kernel, and the members that had better be stored."""

        def inlined(value: Value) -> list[Value]:
            return [operand for operand in value.operands if not self.storage.is_stored(operand)]

        members = tuple(postorder(group.roots, inlined))
        if (group, members) not in self._lowered:
            key, buffers = structural_key(
                group, members, self.storage, self.inside_templates, self.masks
            )
            if (lowered := self._kernel_cache.get(key)) is None:
                lowered = self._lower_afresh(group, members, buffers)
                terms = walk(lowered.kernel.stores) if lowered.kernel else []
                if not any(isinstance(term, Checked) for term in terms):  # those name their node
                    self._kernel_cache[key] = lowered
            values = dict(
                zip(lowered.buffers, map(self.storage.values.__getitem__, buffers), strict=True)
            )
            self._lowered[group, members] = (
                Fused(group.roots, members, lowered.kernel, values),
                [members[position] for position in lowered.recomputed],
            )
        return self._lowered[group, members]

    def _lower_afresh(
        self, group: Group, members: tuple[Value, ...], buffers: tuple[Buffer, ...]
    ) -> Lowered:
        if 0 in group.roots[0].shape:
            return Lowered(None, buffers, ())
        facts = self.graph.facts
        elements = Elements(facts, self.storage, group.roots, self.inside_templates)
        try:
            kernel = group.kernel(elements, self.target)
        except MustStoreError as error:
            return Lowered(None, buffers, (members.index(error.value),))
        recomputed = recomputed_values(
            kernel, elements, [x for x in members if x not in self.masks]
        )
        broadcast_scalars(kernel.stores, facts)
        verify_terms(kernel.stores, facts)
        return Lowered(kernel, buffers, tuple(map(members.index, recomputed)))

    def _append(self, steps: list[Fused | Node], step: Fused) -> None:
        """Horizontal fusion: joins a recent step that has the same shape and shares an operand."""
        needs = {operand for member in step.members for operand in member.operands}
        for position in reversed(range(len(steps))[-_SIBLING_DISTANCE:]):
            other = steps[position]
            if not isinstance(other, Fused) or isinstance(other.roots[0].op, Standalone):
                break
            if self._are_siblings(other, step):
                both, recomputed = self._lower(LoopGroup(other.roots + step.roots))
                if not recomputed:
                    steps[position] = both
                    return
            if (
                not needs.isdisjoint(other.roots)
                and other.roots[0].is_static == step.roots[0].is_static
            ):
                break
        steps.append(step)

    def _are_siblings(self, first: Fused, second: Fused) -> bool:
        a, b = first.roots[0], second.roots[0]
        if a.shape != b.shape or a.is_static != b.is_static or len(first.roots) >= _MOST_SIBLINGS:
            return False
        if not all(isinstance(self._group(root), LoopGroup) for root in (a, b)):
            return False
        if any(isinstance(member.op, Window) for member in second.members):
            return False  # its taps would compute the first one's results again
        touched = {x for member in first.members for x in member.operands if not x.is_static}.union(
            first.roots
        )
        return any(x in touched for member in second.members for x in member.operands)

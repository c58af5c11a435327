"""Lays a Forest out as the tables of kernels/native/forest.h."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ortpy._kernels.classical.forest import COLUMN_STRIDE, reachable_nodes
from ortpy.compiler.opdef import kernels
from ortpy.compiler.ops.classical.forest import Forest, Splits, Votes, fold_chains
from ortpy.errors import InvalidGraph
from ortpy.runtime.constant import Array, Constant
from ortpy.runtime.plan import Recipe

AVERAGE, SUM, MIN, MAX = range(4)
ALL_ONES = 0xFFFFFFFF
MAX_ENTRIES = 1 << 27  # of slots and of votes, so that their numbers and columns' fit 32 bits
SETS_PER_COLUMN = 32
# Sets share one search for a row's category. Their table is categories x sets, so this bounds it.
SETS_PER_SEARCH = 16 * SETS_PER_COLUMN


class Tests(NamedTuple):
    """Some nodes' tests, and the tables behind them. Indices count from the start of these."""

    nodes: Array
    slots: Array  # mask, threshold and column of each
    columns: Array  # the fields of Column
    values: Array
    memberships: Array


def forest_kernel(
    forest: Forest, base: Array, aggregate: int, *, takes_doubles: bool, dtype: int
) -> Recipe:
    _check_ranges(forest, len(base))
    splits, votes, roots = fold_chains(forest)
    nodes = reachable_nodes(splits.children, roots)
    ordered = _comparisons(splits, nodes[~splits.is_set[nodes]], takes_doubles)
    sets = _memberships(splits, nodes[splits.is_set[nodes]])
    ordered.slots[:, 2] += 1  # column 0 is the leaves'
    sets.slots[:, 2] += 1 + len(ordered.columns)
    sets.columns[:, 1] += len(ordered.values)

    inner = np.zeros((len(splits.features), 4), np.uint32)
    for tests in (ordered, sets):
        inner[tests.nodes, :3] = tests.slots * (1, 1, COLUMN_STRIDE)
    inner[nodes, 3] = len(roots) + 2 * np.arange(len(nodes))
    # The kernel's test passes where a set's bit is clear.
    children = splits.children[nodes]
    children = np.where(splits.is_set[nodes, None], children[:, ::-1], children)
    edges = np.append(roots, children)
    first_votes, weights, targets = _votes(votes, is_sum=aggregate <= SUM)
    slots, is_leaf = np.zeros((len(edges), 4), np.uint32), edges < 0
    slots[~is_leaf] = inner[edges[~is_leaf]]
    slots[is_leaf, 1], slots[is_leaf, 3] = first_votes[~edges[is_leaf]], np.flatnonzero(is_leaf)

    columns = np.concatenate([[[0, 0, 0, -1, 0]], ordered.columns, sets.columns]).astype(np.int64)
    values = np.append(ordered.values, sets.values)
    tables = slots, columns, values, sets.memberships, weights, targets, base
    packed = (kernels.Packed(Constant.of(table)) for table in tables)
    return kernels.Forest(*packed, len(roots), aggregate, takes_doubles, dtype)


def _check_ranges(forest: Forest, target_count: int) -> None:
    splits, votes, roots = forest
    edges = np.append(splits.children, roots)
    if max(len(edges), len(votes.leaves)) >= MAX_ENTRIES:
        raise InvalidGraph(f"the trees have over {MAX_ENTRIES:,} nodes or leaf weights")
    for name, numbers, end in (
        ("node", edges[edges >= 0], len(splits.features)),
        ("leaf", ~edges[edges < 0], votes.leaf_count),
        ("target", votes.targets, target_count),
        ("feature", splits.features, 1 << 31),
    ):
        if numbers.size and not 0 <= numbers.min() <= numbers.max() < end:
            odd = numbers[(numbers < 0) | (numbers >= end)][0]
            raise InvalidGraph(
                f"the trees refer to {name} {odd}, which is not in the range 0 to {end - 1}"
            )


def _comparisons(splits: Splits, nodes: Array, takes_doubles: bool) -> Tests:
    """A feature has one column in which NaN is below all numbers, and one in which it is above."""
    kinds, columns = np.unique(
        2 * splits.features[nodes] + splits.nan_passes[nodes], return_inverse=True
    )
    limits, values, starts = splits.limits[nodes], np.zeros(0), np.zeros(len(kinds) + 1, np.int64)
    thresholds, is_number = np.zeros(len(nodes), np.int64), ~np.isnan(limits)
    if takes_doubles:
        values, starts, ranks = _sort_by_group(columns[is_number], limits[is_number], len(kinds))
        thresholds[is_number] = 1 + ranks
    else:
        thresholds[is_number] = _float_keys(limits[is_number])
    nan_keys = np.where(kinds % 2, 0, ALL_ONES)
    fields = kinds // 2, starts[:-1], np.diff(starts), np.full(len(kinds), -1), nan_keys
    slots = np.stack([np.full(len(nodes), ALL_ONES), thresholds, columns], 1)
    return Tests(nodes, slots, np.stack(fields, 1), values, np.zeros(0, np.uint32))


def _float_keys(limits: Array) -> Array:
    """The key of the largest float32 that is within each limit."""
    with np.errstate(all="ignore"):
        rounded = limits.astype(np.float32)
        rounded = np.where(rounded > limits, np.nextafter(rounded, np.float32(-np.inf)), rounded)
    bits = (rounded + np.float32(0)).view(np.uint32)
    return np.where(bits >> 31, ~bits, bits | np.uint32(1 << 31))


def _memberships(splits: Splits, nodes: Array) -> Tests:
    nodes = nodes[np.argsort(splits.features[nodes], kind="stable")]
    features = splits.features[nodes]
    places = np.arange(len(nodes)) - np.searchsorted(features, features)
    opens_column, opens_search = places % SETS_PER_COLUMN == 0, places % SETS_PER_SEARCH == 0
    columns, searches = np.cumsum(opens_column) - 1, np.cumsum(opens_search) - 1
    masks = 1 << places % SETS_PER_COLUMN

    numbers = np.full(len(splits.features), -1)
    numbers[nodes] = np.arange(len(nodes))
    owners = numbers[splits.member_nodes]
    owners, members = owners[owners >= 0], splits.member_values[owners >= 0]
    is_number = ~np.isnan(members)
    values, starts, ranks = _sort_by_group(
        searches[owners[is_number]], members[is_number], int(opens_search.sum())
    )
    starts, counts = (each[searches[opens_column]] for each in (starts, np.diff(starts)))
    ends = np.cumsum(counts + 2)
    firsts = ends - counts - 2
    entries = ends[columns[owners]] - 1  # NaN's
    entries[is_number] = firsts[columns[owners[is_number]]] + ranks
    memberships = np.zeros(ends.max(initial=0), np.uint32)
    np.bitwise_or.at(memberships, entries, masks[owners].astype(np.uint32))
    fields = features[opens_column], starts, counts, firsts, np.zeros_like(firsts)
    slots = np.stack([masks, np.zeros_like(masks), columns], 1)
    return Tests(nodes, slots, np.stack(fields, 1), values, memberships)


def _sort_by_group(groups: Array, values: Array, group_count: int) -> tuple[Array, Array, Array]:
    """Each group's distinct values in order, where each group starts, and each value's rank."""
    distinct, ranks = np.unique(values, return_inverse=True)
    stride = max(len(distinct), 1)
    pairs, places = np.unique(groups * stride + ranks, return_inverse=True)
    starts = np.searchsorted(pairs, np.arange(group_count + 1) * stride)
    return distinct[pairs % stride], starts, places - starts[groups]


def _votes(votes: Votes, *, is_sum: bool) -> tuple[Array, Array, Array]:
    """Each leaf's first vote, the weights and the targets. Vote 0, which changes nothing, is that
    of a leaf without any.
    """
    kept = np.arange(len(votes.leaves))
    # Leaves of equal length are quicker than ragged ones, unless those are much shorter.
    if is_sum and 2 * np.count_nonzero(votes.weights) <= len(kept):
        kept = np.flatnonzero(votes.weights)
    kept = kept[np.argsort(votes.leaves[kept], kind="stable")]
    leaves = votes.leaves[kept]
    is_first, is_last = np.diff(leaves, prepend=-1) != 0, np.diff(leaves, append=-1) != 0
    first_votes = np.zeros(votes.leaf_count, np.int64)
    first_votes[leaves[is_first]] = 1 + np.flatnonzero(is_first)
    targets = np.append(~0, np.where(is_last, ~votes.targets[kept], votes.targets[kept]))
    weights = np.append(0 if is_sum else np.nan, votes.weights[kept])
    return first_votes, weights, targets.astype(np.int32)

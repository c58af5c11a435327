"""A tree ensemble as arrays, whichever way the model encodes it, and the folding of its chains."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ortpy.errors import InvalidGraph
from ortpy.runtime.constant import Array

LEQ, LT, GTE, GT, EQ, NEQ, MEMBER, LEAF = range(8)
COMPARISONS_PER_NODE = 32  # bounds the search for equal subtrees


class Splits(NamedTuple):
    """Inner node i tests `feature <= limit`, or whether the feature is in a set."""

    features: Array
    limits: Array  # for a set of one number, that number
    nan_passes: Array
    is_set: Array
    children: Array  # [nodes, 2], passed and failed: a node's number, or ~ a leaf's
    member_nodes: Array  # the set of member_nodes[j] holds member_values[j], which may be NaN
    member_values: Array


class Votes(NamedTuple):
    """Leaf leaves[i] gives weights[i] to targets[i]."""

    leaf_count: int
    leaves: Array
    targets: Array
    weights: Array


class Forest(NamedTuple):
    splits: Splits
    votes: Votes
    roots: Array


def splits_of(
    modes: Array,
    features: Array,
    values: Array,
    nan_passes: Array,
    children: Array,
    member_sets: list[Array],
) -> Splits:
    """`member_sets` are those of the nodes of mode MEMBER, in order."""
    listing = np.flatnonzero(modes == MEMBER)
    if ((modes < LEQ) | (modes > MEMBER)).any() or len(listing) > len(member_sets):
        raise InvalidGraph("a tree node has an unknown mode, or lacks its membership values")
    member_sets = member_sets[: len(listing)]
    is_set, is_upward = modes >= EQ, (modes == GTE) | (modes == GT)
    nan_passes = ((nan_passes != 0) & (modes != NEQ)) != is_upward

    singles = np.flatnonzero(is_set & (modes != MEMBER))
    nodes = np.append(singles, np.repeat(listing, np.array(list(map(len, member_sets)), np.int64)))
    members = np.concatenate([values[singles], *member_sets])
    is_number, with_nan = ~np.isnan(members), np.flatnonzero(is_set & nan_passes)
    nodes = np.append(nodes[is_number], with_nan)
    members = np.append(members[is_number], np.full(len(with_nan), np.nan))

    # `x > v` is the opposite of `x <= v`, and `x < v` is `x <= the number just below v`.
    limits, strict = values.copy(), np.flatnonzero((modes == LT) | (modes == GTE))
    with np.errstate(all="ignore"):
        limits[strict] = np.nextafter(values[strict], -np.inf)
    limits[strict[values[strict] == -np.inf]] = limits[listing] = np.nan
    limits[is_upward & np.isnan(values)] = np.inf
    children = np.where((is_upward | (modes == NEQ))[:, None], children[:, ::-1], children)
    return Splits(features, limits, nan_passes, is_set, children, nodes, members)


def fold_chains(forest: Forest) -> Forest:
    """Converters write `x in {a, b}` as `x == a` whose failed side is `x == b`, with the same
    subtree, or a copy of it, on both passed sides. The first node of a chain gets the whole set.
    """
    splits, edges = forest.splits, np.append(forest.splits.children, forest.roots)
    passed, failed = splits.children.T
    parents = np.bincount(edges[edges >= 0], minlength=len(passed))
    links = np.flatnonzero(splits.is_set & (failed >= 0))
    after = failed[links]
    is_alike = splits.is_set[after] & (splits.features[after] == splits.features[links])
    links = links[is_alike & (parents[after] == 1)]
    links = links[_same_subtrees(forest, passed[links], passed[failed[links]])]
    if not links.size:
        return forest
    heads = np.arange(len(passed))
    heads[failed[links]] = links
    for _ in range(len(links).bit_length()):  # each round doubles the distance
        heads, before = heads[heads], heads
        if (heads == before).all():
            break
    is_last = splits.is_set.copy()
    is_last[links] = False
    children = splits.children.copy()
    children[heads[is_last], 1] = failed[is_last]
    folded = splits._replace(children=children, member_nodes=heads[splits.member_nodes])
    return forest._replace(splits=folded)


def _same_subtrees(forest: Forest, ours: Array, theirs: Array) -> Array:
    """For each pair of nodes or leaves, whether they surely give the same votes."""
    splits, votes = forest.splits, forest.votes
    is_same, pairs = np.ones(len(ours), bool), np.arange(len(ours))
    if (ours == theirs).all():
        return is_same
    sole_votes = np.full((votes.leaf_count, 2), np.nan)  # a leaf with several equals no other
    is_sole = np.bincount(votes.leaves, minlength=votes.leaf_count)[votes.leaves] == 1
    sole_votes[votes.leaves[is_sole]] = np.stack([votes.targets, votes.weights], 1)[is_sole]
    tests = np.stack([splits.features, splits.limits, splits.nan_passes, splits.is_set], 1)
    budget = COMPARISONS_PER_NODE * len(tests)
    while pairs.size and budget > 0:
        budget -= pairs.size + COMPARISONS_PER_NODE
        are_nodes, are_leaves = (ours >= 0) & (theirs >= 0), (ours < 0) & (theirs < 0)
        matches = np.zeros(len(pairs), bool)
        matches[are_nodes] = (tests[ours[are_nodes]] == tests[theirs[are_nodes]]).all(1)
        a, b = sole_votes[~ours[are_leaves]], sole_votes[~theirs[are_leaves]]
        matches[are_leaves] = (a == b).all(1)
        is_same[pairs[~matches & (ours != theirs)]] = False
        goes_on = are_nodes & (ours != theirs) & is_same[pairs]
        ours, theirs = (splits.children[side[goes_on]].ravel() for side in (ours, theirs))
        pairs = np.repeat(pairs[goes_on], 2)
    is_same[pairs] = False
    return is_same

"""Who masks with whom. No set that the server may expose cuts the others apart."""

from contextlib import suppress
from itertools import combinations, product

import numpy as np
import pytest
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_flow
from support.liar import Liar
from support.toy import assert_exact, normal_updates

from veilsum import PolicyError, Simulation
from veilsum.federation.policy import Policy
from veilsum.protocols.peer import graph
from veilsum.protocols.peer.algebra import Masks, pairwise_masks, self_mask
from veilsum.protocols.peer.messages import Masked


def edges(members, policy):
    return [set(graph.neighbours(index, members, policy)) for index in range(members)]


def is_connected(left, near):
    reached, frontier = set(), {min(left)}
    while frontier:
        reached |= frontier
        frontier = set().union(*(near[index] for index in frontier)) & left - reached
    return reached == left


def valid_policies(cohort):
    for corrupt, least in product(range(cohort), range(2, cohort + 1)):
        with suppress(PolicyError):
            threshold = (cohort + corrupt) // 2 + 1
            yield Policy(cohort, max_corrupt=corrupt, min_members=least, threshold=threshold)


@pytest.mark.parametrize("cohort", range(2, 13))
def test_every_set_of_honest_contributors_is_connected(cohort):
    policies = list(valid_policies(cohort))
    assert policies
    for policy in policies:
        for members in range(policy.fewest_present, cohort + 1):
            near = edges(members, policy)
            assert all(i != j and i in near[j] for i in range(members) for j in near[i])
            assert {len(others) for others in near} == {graph.degree(members, policy)}
            for honest in range(policy.min_members - policy.max_corrupt, members + 1):
                sets = combinations(range(members), honest)
                assert all(is_connected(set(left), near) for left in sets)


@pytest.mark.parametrize("members", [20, 21, 33, 100])
def test_larger_cohorts_have_more_disjoint_paths_than_members_who_may_be_exposed(members):
    policy = Policy(members)
    # Each member becomes an entrance and an exit, joined by room for one path.
    room = np.eye(2 * members, k=members, dtype=np.int32)
    for index, others in enumerate(edges(members, policy)):
        room[members + index, list(others)] = 1
    flows = (maximum_flow(csr_array(room), members, other) for other in range(1, members))
    exposed = members - policy.min_members + policy.max_corrupt
    assert min(flow.flow_value for flow in flows) > exposed


def test_small_cohorts_mask_with_everyone():
    assert [graph.degree(n, Policy(n)) for n in (3, 4, 5, 10, 1000)] == [2, 3, 4, 6, 501]


def test_an_upload_stays_hidden_when_the_most_drop_and_collude():
    """Three drop and two collude, all of them neighbours. It takes a sixth to bare the upload."""
    liar, zeros = Liar(10), [np.zeros(4096, np.float32)] * 10
    liar.sim.round(zeros)
    keys = [member.state.peer.prepared for member in liar.sim.members]
    liar.sim.round(zeros)
    masked = dict(liar.received(Masked))["member-0"]

    def without_masks_of(exposed):
        bulk = masked.bulk.array(np.uint32).copy()
        for place in exposed:
            pairwise_masks(place, {0: keys[place].pair_seeds[:32]}, masked.view).on_ring(bulk)
        Masks([], [self_mask(keys[0].seed, masked.view)]).on_ring(bulk)
        return bulk

    near = graph.neighbours(0, 10, liar.sim.federation.policy)
    assert not without_masks_of(near).any()
    for exposed in combinations(near, 5):
        assert abs(np.unpackbits(without_masks_of(exposed).view(np.uint8)).mean() - 0.5) < 0.01


@pytest.mark.parametrize("members", [11, 20])
@pytest.mark.parametrize("seed", range(4))
def test_masks_cancel_whoever_drops_and_when(members, seed):
    rng, updates = np.random.default_rng(seed), normal_updates(members)
    simulation = Simulation(members)
    gone = rng.choice(members, 3 * members // 10, replace=False).tolist()
    drop = {index: str(rng.choice(["keys", "shares", "upload", "upload"])) for index in gone}
    for _ in range(2):
        result = simulation.round(updates, drop=drop)
        assert sorted(result.excluded) == sorted(gone)
        assert_exact(result, updates)

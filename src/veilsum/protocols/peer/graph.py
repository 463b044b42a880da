"""Who masks with whom: the fewest pairs that still hide each update in the whole sum.

The server learns the masks of those off the list, and those of corrupt members. As long as the
others stay connected by masks, it learns their sum and nothing else. A Harary graph of degree k
stays connected whichever k - 1 members are taken out, so this leaves nothing to chance.
"""

from veilsum.federation.policy import Policy

_FEWEST_NEIGHBOURS = 4
"""Fewer would save next to nothing, so cohorts of up to five mask with everyone."""


def degree(members: int, policy: Policy) -> int:
    """How many of the others each of `members` masks with."""
    exposed = members - policy.min_members + policy.max_corrupt
    needed = max(_FEWEST_NEIGHBOURS, exposed + 1)
    # An odd degree pairs each member with the one opposite, which an odd circle lacks.
    return min(members - 1, needed + needed * members % 2)


def neighbours(index: int, members: int, policy: Policy) -> list[int]:
    """The nearest on both sides of a circle, and for an odd degree the one opposite."""
    reach, opposite = divmod(degree(members, policy), 2)
    offsets = [*range(-reach, 0), *range(1, reach + 1), *[members // 2] * opposite]
    return [(index + offset) % members for offset in offsets]

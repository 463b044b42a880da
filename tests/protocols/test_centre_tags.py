"""Tags that share the pieces of one short vector."""

import numpy as np
import pytest
from msgspec.structs import replace
from support.centre import Rig, assert_mean_of, updates

from veilsum.errors import SumRejected
from veilsum.proofs.statement import TILE
from veilsum.protocols.centre.messages import MAX_TAGS, Query, Release
from veilsum.protocols.centre.tags import TagLayout, TagVector
from veilsum.protocols.centre.vectors import Tiling
from veilsum.wire.blob import Blob

LONG = (MAX_TAGS + 1) * TILE + 5


def tags_of(tiling, values, spare=None):
    layout = TagLayout(tiling)
    vector = TagVector.of_key(layout, bytes(32))
    products = [vector.product(tile, values[tile.span]) for tile in tiling.tiles]
    return vector.tags(products, spare or [0] * layout.spares)


@pytest.mark.parametrize("groups", [1, 3, MAX_TAGS, MAX_TAGS + 1, 3 * MAX_TAGS + 2])
def test_no_two_coordinates_of_one_tag_have_the_same_weight(groups):
    tiling = Tiling([1 + group % 3 for group in range(groups)])
    units, layout = np.eye(tiling.words, dtype=np.uint64), TagLayout(tiling)
    seen = [tags_of(tiling, unit) for unit in units]
    seen += [
        tags_of(tiling, 0 * units[0], unit) for unit in np.eye(layout.spares, dtype=int).tolist()
    ]
    assert all(np.count_nonzero(tags) == 1 for tags in seen)
    assert len(set(seen)) == len(seen)


def test_each_tag_has_spare_weights_of_its_own():
    """With shared ones, the server could combine two tags into a change that passes."""
    tiling = Tiling([1] * MAX_TAGS)
    zeros, units = np.zeros(MAX_TAGS, np.uint64), np.eye(2 * MAX_TAGS, dtype=int).tolist()
    assert len({sum(tags_of(tiling, zeros, unit)) for unit in units}) == 2 * MAX_TAGS


def test_a_long_sum_is_right_and_its_probe_is_short():
    rig, sent = Rig(3), updates(3, LONG)
    assert_mean_of(rig.sim.round(sent), sent, range(3))
    assert len(rig.all(Query)[0].reply.probe) == 8 * (2 * TILE + 2 * MAX_TAGS)


@pytest.mark.parametrize("distance", [TILE, MAX_TAGS * TILE])
def test_moving_a_value_to_the_same_place_in_another_tile_is_rejected(distance):
    def move(_, request):
        if not isinstance(request, Release):
            return request
        words = request.words.array(np.int32).copy()
        words[[7, 7 + distance]] += [1, -1]
        return replace(request, words=Blob(words))

    rig = Rig(3)
    rig.on_request = move
    with pytest.raises(SumRejected):
        rig.sim.round(updates(3, LONG))

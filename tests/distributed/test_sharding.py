"""Random draws under an active batch shard."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from cpc.distributed.sharding import BatchShard, uniform

SHARDS = BatchShard.split_batch(5, passes=2, rank=0, world_size=1)


def draw_values(row_count, draw=uniform):
    torch.manual_seed(0)
    return draw(torch.empty(row_count), 3)


@pytest.mark.parametrize("compiled", [False, True])
def test_shard_draws_its_rows_of_global_batch(compiled):
    draw = torch.compile(uniform, backend="eager", fullgraph=True) if compiled else uniform
    expected = draw_values(5)
    for shard in SHARDS:
        with shard.activate():
            assert torch.equal(
                draw_values(len(shard.local_rows), draw), expected[shard.local_slice]
            )
    assert torch.equal(draw_values(3, draw), expected[:3])


def test_active_shard_is_thread_local_and_restored_after_nesting():
    expected = draw_values(5)
    with SHARDS[1].activate(), ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(draw_values, 3).result(), expected[:3])
        with BatchShard.from_full_batch(3).activate():
            assert torch.equal(draw_values(3), expected[:3])
        assert torch.equal(draw_values(3), expected[2:])

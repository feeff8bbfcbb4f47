"""The model of torch's allocator, and runs replayed through it. `benchmarks.memory` replays whole models."""

import pytest
import tiny

from benchmarks.allocator import MB, CachingAllocator, OutOfSegments
from benchmarks.memory import by_default, row_plan
from benchmarks.replay import replay
from grpo_lite.base.choices import GB
from grpo_lite.doctor.shapes import shape_config
from grpo_lite.model.adapter import LoraSpec
from grpo_lite.model.source import skeleton
from grpo_lite.model.spec import read_spec
from grpo_lite.planner.estimate import Workload
from grpo_lite.planner.search import make_plan


@pytest.mark.parametrize(("size", "reserved"), [(1, 2), (MB, 2), (MB + 1, 20), (10 * MB - 512, 20), (11 * MB, 12)])
def test_segments_have_torchs_sizes(size, reserved):
    allocator = CachingAllocator(GB)
    allocator.allocate(size)
    assert allocator.reserved == reserved * MB


def test_a_small_tensor_pins_the_freed_block_that_it_was_cut_from():
    allocator = CachingAllocator(150 * MB)
    allocator.release(allocator.allocate(100 * MB))
    pin = allocator.allocate(2 * MB)
    with pytest.raises(OutOfSegments):
        allocator.allocate(110 * MB)
    allocator.release(pin)
    allocator.allocate(110 * MB)
    assert allocator.reserved == 110 * MB


def test_streams_and_living_graphs_keep_their_blocks_to_themselves():
    allocator = CachingAllocator(GB, capturing="graph", graph_pools={"graph"})
    allocator.release(allocator.allocate(30 * MB))
    for allocator.capturing, allocator.stream in ((None, "main"), (None, "side")):
        allocator.release(allocator.allocate(30 * MB))
    assert allocator.reserved == 90 * MB
    allocator.empty_cache()
    assert allocator.reserved == 30 * MB


def short_plan(shape, spare, **changes):
    """Two layers of the real width and the real head, in a budget that binds."""
    config = shape_config(shape, num_hidden_layers=2)
    work = Workload(read_spec(skeleton(config)), LoraSpec(), 2, True, 4, 8, 256, 512, eval_rows=16, **changes)
    return config, make_plan(work, make_plan(work, 0).peak + int(spare * GB))


@pytest.mark.parametrize(
    ("shape", "spare", "int8_head"), [("3B", 0.3, False), tiny.slow("7B", 0.02, True), tiny.slow("1.5B", 3, False)]
)
def test_a_run_keeps_to_its_cap_in_segments_and_to_its_plan_in_tensors(shape, spare, int8_head):
    config, plan = short_plan(shape, spare, int8_head=int8_head)
    found = replay(config, plan)
    assert {phase: peak for phase, peak in found.tensors.items() if peak > plan.tensors(phase)} == {}
    assert max(found.tensors.values()) < found.segments <= found.cap


@pytest.mark.slow
def test_an_update_of_32000_tokens_keeps_to_the_smallest_plan(monkeypatch):
    monkeypatch.setattr("grpo_lite.engine.engine.Engine.sample", lambda *_: None)
    config = shape_config("1.5B", num_hidden_layers=2)
    work = Workload(read_spec(skeleton(config)), LoraSpec(), 2, True, 1, 2, 256, 32_000)
    plan = make_plan(work, make_plan(work, 0).peak + int(0.2 * GB))
    assert plan.choices.update.mlp_chunk and replay(config, plan).tensors["update"] <= plan.tensors("update")


def test_the_replay_fails_under_a_cap_that_only_the_tensors_fit(monkeypatch):
    config, plan = short_plan("3B", 0.3)
    monkeypatch.setattr("benchmarks.replay.CachingAllocator", lambda cap: CachingAllocator(plan.tensors()))
    with pytest.raises(OutOfSegments):
        replay(config, plan)


@pytest.mark.slow
def test_a_wide_mlp_leaves_room_for_fragmentation():
    """This shape ran out of segments when the plan allowed only a share of its tensors for that."""
    plan = by_default(row_plan("Qwen2.5-3B", 1024, 5))
    found = replay(shape_config("Qwen2.5-3B"), plan)
    assert found.segments <= found.cap - 0.1 * GB

"""No wrong result of a real lossy kernel reaches the caller, wherever it is checked."""

from dataclasses import replace

import pytest
import torch
from attention_router.kernels.backends import own
from attention_router.kernels.registry import all_kernels
from attention_router.runtime.calls.caller import VARLEN
from support import calls, neighbours

LOSSY = [kernel.name for kernel in all_kernels() if kernel.lossy and not kernel.variants]
DENSE = [name for name in LOSSY if not name.startswith("sparse")]


def checked_on_the_host(kernel):
    """Not in the store, which later tests share."""
    verdicts, gpu = calls.router().self_tests, calls.router().hardware.main_device()
    verdict = verdicts.known(kernel, gpu)
    without = replace(verdict, traits=replace(verdict.traits, repairable=False))
    verdicts._unstored[verdicts.key(kernel, gpu)] = without


@pytest.fixture(params=[True, False], ids=["on the GPU", "on the host"])
def checked(request, working, gpu):
    def checked(name):
        kernel = working(name)
        if not request.param:
            checked_on_the_host(kernel)
        elif name == "cudnn_fp16" and not own.can_compile():
            pytest.skip("it needs Triton")  # no check of fp32 is shipped
        assert calls.router().self_tests.known(kernel, gpu).traits.repairable == request.param
        calls.configure(backend=name)
        return kernel

    return checked


def errors_by_head(out, call):
    exact = calls.exact(call).float()
    return (out - exact).norm(dim=(2, 3)) / exact.norm(dim=(2, 3))


class Layer(torch.nn.Module):
    def forward(self, call):
        return calls.run(call)


@pytest.mark.parametrize("name", ["sage", "int8_pv_fp8", "int8_pv_int8", "kitchen"])
@pytest.mark.parametrize("heads", [slice(None), slice(5, 6)], ids=["all heads", "one head"])
def test_queries_and_keys_that_grow_eightfold_from_any_call_on(checked, name, heads):
    checked(name)
    for start in (0, 1, 6):
        layer = Layer()
        calls.next_prompt()
        for number in range(start + 3):
            call = calls.make(32760, None, 128, "bfloat16", "cuda", 10 * start + number, heads=12)
            for tensor in (call.q, call.k) if number >= start else ():
                tensor[:, heads] *= 8
            assert errors_by_head(layer(call), call).max() < 0.09
        assert calls.live_report()["repairs"] and calls.counts().keys() <= {
            name,
            "sdpa",
            "cudnn",
            "triton",
        }


@pytest.mark.parametrize("name", DENSE)
def test_one_segment_item_or_head_is_right_whatever_the_others_hold(checked, name):
    kernel, ran = checked(name), 0
    for seed in range(40):
        case = neighbours.case(seed, "cuda", 1500, head_dim=128)
        call = case.call
        if kernel.support.dtypes == ("float32",):
            mask = call.mask.tensor
            call = call.replace(**{x: getattr(call, x).float() for x in "qkv"})
            call = (
                call
                if mask is None or mask.dtype == torch.bool
                else calls.with_bias(call, mask.float())
            )
        calls.router().health.clear_demotions()
        calls.next_prompt()
        out = calls.router().run(call, VARLEN)
        assert case.error(out) < kernel.tolerance, case.about
        ran += name in calls.counts() or bool(calls.live_report()["repairs"])
    assert ran >= 15


def test_on_sparse_one_item_or_head_is_within_its_budget_whatever_the_others_hold(
    sparse_kernel, public
):
    calls.configure(sparse_min_tokens=0, never_slower=False)
    for seed in range(12):
        part = ("item", "head", "masked keys")[seed % 3]
        case = neighbours.case(seed, "cuda", 4096, part)
        calls.router().health.clear_demotions()
        with public.use("sparse"):
            assert case.error(calls.run(case.call)) < 0.08 * (3 if part == "head" else 1.1), (
                case.about
            )


@pytest.mark.parametrize("name", ["int8_pv_int8", "int8_pv_fp8"])
@pytest.mark.parametrize("loudness", [30, 300])
def test_a_loud_segment_costs_the_others_nothing_and_needs_no_repair(
    working, public, name, loudness
):
    working(name)
    shape = calls.samples.Shape("", 1, 8, 8, 0, 0, 128, "bfloat16")
    call = calls.samples.random_varlen(shape, [4100, 4090, 4111, 4100], "cuda")
    call.v[:, :, -4100:] *= loudness
    with public.use(name, "error"):
        out = calls.router().run(call, VARLEN)
    first = calls.make().replace(**{x: getattr(call, x)[:, :, :4100] for x in "qkv"})
    assert errors_by_head(out[:, :, :4100], first).max() < 0.05
    assert calls.live_report()["repairs"] == []


@pytest.mark.parametrize("name", ["sage", "int8_pv_fp8", "kitchen"])
def test_no_call_waits_for_the_gpu_even_where_it_is_repaired(working, public, name):
    working(name)
    call = calls.make(8192, None, 128, "bfloat16", "cuda", heads=4)
    hard, layer = call.replace(q=call.q * 8, k=call.k * 8), Layer()
    with public.use(name, "error"):
        for _ in range(4):
            layer(call)
        torch.cuda._sleep(4 * 10**9)
        asleep = torch.cuda.current_stream().record_event()
        outputs = [layer(each) for each in (call, hard, call, call)]
        assert not asleep.query()
    assert errors_by_head(outputs[1], hard).max() < 0.09
    assert [repair["calls"] for repair in calls.live_report()["repairs"]] == [1]


def test_on_the_host_one_wait_serves_the_check_and_the_scan(working, public, recwarn):
    checked_on_the_host(working("kitchen"))
    call = calls.make(8192, None, 128, "bfloat16", "cuda", heads=4)
    with public.use("kitchen", "error"):
        calls.run(call)
        torch.cuda.set_sync_debug_mode("warn")
        try:
            calls.run(call)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(each.message) for each in recwarn) == 1


def test_a_replayed_graph_is_checked_and_its_repairs_are_counted(working, public):
    working("int8_pv_fp16")
    calls.configure(backend="int8_pv_fp16")
    call, graph = calls.make(8192, None, 128, "bfloat16", "cuda"), torch.cuda.CUDAGraph()
    calls.run(call)
    with torch.cuda.graph(graph):
        out = calls.run(call)
    call.q *= 8
    call.k *= 8
    for _ in range(3):
        graph.replay()
    assert errors_by_head(out, call).max() < 0.09
    assert [repair["calls"] for repair in calls.live_report()["repairs"]] == [3]


@pytest.mark.parametrize("name", ["sage", "int8_pv_fp8", "int8_pv_int8", "int8_pv_fp16", "kitchen"])
def test_random_data_of_the_longest_video_needs_no_repair(working, public, name):
    working(name)
    call = calls.make(75600, None, 128, "bfloat16", "cuda", heads=20)
    with public.use(name, "error"):
        assert errors_by_head(calls.run(call), call).max() < 0.05
    assert calls.live_report()["repairs"] == []

"""What only a real GPU shows of `int8` and `sparse`."""

import pytest
import torch
from attention_router.kernels.call import Span
from attention_router.runtime.guards import self_test
from attention_router.runtime.routing.sparse import controller
from support import calls
from support.reasons import codes

VARIANTS = ("int8_pv_fp16", "int8_pv_int8", "int8_pv_fp8")


def choose(public, name):
    calls.configure(sparse_min_tokens=0)
    calls.sparse_runs_on("sparse")
    return public.use(name, "error", **({"keep": 1.0} if name == "sparse" else {}))


@pytest.mark.parametrize("name", [*VARIANTS, "sparse"])
def test_offsets_past_2_to_the_31(working, public, name):
    working(name)
    if torch.cuda.mem_get_info()[0] < 6 * 2**30:
        pytest.skip("it needs 6 GiB of free GPU memory")
    call = calls.make(1100, head_dim=128, device="cuda")
    store = call.q.new_empty(1100, 2**21).narrow(1, 0, 768).view(1, 1100, 3, 2, 128)
    q, k, v = (x.transpose(1, 2).copy_(y) for x, y in zip(store.unbind(2), call.qkv, strict=True))
    with choose(public, name):
        assert calls.error(calls.run(call.replace(q=q, k=k, v=v)), call, 4096) < 0.045
    assert calls.counts() == {name: 1}


@pytest.mark.parametrize("name", ["int8", "sparse"])
def test_peak_memory_on_video_is_at_most_one_and_a_half_times_sdpas(working, public, name):
    working(name)
    call = calls.make(32760, head_dim=128, heads=40, device="cuda")

    def peak(backend):
        with choose(public, backend):
            calls.run(call)
            before = torch.cuda.memory_allocated()
            torch.cuda.reset_peak_memory_stats()
            calls.run(call)
        return torch.cuda.max_memory_allocated() - before

    assert peak(name) <= 1.5 * peak("sdpa")


def test_the_self_test_finds_fp8_that_is_summed_in_the_tensor_cores(gpu):
    if gpu.arch not in (89, 90):
        pytest.skip("only sm89 and sm90 are known to sum FP8 in few bits")
    pytest.importorskip("triton")
    from support import fp8_fault

    detail, _ = self_test.examine(fp8_fault.SumsInFloat32(), torch.device("cuda"))
    assert "self_test.passed" in codes(detail)
    with pytest.raises(self_test.WrongResult, match="slight keys"):
        self_test.examine(fp8_fault.SumsInTensorCores(), torch.device("cuda"))


def test_random_weights_have_nothing_to_skip_so_the_budget_keeps_them_dense(sparse_kernel, public):
    call = calls.make(16384, head_dim=128, heads=8, device="cuda")
    with public.use("sparse"):
        assert calls.error(calls.run(call), call) < 0.045
    assert sparse_kernel not in calls.counts()


@pytest.mark.parametrize("budget", [0.04, 0.08])
def test_the_budget_holds_on_all_rows_and_the_same_inputs_repeat(sparse_kernel, public, budget):
    calls.configure(never_slower=False)
    # On random values FP8's rounding alone is 0.039, and a timing would choose it by chance.
    calls.router().kernels.pop("int8_pv_fp8")
    call = calls.like_video(32000, heads=4, device="cuda", topics=40, noise=0.7)
    with public.use("sparse", error_budget=budget):
        first, again = calls.run(call), calls.run(call)
    (layer,) = calls.live_report()["sparse_layers"]
    assert torch.equal(first, again) and calls.counts() == {sparse_kernel: 2}
    assert layer["share"] < 0.7
    assert calls.error(first, call, 4096) < budget * 1.2


def test_text_and_sound_come_out_right_among_a_sparse_video(sparse_kernel, public, monkeypatch):
    spans = Span("text", 0, 300), Span("audio", 300, 714)
    monkeypatch.setattr(controller, "spans_of_call", lambda *_: (spans, spans))
    calls.configure(never_slower=False)
    call = calls.like_video(32000, heads=4, device="cuda", topics=40, noise=0.7)
    call.q[:, :, :714] = calls.make(714, heads=4, device="cuda", seed=2).q  # they read everything
    with public.use("sparse"):
        out, exact = calls.run(call).float(), calls.exact(call).float()
    assert (out - exact)[:, :, :714].norm() < 0.045 * exact[:, :, :714].norm()  # as dense FP8
    assert (out - exact).norm() < 0.1 * exact.norm() and calls.counts() == {sparse_kernel: 1}


def test_heads_that_differ_thirtyfold_in_the_keys_that_they_need_each_get_their_own(
    working, public
):
    working("sparse")
    calls.sparse_runs_on("sparse")
    calls.configure(never_slower=False)
    call = calls.like_video(32000, heads=12, device="cuda", topics=90, noise=0.4)
    hard = calls.like_video(32000, heads=1, device="cuda", topics=3, noise=0.4)

    def share():
        calls.next_prompt()
        with public.use("sparse"):
            for _ in range(3):  # with other inputs each time, so that the forecast is calibrated
                call.v.mul_(1.01)
                out, exact = calls.run(call).float(), calls.exact(call).float()
                missed, sizes = ((x[0].flatten(1).norm(dim=1)) for x in (out - exact, exact))
                assert missed.norm() < 0.085 * sizes.norm() and (missed < 0.25 * sizes).all()
        assert calls.counts() == {"sparse": 3}
        return calls.live_report()["sparse_layers"][0]["share"]

    easy = share()
    call.q[:, :1], call.k[:, :1] = hard.q, hard.k
    assert easy < 0.1 and share() < easy + 0.5 / 12  # the hard head's own third, and little more

import torch
from support import by_hand

SM80_ENABLED = True
RAN = []  # each kernel's name and options
FAULT = []  # "nan", or an exception


def per_thread_int8_triton(q, k):
    return q, k


def _spoilt(out):
    if FAULT and FAULT[0] != "nan":
        raise FAULT[0]
    return out * (float("nan") if FAULT else 1.01)


def _kernel(name, q, k, v, layout, causal, scale, lse, **options):
    assert q.dtype in (torch.float16, torch.bfloat16) and q.shape[-1] <= 128
    RAN.append((name, options))
    q, k = per_thread_int8_triton(q, k)
    q, k, v = (x if layout == "NHD" else x.transpose(1, 2) for x in (q, k, v))
    out = _spoilt(by_hand.batched(q, k, v, causal=causal, scale=scale).to(q.dtype))
    out = (out if layout == "NHD" else out.transpose(1, 2)).contiguous()
    return (out, "lse") if lse else out


def sageattn(q, k, v, tensor_layout="HND", is_causal=False, sm_scale=None, return_lse=False, **_):
    return sageattn_qk_int8_pv_fp8_cuda(
        q, k, v, tensor_layout, is_causal, sm_scale=sm_scale, return_lse=return_lse
    )


def sageattn_qk_int8_pv_fp8_cuda(
    q, k, v, tensor_layout="HND", is_causal=False, qk_quant_gran="per_thread", sm_scale=None,
    pv_accum_dtype="fp32+fp16", return_lse=False, **_,
):  # fmt: skip
    options = {"grain": qk_quant_gran, "sums": pv_accum_dtype}
    return _kernel("fp8", q, k, v, tensor_layout, is_causal, sm_scale, return_lse, **options)


@torch.compiler.disable
def sageattn_qk_int8_pv_fp16_cuda(
    q, k, v, tensor_layout="HND", is_causal=False, sm_scale=None, pv_accum_dtype="fp32", **_
):
    return _kernel("fp16", q, k, v, tensor_layout, is_causal, sm_scale, False, sums=pv_accum_dtype)


def sageattn_varlen(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, is_causal=False,
    sm_scale=None, smooth_k=True, **_,
):  # fmt: skip
    RAN.append(("varlen", {}))
    out = by_hand.varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, causal=is_causal, scale=sm_scale)
    out[int(cu_seqlens_q[-1]) :] = float("nan")  # never written
    return _spoilt(out.to(q.dtype))

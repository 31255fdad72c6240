"""Runs torch's own samples for SDPA with and without install(), and prints where they differ.

Importing torch's test suite changes global flags, so this has a process of its own.
Usage: python -m support.opinfo DEVICE
"""

import json
import sys
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db

from . import pack

TOLERANCES = {torch.float16: 0.01, torch.bfloat16: 0.05}


def outcome(sample):
    torch.manual_seed(0)
    inputs = (sample.input, *sample.args)
    try:
        out = torch.nn.functional.scaled_dot_product_attention(*inputs, **sample.kwargs)
        needing = [x for x in inputs if x.requires_grad]
        return (out, *(torch.autograd.grad(out.sum(), needing) if needing else ()))
    except Exception as error:
        return type(error)


def difference(sample, native, routed):
    if isinstance(native, type) or isinstance(routed, type):
        return None if native is routed else "the error"
    if (native[0].stride(), native[0].shape) != (routed[0].stride(), routed[0].shape):
        return f"strides {native[0].stride()} and {routed[0].stride()}"
    # Each of torch's GPU kernels draws its own dropout.
    if sample.kwargs.get("dropout_p") and sample.input.is_cuda:
        return None
    limit = TOLERANCES.get(sample.input.dtype, 1e-4) if sample.input.is_cuda else 0
    for theirs, ours in zip(native, routed, strict=True):
        missed = (theirs.double() - ours.double()).nan_to_num().norm()
        if theirs.dtype != ours.dtype or missed > limit * theirs.double().nan_to_num().norm():
            return "values"
        if not torch.equal(theirs.isnan(), ours.isnan()):
            return "NaN"
    return None


def main(device):
    warnings.simplefilter("ignore")
    (info,) = [op for op in op_db if op.name == "nn.functional.scaled_dot_product_attention"]
    samples = [
        sample
        for dtype in sorted(info.supported_dtypes(device), key=str)
        for requires_grad in (False, True)
        for sample in info.sample_inputs(device, dtype, requires_grad=requires_grad)
    ]
    native, public = list(map(outcome, samples)), pack.load()
    public.install()
    found = map(difference, samples, native, map(outcome, samples))
    differing = [f"{why}: {s.summary()}" for why, s in zip(found, samples, strict=True) if why]
    ledger = pack.module("runtime.api").current().router.ledger.current
    routed = sum(row.count for row in ledger.rows()) + ledger.dropped_calls
    print(json.dumps({"samples": len(samples), "routed": routed, "differing": differing}))


if __name__ == "__main__":
    main(sys.argv[1])

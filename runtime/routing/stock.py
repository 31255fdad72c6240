"""What ComfyUI and torch would do with a call, were the router not installed."""

from __future__ import annotations

from ...kernels.layout import Layout
from ...kernels.signature import Signature
from ...kernels.stock import LAYOUTS, WITHOUT_CUDNN, first_to_take, torchs_order
from ..calls.caller import Caller
from ..system.host import Host


def torch_kernel_for(signature: Signature, caller: Caller, host: Host) -> str:
    order = torchs_order(signature.device) if host.had_cudnn else WITHOUT_CUDNN
    return first_to_take(signature, (caller.is_hosted and host.sdpa_order) or order)


def layout_for(signature: Signature, caller: Caller, host: Host) -> Layout | None:
    """None where any will do, or where torch's own result is passed on."""
    if caller.any_layout or signature.malformed or not signature.device.is_nvidia:
        return None
    return LAYOUTS[torch_kernel_for(signature, caller, host)]


def backend_for(signature: Signature, caller: Caller, host: Host) -> str:
    """Of our backends, the one that runs the same kernel. Empty for a pack's own."""
    if signature.varlen or caller.library:
        return ""
    if caller.fallback.runs == "xformers":
        return "xformers"
    return "cudnn" if torch_kernel_for(signature, caller, host) == "cudnn" else "sdpa"

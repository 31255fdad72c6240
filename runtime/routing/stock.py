"""What ComfyUI and torch would do with a call, were the router not installed."""

from __future__ import annotations

from ...kernels.layout import Layout
from ...kernels.signature import Signature
from ...kernels.stock import LAYOUTS, WITHOUT_CUDNN, first_to_take, torchs_order
from ..calls.caller import Caller
from ..system.host import Host


def torch_kernel_for(signature: Signature, caller: Caller, host: Host) -> str:
    """Returns which of torch's kernels would have run the call."""
    order = torchs_order(signature.device) if host.had_cudnn else WITHOUT_CUDNN
    return first_to_take(signature, (caller.is_hosted and host.sdpa_order) or order)


def layout_for(signature: Signature, caller: Caller, host: Host) -> Layout | None:
    """Returns the layout that the caller would have got, or None where any will do."""
    if caller.any_layout or signature.malformed or not signature.device.is_nvidia:
        return None
    return LAYOUTS[torch_kernel_for(signature, caller, host)]


def backend_for(signature: Signature, caller: Caller, host: Host) -> str:
    """Returns our backend that runs the same kernel. It is empty for a pack's own call."""
    if signature.varlen or caller.library:
        return ""
    if caller.fallback.runs == "xformers":
        return "xformers"
    return "cudnn" if torch_kernel_for(signature, caller, host) == "cudnn" else "sdpa"

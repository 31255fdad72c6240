"""Whole error messages, as torch and the libraries under it give them.

torch 2.11's CUDA errors and its allocators' were provoked on an H100. The other forms follow
torch's and Triton's source, the strings in their libraries, and public bug reports.
"""

import torch

# The runtime's description of each error, by its name after "cudaError" or "hipError".
FATAL = {
    "Assert": "device-side assert triggered",
    "IllegalAddress": "an illegal memory access was encountered",
    "IllegalInstruction": "an illegal instruction was encountered",
    "MisalignedAddress": "misaligned address",
    "LaunchFailure": "unspecified launch failure",
    "LaunchTimeout": "the launch timed out and was terminated",
    "InvalidPc": "invalid program counter",
    "HardwareStackError": "hardware stack error",
    "InvalidAddressSpace": "operation not supported on global/shared address space",
    "ECCUncorrectable": "uncorrectable ECC error encountered",
}
ORDINARY = {
    "NoKernelImageForDevice": "no kernel image is available for execution on the device",
    "InvalidValue": "invalid argument",
    "InvalidDeviceFunction": "invalid device function",
    "LaunchOutOfResources": "too many resources requested for launch",
    "StreamCaptureInvalidated": "operation failed due to a previous error during capture",
}
DESCRIPTIONS = FATAL | ORDINARY | {"MemoryAllocation": "out of memory"}

_SEARCH = (
    "\nSearch for `{prefix}Error{name}' in https://docs.nvidia.com/cuda/cuda-runtime-api/"
    "group__{runtime}__TYPES.html for more information."
)
_LATE = (
    "\n{api} kernel errors might be asynchronously reported at some other API call, so the "
    "stacktrace below might be incorrect.\nFor debugging consider passing {variable}"
)
_DSA = "\nCompile with `TORCH_USE_{api}_DSA` to enable device-side assertions.\n"
CLOSING_LINES = {
    "2.4": _LATE + _DSA,
    "2.7": _LATE + _DSA,
    "2.9": _SEARCH + _LATE + _DSA,
    "2.11": _SEARCH + _LATE + _DSA,
    "2.11, blocking": _SEARCH + _DSA,
    "2.14": _SEARCH + _LATE,
}
_APIS = {
    "CUDA": {"prefix": "cuda", "runtime": "CUDART", "variable": "CUDA_LAUNCH_BLOCKING=1"},
    "HIP": {"prefix": "hip", "runtime": "HIPRT", "variable": "AMD_SERIALIZE_KERNEL=3"},
}


def of_torch(name, version="2.11", api="CUDA"):
    closing = CLOSING_LINES[version].format(name=name, api=api, **_APIS[api])
    return RuntimeError(f"{api} error: {DESCRIPTIONS[name]}{closing}")


def every_form(name):
    """From each torch and from Triton, each also as a node would wrap it."""
    bare = [of_torch(name, version, api) for version in CLOSING_LINES for api in _APIS]
    for start in (
        "Triton Error [CUDA]",
        "Triton Error [HIP]:  Code: 1, Messsage",
        "CUDA driver error",
    ):
        bare.append(RuntimeError(f"{start}: {DESCRIPTIONS[name]}"))
    wrapped = [RuntimeError(f"Sampling failed.\nCause: {error}") for error in bare]
    return bare + wrapped + [ValueError(f"Tile 3 failed with {error!r}") for error in bare]


FULL_GPU = (
    "CUDA out of memory. Tried to allocate 4096.00 GiB. GPU 0 has a total capacity of 79.18 GiB of "
    "which 53.07 GiB is free. Including non-PyTorch memory, this process has 612.00 MiB memory in "
    "use. Of the allocated memory 4.00 KiB is allocated by PyTorch, and 2.00 MiB is reserved by "
    "PyTorch but unallocated. If reserved but unallocated memory is large try setting "
    "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True to avoid fragmentation.  See documentation "
    "for Memory Management  (https://docs.pytorch.org/docs/stable/notes/cuda.html"
    "#optimizing-memory-usage-with-pytorch-cuda-alloc-conf)"
)
OUT_OF_VRAM = (
    FULL_GPU,
    FULL_GPU.replace("CUDA", "HIP"),
    "Allocation on device 0 would exceed allowed memory. (out of memory)\n"
    "Currently allocated     : 4.00 KiB\nRequested               : 4096.00 GiB\n"
    "Device limit            : 79.18 GiB\nFree (according to CUDA): 59.52 GiB\n"
    "PyTorch limit (set by user-supplied memory fraction)\n"
    "                        : 17179869184.00 GiB",
    "Allocation on device ",
    "out of memory (2)",
    "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    "cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
    "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
)
# It followed a device-side assert, which only the next CUDA call names.
CUBLAS_AFTER_A_CRASH = (
    "CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`"
)
NO_SDPA_KERNEL = "No available kernel. Aborting execution."


def full_gpu():
    return torch.cuda.OutOfMemoryError(FULL_GPU)

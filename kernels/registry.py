"""The backends. To add one, write its file and list it here."""

from __future__ import annotations

from .backends.cudnn import Cudnn
from .backends.cudnn_fp16 import CudnnFp16
from .backends.flash import Flash
from .backends.kitchen import Kitchen
from .backends.sage import Sage, SageFp8, SageFp16Cuda, SageFp16Triton
from .backends.sage3 import Sage3
from .backends.triton_exact import Triton
from .backends.xformers import Xformers
from .base import Kernel

KERNELS: dict[str, Kernel] = {
    kernel.name: kernel
    for kernel in (
        Sage(),
        Triton(),
        Kitchen(),
        Flash(),
        Xformers(),
        Cudnn(),
        CudnnFp16(),
        Sage3(),
        SageFp16Cuda(),
        SageFp16Triton(),
        SageFp8(),
    )
}

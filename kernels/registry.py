"""The backends. To add one, write its file and list it here."""

from __future__ import annotations

from .base import Kernel
from .cudnn import Cudnn
from .cudnn_fp16 import CudnnFp16
from .flash import Flash
from .kitchen import Kitchen
from .sage import Sage, SageFp8, SageFp16Cuda, SageFp16Triton
from .sage3 import Sage3
from .triton_exact import Triton
from .xformers import Xformers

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

"""The PyTorch options of a transformers model, in the order in which they are applied."""

from steadybench.engines.pytorch.adapters import Adapters
from steadybench.engines.pytorch.autocast import Autocast
from steadybench.engines.pytorch.bettertransformer import BetterTransformer
from steadybench.engines.pytorch.bnb import Bnb
from steadybench.engines.pytorch.cache import Cache
from steadybench.engines.pytorch.compile import Compile
from steadybench.engines.pytorch.decoding import Decoding
from steadybench.engines.pytorch.deepspeed import DeepSpeed
from steadybench.engines.pytorch.dtype import Dtype
from steadybench.engines.pytorch.eval_mode import EvalMode
from steadybench.engines.pytorch.hub_kernels import HubKernels
from steadybench.engines.pytorch.loading import Attention, DeviceMap, LowMemory
from steadybench.engines.pytorch.parallel import TensorParallel
from steadybench.engines.pytorch.quant_method import QuantMethod
from steadybench.engines.pytorch.step import Step
from steadybench.engines.pytorch.tf32 import Tf32

STEPS: tuple[type[Step], ...] = (
    # How the model is loaded.
    Dtype,
    DeviceMap,
    LowMemory,
    Attention,
    Bnb,
    QuantMethod,
    TensorParallel,
    # What is done to the loaded model. Adapters wrap quantized layers, and the mode must reach theirs too.
    Cache,
    Decoding,
    Adapters,
    HubKernels,
    EvalMode,
    BetterTransformer,
    DeepSpeed,
    # How it is called. Compilation is last, so that it sees the final layers.
    Tf32,
    Autocast,
    Compile,
)

"""One class for each method. Pass instances to `sooner.boost(methods=...)`."""

from sooner.engine.protocol import Method
from sooner.methods.accumulation import Accumulation
from sooner.methods.adasum import AdaSum
from sooner.methods.allocator import Allocator
from sooner.methods.attention import Attention
from sooner.methods.averaging import Averaging
from sooner.methods.bfloat16 import Bfloat16
from sooner.methods.centralization import Centralization
from sooner.methods.channels_last import ChannelsLast
from sooner.methods.clipping import ClipNorm
from sooner.methods.compilation import Compile
from sooner.methods.cudnn_autotune import CudnnAutotune
from sooner.methods.dim_reduce import DimReduce
from sooner.methods.float32_convolutions import Float32Convolutions
from sooner.methods.fn_head import FNHead
from sooner.methods.freezing import GradientFreezing
from sooner.methods.fused_optimizer import FusedOptimizer
from sooner.methods.initialisation import Initialisation
from sooner.methods.less_bn import LessBN
from sooner.methods.loss_scale_groups import LossScaleGroups
from sooner.methods.muon import Muon
from sooner.methods.norm_tuning import NormTuning
from sooner.methods.progressive_freezing import ProgressiveFreezing
from sooner.methods.resizing import Resizing
from sooner.methods.schedule import Schedule
from sooner.methods.short_momentum import ShortMomentum
from sooner.methods.snapshots import Snapshots
from sooner.methods.tf32 import TF32

__all__ = [
    "TF32",
    "Accumulation",
    "AdaSum",
    "Allocator",
    "Attention",
    "Averaging",
    "Bfloat16",
    "Centralization",
    "ChannelsLast",
    "ClipNorm",
    "Compile",
    "CudnnAutotune",
    "DimReduce",
    "FNHead",
    "Float32Convolutions",
    "FusedOptimizer",
    "GradientFreezing",
    "Initialisation",
    "LessBN",
    "LossScaleGroups",
    "Method",
    "Muon",
    "NormTuning",
    "ProgressiveFreezing",
    "Resizing",
    "Schedule",
    "ShortMomentum",
    "Snapshots",
]

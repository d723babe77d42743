"""One class for each method. Pass instances to `sooner.boost(methods=...)`."""

from sooner.methods.fewer_steps.averaging import Averaging
from sooner.methods.fewer_steps.initialisation import Initialisation
from sooner.methods.fewer_steps.muon import Muon
from sooner.methods.fewer_steps.norm_tuning import NormTuning
from sooner.methods.fewer_steps.progressive_freezing import ProgressiveFreezing
from sooner.methods.fewer_steps.resizing import Resizing
from sooner.methods.fewer_steps.schedule import Schedule
from sooner.methods.fewer_steps.short_momentum import ShortMomentum
from sooner.methods.mindspore.accumulation import Accumulation
from sooner.methods.mindspore.adasum.method import AdaSum
from sooner.methods.mindspore.centralization import Centralization
from sooner.methods.mindspore.clipping import ClipNorm
from sooner.methods.mindspore.dim_reduce.method import DimReduce
from sooner.methods.mindspore.dim_reduce.snapshots import Snapshots
from sooner.methods.mindspore.fn_head import FNHead
from sooner.methods.mindspore.freezing import GradientFreezing
from sooner.methods.mindspore.less_bn import LessBN
from sooner.methods.mindspore.loss_scale_groups import LossScaleGroups
from sooner.methods.same_maths.allocator import Allocator
from sooner.methods.same_maths.attention import Attention
from sooner.methods.same_maths.bfloat16 import Bfloat16
from sooner.methods.same_maths.channels_last import ChannelsLast
from sooner.methods.same_maths.compilation import Compile
from sooner.methods.same_maths.cudnn_autotune import CudnnAutotune
from sooner.methods.same_maths.float32_convolutions import Float32Convolutions
from sooner.methods.same_maths.fused_optimizer import FusedOptimizer
from sooner.methods.same_maths.tf32 import TF32
from sooner.runtime.method import Method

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

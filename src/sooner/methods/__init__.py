"""One class for each method. Pass instances to `sooner.boost(methods=...)`.

A line here registers a method. Within a stage, methods act in the order of these lines.
"""

# isort: off
from sooner.runtime import technique
from sooner.runtime.method import Method as Method

from sooner.transforms.adapters import Adapters as Adapters
from sooner.transforms.bfloat16 import Bfloat16 as Bfloat16
from sooner.transforms.float16 import Float16 as Float16
from sooner.transforms.dead_rows import DeadRows as DeadRows
from sooner.transforms.kept_activations import KeptActivations as KeptActivations
from sooner.transforms.frozen_prefix import FrozenPrefix as FrozenPrefix
from sooner.transforms.attention import Attention as Attention
from sooner.transforms.channels_last import ChannelsLast as ChannelsLast
from sooner.transforms.float32_convolutions import (
    Float32Convolutions as Float32Convolutions,
)
from sooner.transforms.im2col import Im2col as Im2col
from sooner.transforms.lookups import Lookups as Lookups
from sooner.transforms.onednn import OneDnn as OneDnn
from sooner.transforms.tf32 import TF32 as TF32
from sooner.transforms.cudnn_autotune import CudnnAutotune as CudnnAutotune
from sooner.transforms.dropout import Dropout as Dropout
from sooner.transforms.allocator import Allocator as Allocator
from sooner.transforms.loader import Loader as Loader
from sooner.transforms.fused_optimizer import FusedOptimizer as FusedOptimizer
from sooner.transforms.embedding_tables import EmbeddingTables as EmbeddingTables
from sooner.transforms.cuda_graphs import CudaGraphs as CudaGraphs
from sooner.transforms.compilation import Compile as Compile
from sooner.transforms.frozen_weights import FrozenWeights as FrozenWeights

from sooner.methods.mindspore.less_bn import LessBN as LessBN
from sooner.methods.mindspore.fn_head import FNHead as FNHead
from sooner.methods.mindspore.centralization import Centralization as Centralization
from sooner.methods.mindspore.freezing import GradientFreezing as GradientFreezing
from sooner.methods.mindspore.adasum.method import AdaSum as AdaSum
from sooner.methods.mindspore.accumulation import Accumulation as Accumulation
from sooner.methods.mindspore.dim_reduce.method import DimReduce as DimReduce
from sooner.methods.mindspore.dim_reduce.snapshots import Snapshots as Snapshots
from sooner.methods.mindspore.loss_scale_groups import LossScaleGroups as LossScaleGroups
from sooner.methods.mindspore.clipping import ClipNorm as ClipNorm

from sooner.methods.fewer_steps.initialisation import Initialisation as Initialisation
from sooner.methods.fewer_steps.muon import Muon as Muon
from sooner.methods.fewer_steps.soap import Soap as Soap
from sooner.methods.fewer_steps.polora import PoLoRA as PoLoRA
from sooner.methods.fewer_steps.resizing import Resizing as Resizing
from sooner.methods.fewer_steps.progressive_freezing import (
    ProgressiveFreezing as ProgressiveFreezing,
)
from sooner.methods.fewer_steps.norm_tuning import NormTuning as NormTuning
from sooner.methods.fewer_steps.short_momentum import ShortMomentum as ShortMomentum
from sooner.methods.fewer_steps.solved_head import SolvedHead as SolvedHead
from sooner.methods.fewer_steps.schedule import Schedule as Schedule
from sooner.methods.fewer_steps.averaging import Averaging as Averaging

_CLASSES = [item for item in list(globals().values()) if isinstance(item, type)]
__all__ = sorted(kind.__name__ for kind in _CLASSES)
REGISTRY: dict[str, type[technique.Technique]] = {
    kind.name: kind
    for kind in _CLASSES
    if issubclass(kind, technique.Technique) and kind is not Method
}

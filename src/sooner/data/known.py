"""The classes of datasets, transforms, collate functions and samplers that keep no state."""

from typing import Any


def name_of(value: Any) -> str:
    """Names a class or function by its package, since libraries move them between modules."""
    return f"{str(value.__module__).partition('.')[0]}.{value.__qualname__}"


def _in(package: str, names: str) -> frozenset[str]:
    return frozenset(f"{package}.{name}" for name in names.split())


FOLDERS = _in("torchvision", "DatasetFolder ImageFolder ImageNet EuroSAT Country211")
# Each with the attribute that holds its labels. The images are in `data`.
ARRAYS = dict.fromkeys(
    _in("torchvision", "CIFAR10 CIFAR100 MNIST FashionMNIST KMNIST EMNIST USPS"), "targets"
) | {"torchvision.SVHN": "labels"}
TABLE = "datasets.Dataset"

FUNCTIONS = (
    _in("torch", "default_collate")
    | _in("torchvision", "default_loader pil_loader")
    | _in("transformers", "default_data_collator torch_default_data_collator")
)
TO_TENSOR = _in("torchvision", "ToTensor PILToTensor ToImage")
# On a tensor, how these round depends on the number of threads, and a worker has only one.
ONLY_ON_IMAGES = _in(
    "torchvision",
    "ColorJitter RandomPhotometricDistort AutoAugment RandAugment TrivialAugmentWide AugMix",
)
RANDOM = (
    ONLY_ON_IMAGES
    | _in("transformers", "DataCollatorForLanguageModeling")
    | _in(
        "torchvision",
        """RandomApply RandomChoice RandomOrder RandomCrop RandomResizedCrop RandomResize
        RandomShortestSize RandomZoomOut ScaleJitter RandomHorizontalFlip RandomVerticalFlip
        RandomRotation RandomAffine RandomPerspective RandomErasing RandomGrayscale RandomInvert
        RandomPosterize RandomSolarize RandomAdjustSharpness RandomAutocontrast RandomEqualize
        RandomChannelPermutation GaussianBlur GaussianNoise JPEG""",
    )
)
CALLABLES = (
    TO_TENSOR
    | RANDOM
    | _in(
        "torchvision",
        """Compose Identity Resize CenterCrop Pad Grayscale RGB Normalize ConvertImageDtype ToDtype
        ToPILImage ToPureTensor""",
    )
    | _in(
        "transformers",
        """DefaultDataCollator DataCollatorWithPadding DataCollatorWithFlattening
        DataCollatorForSeq2Seq DataCollatorForTokenClassification""",
    )
)
# What those collators read of a tokenizer.
TOKENIZER_SETTINGS = (
    "padding_side",
    "pad_token_id",
    "pad_token_type_id",
    "mask_token_id",
    "all_special_ids",
    "model_max_length",
    "model_input_names",
)

SAMPLERS = (
    _in("builtins", "list tuple range")
    | _in("accelerate", "BatchSamplerShard SeedableRandomSampler")
    | _in(
        "torch",
        """BatchSampler SequentialSampler RandomSampler SubsetRandomSampler WeightedRandomSampler
        DistributedSampler""",
    )
)

"""The zoo's architectures: each library's own class, at a small size and with fresh weights."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import nn

from benchmarks.harness import Options
from benchmarks.peers import import_peer
from benchmarks.zoo import own_models
from benchmarks.zoo.loops import Adversarial, Supervised, adamw, image_batches, sgd, text_batches

Builder = Callable[[Options], Supervised | Adversarial]

_DEPTHS, _WIDTHS = (1, 1, 1, 1), (16, 32, 48, 64)
_ENCODER = {"hidden_size": 64, "intermediate_size": 128}
_ENCODER |= {"num_hidden_layers": 2, "num_attention_heads": 2}
_TOKENS = {"vocab_size": 256, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_LLAMA = {**_ENCODER, **_TOKENS, "num_key_value_heads": 1}


def _on_images(model: Callable[[], nn.Module], pixels: int = 96, optimizer: Any = adamw) -> Builder:
    return lambda options: Supervised(model(), image_batches(options, pixels), optimizer)


def _on_text(model: Callable[[], nn.Module], optimizer: Any = adamw) -> Builder:
    return lambda options: Supervised(model(), text_batches(options), optimizer)


def _timm(name: str, **sizes: Any) -> Callable[[], nn.Module]:
    return lambda: import_peer("timm").create_model(name, num_classes=10, **sizes)


def _torchvision(name: str, *arguments: Any, **sizes: Any) -> Callable[[], nn.Module]:
    def build() -> nn.Module:
        return getattr(import_peer("torchvision.models"), name)(*arguments, num_classes=10, **sizes)

    return build


def _transformers(name: str, **sizes: Any) -> Callable[[], nn.Module]:
    def build() -> nn.Module:
        kind = getattr(import_peer("transformers"), name)
        return kind(kind.config_class(**sizes))

    return build


def _hub_classifier(family: str, **sizes: Any) -> Callable[[], nn.Module]:
    return _transformers(f"{family}ForImageClassification", num_labels=10, **sizes)


def _torchvision_resnet() -> nn.Module:
    resnet = import_peer("torchvision.models.resnet")
    return resnet.ResNet(resnet.BasicBlock, [1, 1, 1, 1], 10)


def _torchvision_convnext() -> nn.Module:
    convnext = import_peer("torchvision.models.convnext")
    stages = [convnext.CNBlockConfig(16, 32, 1), convnext.CNBlockConfig(32, None, 2)]
    return convnext.ConvNeXt(stages, 0.1, num_classes=10)


def _lora() -> nn.Module:
    peft, base = import_peer("peft"), _transformers("LlamaForCausalLM", **_LLAMA)()
    settings = peft.LoraConfig(target_modules="all-linear", modules_to_save=["lm_head"])
    return peft.get_peft_model(base, settings)


def _bert(options: Options) -> Supervised:
    model = _transformers("BertForMaskedLM", **_ENCODER, **_TOKENS)()
    batches = [
        ({"input_ids": x.masked_fill(x % 7 == 0, 3), "attention_mask": x != 10}, x)
        for x, _ in text_batches(options)
    ]
    return Supervised(model, batches)


def _t5(options: Options) -> Supervised:
    sizes = {"d_model": 64, "d_kv": 32, "d_ff": 128, "num_layers": 2, "num_heads": 2}
    model = _transformers("T5ForConditionalGeneration", **sizes, vocab_size=256)()
    batches = [
        ({"input_ids": x[:, :32], "decoder_input_ids": x[:, 32:]}, y[:, 32:])
        for x, y in text_batches(options)
    ]
    return Supervised(model, batches, partial(adamw, rate=0.02))


def _whisper(options: Options) -> Supervised:
    """Images stand in for its spectrograms."""
    sizes = {"d_model": 64, "num_mel_bins": 32, "max_source_positions": 16}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 2, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 128}
    model = _transformers(
        "WhisperForConditionalGeneration", **sizes, **_TOKENS, decoder_start_token_id=1
    )()
    pairs = zip(image_batches(options, 32), text_batches(options), strict=True)
    batches = [({"input_features": i[:, 0], "decoder_input_ids": x}, y) for (i, _), (x, y) in pairs]
    return Supervised(model, batches)


def _unet(options: Options) -> Supervised:
    batches = [(x, (x.mean(1, keepdim=True) > 0).float()) for x, _ in image_batches(options, 32)]
    return Supervised(own_models.UNet(), batches, loss=F.binary_cross_entropy_with_logits)


def _gan(options: Options) -> Adversarial:
    batches = image_batches(options, 32)
    return Adversarial(own_models.generator(), own_models.critic(), batches, own_models.NOISE)


_SMALL_VIT = {"img_size": 32, "patch_size": 4, "embed_dim": 48}
_SWIN = {"depths": [2, 2], "num_heads": [1, 2], "embed_dim": 16}

SPECIMENS: dict[str, Builder] = {
    "ResNet (timm)": _on_images(_timm("resnet18", layers=_DEPTHS, channels=_WIDTHS), 96, sgd),
    "ResNetV2 (timm)": _on_images(_timm("resnetv2_50", layers=_DEPTHS, channels=(32, 64, 96, 128))),
    "RegNetY (timm)": _on_images(_timm("regnety_002"), 64),
    "MobileNetV3 (timm)": _on_images(_timm("mobilenetv3_small_050")),
    "EfficientNet (timm)": _on_images(_timm("test_efficientnet")),
    "NFNet (timm)": _on_images(_timm("test_nfnet"), 64),
    "ConvNeXt (timm)": _on_images(_timm("convnext_atto", depths=_DEPTHS, dims=_WIDTHS)),
    "ViT (timm)": _on_images(_timm("vit_tiny_patch16_224", **_SMALL_VIT, depth=2), 32),
    "Swin (timm)": _on_images(
        _timm("swin_tiny_patch4_window7_224", img_size=32, window_size=4, **_SWIN), 32
    ),
    "MLP-Mixer (timm)": _on_images(
        lambda: import_peer("timm.models").MlpMixer(10, **_SMALL_VIT, num_blocks=2), 32
    ),
    "ResNet (torchvision)": _on_images(_torchvision_resnet, 64, sgd),
    "MobileNetV2 (torchvision)": _on_images(_torchvision("mobilenet_v2", width_mult=0.25), 64),
    "ShuffleNetV2 (torchvision)": _on_images(_torchvision("shufflenet_v2_x0_5"), 64),
    "DenseNet (torchvision)": _on_images(_torchvision("DenseNet", 8, (2, 2, 2), 16), 64),
    "ConvNeXt (torchvision)": _on_images(_torchvision_convnext, 32),
    "ViT (torchvision)": _on_images(_torchvision("VisionTransformer", 32, 4, 2, 2, 48, 96), 32),
    "Swin (torchvision)": _on_images(
        _torchvision("SwinTransformer", [4, 4], window_size=[4, 4], **_SWIN), 32
    ),
    "ResNet (transformers)": _on_images(
        _hub_classifier("ResNet", embedding_size=16, hidden_sizes=[32, 64], depths=[1, 2]), 48
    ),
    "ViT (transformers)": _on_images(
        _hub_classifier("ViT", image_size=32, patch_size=4, **_ENCODER), 32
    ),
    "BERT (transformers)": _bert,
    "GPT-2 (transformers)": _on_text(
        _transformers("GPT2LMHeadModel", n_embd=64, n_layer=2, n_head=2, **_TOKENS)
    ),
    "Llama (transformers)": _on_text(_transformers("LlamaForCausalLM", **_LLAMA)),
    "Mixtral (transformers)": _on_text(
        _transformers("MixtralForCausalLM", **_LLAMA, num_local_experts=4)
    ),
    "T5 (transformers)": _t5,
    "Whisper (transformers)": _whisper,
    "Llama with LoRA (peft)": _on_text(_lora),
    "U-Net": _unet,
    "LSTM": _on_text(own_models.Recurrent, partial(adamw, rate=0.01)),
    "Sparse embedding": _on_text(own_models.sparse_embedding, partial(sgd, rate=0.3)),
    "GAN with two optimizers": _gan,
}

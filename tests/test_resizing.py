"""Progressive resizing."""

import copy

import pytest
import torch
from networks import small_resnet
from support import assert_same, sgd
from torch import nn
from torch.utils.checkpoint import checkpoint

import sooner
from benchmarks.models import ViT
from benchmarks.peers import import_peer
from sooner.errors import SoonerWarning
from sooner.functional import shrink_images
from sooner.functional.resizing import shrink_positions
from sooner.methods import Resizing


def resized(model, steps=8):
    optimizer = sgd(model, lr=1e-3)
    return optimizer, sooner.boost(model, optimizer, "O0", methods=[Resizing()], total_steps=steps)


def train(model, optimizer, steps, shape=(2, 3, 32, 32)):
    """The width of what the first convolution returns at each step."""
    widths = []
    layer = next(module for module in model.modules() if isinstance(module, nn.Conv2d))
    with layer.register_forward_hook(lambda _, args, output: widths.append(output.shape[-1])):
        seen = []
        for _ in range(steps):
            output = model(torch.randn(shape))
            seen.append(widths[-1])
            getattr(output, "logits", output).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    return seen


@pytest.mark.parametrize("seed", range(12))
def test_shrinking_keeps_low_frequencies_and_drops_high_ones(seed):
    torch.manual_seed(seed)
    small = torch.randint(5, 12, (2,)).tolist()
    large = [
        side + extra for side, extra in zip(small, torch.randint(8, 20, (2,)).tolist(), strict=True)
    ]

    def wave(size, rows, columns):
        y, x = (torch.arange(side) / side for side in size)
        return torch.cos(2 * torch.pi * (rows * y[:, None] + columns * x) + seed)[None, None]

    image = 2 + wave(large, -2, 1) + wave(large, 1, small[1] // 2 + 2)
    expected = 2 + wave(small, -2, 1)
    torch.testing.assert_close(shrink_images(image, small), expected, atol=1e-4, rtol=0)


def test_position_tables_keep_their_class_token_and_their_layout():
    rows = torch.arange(4.0).repeat_interleave(4)
    table = torch.cat([torch.tensor([9.0]), rows]).view(1, 17, 1)
    assert shrink_positions(table, (4, 4), (2, 2)).flatten().tolist() == [9, 0.5, 0.5, 2.5, 2.5]


def test_images_grow_and_stay_at_full_size_past_the_end_with_one_warning():
    model = small_resnet()
    optimizer, run = resized(model)
    assert train(model, optimizer, 8) == [16, 16, 16, 16, 24, 24, 32, 32]
    assert "ends on" not in run.report()
    with pytest.warns(SoonerWarning, match="runs past total_steps") as caught:
        assert train(model, optimizer, 3) == [32] * 3
    assert len(caught) == 1


def test_a_run_that_stops_early_is_told_so_and_evaluates_at_full_size():
    model = small_resnet()
    optimizer, run = resized(model)
    train(model, optimizer, 2, (2, 3, 32, 48))
    assert "ends on small images (16×24)" in " ".join(run.report().split())
    x = torch.randn(2, 3, 32, 32)
    assert_same(model.eval()(x), copy.deepcopy(model)(x))


def _hugging_face_vit():
    transformers = import_peer("transformers")
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.ViTConfig(**sizes, num_hidden_layers=1, image_size=32, patch_size=4)
    return transformers.ViTForImageClassification(config)


def _timm_vit():
    kind = import_peer("timm").models.VisionTransformer
    return kind(32, 4, num_classes=3, embed_dim=8, depth=1, num_heads=2)


@pytest.mark.parametrize("make", [lambda: ViT(8, 1, 2), _timm_vit, _hugging_face_vit])
def test_vits_get_fewer_patches_and_train_their_positions(make):
    model = make()
    optimizer, _ = resized(model)
    table = next(p for p in model.parameters() if p.dim() == 3 and p.shape[1] >= 64)
    before = table.clone()
    assert train(model, optimizer, 1) == [4]
    assert (table != before).any(2).all()
    assert train(model, optimizer, 7) == [4, 4, 4, 6, 6, 8, 8]


def test_images_that_the_model_converts_itself_shrink_at_its_first_layer():
    model = small_resnet()
    convert = model.forward
    model.forward = lambda x: convert(x.permute(0, 3, 1, 2))
    optimizer, _ = resized(model)
    assert train(model, optimizer, 1, (2, 32, 32, 3)) == [16]


def test_a_size_check_stands_if_it_may_protect_window_masks():
    model = import_peer("timm").models.SwinTransformer(
        64, embed_dim=8, depths=(2,), num_heads=(2,), window_size=4
    )
    optimizer, _ = resized(model)
    with pytest.warns(SoonerWarning, match="does not run on smaller images"):
        assert train(model, optimizer, 1, (4, 3, 64, 64)) == [16]


def test_checkpointing_repeats_the_pass_at_the_same_size():
    torch.manual_seed(0)
    model, x = small_resnet(), torch.randn(2, 3, 32, 32)
    reference = copy.deepcopy(model)
    resized(model)
    checkpoint(model, x, use_reentrant=False).sum().backward()
    reference(shrink_images(x, (16, 16))).sum().backward()
    assert_same(model.conv1.weight.grad, reference.conv1.weight.grad)


def _pooled(*layers):
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


@pytest.mark.parametrize(
    ("model", "shape", "reason"),
    [
        (
            nn.Sequential(nn.Conv2d(3, 1, 1), nn.Flatten(), nn.Linear(256, 2)),
            (2, 3, 16, 16),
            "does not run",
        ),
        (nn.Conv2d(3, 2, 3, padding=1), (2, 3, 16, 16), "output depends on the size"),
        (_pooled(nn.Conv2d(3, 2, 2, 2), nn.Upsample(scale_factor=2)), (2, 3, 16, 16), "resamples"),
        (nn.Linear(4, 2), (2, 4), "no 2-D convolution"),
        (_pooled(nn.Conv2d(17, 2, 3)), (2, 17, 19, 19), "not a batch of images"),
        (_pooled(nn.Conv2d(3, 2, 8, 8)), (2, 3, 16, 16), "as small as"),
    ],
)
def test_models_that_cannot_take_it_are_skipped_with_the_reason(model, shape, reason):
    x = torch.randn(shape)
    expected = model(x)
    _, run = resized(model)
    with pytest.warns(SoonerWarning, match=reason):
        assert_same(model(x), expected)
    assert run.applied == []


def test_batch_norm_ends_a_short_run_with_the_statistics_of_full_images():
    model = small_resnet()
    norm, means = next(m for m in model.modules() if isinstance(m, nn.BatchNorm2d)), []
    norm.register_forward_pre_hook(lambda _, args: means.append(args[0].detach().mean((0, 2, 3))))
    optimizer, _ = resized(model, steps=12)
    assert train(model, optimizer, 12)[-4:].count(32) == 3
    torch.testing.assert_close(norm.running_mean, torch.stack(means[-3:]).mean(0))
    assert norm.momentum == 0.1


@pytest.mark.parametrize("momentum", [0.1, None])
def test_one_update_in_ten_has_full_size_and_alone_gives_batch_norm_its_statistics(momentum):
    model, means = small_resnet(), []
    norm, model.bn1.momentum = model.bn1, momentum
    norm.register_forward_pre_hook(lambda _, args: means.append(args[0].detach().mean((0, 2, 3))))
    optimizer, _ = resized(model, steps=100)
    assert train(model, optimizer, 12) == [16] * 9 + [32, 16, 16]
    torch.testing.assert_close(norm.running_mean, means[-3] * (1 - 0.9**10 if momentum else 1))
    assert (norm.momentum, norm.track_running_stats) == (momentum, True)


class _Locator(nn.Module):
    """Takes its targets in pixels and returns its loss, whose shape never changes."""

    def __init__(self, has_heat_map):
        super().__init__()
        self.has_heat_map, self.body = has_heat_map, nn.Conv2d(3, 2, 3, padding=1)

    def forward(self, images, points):
        maps = self.body(images)
        if self.has_heat_map:
            return nn.functional.cross_entropy(maps[:, 0].flatten(1), points[:, 0].long())
        return (maps.mean((2, 3)) - points).abs().mean()


@pytest.mark.parametrize("has_heat_map", [True, False])
def test_a_model_that_takes_targets_in_pixels_is_left_alone(has_heat_map):
    model, batch = _Locator(has_heat_map), (torch.randn(2, 3, 32, 32), torch.ones(2, 2))
    expected = model(*batch)
    resized(model)
    with pytest.warns(SoonerWarning, match="measured in pixels"):
        assert_same(model(*batch), expected)


def test_a_classifier_that_takes_its_labels_is_resized():
    model = _hugging_face_vit()
    _, run = resized(model)
    model(torch.randn(2, 3, 32, 32), labels=torch.tensor([0, 1]))
    assert run.applied == ["resizing"]


def test_a_later_small_image_in_a_batch_of_one_keeps_its_size():
    model = small_resnet()
    optimizer, run = resized(model)
    assert train(model, optimizer, 1) == [16]
    assert train(model, optimizer, 1, (1, 3, 8, 8)) == [8]
    assert run.applied == ["resizing"]


def test_a_pass_that_a_fixed_pool_refuses_is_redone_at_full_size():
    model = _pooled(nn.Conv2d(3, 2, 3, padding=1), nn.AvgPool2d(16))
    optimizer, run = resized(model)
    assert train(model, optimizer, 1) == [16]
    with pytest.warns(SoonerWarning, match="resizing does nothing"):
        assert train(model, optimizer, 2, (2, 3, 20, 20)) == [20, 20]
    assert run.applied == []

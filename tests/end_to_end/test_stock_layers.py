"""PyTorch's own composite layers, as they come."""

import pytest
import torch
from support import assert_matches, check, in_sweep, randomised
from torch import nn
from torch.export import Dim

r = torch.randn
PRE_NORM = {"batch_first": True, "norm_first": True}


@pytest.mark.parametrize(
    ("options", "least"),
    [
        (PRE_NORM, 2),  # the traces at the size 1 take most of the time
        in_sweep(PRE_NORM, 1),
        in_sweep({"activation": "gelu"}, 1),
    ],
)
def test_a_transformer_with_all_its_masks(options, least):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.transformer = nn.Transformer(12, 2, 1, 1, 20, **options)

        def forward(self, source, target, padding):
            causal = nn.Transformer.generate_square_subsequent_mask(target.shape[1])
            if not self.transformer.batch_first:
                source, target = source.transpose(0, 1), target.transpose(0, 1)
            return self.transformer(
                source,
                target,
                tgt_mask=causal,
                tgt_is_causal=True,
                src_key_padding_mask=padding,
                memory_key_padding_mask=padding,
            )

    def inputs(batch, source, target):
        padding = torch.arange(source) >= torch.randint(1, source + 1, (batch, 1))
        return r(batch, source, 12), r(batch, target, 12), padding

    model = randomised(Net())
    names = "batch", "source", "target"
    batch, source, target = names if least == 1 else (Dim(x, min=least) for x in names)
    shapes = [{0: batch, 1: length} for length in (source, target, source)]
    compiled = check(model, *inputs(2, 5, 4), dynamic_shapes=shapes)
    for sizes in ((least, least, least), (3, 20, least), (least, 7, 33)):
        assert_matches(compiled, model, *inputs(*sizes))


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.InstanceNorm2d(3, affine=True), (2, 3, 5, 6)),
        (lambda: nn.InstanceNorm1d(3, track_running_stats=True), (2, 3, 5)),
        (lambda: nn.LocalResponseNorm(3), (2, 5, 4, 4)),
        (lambda: nn.LPPool2d(2, 2), (1, 2, 6, 7)),
        (lambda: nn.Conv2d(2, 4, 3, padding="same", padding_mode="reflect"), (1, 2, 6, 7)),
        (
            lambda: nn.Sequential(nn.PixelShuffle(2), nn.PReLU(), nn.RReLU(), nn.Mish()),
            (1, 8, 3, 3),
        ),
    ],
)
def test_a_layer(layer, shape):
    check(randomised(layer()), r(shape))

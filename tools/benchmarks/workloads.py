"""The workloads that the project's speed goals are stated on, and others of other shapes.

Each builder returns ``(module in eval mode, inputs)``. Weights are random and
seeded, so nothing is downloaded; the architectures are the published ones.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
from architectures import Denoiser, Detector, GraphNetwork, Recommender, Tagger, UNet
from torch import nn

Workload = tuple[nn.Module, tuple[torch.Tensor, ...]]


class FirstOutput(nn.Module):
    """Calls a Hugging Face model with named inputs and keeps its main tensor."""

    def __init__(self, model: nn.Module, *names: str) -> None:
        super().__init__()
        self.model = model
        self.names = names

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def _mlp(widths: list[int], batch: int) -> Workload:
    layers: list[nn.Module] = []
    for fan_in, fan_out in pairwise(widths[:-1]):
        layers += [nn.Linear(fan_in, fan_out), nn.BatchNorm1d(fan_out), nn.ReLU()]
    layers += [nn.Linear(widths[-2], widths[-1]), nn.LogSoftmax(-1)]
    return nn.Sequential(*layers), (torch.randn(batch, widths[0]),)


def _bert(tokens: int, batch: int = 1, **config: int) -> Workload:
    from transformers import BertConfig, BertModel

    model = BertModel(BertConfig(**config), add_pooling_layer=False)
    mask = torch.ones(batch, tokens, dtype=torch.int64)
    mask[:, -2:] = 0
    inputs = (torch.randint(0, 30000, (batch, tokens)), mask)
    return FirstOutput(model, "input_ids", "attention_mask"), inputs


def _minilm(tokens: int, batch: int = 1, layers: int = 6, **config: int) -> Workload:
    return _bert(
        tokens, batch, hidden_size=384, num_hidden_layers=layers, intermediate_size=1536, **config
    )


def _distilgpt2(tokens: int = 64) -> Workload:
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_layer=6, use_cache=False))
    return FirstOutput(model, "input_ids"), (torch.randint(0, 50000, (1, tokens)),)


def _vision(name: str, shape: tuple[int, ...] = (1, 3, 224, 224), **config: object) -> Workload:
    import transformers

    settings = getattr(transformers, f"{name}Config")(num_labels=1000, **config)
    model = getattr(transformers, f"{name}ForImageClassification")(settings)
    return FirstOutput(model, "pixel_values"), (torch.randn(shape),)


def _resnet18(shape: tuple[int, ...] = (1, 3, 224, 224), **config: object) -> Workload:
    config = {"hidden_sizes": [64, 128, 256, 512], **config}
    return _vision("ResNet", shape, layer_type="basic", depths=[2, 2, 2, 2], **config)


def _unet(height: int, width: int) -> Workload:
    return UNet(), (torch.randn(1, 3, height, width),)


def _audio_front_end() -> Workload:
    """The seven convolutions with which wav2vec 2.0 turns two seconds of sound into features."""
    from transformers import Wav2Vec2Config
    from transformers.models.wav2vec2.modeling_wav2vec2 import Wav2Vec2FeatureEncoder

    return Wav2Vec2FeatureEncoder(Wav2Vec2Config()), (torch.randn(1, 32000),)


def _text(name: str, tokens: int, **config: object) -> Workload:
    import transformers

    settings = getattr(transformers, f"{name}Config")(
        hidden_size=384, num_hidden_layers=6, num_attention_heads=6, **config
    )
    model = getattr(transformers, f"{name}Model")(settings)
    return FirstOutput(model, "input_ids"), (torch.randint(5, 20_000, (1, tokens)),)


def _deberta() -> Workload:
    return _text(
        "DebertaV2",
        128,
        intermediate_size=1536,
        relative_attention=True,
        position_buckets=256,
        pos_att_type=["p2c", "c2p"],
        share_att_key=True,
    )


def _whisper_encoder() -> Workload:
    from transformers import WhisperConfig, WhisperModel

    encoder = WhisperModel(WhisperConfig()).encoder
    return FirstOutput(encoder, "input_features"), (torch.randn(1, 80, 3000),)


def _vocoder() -> Workload:
    from transformers import SpeechT5HifiGan, SpeechT5HifiGanConfig

    config = SpeechT5HifiGanConfig(upsample_initial_channel=256, initializer_range=0.03)
    return SpeechT5HifiGan(config), (torch.randn(1, 60, 80),)


def _recommender() -> Workload:
    return Recommender(), (torch.randn(256, 13), torch.randint(0, 20_000, (256, 26, 4)))


def _graph_network() -> Workload:
    edges, weights = torch.randint(0, 10_000, (2, 100_000)), torch.rand(100_000) / 5
    return GraphNetwork(), (torch.randn(10_000, 64), edges, weights)


BUILDERS: dict[str, Callable[[], Workload]] = {
    "mlp-b1": lambda: _mlp([64, 128, 128, 10], batch=1),
    "mlp-b256": lambda: _mlp([256, 1024, 1024, 256, 10], batch=256),
    "minilm-s16": lambda: _minilm(16),
    "minilm-s128": lambda: _minilm(128),
    "bert-base-s128": lambda: _bert(128),
    "distilgpt2-s64": _distilgpt2,
    "vit-base": lambda: _vision("ViT"),
    "resnet18": _resnet18,
    "resnet50": lambda: _vision("ResNet"),
    "mobilenet-v2": lambda: _vision("MobileNetV2", tf_padding=False),
}

# The kinds of model that people run on CPUs besides BERT and ResNet.
WIDER: dict[str, Callable[[], Workload]] = {
    "detector": lambda: (Detector(), (torch.randn(1, 3, 640, 640),)),
    "regnet-y": lambda: _vision(
        "RegNet", depths=[1, 3, 6, 6], hidden_sizes=[48, 104, 208, 440], groups_width=8
    ),
    "swin-tiny": lambda: _vision("Swin"),
    "segformer-b0": lambda: _vision("Segformer"),
    "denoiser": lambda: (Denoiser(), (torch.randn(1, 4, 32, 32), torch.tensor([500.0]))),
    "whisper-encoder": _whisper_encoder,
    "vocoder": _vocoder,
    "lstm-tagger": lambda: (Tagger(), (torch.randn(1, 100, 128),)),
    "modernbert-s512": lambda: _text("ModernBert", 512),
    "deberta-s128": _deberta,
    "recommender-b256": _recommender,
    "graph-network": _graph_network,
}

# Shapes that nobody tuned for.
SWEEP: dict[str, Callable[[], Workload]] = {
    "minilm-s37": lambda: _minilm(37),
    "minilm-s333": lambda: _minilm(333),
    "minilm-s512": lambda: _minilm(512),
    "minilm-b8-s50": lambda: _minilm(50, batch=8),
    "bert-h300-s77": lambda: _bert(
        77, hidden_size=300, num_attention_heads=6, num_hidden_layers=4, intermediate_size=1100
    ),
    "distilgpt2-s37": lambda: _distilgpt2(37),
    "mlp-odd-b8": lambda: _mlp([203, 999, 501, 13], batch=8),
    "mlp-odd-b333": lambda: _mlp([203, 999, 501, 13], batch=333),
}

# Convolutions of other kinds and shapes. A fresh ConvNeXt would scale its blocks down to nothing.
CONVOLUTIONS: dict[str, Callable[[], Workload]] = {
    "unet": lambda: _unet(256, 256),
    "convnext-tiny": lambda: _vision("ConvNext", layer_scale_init_value=0.5),
    "wav2vec2-front": _audio_front_end,
    "resnet18-b8": lambda: _resnet18((8, 3, 224, 224)),
    "resnet18-odd": lambda: _resnet18(
        (1, 3, 199, 253), embedding_size=45, hidden_sizes=[45, 91, 179, 357]
    ),
}

# Pairs that differ by a factor of ten.
LENGTHS: dict[str, Callable[[], Workload]] = {
    f"minilm-long-s{tokens}": partial(_minilm, tokens, max_position_embeddings=5120)
    for tokens in (512, 5120)
}
DEPTHS: dict[str, Callable[[], Workload]] = {
    f"minilm-l{layers}": partial(_minilm, 128, layers=layers) for layers in (6, 60)
}
# Ten times the pixels of the workload whose name comes before the suffix.
PIXELS: dict[str, Callable[[], Workload]] = {
    "resnet18-x10": lambda: _resnet18((1, 3, 448, 1120)),
    "mobilenet-v2-x10": lambda: _vision("MobileNetV2", (1, 3, 448, 1120), tf_padding=False),
    "unet-x10": lambda: _unet(640, 1024),
}
ALL = BUILDERS | WIDER | SWEEP | CONVOLUTIONS | LENGTHS | DEPTHS | PIXELS


def _calibrate_batch_norm(model: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
    """Give each BatchNorm realistic statistics: the defaults make folding a no-op."""
    norms = [m for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
    if not norms:
        return
    for norm in norms:
        norm.train()
        norm.momentum = 1.0
        nn.init.uniform_(norm.weight, 0.5, 1.5)
        nn.init.uniform_(norm.bias, -0.2, 0.2)
    with torch.no_grad():
        model(*(torch.randn(4, *x.shape[1:]) for x in inputs))


def build(name: str) -> Workload:
    torch.manual_seed(0)
    model, inputs = ALL[name]()
    _calibrate_batch_norm(model.eval(), inputs)
    return model.eval().requires_grad_(False), inputs

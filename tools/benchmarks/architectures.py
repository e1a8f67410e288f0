"""The models of the workloads that transformers does not have."""

from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional


class UNet(nn.Module):
    """Ronneberger et al.'s, with padding and BatchNorm, as it is mostly built."""

    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256, 512), classes: int = 2) -> None:
        super().__init__()
        self.down = nn.ModuleList(self._level(*pair) for pair in pairwise((3, *widths)))
        rising = list(pairwise(reversed(widths)))
        self.enlarge = nn.ModuleList(nn.ConvTranspose2d(*pair, 2, stride=2) for pair in rising)
        self.up = nn.ModuleList(self._level(*pair) for pair in rising)
        self.head = nn.Conv2d(widths[0], classes, 1)

    @staticmethod
    def _level(fan_in: int, width: int) -> nn.Module:
        layers: list[nn.Module] = []
        for channels in (fan_in, width):
            convolution = nn.Conv2d(channels, width, 3, padding=1, bias=False)
            layers += [convolution, nn.BatchNorm2d(width), nn.ReLU()]
        return nn.Sequential(*layers)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skipped = [self.down[0](x)]
        for level in self.down[1:]:
            skipped.append(level(functional.max_pool2d(skipped[-1], 2)))
        x = skipped.pop()
        for enlarge, level in zip(self.enlarge, self.up, strict=True):
            x = level(torch.cat([skipped.pop(), enlarge(x)], dim=1))
        return self.head(x)


def _unit(fan_in: int, fan_out: int, window: int = 3, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(fan_in, fan_out, window, stride, window // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(fan_out), nn.SiLU())


class Split(nn.Module):
    """Half the channels take a residual detour, and all parts are joined again."""

    def __init__(self, fan_in: int, width: int) -> None:
        super().__init__()
        half = width // 2
        self.enter, self.leave = _unit(fan_in, width, 1), _unit(3 * half, width, 1)
        self.detour = nn.Sequential(_unit(half, half), _unit(half, half))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        a, b = self.enter(x).chunk(2, 1)
        return self.leave(torch.cat([a, b, b + self.detour(b)], 1))


class Detector(nn.Module):
    """In the manner of the small YOLO models: a backbone, a feature pyramid and dense heads."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(_unit(3, 16, 3, 2), _unit(16, 32, 3, 2), Split(32, 32))
        self.down = nn.ModuleList(
            nn.Sequential(_unit(w // 2, w, 3, 2), Split(w, w)) for w in (64, 128, 256)
        )
        self.pool, self.up = _unit(768, 256, 1), nn.ModuleList([Split(384, 128), Split(192, 64)])
        self.heads = nn.ModuleList(
            nn.Sequential(_unit(w, 64), nn.Conv2d(64, 84, 1)) for w in (256, 128, 64)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        levels = [self.stem(x)]
        for stage in self.down:
            levels.append(stage(levels[-1]))
        once = functional.max_pool2d(top := levels.pop(), 5, 1, 2)
        maps = [self.pool(torch.cat([top, once, functional.max_pool2d(once, 5, 1, 2)], 1))]
        for stage in self.up:
            maps.append(
                stage(
                    torch.cat([functional.interpolate(maps[-1], scale_factor=2), levels.pop()], 1)
                )
            )
        return torch.cat(
            [head(m).flatten(2) for head, m in zip(self.heads, maps, strict=True)], 2
        ).sigmoid()


class Recommender(nn.Module):
    """Twenty-six embedding bags, their pairwise products, and two MLPs."""

    def __init__(self) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(20_000, 32) for _ in range(26))
        self.bottom = nn.Sequential(nn.Linear(13, 128), nn.ReLU(), nn.Linear(128, 32), nn.ReLU())
        self.top = nn.Sequential(nn.Linear(32 + 351, 256), nn.ReLU(), nn.Linear(256, 1))
        self.register_buffer("pairs", torch.triu_indices(27, 27, 1))

    def forward(self, dense: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        first = self.bottom(dense)
        rows = torch.stack([first, *(table(ids[:, n]) for n, table in enumerate(self.tables))], 1)
        products = (rows @ rows.mT)[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([first, products], 1)).sigmoid()


class GraphNetwork(nn.Module):
    """Three rounds of messages along edges."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(3))

    def forward(self, x: torch.Tensor, edges: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            messages = layer(x)[edges[0]] * weights[:, None]
            x = torch.zeros_like(x).index_add(0, edges[1], messages).relu()
        return x


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(128, 256, 2, batch_first=True, bidirectional=True)
        self.labels = nn.Linear(512, 40)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.labels(self.lstm(x)[0])


class Denoiser(nn.Module):
    """The blocks of a diffusion model: group norm, SiLU, convolutions and a sinusoidal time."""

    def __init__(self) -> None:
        super().__init__()

        def half() -> nn.Module:
            return nn.Sequential(
                nn.GroupNorm(32, 128), nn.SiLU(), nn.Conv2d(128, 128, 3, padding=1)
            )

        self.enter, self.time = nn.Conv2d(4, 128, 3, padding=1), nn.Linear(128, 128)
        self.blocks = nn.ModuleList(nn.ModuleList([half(), half()]) for _ in range(3))
        self.norm, self.attention = nn.GroupNorm(32, 128), nn.Linear(128, 384)

    def forward(self, x: torch.Tensor, step: torch.Tensor) -> torch.Tensor:
        angles = step[:, None] * torch.logspace(0, -4, 64)
        x, time = self.enter(x), self.time(torch.cat([angles.sin(), angles.cos()], 1))
        for first, second in self.blocks:
            x = x + second(first(x) + time[..., None, None])
        q, k, v = (
            self.attention(self.norm(x).flatten(2).mT)
            .unflatten(2, (3, 4, 32))
            .permute(2, 0, 3, 1, 4)
        )
        return x + functional.scaled_dot_product_attention(q, k, v).mT.reshape(x.shape)


class DenseNet(nn.Module):
    """One dense block: each layer reads all that came before it, so no two have equal shapes."""

    def __init__(self, layers: int, growth: int = 8) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(nn.BatchNorm2d(n), nn.ReLU(), nn.Conv2d(n, growth, 3, padding=1))
            for n in range(growth, growth * (layers + 1), growth)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        features = [x]
        for layer in self.layers:
            features.append(layer(torch.cat(features, 1)))
        return torch.cat(features, 1)

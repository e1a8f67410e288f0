"""What the tests share: small models, and the comparison with eager PyTorch."""

import torch
from torch import nn
from xdsl.parser import Parser

import stepwell
from stepwell.compiler.stages import print_module
from stepwell.lowering.compilation import Compilation

INF, NAN = float("inf"), float("nan")


class Model(nn.Module):
    """`Model(lambda m, x: m.fc(x), fc=nn.Linear(...))`, in eval mode. Tensors become buffers."""

    def __init__(self, body, **parts):
        super().__init__()
        self.body = body
        for name, part in parts.items():
            if isinstance(part, nn.Module):
                self.add_module(name, part)
            else:
                self.register_buffer(name, part)
        self.eval()

    def forward(self, *inputs):
        return self.body(self, *inputs)


def randomised(model):
    """Default statistics, scales and biases are ones and zeros, which hide mistakes."""
    for module in model.modules():
        is_norm = "Norm" in type(module).__name__
        if is_norm and getattr(module, "running_mean", None) is not None:
            module.running_mean.normal_()
            module.running_var.uniform_(0.3, 3.0)
        if is_norm and module.weight is not None:
            nn.init.uniform_(module.weight, 0.5, 1.5)
        if isinstance(getattr(module, "bias", None), torch.Tensor):
            nn.init.normal_(module.bias, std=0.3)
    return model.eval()


def assert_matches(compiled, model, *args, **kwargs):
    with torch.no_grad():
        expected = model(*args, **kwargs)
    actual = compiled(*args, **kwargs)
    assert type(actual) is type(expected)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=2e-5, equal_nan=True)


def check(model, *args, **options):
    """Compile, compare with eager on the examples, and return the compiled function."""
    compiled = stepwell.compile(model, args, **options)
    assert_matches(compiled, model, *args)
    return compiled


def parse(text, compilation=None):
    module = Parser(compilation or Compilation(), text).parse_module()
    module.verify()
    return module


def assert_stages_parse_back(compiled):
    names = [name for name in compiled.stages if name not in ("llvm", "asm")]
    assert names
    for text in dict.fromkeys(compiled.stages[name] for name in names):
        assert print_module(parse(text)) == text


def count_kernels(compiled):
    return compiled.stages["plan-memory"].count("kernel.map")

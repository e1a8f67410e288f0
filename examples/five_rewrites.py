"""Shows what each graph rewrite does to one small model, as a diff of the IR, with its remarks."""

import difflib
from itertools import pairwise

import torch
from torch import nn

import stepwell

REWRITES = (
    "remove-aliases",
    "form-linear",
    "fold-batch-norm",
    "fuse-gemm-permute",
    "decompose-softmax",
)


class Scorer(nn.Module):
    """How alike each pair of tokens is, in each of three heads."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.norm, self.drop = nn.Linear(8, 12), nn.BatchNorm1d(12), nn.Dropout()
        self.query = nn.Linear(12, 12)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = self.drop(self.norm(self.embed(tokens)).relu())
        heads = self.query(hidden).view(-1, 3, 4).transpose(0, 1)
        return (heads @ heads.mT).softmax(-1)


def main() -> None:
    torch.manual_seed(0)
    model = Scorer()
    model(torch.randn(64, 8) * 3 + 1)  # in training mode, this gives the norm its statistics
    f = stepwell.compile(model.eval(), torch.randn(5, 8), dynamic_shapes=[{0: "tokens"}])

    for before, stage in pairwise(f.stages):
        if stage in REWRITES:
            print(f"\n== {stage}")
            diff = difflib.ndiff(f.stages[before].splitlines(), f.stages[stage].splitlines())
            print(*(line for line in diff if line[0] in "+-"), sep="\n")
            print(*(remark for remark in f.remarks if remark.stage == stage), sep="\n")

    tokens = torch.randn(9, 8)
    print(f"\nLargest difference from eager: {(f(tokens) - model(tokens)).abs().max():.1e}")


if __name__ == "__main__":
    main()

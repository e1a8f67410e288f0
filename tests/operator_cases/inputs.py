import torch
from support import HALVES, INF, NAN

r = torch.randn
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
DTYPES = (torch.bool, *INTEGERS, *HALVES, torch.float32, torch.float64)


def special(dtype=torch.float32):
    edges = torch.tensor([0.0, -0.0, 1, -1, INF, -INF, NAN, 1e-30, 88, -88, 120, -120])
    return torch.cat([edges, r(25) * 3]).to(dtype)


def sample(dtype, *shape):
    if dtype.is_floating_point:
        return (r(shape) * 20).to(dtype)
    return (
        torch.randint(0, 2, shape).bool()
        if dtype is torch.bool
        else torch.randint(-128, 256, shape).to(dtype)
    )

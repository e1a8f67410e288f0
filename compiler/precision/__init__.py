"""The passes behind `precision=`. They measure what lowering/precision proposes, and choose."""

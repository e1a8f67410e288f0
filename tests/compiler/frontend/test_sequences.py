"""Packed sequences, and the inverse short-time Fourier transform."""

import pytest
import torch
from support import Model, assert_matches, assert_stages_parse_back, check, in_sweep
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import stepwell
from stepwell import InputError

r = torch.randn


@pytest.mark.parametrize(
    ("layer", "is_sorted", "is_padded_whole"),
    [
        in_sweep(lambda: nn.LSTM(4, 6, 2, bidirectional=True, batch_first=True), False, False),
        (lambda: nn.LSTM(4, 6, proj_size=3, bias=False), True, True),
        (lambda: nn.GRU(4, 6, bidirectional=True), False, True),
        (lambda: nn.RNN(4, 6), True, False),
    ],
)
def test_a_packed_sequence_through_a_layer(layer, is_sorted, is_padded_whole):
    def body(m, x, lengths):
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=is_sorted)
        outputs, state = m.rnn(packed)
        total = x.shape[1] if is_padded_whole else None
        return pad_packed_sequence(outputs, True, -1.0, total), state, outputs.data

    def given(steps, *lengths):
        ordered = sorted(lengths, reverse=True) if is_sorted else lengths
        return r(len(lengths), steps, 4), torch.tensor(ordered)

    model, shapes = Model(body, rnn=layer()), [({0: "batch", 1: "seq"}, {0: "batch"})]
    compiled = check(model, *given(7, 2, 7, 4), dynamic_shapes=shapes)
    assert_stages_parse_back(compiled, ["import"])
    for inputs in (given(7, 5, 1, 2), given(1, 1), given(9, 3, 9, 1, 2, 8), given(4, 1, 2)):
        assert_matches(compiled, model, *inputs)
    for inputs in (given(3, 2, 0), given(3, 4, 1)):
        with pytest.raises(InputError, match="lengths must be"):
            compiled(*inputs)


def test_a_packed_sequence_as_the_argument():
    model = Model(lambda m, x: m.rnn(x)[1], rnn=nn.GRU(4, 6))

    def packed(*lengths):
        return pack_padded_sequence(r(5, 3, 4), torch.tensor(lengths), enforce_sorted=False)

    assert_matches(stepwell.compile(model, (packed(5, 1, 3),)), model, packed(2, 5, 2))


@pytest.mark.filterwarnings("ignore:A window was not provided", "ignore:The length of signal")
@pytest.mark.parametrize(
    "options",
    [
        {"hop_length": 16, "window": torch.hann_window(64)},
        {"hop_length": 13, "win_length": 49, "window": torch.hamming_window(49), "length": 333},
        {"normalized": True, "center": False, "length": 900},
        {"onesided": False, "window": torch.hann_window(64)},
    ],
)
def test_istft(options):
    def function(spectrum):
        return torch.istft(torch.view_as_complex(spectrum), 64, **options)

    bins = 33 if options.get("onesided", True) else 64
    compiled = check(function, r(2, bins, 30, 2), dynamic_shapes=[{0: "batch", 2: "frames"}])
    assert_matches(compiled, function, r(1, bins, 41, 2))


def test_windows_that_leave_a_gap_are_refused():
    def function(spectrum, window):
        return torch.istft(torch.view_as_complex(spectrum), 8, 8, window=window)

    with pytest.raises(InputError, match="leave a gap"):
        check(function, r(5, 4, 2), torch.ones(8))(r(5, 4, 2), torch.hann_window(8))

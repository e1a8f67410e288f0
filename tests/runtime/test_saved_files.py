import dataclasses
import json
import os
import platform
import struct
import subprocess
import sys
import zlib
from collections import namedtuple
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from small_models import BATCH, net
from support import Model, assert_equal_to_rounding, file_behind, randomised
from torch import nn

import stepwell
from stepwell import ArtifactError, CompileError, InputError
from stepwell.runtime import cpu
from stepwell.runtime.artifact import checksum, container
from stepwell.runtime.threads import chunks

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="it runs code for x86-64")
VERSION_1 = Path(__file__).with_name("version-1.stepwell")
Pair = namedtuple("Pair", "low high")


@dataclasses.dataclass
class Scores:
    logits: torch.Tensor
    best: torch.Tensor


torch.export.register_dataclass(Scores, serialized_type_name="test_saved_files.Scores")


@pytest.fixture(scope="module")
def compiled():
    return stepwell.compile(*net(), dynamic_shapes=BATCH)


@pytest.fixture
def file(compiled, tmp_path):
    compiled.save(path := tmp_path / "net.stepwell")
    return path


def saved_and_loaded(function, folder):
    function.save(folder / "model.stepwell")
    return stepwell.load(folder / "model.stepwell")


def cpu_with(features):
    here = dataclasses.replace(cpu._this_machine(), features=features)
    return patch.object(cpu, "_this_machine", lambda: here)


def test_a_loaded_function_gives_the_same_bits_and_the_same_errors(compiled, file):
    loaded = stepwell.load(str(file), threads=2)
    for batch in (1, 7, 300):
        x = torch.randn(batch, 24)
        assert torch.equal(loaded(x), compiled(x))
        assert np.array_equal(loaded(x=x.numpy()), compiled(x))
    with pytest.raises(InputError, match="x has 23 at axis 1"):
        loaded(torch.randn(2, 23))


@pytest.mark.parametrize("mmap", [False, True])
def test_the_weights_are_aligned_and_outlive_the_file(compiled, file, mmap):
    loaded, x = stepwell.load(file, mmap=mmap), torch.randn(3, 24)
    weights = loaded._program.weights
    assert file_behind(weights) == str(file) * mmap
    assert weights.ctypes.data % 64 == 0
    original = file.read_bytes()
    loaded.save(file)
    assert file.read_bytes() == original
    file.unlink()
    assert torch.equal(loaded(x), compiled(x))


@pytest.mark.parametrize("verify", [True, False])
def test_writing_onto_a_loaded_file_reaches_neither_the_function_nor_its_copies(server, verify):
    server(f"""
        import pickle, shutil

        file = pathlib.Path(shutil.copy("layers.stepwell", "live.stepwell"))
        f, original = stepwell.load(file, verify={verify}), file.read_bytes()
        functions = f, f.fresh(), pickle.loads(pickle.dumps(f))
        for data in (bytes(len(original)), b""):
            file.write_bytes(data)
            assert all(map(is_right, functions))
        f.save(file)
        assert file.read_bytes() == original
    """)


@pytest.mark.parametrize("spoil", [lambda data: data[:5000], lambda data: data[::-1]])
def test_a_file_that_is_overwritten_during_the_load_is_refused(file, spoil):
    def overwrite(_):
        file.write_bytes(spoil(file.read_bytes()))

    with (
        patch.object(container, "require_room", overwrite),
        pytest.raises(ArtifactError, match="overwritten while it was read"),
    ):
        stepwell.load(file, verify=False)


def test_a_file_is_read_in_chunks_if_there_is_room_for_it(tmp_path):
    data = np.random.default_rng(0).integers(0, 256, (13 << 20) + 5, np.uint8)
    with (file := tmp_path / "large").open("wb") as stream:
        container.write(stream, {}, {"data": data})
    with patch.object(chunks, "usable_cores", lambda: 3):
        assert container.copied(file).tobytes() == file.read_bytes()
    with (
        patch.object(container, "allocate", side_effect=MemoryError),
        pytest.raises(ArtifactError, match=r"not enough memory to read .*\n.*mmap=True"),
    ):
        stepwell.load(file)


def test_containers_and_constants_survive_without_their_classes(tmp_path):
    def model(pair, options, scale):
        y = (pair.low + pair.high) * options["gain"] * scale
        return Scores(y, y.argmax()), Pair(y.bfloat16(), len(y)), {(1, "a"): [None, float("inf")]}

    inputs = Pair(torch.randn(3), torch.randn(3)), {"gain": torch.randn(3)}, 0.1
    loaded = saved_and_loaded(stepwell.compile(model, inputs), tmp_path)
    (scores, pair, rest), expected = loaded(*inputs), model(*inputs)
    assert_equal_to_rounding((scores.logits, scores["best"]), dataclasses.astuple(expected[0]))
    assert scores[0] is scores.logits
    assert_equal_to_rounding(pair.low, expected[1].low)
    assert (pair.high, rest) == (3, expected[2])
    with pytest.raises(InputError, match=r"scale is 0.2"):
        loaded(*inputs[:2], 0.2)


def test_each_load_starts_from_the_first_state(tmp_path):
    model = Model(lambda m, x: m.total.add_(x) * 1, total=torch.tensor([1.0, 2.0]))
    function = stepwell.compile(model, x := torch.ones(2))
    function(x)
    first, second = (saved_and_loaded(function, tmp_path) for _ in range(2))
    assert [f(x).tolist() for f in (first, first, second)] == [[2, 3], [3, 4], [2, 3]]


def test_a_change_to_any_byte_is_noticed(file):
    original = file.read_bytes()
    places = [*range(64), *range(64, len(original), 37), len(original) - 1]
    for place in places:
        data = bytearray(original)
        data[place] ^= 1 << place % 8
        file.write_bytes(data)
        with pytest.raises(ArtifactError, match=r"damaged|not a Stepwell file"):
            stepwell.load(file)


def test_without_verify_only_the_weights_go_unchecked(compiled, file):
    original = file.read_bytes()
    file.write_bytes(original[:-1] + bytes([original[-1] ^ 1]))
    with pytest.raises(ArtifactError, match="checksum of its weights"):
        stepwell.load(file)
    assert stepwell.load(file, verify=False)(torch.randn(2, 24)).shape == (2, 5)
    file.write_bytes(original.replace(b"\x7fELF", b"\x7fELG", 1))
    with pytest.raises(ArtifactError, match="checksum of its code"):
        stepwell.load(file, verify=False)


def with_version(data, version):
    fields = data[:8] + struct.pack("<I", version) + data[12:28]
    return fields + struct.pack("<I", zlib.crc32(fields)) + data[32:]


@pytest.mark.parametrize("options", [{}, {"verify": False}, {"mmap": True}])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: b"", "is truncated"),
        (lambda data: data[:20], "is truncated"),
        (lambda data: data[:100], "is truncated"),
        (lambda data: data[:-1], "is truncated"),
        (lambda data: data + b"\0", "is damaged"),
        (lambda data: b"PK\3\4" + data, "is not a Stepwell file"),
        (lambda data: with_version(data, 3), "is from a newer Stepwell: it has format version 3"),
    ],
)
def test_the_error_says_what_is_wrong_with_a_file(file, spoil, message, options):
    file.write_bytes(spoil(file.read_bytes()))
    with pytest.raises(ArtifactError, match=f"net.stepwell {message}"):
        stepwell.load(file, **options)


def test_what_is_no_saved_model_is_refused(file, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with (tmp_path / "hollow").open("wb") as hollow:
        container.write(hollow, {"builds": [3]}, {})
    for path, message in [
        (tmp_path / "missing", "No such file"),
        (tmp_path, "is not a file"),
        (tmp_path / "pipe", "is not a file"),
        (tmp_path / "hollow", "header is malformed"),
        (b"STEPWELL", "got a bytes"),
    ]:
        with pytest.raises(ArtifactError, match=message):
            stepwell.load(path)
    with pytest.raises(ArtifactError, match="threads must be"):
        stepwell.load(file, threads=0)


@pytest.mark.parametrize("failure", [OSError(28, "No space left"), KeyboardInterrupt()])
def test_a_save_that_fails_leaves_the_old_file_and_nothing_else(compiled, file, failure):
    file.write_bytes(b"old")
    expected = ArtifactError if isinstance(failure, OSError) else KeyboardInterrupt
    with patch("os.fsync", side_effect=failure), pytest.raises(expected):
        compiled.save(file)
    assert [(path, path.read_bytes()) for path in file.parent.iterdir()] == [(file, b"old")]


def test_a_save_to_a_bad_place_is_refused(compiled, tmp_path):
    for path, message in [(tmp_path, "is a folder"), (tmp_path / "a/b", "no folder"), (3, "int")]:
        with pytest.raises(ArtifactError, match=message):
            compiled.save(path)


@on_x86
def test_the_fastest_code_that_the_cpu_can_run_is_chosen(tmp_path):
    def body(m, x, ids):
        return m.fc(m.table(ids) + x) + m.calls.add_(1)

    parts = {"table": nn.Embedding(3000, 24), "fc": nn.Linear(24, 70), "calls": torch.randn(1)}
    model, inputs = randomised(Model(body, **parts)), (torch.randn(9, 24), torch.arange(9))
    levels = ["x86-64-v3", "aarch64", "x86-64-v4", "x86-64-v2"]
    function = stepwell.compile(model, inputs, target=levels)
    function.save(file := tmp_path / "fat.stepwell")
    assert len(function._program.weights) < 1.2 * model.table.weight.nbytes  # it is there once
    assert stepwell.load(file)._build.target == function._record.target.name

    expected, builds = model(*inputs), function._program.builds
    runnable = [build for build in builds if not build.needs.missing()]
    assert [build.target for build in builds[:3]] == ["x86-64-v4", "x86-64-v3", "x86-64-v2"]
    assert runnable
    for build in runnable:
        with cpu_with(build.needs.features):
            loaded = stepwell.load(file)
        assert build.target in repr(loaded)
        assert_equal_to_rounding(loaded(*inputs), expected)
        with pytest.raises(InputError, match=r"test_saved_files.py.* 3000"):
            loaded(inputs[0], torch.full([9], 3000))
    with (
        cpu_with(["sse3"]),
        pytest.raises(ArtifactError, match=r"cannot run here.* this CPU lacks"),
    ):
        stepwell.load(file)


@on_x86
def test_targets_with_other_dot_products_share_what_they_can(tmp_path):
    parts = {"table": nn.Embedding(4000, 64), "fc": nn.Linear(64, 960)}
    model, ids = Model(lambda m, ids: m.fc(m.table(ids)), **parts), torch.arange(9)
    targets = ["x86-64-v3", "x86-64-v4-vnni", "x86-64-v4-bf16"]
    function = stepwell.compile(model, ids, precision="int8", target=targets)
    function.save(file := tmp_path / "fat.stepwell")
    table, matrix = 4000 * (64 + 4), 64 * 960
    assert len(function._program.weights) < table + 2.5 * matrix  # one for each width of vectors
    for_amd, for_intel, _ = function._program.builds
    with cpu_with([*for_intel.needs.features, "avx512bf16"]):
        assert stepwell.load(file)._build.target == "x86-64-v4-vnni"
    with cpu_with(for_amd.needs.features):
        assert stepwell.load(file)._build.target == "x86-64-v4-bf16"


@on_x86
def test_code_for_this_cpu_does_not_ask_for_what_it_never_uses(file):
    with cpu_with(set(cpu._this_machine().features) - {"aes", "xsave", "rdpid", "pku"}):
        assert stepwell.load(file)(torch.randn(2, 24)).shape == (2, 5)


@pytest.mark.parametrize("target", [[], ["x86-64-v3", "x86-64-v9"], [["aarch64"]]])
def test_a_bad_list_of_targets_is_refused(target):
    with pytest.raises(CompileError, match="target"):
        stepwell.compile(*net(), target=target)


def test_the_layout_is_as_documented(file):
    data = file.read_bytes()
    magic, version, length, total, header_crc, crc = struct.unpack_from("<8sIIQII", data)
    assert (magic, version, total, crc) == (b"STEPWELL", 2, len(data), zlib.crc32(data[:28]))
    header = data[32 : (end := 32 + length)]
    assert zlib.crc32(header) == header_crc
    for section in json.loads(header)["sections"]:
        start = end + -end % section["alignment"]
        end = start + section["bytes"]
        assert zlib.crc32(data[start:end]) == section["crc32"]
    assert end == total


@pytest.mark.parametrize("cores", [1, 2, 3, 64])
def test_the_checksum_is_zlibs_on_any_number_of_cores(cores):
    data = np.random.default_rng(cores).integers(0, 256, (17 << 20) + cores, np.uint8)
    with patch.object(chunks, "usable_cores", lambda: cores):
        assert checksum.crc32(data) == zlib.crc32(data)


def version_1_model():
    """What version-1.stepwell holds. That file is never written again."""

    def body(m, x, ids, inputs):
        inputs["seen"].add_(1)
        y = (x @ m.weight + m.table[ids]).tanh() + m.calls.add_(1)
        return {"y": y, "found": ids[ids > 2], "rest": (len(m.table), x.shape[0], None)}

    weight, table = torch.arange(24 * 16).cos().view(24, 16), torch.arange(80).sin().view(5, 16)
    return Model(body, weight=weight, table=table, calls=torch.tensor([0.5]))


@pytest.mark.skipif(platform.system() != "Linux", reason="it holds code for Linux")
def test_a_file_of_version_1_still_runs():
    file, model = VERSION_1, version_1_model()
    assert file.read_bytes()[:12] == b"STEPWELL\1\0\0\0"
    loaded, ours, theirs = stepwell.load(file, 2), {"seen": torch.ones(1)}, {"seen": torch.ones(1)}
    for batch in (1, 5000):
        x, ids = torch.randn(batch, 24), torch.randint(5, [batch])
        assert_equal_to_rounding((loaded(x, ids, ours), ours), (model(x, ids, theirs), theirs))
    with pytest.raises(InputError, match="out of range: 9"):
        loaded(x, ids * 0 + 9, ours)


def version_2_model():
    """What version-2.stepwell holds: three variants, several object files, and random numbers."""

    def body(m, x):
        y = (x @ m.weight).tanh() + m.calls.add_(1)
        return y.squeeze(0), torch.randint(1000, [3])

    return Model(body, weight=torch.arange(24 * 16).cos().view(24, 16), calls=torch.tensor([0.5]))


@pytest.mark.skipif(platform.system() != "Linux", reason="it holds code for Linux")
def test_a_file_of_version_2_still_runs():
    file, model = VERSION_1.with_name("version-2.stepwell"), version_2_model()
    assert file.read_bytes()[:12] == b"STEPWELL\2\0\0\0"
    loaded = stepwell.load(file, 2)
    for x in (torch.randn(batch, 24) for batch in (1, 0, 5000)):
        loaded.seed(7)
        y, drawn = loaded(x)
        assert_equal_to_rounding(y, model(x)[0])
        assert drawn.tolist() == [828, 219, 865]


IN_A_CROWDED_PROCESS = """
import ctypes, mmap, sys, numpy, stepwell
load, libc, apart = stepwell.load, ctypes.CDLL(None), 3 << 30
libc.mmap.restype = ctypes.c_size_t

def reserve(size):
    return libc.mmap(None, ctypes.c_size_t(size), 0, mmap.MAP_PRIVATE | mmap.MAP_ANON, -1, 0)

load(sys.argv[1])
start = reserve(50 * apart)
while reserve(mmap.PAGESIZE) > start:
    pass
for n in range(1, 50):
    libc.munmap(ctypes.c_size_t(start + n * apart), mmap.PAGESIZE)
seen = {"seen": numpy.ones(1, "f")}
print(load(sys.argv[1])(numpy.ones((5, 24), "f"), numpy.arange(5), seen)["found"])
"""


@pytest.mark.skipif(platform.system() != "Linux", reason="it holds code for Linux")
def test_code_is_linked_where_the_free_pages_are_gigabytes_apart():
    command = [sys.executable, "-c", IN_A_CROWDED_PROCESS, VERSION_1]
    assert subprocess.run(command, capture_output=True, text=True).stdout == "[3 4]\n"


@pytest.mark.sweep
def test_weights_above_4_gb(tmp_path):
    """The product's weights, and the table's last rows, lie past 2 ** 32 bytes."""
    table = nn.Embedding(1_100_000, 1024)
    model = randomised(nn.Sequential(table, nn.Linear(1024, 64)))
    ids = torch.tensor([0, 524_288, 1_048_576, 1_099_999])
    function = stepwell.compile(model, ids)
    loaded = saved_and_loaded(function, tmp_path)
    assert len(loaded._program.weights) > 2**32
    assert_equal_to_rounding(loaded(ids), model(ids))
    with (file := tmp_path / "model.stepwell").open("r+b") as stream:
        stream.seek(-1000, os.SEEK_END)
        stream.write(b"oops")
    with pytest.raises(ArtifactError, match="checksum of its weights"):
        stepwell.load(file)
    file.unlink()

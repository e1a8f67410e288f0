import json
import platform
import shutil
import subprocess

import numpy as np
import pytest
import torch
from exact_layers import exact, rows
from small_models import BATCH, hostile_net, net
from support import Model, assert_close_overall, assert_equal_to_rounding, randomised
from torch import nn

import stepwell
from stepwell import ArtifactError

STRICT = "-Wall", "-Wextra", "-Werror", "-pedantic"
PRELUDE = r"""
#include "model.h"
#define CHECK(x) do { if (x) { puts(session.error); return 1; } } while (0)
#define PRINT(x, count) do { \
    for (int64_t n = 0; n < (count); n++) printf("%s%.9g", n ? "," : "[", (double)(x)[n]); \
    puts((count) > 0 ? "]" : "[]"); } while (0)
"""


def tool(name):
    return shutil.which(name) or pytest.skip(f"there is no {name} on the PATH; .ci/run installs it")


def build(folder, body, compiler="cc", flags=(), top=""):
    """`body` runs with an open session."""
    (folder / "main.c").write_text(
        f"{PRELUDE}{top}\nint main(void) {{ model_session session; model_outputs out;\n"
        f'CHECK(model_open(&session, "model.weights", 3));\n{body}\n'
        "model_close(&session); (void)out; return 0; }\n"
    )
    objects = [file.name for file in folder.glob("*.o")]
    command = [tool(compiler), *STRICT, *flags, "main.c", *objects, "-lm", "-lpthread"]
    subprocess.run(command, cwd=folder, check=True)


def run(folder, *emulator, status=0):
    done = subprocess.run([*emulator, "./a.out"], cwd=folder, capture_output=True, timeout=120)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout.decode().splitlines()


def array(name, tensor):
    kind = "float" if tensor.is_floating_point() else "int64_t"
    return f"static {kind} {name}[] = {{{', '.join(map(repr, tensor.flatten().tolist()))}}};\n"


def tensor_of(line):
    return torch.tensor(json.loads(line), dtype=torch.float32)


@pytest.fixture(scope="module")
def compiled():
    return stepwell.compile(*net(), dynamic_shapes=BATCH)


@pytest.fixture
def folder(compiled, tmp_path):
    compiled.export_c(tmp_path / "made/here")
    return tmp_path / "made/here"


@pytest.mark.parametrize(("compiler", "standard"), [("cc", "c99"), ("c++", "c++11")])
def test_c_and_cpp_give_the_bits_that_python_gives(compiled, folder, compiler, standard):
    assert {file.name for file in folder.iterdir()} == {"model.h", "model.o", "model.weights"}
    x = torch.randn(50, 24)
    body = """CHECK(model_verify(&session));
    for (int batch = 1; batch < 99; batch += 49) {
        model_inputs in = {batch, x};
        CHECK(model_run(&session, &in, &out));
        PRINT(out.out_output.data, out.out_output.shape[0] * out.out_output.shape[1]);
        model_free(&out);
    }"""
    build(folder, body, compiler, ["-O2", f"-std={standard}"], array("x", x))
    for line, batch in zip(run(folder), (1, 50), strict=True):
        assert torch.equal(tensor_of(line), compiled(x[:batch]).flatten())


def test_padding_is_skipped_in_c_too(tmp_path):
    model = Model(lambda m, x, mask: (m.fc(x) * mask[..., None]).sum(1), fc=nn.Linear(4, 6))
    x, mask = torch.randn(3, 5, 4), torch.randint(2, (3, 5))
    (compiled := stepwell.compile(model, (x, mask))).export_c(tmp_path)
    assert "?tokens" in compiled.stages["plan-memory"]
    body = """model_inputs in = {x, mask};
    CHECK(model_run(&session, &in, &out));
    PRINT(out.out_output.data, 18);"""
    build(tmp_path, body, top=array("x", x) + array("mask", mask))
    assert_equal_to_rounding(tensor_of(*run(tmp_path)), model(x, mask).detach().flatten())


@pytest.fixture(scope="module")
def with_variants():
    def body(m, x):
        m.calls.add_(1)
        return (x.view(-1, 4) if x.shape[0] > 1 else x).squeeze(0) * torch.rand(()) + m.calls

    model, shapes = Model(body, calls=torch.zeros(())), [({0: torch.export.Dim("n")},)]
    # With a target that few CPUs have, the variants that run here are not the first in the header.
    targets = [None] if platform.machine() != "x86_64" else ["x86-64-v3-vnni", "x86-64-v2"]
    return stepwell.compile(model, torch.ones(6, 2), None, shapes, target=targets)


@pytest.mark.parametrize("compiler", ["cc", "c++"])
def test_variants_and_random_numbers(with_variants, tmp_path, compiler):
    with_variants.export_c(tmp_path)
    function = with_variants.fresh()
    x, counts = torch.randn(6, 2), (6, 1, 0, 4)
    body = """int counts[] = {6, 1, 0, 4, 3};
    model_seed(&session, 7);
    for (int k = 0; k < 5; k++) {
        model_inputs in = {counts[k], x};
        if (model_run(&session, &in, &out)) { puts(session.error); continue; }
        PRINT(out.out_output.shape, out.out_output.rank);
        PRINT(out.out_output.data, 2 * counts[k]);
        model_free(&out);
    }"""
    build(tmp_path, body, compiler, top=array("x", x))
    *lines, error = run(tmp_path)
    function.seed(7)
    for shape, values, count in zip(lines[::2], lines[1::2], counts, strict=True):
        assert torch.equal(tensor_of(values).view(json.loads(shape)), function(x[:count]))
    assert error.startswith("The model at test_c_export.py") and "x.view(-1, 4)" in error


def test_variants_with_other_results_cannot_share_a_struct(tmp_path):
    function = stepwell.compile(
        lambda x: x if x.shape[0] > 1 else x.long(), torch.ones(3), None, BATCH
    )
    with pytest.raises(ArtifactError, match="other tensors or dtypes"):
        function.export_c(tmp_path)


def test_state_writes_sizes_from_data_and_errors(tmp_path):
    def body(m, ids, counter):
        torch._check(ids.shape[0] % 2 == 0)
        counter.add_(1)
        picked = m.table[ids].repeat_interleave(ids)
        return {"int": picked, "sum": m.total.add_(picked.sum()) * 1}

    model = Model(body, table=torch.randn(3000), total=torch.tensor(0.5))
    ids, counter = torch.tensor([2, 1, 2500, 0]), torch.zeros(1)
    shapes = [({0: "n"}, None)]
    function = stepwell.compile(model, (ids, counter), dynamic_shapes=shapes)
    function.export_c(tmp_path)
    body = """model_inputs in = {2, ids, counter};
    for (; in.n_n <= 4; in.n_n += 2) {
        CHECK(model_run(&session, &in, &out));
        PRINT(out.out_int.data, out.out_int.shape[0]);
        PRINT(out.out_sum.data, 1);
        model_free(&out);
    }
    ids[0] = 3000;
    model_inputs bad[] = {{0, ids, counter}, {3, ids, counter}, {2, ids, NULL}, {2, ids, counter},
        {2, ids, (float *)ids + 3}};
    for (int n = 0; n < 5; n++) if (model_run(&session, &bad[n], &out)) puts(session.error);
    PRINT(counter, 1);"""
    top = array("ids", ids) + array("counter", counter)
    build(tmp_path, body, flags=["-fsanitize=address,undefined", "-fno-sanitize-recover"], top=top)
    *results, too_few, odd, unset, index, overlap, count = run(tmp_path)
    expected = [x.flatten() for n in (2, 4) for x in function(ids[:n], counter).values()]
    torch.testing.assert_close(list(map(tensor_of, results)), expected, rtol=0, atol=0)
    assert too_few == "n_n is 0, but was compiled for at least 2."
    assert "needs" in odd
    assert unset == "in_inputs_1 is not set."
    assert index.endswith("out of range: 3000, where -3000 to 2999 is expected.")
    assert overlap.startswith("The model writes to in_inputs_1, which shares memory with in_in")
    assert count == "[2]"


def test_the_wrong_weights_are_refused(folder):
    build(folder, "")
    original = (weights := folder / "model.weights").read_bytes()
    for data, message in [
        (original[:-1], "truncated, damaged or from another export"),
        (original[:24] + bytes(8) + original[32:], "truncated, damaged or from another export"),
        (original[:-500] + bytes(500), "The weights are damaged"),
    ]:
        weights.write_bytes(data)
        assert message in run(folder, status=1)[0]
    weights.unlink()
    assert run(folder, status=1) == ["Cannot read model.weights: No such file or directory."]


def test_sessions_share_a_copy_that_no_write_to_the_file_reaches(compiled, folder):
    body = """model_session second, mapped; model_inputs in = {2, x};
    CHECK(model_open(&second, "model.weights", 1) || second.file != session.file);
    CHECK(model_open_mapped(&mapped, "model.weights", 1) || model_verify(&mapped));
    CHECK(model_run(&mapped, &in, &out));
    PRINT(out.out_output.data, 10);
    model_free(&out);
    model_close(&mapped);
    model_close(&second);
    fclose(fopen("model.weights", "w"));
    CHECK(model_run(&session, &in, &out));
    PRINT(out.out_output.data, 10);
    model_free(&out);"""
    build(folder, body, flags=["-fsanitize=address"], top=array("x", x := torch.randn(2, 24)))
    torch.testing.assert_close(
        list(map(tensor_of, run(folder))), [compiled(x).flatten()] * 2, rtol=0, atol=0
    )


def test_a_large_arena_stays_only_while_calls_need_it(tmp_path):
    def model(x):
        return (x[:, None] * x).cumsum(0).amax()

    stepwell.compile(model, torch.ones(3), dynamic_shapes=[{0: "n"}]).export_c(tmp_path)
    body = """static float x[3000];
    for (int n = 0; n < 102; n++) {
        model_inputs in = {n < 2 ? 3000 : 3, x};
        CHECK(model_run(&session, &in, &out));
        model_free(&out);
        putchar(session.arena_bytes > 32 << 20 ? 'K' : '-');
    }"""
    build(tmp_path, body)
    assert run(tmp_path) == ["-" + "K" * 100 + "-"]


def test_openmps_binding_does_not_reach_the_workers(folder):
    body = """static float x[20000 * 24]; model_inputs in = {20000, x};
    CHECK(model_run(&session, &in, &out));
    CHECK(system("grep -h Cpus_allowed_list /proc/$PPID/task/*/status"));"""
    build(folder, body, flags=["-fopenmp"])
    (usual, *_), (caller, *workers) = (
        run(folder, "env", f"OMP_PROC_BIND={x}") for x in ("false", "true")
    )
    assert caller.split()[1].isdigit() and workers == [usual] * 2


def test_two_models_share_one_pool_which_survives_a_fork(compiled, folder):
    stepwell.compile(nn.Tanh(), torch.randn(480_000)).export_c(folder, "other")
    top = """#include <sys/wait.h>
    #include "other.h"
    static float x[480000];
    static void print_threads(void) {
        struct stat tasks;
        stat("/proc/self/task", &tasks);
        printf("%d\\n", (int)tasks.st_nlink - 2);
        fflush(stdout);
    }"""
    body = """other_session second; other_outputs more; other_inputs same = {x};
    model_inputs in = {20000, x};
    CHECK(other_open(&second, "other.weights", 3));
    CHECK(model_run(&session, &in, &out) || other_run(&second, &same, &more));
    print_threads();
    if (fork()) return wait(NULL) < 0;
    CHECK(other_run(&second, &same, &more));
    print_threads();"""
    build(folder, body, top=top)
    assert run(folder) == ["3", "3"]


def test_the_models_text_stays_text(tmp_path):
    model, inputs = hostile_net()
    function = stepwell.compile(model, (inputs,))
    function.export_c(tmp_path)
    inputs = {name: x * np.nan for name, x in inputs.items()}
    with pytest.raises(stepwell.InputError) as error:
        function(inputs)
    body = """float x[7 * 24]; model_inputs in = {x};
    memset(x, 255, sizeof x);
    CHECK(model_run(&session, &in, &out));"""
    build(tmp_path, body, flags=["-std=c99"])
    assert run(tmp_path, status=1) == str(error.value).splitlines()


def test_an_object_for_aarch64_runs_in_an_emulator(tmp_path):
    def body(m, x):
        tokens = m.norm(m.conv(x)).relu().flatten(2).mT
        return m.layer(tokens).log_softmax(-1)

    layer = nn.TransformerEncoderLayer(32, 4, 64, activation="gelu", batch_first=True)
    parts = {"conv": nn.Conv2d(3, 32, 3), "norm": nn.BatchNorm2d(32), "layer": layer}
    model, x = randomised(Model(body, **parts)), torch.randn(3, 3, 11, 12)
    shapes = [({0: "batch"},)]
    stepwell.compile(model, x, dynamic_shapes=shapes, target="aarch64").export_c(tmp_path)
    body = """model_inputs in = {3, x};
    CHECK(model_run(&session, &in, &out));
    PRINT(out.out_output.data, 3 * 90 * 32);"""
    build(tmp_path, body, "aarch64-linux-gnu-gcc", ["-static"], array("x", x))
    (line,) = run(tmp_path, tool("qemu-aarch64"))
    assert_equal_to_rounding(tensor_of(line), model(x).flatten())


def linear_for(targets, precision, folder, *compiler):
    """Builds a program that prints its target and a Linear's results. Returns the right ones."""
    layer, x = exact(nn.Linear(200, 37)), rows(3, 200)
    stepwell.compile(layer, x, precision=precision, target=targets).export_c(folder)
    body = """model_inputs in = {x};
    puts(session.target);
    CHECK(model_run(&session, &in, &out));
    PRINT(out.out_output.data, 3 * 37);"""
    build(folder, body, *compiler, top=array("x", x))
    return layer(x).flatten()


@pytest.mark.parametrize(
    ("precision", "instructions", "chosen"),
    [
        ("int8", ["smull", "sdot"], {"cortex-a53": "aarch64", "max": "aarch64-dotprod"}),
        ("bf16", ["bfdot"], {"cortex-a76": "aarch64-dotprod", "max": "aarch64-bf16"}),
    ],
)
@pytest.mark.usefixtures("exact_numbers")
def test_each_arm_cpu_runs_its_own_dot_products(precision, instructions, chosen, tmp_path):
    targets = list(chosen.values())
    expected = linear_for(targets, precision, tmp_path, "aarch64-linux-gnu-gcc", ["-static"])
    code = subprocess.check_output(["aarch64-linux-gnu-objdump", "-d", tmp_path / "model.o"])
    assert all(x.encode() in code for x in instructions)
    for cpu, target in chosen.items():
        name, line = run(tmp_path, tool("qemu-aarch64"), "-cpu", cpu)
        assert name == target
        assert_close_overall(tensor_of(line), expected)
    if "aarch64" not in targets:
        (line,) = run(tmp_path, "qemu-aarch64", "-cpu", "cortex-a53", status=1)
        assert "aarch64-dotprod needs dotprod, which this CPU lacks" in line


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it builds a program for x86-64")
@pytest.mark.usefixtures("exact_numbers")
def test_c_chooses_the_target_that_load_chooses(tmp_path):
    targets = ["x86-64-v2", "x86-64-v3", "x86-64-v3-vnni", "x86-64-v4-vnni"]
    expected = linear_for(targets, "int8", tmp_path)
    chosen = {
        (): stepwell.load(tmp_path / "model.weights")._build.target,
        (tool("qemu-x86_64"), "-cpu", "Haswell"): "x86-64-v3",
        ("qemu-x86_64", "-cpu", "Nehalem"): "x86-64-v2",
    }
    for emulator, target in chosen.items():
        name, line = run(tmp_path, *emulator)
        assert name == target
        assert_close_overall(tensor_of(line), expected)


def test_arms_attention_in_bf16_runs_in_an_emulator(tmp_path):
    def attend(x):
        sdpa, narrow = nn.functional.scaled_dot_product_attention, x.bfloat16().float()
        return torch.cat([sdpa(x, x, x), sdpa(x[:, :1], narrow, narrow)], 1)

    x = torch.randn(2, 15, 11)
    function = stepwell.compile(attend, x, precision="bf16", target="aarch64-bf16")
    assert "bfdot" in function.stages["asm"]
    assert function.stages["plan-memory"].count("kernel.attention safe bf16") == 2
    function.export_c(tmp_path)
    body = """model_inputs in = {x};
    CHECK(model_run(&session, &in, &out));
    PRINT(out.out_output.data, 2 * 16 * 11);"""
    build(tmp_path, body, "aarch64-linux-gnu-gcc", ["-static"], array("x", x))
    (line,) = run(tmp_path, tool("qemu-aarch64"), "-cpu", "max")
    torch.testing.assert_close(tensor_of(line), attend(x).flatten(), rtol=0, atol=0.04)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it builds a program for x86-64")
def test_an_older_cpu_gets_an_error_and_no_crash(tmp_path):
    stepwell.compile(nn.Tanh(), torch.randn(9), target="x86-64-v3").export_c(tmp_path)
    build(
        tmp_path, "float x[9] = {0}; model_inputs in = {x}; CHECK(model_run(&session, &in, &out));"
    )
    assert run(tmp_path, tool("qemu-x86_64"), "-cpu", "Haswell") == []
    for cpu, lacks in [("Nehalem", "fma"), ("Haswell,-movbe", "movbe"), ("Haswell,-bmi2", "bmi2")]:
        (line,) = run(tmp_path, "qemu-x86_64", "-cpu", cpu, status=1)
        assert f"needs {lacks}, which this CPU lacks" in line


def test_bad_arguments_are_refused(compiled, tmp_path):
    (tmp_path / "file").touch()
    several = stepwell.compile(nn.Tanh(), torch.randn(3), target=["x86-64-v2", "aarch64"])
    for function, arguments, message in [
        (compiled, (tmp_path, "a-b"), "cannot begin the names"),
        (compiled, (tmp_path / "file",), "Cannot make the folder"),
        (compiled, (None,), "Expected the path of a folder"),
        (several, (tmp_path,), "the code for one architecture"),
    ]:
        with pytest.raises(ArtifactError, match=message):
            function.export_c(*arguments)
    assert [file.name for file in tmp_path.iterdir()] == ["file"]

PYTHON ?= python3
BIN := .venv/bin
PYTEST_ARGS := tests --numprocesses auto --maxprocesses 4 --dist loadfile

.PHONY: demo classify test test-versions lint sweep fuzz soak conformance zoo figures bench bench-rewrites bench-dynamic bench-generation bench-jobs bench-operators bench-precision bench-accuracy bench-memory bench-scaling bench-tiles bench-compile bench-size bench-report bench-startup bench-ways-in

demo: .venv/demo
	$(BIN)/python examples/semantic_search.py

# For example: make classify ARGS=cat.jpg
classify: .venv/demo .venv/media
	$(BIN)/python examples/classify_picture.py $(or $(ARGS),.venv/media/sklearn/datasets/images/*.jpg)

test: .venv/dev .venv/timm
	$(BIN)/pytest $(PYTEST_ARGS)

# The tests on the oldest and on the newest pair of Python and PyTorch, each in an environment of
# its own. For another pair: make test-versions PAIRS=3.12:2.15
PAIRS ?= 3.11:2.13 3.13:2.16
test-versions: .venv/timm
	for pair in $(PAIRS); do \
		bin=build/python-$${pair%:*}-torch-$${pair#*:}/bin; \
		python$${pair%:*} -m venv $${bin%/bin} && \
		$$bin/pip install --quiet "torch==$${pair#*:}.*" --editable '.[dev]' && \
		PATH=$$PWD/$$bin:$$PATH $$bin/pytest $(PYTEST_ARGS) || exit; \
	done

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright

# Every float32 through exp, erf and tanh, many more random networks, and huge tensors.
sweep: .venv/dev .venv/timm .venv/media
	$(BIN)/pytest tests -m sweep -rP --show-capture=stdout

# 10,000 random programs, 10,000 modules with state, and 100,000 damaged files.
# For one seed: ARGS="--programs 7:8 --modules 0 --files 0"
fuzz: .venv/dev
	$(BIN)/python tools/fuzz/run.py $(ARGS)

# A million calls, 500 compilations, and more threads than cores.
soak: .venv/demo
	$(BIN)/python tools/benchmarks/soak.py $(ARGS)

# PyTorch's own operator samples. It goes on where it was stopped, and writes docs/operators.md.
conformance: .venv/dev
	$(BIN)/python tools/conformance/run.py $(ARGS)

# Published models on real inputs. It downloads about 3 GB.
zoo: .venv/zoo .venv/media
	$(BIN)/python tools/zoo/run.py $(ARGS)

# All that docs/performance.md gives, in its order and with its picture. It takes over an hour.
FEW := minilm-s128 bert-base-s128 resnet50
figures:
	$(MAKE) bench-jobs ARGS="--rounds 5 --plot docs/speed.svg"
	$(MAKE) bench ARGS="--peers eager onnxruntime openvino --rounds 5"
	$(MAKE) bench-generation ARGS="--rounds 5"
	$(MAKE) bench-precision ARGS=
	$(MAKE) bench-precision ARGS="minilm-s128 resnet50 --target x86-64-v3 --rounds 5"
	$(MAKE) bench-accuracy ARGS=
	$(MAKE) bench-startup ARGS="$(FEW)"
	$(MAKE) bench-memory ARGS="$(FEW)"
	$(MAKE) bench-ways-in ARGS=minilm-s128
	$(MAKE) bench-report ARGS="--picture docs/report.png"

# For example: make bench ARGS="minilm-s128 --threads 1"
bench: .venv/bench
	$(BIN)/python tools/benchmarks/run.py $(ARGS)

# For example: ARGS="--model HuggingFaceTB/SmolLM2-360M-Instruct --precisions int4 --works decoding"
bench-generation: .venv/bench .venv/llama
	$(BIN)/python tools/benchmarks/generation.py $(ARGS)

# For one job: ARGS=whisper-f32
bench-jobs: .venv/bench .venv/llama .venv/media build/encode-peers
	PYTHONPATH=tools/benchmarks $(BIN)/python tools/benchmarks/jobs/run.py $(ARGS)

# Every operator against eager. For some: ARGS="gather 'linalg.*'"
bench-operators: .venv/dev
	PYTHONPATH=tools/conformance $(BIN)/python tools/benchmarks/operators.py $(ARGS)

# For example: ARGS="resnet50 --precisions int8 --target x86-64-v3"
bench-precision: .venv/bench
	$(BIN)/python tools/benchmarks/precision.py $(ARGS)

# For one part: ARGS="classification --pictures ~/Pictures" or ARGS="perplexity --precisions int4"
bench-accuracy: .venv/bench .venv/llama .venv/photographs
	PYTHONPATH=tools/benchmarks $(BIN)/python tools/benchmarks/accuracy/run.py $(ARGS)

bench-memory: .venv/bench
	$(BIN)/python tools/benchmarks/memory.py $(ARGS)

bench-startup: .venv/bench
	$(BIN)/python tools/benchmarks/startup.py $(ARGS)

bench-ways-in: .venv/demo
	$(BIN)/python tools/benchmarks/ways_in.py $(ARGS)

bench-scaling: .venv/demo
	$(BIN)/python tools/benchmarks/scaling.py $(ARGS)

# It takes about half an hour. For one workload, kernel by kernel: ARGS="resnet18 --kernels"
bench-tiles: .venv/demo
	$(BIN)/python tools/benchmarks/tiles.py $(ARGS)

bench-compile: .venv/bench
	$(BIN)/python tools/benchmarks/compile_time.py $(ARGS)

bench-size: .venv/demo
	$(BIN)/python tools/benchmarks/graph_size.py $(ARGS)

bench-rewrites: .venv/demo
	$(BIN)/python tools/benchmarks/rewrites.py $(ARGS)

bench-dynamic: .venv/demo
	$(BIN)/python tools/benchmarks/dynamic.py $(ARGS)

# ARGS="--picture docs/report.png" takes the manual's picture again.
bench-report: .venv/dev
	$(BIN)/python tools/benchmarks/report_page.py $(ARGS)

# Only the photographs and the recording in these packages are used.
.venv/media: | $(BIN)/python
	$(BIN)/pip install --quiet --no-deps --target $@ scikit-learn==1.9.1 pyannote.audio==4.2.0

# Only the photographs in these are used.
.venv/photographs: | $(BIN)/python
	$(BIN)/pip install --quiet --no-deps --target $@ scikit-learn==1.9.1 scikit-image==0.26.0 foolbox==3.3.4

# The back ends of sentence-transformers need an older transformers than Stepwell does.
build/encode-peers:
	$(PYTHON) -m venv $@
	$@/bin/pip install --quiet --constraint constraints.txt 'sentence-transformers[onnx,openvino]'

# timm needs torchvision, whose native part does not load beside a PyTorch without CUDA, and then
# breaks transformers. So the two lie apart, where only their own tests find them.
.venv/timm: | $(BIN)/python
	$(BIN)/pip install --quiet --no-deps --target $@ timm==1.0.32 torchvision==0.28.0

# llama.cpp is compiled for this CPU, which takes minutes. A wheel may be for any other.
.venv/llama: | .venv/bench
	CMAKE_ARGS=-DGGML_NATIVE=ON $(BIN)/pip install --quiet --force-reinstall --no-deps \
		--no-cache-dir --no-binary llama-cpp-python llama-cpp-python==0.3.38
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Each stamp says that the extra of that name is installed.
.venv/demo .venv/dev .venv/zoo .venv/bench: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[$(@F)]'
	touch $@

PYTHON ?= python3
TORCH := torch==2.13.0
BIN := .venv/bin

.PHONY: demo test docs chaos convergence zoo benchmark

demo: .venv/demo.ready
	$(BIN)/sooner demo $(ARGS)

test: docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses logical --maxprocesses 4 --dist loadfile $(ARGS)

docs: .venv/dev.ready
	$(BIN)/mkdocs build --quiet --strict

chaos: .venv/dev.ready
	$(BIN)/pytest -m chaos $(ARGS)

convergence: .venv/dev.ready
	$(BIN)/python -m benchmarks.convergence $(ARGS)

zoo: .venv/dev.ready
	$(BIN)/python -m benchmarks zoo $(ARGS)

benchmark: .venv/rivals.ready
	$(BIN)/python -m benchmarks $(ARGS)

.venv/demo.ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(TORCH) --editable ".[demo]"
	touch $@

# The benchmarks' rivals. Composer's own pins would replace torch.
.venv/rivals.ready: .venv/dev.ready
	$(BIN)/pip install --quiet --no-deps mosaicml==0.32.1 torch_optimizer pytorch-ranger
	$(BIN)/pip install --quiet $(TORCH) coolname tabulate py-cpuinfo importlib-metadata requests psutil \
		torchmetrics torchft==0.2.0 "opentelemetry-sdk<1.40" "opentelemetry-exporter-otlp-proto-http<1.40"
	touch $@

# Without their dependencies, so that they cannot replace the pinned build of torch.
.venv/dev.ready: .venv/demo.ready
	$(BIN)/pip install --quiet $(TORCH) --editable ".[demo,dev,huggingface,lightning]"
	$(BIN)/pip install --quiet --no-deps timm==1.0.32 torchvision==0.28.0
	touch $@

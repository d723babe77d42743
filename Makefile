PYTHON ?= python3
TORCH := torch==2.13.0
BIN := .venv/bin

.PHONY: demo test docs chaos convergence zoo benchmark gpu gpu-pack older newest

demo: .venv/demo.ready
	$(BIN)/sooner demo $(ARGS)

test: docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/python -m compileall -q src benchmarks tests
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

# With the machine's own Python and torch. site-packages/ and images/ exist only in the pack.
gpu:
	PYTHONPATH="$(CURDIR)/src:$(CURDIR)/site-packages$(if $(PYTHONPATH),:$(PYTHONPATH))" $(PYTHON) -m benchmarks.gpu \
		$(if $(wildcard images),--data images) $(ARGS)

# The checkout, and what the usual GPU images lack. DATA names an image folder to take along.
PACK := build/sooner-gpu
PACK_PIP = $(PYTHON) -m pip install --quiet --no-compile --target $(PACK)/site-packages \
	--only-binary :all: --platform manylinux2014_x86_64 --python-version $(or $(GPU_PYTHON),3.12)
gpu-pack:
	rm -rf $(PACK) && mkdir -p $(PACK)
	git ls-files -z | tar --null -T - -cf - | tar -xf - -C $(PACK)
	$(PACK_PIP) "pydantic>=2.7,<3"
	$(PACK_PIP) --no-deps mlxtend platformdirs torchdata
	$(if $(DATA),cp -RL "$(DATA)" $(PACK)/images)
	tar -czf $(PACK).tar.gz -C build sooner-gpu
	@test $$(wc -c < $(PACK).tar.gz) -le 67108864 || \
		{ echo "$(PACK).tar.gz is over 64 MiB. Pass a smaller DATA."; exit 1; }
	@du -h $(PACK).tar.gz

# The tests on the oldest torch, and on the GPU machine's, with its libraries.
OLDER := .venv/torch-2.8 .venv/torch-2.11
older: $(OLDER:=/ready)
	status=0; for environment in $(OLDER); do \
		OMP_NUM_THREADS=1 $$environment/bin/python -m pytest --numprocesses logical \
			--maxprocesses 4 --dist loadfile $(ARGS) || status=1; \
	done; exit $$status

# Built anew each time, since "newest" changes.
newest:
	$(PYTHON) -m venv --clear .venv/newest
	.venv/newest/bin/pip install --quiet torchvision timm --editable ".[demo,dev,huggingface,lightning]"
	$(MAKE) older OLDER=.venv/newest --assume-old .venv/newest/ready

.venv/torch-%/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet torch==$*.0 torchvision timm==1.0.32 "transformers==5.17.*" \
		"accelerate==1.15.*" "lightning==2.6.*" --editable ".[demo,dev,huggingface,lightning]"
	touch $@

.venv/demo.ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(TORCH) --editable ".[demo]"
	touch $@

# The rival of the benchmarks on fault tolerance.
.venv/rivals.ready: .venv/dev.ready
	$(BIN)/pip install --quiet $(TORCH) torchft==0.2.0 "opentelemetry-sdk<1.40" \
		"opentelemetry-exporter-otlp-proto-http<1.40"
	touch $@

# Without their dependencies, so that they cannot replace the pinned build of torch.
.venv/dev.ready: .venv/demo.ready
	$(BIN)/pip install --quiet $(TORCH) --editable ".[demo,dev,huggingface,lightning]"
	$(BIN)/pip install --quiet --no-deps timm==1.0.32 torchvision==0.28.0
	touch $@

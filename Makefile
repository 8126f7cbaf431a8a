.DEFAULT_GOAL := help
.PHONY: help setup smoke serve stage check publish status rollback deploy new \
	test test-kernels test-host test-vllm test-latest test-latest-light test-long lint format bench

PYTHON ?= python3
BIN := .venv/bin
CLI := $(BIN)/endpoint-handlers
READY := .venv/.installed
TWO_WORKERS := --numprocesses 2 --dist loadfile
BOUNDS := --constraint shared/serving/constraints.txt
KERNELS := $(wildcard shared/kernels/native/*.[ch])
FOLDERS := $(patsubst %/endpoint.toml,%,$(wildcard */endpoint.toml))

# Each takes a variable's name. The shell expands the value, so spaces and quotes in it are safe.
required = $(if $($1),"$$$1",$(error Say which, as in `make $@ $1=$2`))
option = $(if $($1),$2 "$$$1")
flag = $(if $(filter-out 0 no false off,$($1)),$2)
THE_MODEL = $(call required,MODEL,$(lastword $(FOLDERS)))
WITH_WEIGHTS = $(call option,WEIGHTS,--weights)
WITH_BUNDLE = $(call flag,BUNDLE,--bundle)
WITH_REPO = $(call option,REPO,--repo)
WITH_GUARDS = $(call flag,DRY_RUN,--dry-run) $(call flag,FORCE,--force)

help: ## List the targets. ARGS= passes more options to any of them
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  %-17s %s\n", $$1, $$2 }' Makefile
	@echo "MODEL is one of: $(FOLDERS)"

setup: $(READY) ## Make .venv. Every other target does so when it has to

smoke: $(READY) ## [MODEL=] [WEIGHTS=]  Answer a real sample, and check the reply
	@$(CLI) smoke $(call option,MODEL) $(WITH_WEIGHTS) $(ARGS)

serve: $(READY) ## MODEL= [WEIGHTS=] [PORT=]  Run the endpoint on this machine
	@exec $(CLI) serve $(THE_MODEL) $(WITH_WEIGHTS) $(call option,PORT,--port) $(ARGS)

stage: $(READY) ## MODEL= [OUT=] [WEIGHTS=] [BUNDLE=1]  Write the repo into OUT, or build/MODEL
	@$(CLI) stage $(THE_MODEL) --out "$${OUT:-build/$$(basename "$$MODEL")}" \
		$(WITH_WEIGHTS) $(WITH_BUNDLE) $(ARGS)

check: $(READY) ## [MODEL=] [WEIGHTS=] [BUNDLE=1]  Check the staged repo, and run it
	@$(CLI) check $(call option,MODEL) $(WITH_WEIGHTS) $(WITH_BUNDLE) $(ARGS)

publish: $(READY) ## MODEL= [REPO=] [WEIGHTS=] [BUNDLE=1] [DRY_RUN=1] [FORCE=1] [PUBLIC=1] [CREATE_PR=1]
	@$(CLI) publish $(THE_MODEL) $(WITH_REPO) $(WITH_WEIGHTS) $(WITH_BUNDLE) $(WITH_GUARDS) \
		$(call flag,PUBLIC,--public) $(call flag,CREATE_PR,--create-pr) $(ARGS)

status: $(READY) ## [MODEL=] [REPO=]  Show which repos a publish would change
	@$(CLI) status $(call option,MODEL) $(WITH_REPO) $(ARGS)

rollback: $(READY) ## MODEL= [REPO=] [TO=] [DRY_RUN=1] [FORCE=1]  Undo a publish
	@$(CLI) rollback $(THE_MODEL) $(WITH_REPO) $(call option,TO,--to) $(WITH_GUARDS) $(ARGS)

deploy: $(READY) ## MODEL= [REPO=] [SERVER=1] [DRY_RUN=1] [YES=1]  Create or update the endpoint. This costs money
	@$(CLI) deploy $(THE_MODEL) $(WITH_REPO) $(call flag,SERVER,--server) \
		$(call flag,DRY_RUN,--dry-run) $(call flag,YES,--yes) $(ARGS)

new: $(READY) ## MODEL=  Start another model folder
	@$(CLI) new $(call required,MODEL,my_model)

test: $(READY) ## Run the tests
	$(BIN)/pytest $(TWO_WORKERS) $(ARGS)

# Triton either interprets or compiles in one process. With a GPU, the first runs the kernels on it.
test-kernels: $(READY) .venv-kernels/.installed ## Hold Triton's kernels to torch, and compile them for four cards
	PYTHONPATH=.venv-kernels $(BIN)/pytest -m kernels tests/kernels/test_results.py $(ARGS)
	PYTHONPATH=.venv-kernels $(BIN)/pytest -m kernels tests/kernels/test_compiling.py $(ARGS)

test-host: $(READY) .venv-host/.installed ## Run each folder in the default container's versions
	$(BIN)/pytest $(TWO_WORKERS) -m "host and not long" tests/host $(ARGS)

test-vllm: $(READY) .venv-vllm/.installed ## Test against a real vLLM engine
	$(BIN)/pytest -m "vllm and not long" $(ARGS)

# Built anew each time, since the point is what pip gives today. Its torch is not pinned.
test-latest: $(READY) ## Run each folder on the newest Python and libraries. It fetches gigabytes
	scripts/latest_env.sh .venv-latest $(BOUNDS) --requirement custom_gpt/requirements.txt
	$(BIN)/pytest -m latest -rP tests/latest/test_every_folder.py $(ARGS)

test-latest-light: $(READY) .venv-latest-light/.installed ## The part of that which needs no torch
	$(BIN)/pytest -m latest -rP tests/latest/test_without_torch.py $(ARGS)

test-long: $(READY) .venv-host/.installed .venv-vllm/.installed .venv-bench/.installed ## Run the slow tests: long audio, soaks, installs and lm_eval
	$(BIN)/pytest -m long $(ARGS)

# Every folder has a module named handler, so mypy takes them one at a time.
lint: $(READY) ## Check style and types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(KERNELS)
	MYPYPATH=scripts $(BIN)/mypy shared scripts --exclude /template/
	for folder in $(FOLDERS) scripts/endpoint_handlers/project/template; do \
		MYPYPATH=$$folder $(BIN)/mypy $$folder/*.py $$(dirname $$folder/*/__init__.py | grep -v "[*]") \
		|| exit 1; done

format: $(READY) ## Fix style
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(KERNELS)

bench: $(READY) .venv-bench/.installed $(if $(filter gpu,$(MODEL)),,.venv-openvino/.installed) ## DATA= [MODEL=], or MODEL=gpu  Time each endpoint beside its peers
	PYTHONPATH=scripts $(BIN)/python -m bench $(if $(filter gpu,$(MODEL)),.,$(call required,DATA,path/to/data)) \
		$(call option,MODEL,--model) $(ARGS)

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info < (3, 11) and sys.exit("Set PYTHON= to 3.11 or newer")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@touch $@

.venv-bench/.installed: scripts/bench/requirements.txt constraints.txt
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --constraint constraints.txt --requirement $<
	@touch $@

.venv-openvino/.installed: scripts/bench/requirements-openvino.txt
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile --requirement $<
	$(@D)/bin/pip uninstall --quiet --yes torchvision  # unused, and it fails beside a CPU-only torch
	@touch $@

# Only Triton, which a CPU's torch lacks. In .venv it would change what torch and transformers do.
.venv-kernels/.installed: tests/kernels/requirements.txt | $(READY)
	rm -rf $(@D)
	$(BIN)/pip install --quiet --no-compile --no-deps --target $(@D) --requirement $<
	@touch $@

# Little of it is ever imported, so compiling all of it would be most of the time.
.venv-host/.installed: tests/host/container.txt
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --no-compile --requirement $<
	@touch $@

.venv-vllm/.installed: scripts/vllm_env.sh whisper_vllm/requirements.txt
	$< $(@D)
	@touch $@

.venv-latest-light/.installed: whisper_fr/requirements.txt $(wildcard shared/serving/*.txt)
	scripts/latest_env.sh $(@D) $(BOUNDS) --constraint $< av loguru numpy safetensors soxr \
		--requirement shared/serving/requirements.txt
	@touch $@

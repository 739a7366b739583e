PYTHON_VERSION := $(shell cat .python-version)
BIN := .venv/bin
PHOTOGRAPHS ?= ../shared/data/rgbd
RESULTS := runs/bench

# uv finds the interpreter that .python-version names, or downloads it.
UV := .tools/uv/bin/uv
export UV_SYSTEM_CERTS := true
export UV_COMPILE_BYTECODE := true
PACKAGE_SOURCES := pyproject.toml hatch_build.py \
	$(shell find hw models -name '*_kernels.py' -o -name '*.pxd')

.PHONY: demo test lint tools train bench bench-speed bench-focus bench-service \
	bench-training bench-calibration bench-lightfield bench-video test-kernel test-libcamera test-aarch64 \
	test-boards test-install

demo: .venv/base.installed
	$(BIN)/pdaf demo $(DEMO_OPTIONS)

test: .venv/all.installed .tools/picamera2
	$(BIN)/pytest -q -n auto

lint: .venv/all.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

train: .venv/all.installed
	$(BIN)/pdaf-offline train --out models/pdaf_models/actors/actor.onnx
	$(BIN)/pdaf-offline train --controller tracker --out models/pdaf_models/actors/tracker.onnx

# In the checkout, pyenv's python3 would fail if it lacked the version in .python-version.
$(UV):
	cd / && python3 -m venv "$(CURDIR)/.tools/uv"
	.tools/uv/bin/pip install --quiet uv

$(BIN)/python$(PYTHON_VERSION): | $(UV)
	$(UV) venv --quiet --clear --seed --python $(PYTHON_VERSION) .venv

.venv/base.installed: $(PACKAGE_SOURCES) | $(BIN)/python$(PYTHON_VERSION) $(UV)
	$(UV) pip install --quiet --python $(BIN)/python --upgrade --reinstall-package pdaf --editable .
	touch $@

.venv/all.installed: $(PACKAGE_SOURCES) | $(BIN)/python$(PYTHON_VERSION) $(UV)
	$(UV) pip install --quiet --python $(BIN)/python --upgrade --reinstall-package pdaf \
		--editable '.[offline,lightfield,report,detect,dev]'
	touch $@ .venv/base.installed

.tools/picamera2: | $(BIN)/python$(PYTHON_VERSION) $(UV)
	$(UV) pip install --quiet --python $(BIN)/python --no-deps --target $@ 'picamera2>=0.3.38'

# The other programs that some tests run against. Without them, those tests skip.
tools: .tools/picamera2 .tools/micropython .tools/media

.tools/micropython:
	micromamba create --quiet --yes --prefix "$(CURDIR)/$@" --channel conda-forge micropython

.tools/media:
	micromamba create --quiet --yes --prefix "$(CURDIR)/$@" --channel conda-forge mediamtx ffmpeg

test-install: | $(UV)
	.ci/check-install

test-boards: .tools/picamera2 | $(UV)
	.ci/check-boards

test-aarch64: | $(UV)
	tests/aarch64/run-demo

test-kernel: .venv/all.installed
	tests/hw/kernel/run-in-qemu

test-libcamera: .venv/all.installed .tools/picamera2
	tests/hw/virtual/run-on-libcamera

.NOTPARALLEL:
bench: bench-speed bench-focus bench-training bench-service bench-video bench-calibration bench-lightfield

bench-speed: .venv/all.installed
	$(BIN)/pdaf bench
	$(BIN)/python benchmarks/commands.py

bench-focus: .venv/all.installed
	benchmarks/focus.sh $(PHOTOGRAPHS) $(RESULTS)
	$(BIN)/python benchmarks/subjects.py

bench-training: .venv/all.installed
	$(BIN)/python benchmarks/fine_tuning.py

bench-service: .venv/all.installed
	$(BIN)/python benchmarks/daemon.py
	$(BIN)/python benchmarks/state_store.py
	$(BIN)/python benchmarks/soak.py

bench-video: .venv/all.installed .tools/picamera2
	$(BIN)/python benchmarks/video.py
	$(BIN)/python benchmarks/picamera2_callback.py

bench-calibration: .venv/all.installed
	$(BIN)/python benchmarks/calibration.py

bench-lightfield: .venv/all.installed
	$(BIN)/python benchmarks/lightfield.py $(if $(PEERS_PYTHON),--peers-python $(PEERS_PYTHON))

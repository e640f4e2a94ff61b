# Each target sets up the environment that it needs. They take Python 3.11 or later: make PYTHON=python3.12
PYTHON ?= python3
export AWS_EC2_METADATA_DISABLED = true
export ORT_DISABLE_TELEMETRY = 1
# Without cached bytecode, every Airflow process spends seconds compiling.
unexport PYTHONDONTWRITEBYTECODE

EXTRAS = audio,aws,demo,genai,huggingface,mlflow,netron,tflite
PYTEST = .venv/bin/python -m pytest --numprocesses 2 --dist loadgroup --durations 15
install = $(1)/bin/python -m uv pip install --quiet --python $(1) --constraints constraints.txt

.PHONY: demo test test-system lint reference bench constraints

demo: .venv-demo/ready
	rm -rf edgebench-demo
	.venv-demo/bin/edgebench demo --store edgebench-demo

test: .venv/ready
	tests/install-programs sshd ssh-keygen openssl libnss-wrapper dropbear tcsh fish gcc aapt apksigner mksh toybox
	tests/install-programs weed || echo "Without it, the tests on S3 are skipped."
	$(PYTEST) -m "not system"

test-system: .venv/ready
	tests/install-programs sshd ssh-keygen openssl libnss-wrapper postgres redis-server chromium docker-compose qemu-x86_64 qemu-aarch64 mksh toybox weed
	$(PYTEST) -m system

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

# Writes docs/options.md and the operators' stub from the steps' fields.
reference: .venv/ready
	.venv/bin/python -m tools.reference

bench: .venv/bench-ready $(if $(filter classifiers nights,$(BENCH)),.venv-timm,.venv-peers)/ready
	tests/install-programs sshd ssh-keygen
	.venv/bin/python -m benchmarks.$(or $(BENCH),overhead) $(ARGS)

# Pins what .venv holds now. Upgrade packages there and pass the tests first.
# soupsieve stays free, because its latest release refuses Debian 12's Python.
constraints: .venv/bench-ready
	{ echo "# The versions that the tests pass with. Written by \`make constraints\`."; \
	  .venv/bin/python -m uv pip freeze --quiet --python .venv --exclude-editable \
	  | sed -e 's/+cpu$$//' -e '/^pip==/d' -e '/^soupsieve==/d'; } > constraints.txt

.venv-demo/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/python -m pip install --quiet --constraint constraints.txt uv
	$(call install,.venv-demo) --editable ".[demo]"
	touch $@

# PyTorch comes through pip, whose configuration can point it at a CPU build.
.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --constraint constraints.txt uv torch==2.13.0
	$(call install,.venv) --editable ".[$(EXTRAS)]" --group test
	touch $@

.venv/bench-ready: .venv/ready
	$(call install,.venv) --group bench
	touch $@

# The tools that the benchmarks compare with, on the same ONNX Runtime. Olive fails with a later opentelemetry-sdk.
.venv-peers/ready: constraints.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet --constraint constraints.txt uv torch==2.13.0
	$(call install,.venv-peers) olive-ai==0.13.0 polygraphy==0.53.6 onnxruntime requests
	.venv-peers/bin/python -m uv pip install --quiet --python .venv-peers opentelemetry-sdk==1.39.1
	touch $@

# timm exports the pretrained classifiers, and NNCF is compared with. torchvision needs this PyTorch: 5.5 GB.
.venv-timm/ready:
	$(PYTHON) -m venv .venv-timm
	.venv-timm/bin/python -m pip install --quiet torch==2.14.1 torchvision==0.29.1 timm nncf==3.4.0 onnx onnxruntime onnxscript
	touch $@

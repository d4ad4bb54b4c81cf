# The README's two commands. They install into the active virtual or conda environment, or into .venv.
active := $(or $(VIRTUAL_ENV),$(CONDA_PREFIX))
python := "$(or $(active),.venv)/bin/python"
extras := $(if $(filter test,$(MAKECMDGOALS)),test,hf)
workers := logical

.PHONY: bench test install

bench: install
	$(python) -m remotetensor bench

# A file's tests share fixtures, so they stay together. Idle threads must not spin on others' cores.
test: install
	OMP_WAIT_POLICY=PASSIVE $(python) -m pytest -n $(workers) --maxprocesses 4 --dist loadfile

# A torch that is there already stays. Otherwise this takes the version that CI tests.
install: $(if $(active),,.venv/bin/pip)
	$(python) -m pip install ".[$(extras)]" \
	  $$($(python) -m pip --quiet show torch 2>/dev/null || echo torch==2.13.0)

.venv/bin/pip:
	python3 -m venv --system-site-packages .venv

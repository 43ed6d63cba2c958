# Runs the guides for MaxText, Levanter and Tunix against the trainers themselves. Each pins its own JAX and much else,
# so each has an environment of its own. They need Linux and Python 3.12: make trainers PYTHON=python3.12
TRAINERS := maxtext levanter tunix

.PHONY: trainers $(TRAINERS:%=trainer-%)

trainers: $(TRAINERS:%=trainer-%)

$(TRAINERS:%=trainer-%): trainer-%: $(VENV)-%/.has-trainer
	$(VENV)-$*/bin/python tools/trainers/check_$*.py $(ARGS)

# Each environment has over a hundred packages, which uv installs much faster than pip.
$(TRAINERS:%=$(VENV)-%/.has-trainer): $(VENV)-%/.has-trainer: tools/trainers/%.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 12) or sys.exit("The trainers need Python 3.12: pass PYTHON=python3.12")'
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet uv
	$(@D)/bin/uv pip install --quiet --python $(@D)/bin/python --editable . --requirements $<
	@touch $@

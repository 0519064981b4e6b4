PYTHON ?= python3

.PHONY: html clean

# Every page is read anew, or a warning would show only on the first build.
html:
	"$(PYTHON)" -m sphinx --builder html --fresh-env --fail-on-warning --quiet . _build/html

clean:
	rm -rf _build

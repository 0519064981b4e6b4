"""Sphinx settings. The build needs no network."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import monai_gpu

project = "monai_gpu"
release = monai_gpu.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx.ext.viewcode"]
exclude_patterns = ["_build"]

myst_heading_anchors = 3
autodoc_member_order = "bysource"
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented_params"
autodoc_inherit_docstrings = False  # MONAI's and torch's are written for other builds

html_theme = "furo"
html_title = f"monai_gpu {release}"
html_show_copyright = False


def skip_aliases(app, what, name, member, skip, options):
    return True if what == "module" and getattr(member, "__name__", name) != name else None


def setup(app):
    app.connect("autodoc-skip-member", skip_aliases)

"""Sphinx configuration. Build the site with: sphinx-build -W docs build/site"""

import sys
from pathlib import Path

import fasticl

sys.path.insert(0, str(Path(__file__).parent / "_ext"))

project = "fasticl"
release = fasticl.__version__

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx_copybutton", "generated_pages"]
exclude_patterns = ["_build"]
myst_heading_anchors = 4
smartquotes = False  # they would turn the two hyphens of an option into a dash

default_role = "literal"  # docstrings mark code with single backticks
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented"
autodoc_inherit_docstrings = False
napoleon_numpy_docstring = False
napoleon_use_ivar = True
napoleon_use_rtype = False
maximum_signature_line_length = 90
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"fasticl {release}"
html_static_path = ["_static"]
html_css_files = ["manual.css"]
html_show_copyright = False
html_copy_source = False

copybutton_prompt_text = r"\$ |>>> |\.\.\. "
copybutton_prompt_is_regexp = True
copybutton_line_continuation_character = "\\"

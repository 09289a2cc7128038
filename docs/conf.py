"""Sphinx's settings. Build with `sphinx-build -W docs build/site`."""

from importlib import metadata

project = html_title = "batch-whitening"
release = metadata.version(project)
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = html_copy_source = False
myst_heading_anchors = 3

default_role = "py:obj"
autodoc_default_options = {"members": True, "imported-members": True}
autodoc_inherit_docstrings = False  # Keras's are Markdown.
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
autodoc_typehints = "none"
napoleon_custom_sections = [("Call arguments", "params_style"), "Reference"]
napoleon_use_ivar = True
toc_object_entries_show_parents = "hide"

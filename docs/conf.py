"""Sphinx's settings. Build with `sphinx-build -W docs build/site`."""

import inspect
import os
from importlib import metadata
from typing import Any

from sphinx.application import Sphinx
from sphinx.util.inspect import signature, stringify_signature

os.environ["KERAS_BACKEND"] = "jax"  # The `docs` extra has no TensorFlow.

project = html_title = "batch-whitening"
release = metadata.version(project)
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinxarg.ext"]
html_theme = "furo"
html_show_copyright = html_copy_source = False
myst_heading_anchors = 3
smartquotes_action = "qe"  # Without "D", which would print --out with one dash.

default_role = "py:obj"
autodoc_default_options = {"members": True, "imported-members": True}
autodoc_inherit_docstrings = False  # Keras's are Markdown.
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
autodoc_typehints = "none"
napoleon_custom_sections = [
    *(
        (title, "params_style")
        for title in ("Call arguments", "Fields of best", "Fields of layers")
    ),
    *("Buffers", "Export", "Few samples", "Forms of data", "How it runs", "Inference", "Limits"),
    *("Keeping the predictions", "Masks", "Reference", "Short batches", "The check", "Weights"),
    *("Too close to call", "Weak directions", "What is copied", "What is folded"),
    *("What is replaced", "What the rest becomes"),
]
napoleon_use_ivar = True
toc_object_entries_show_parents = "hide"


def _constructor(app: Sphinx, what: str, name: str, value: Any, *_: Any) -> tuple[str, str] | None:
    """A Keras class would show the `(*args, **kwargs)` of its `__new__`, without the defaults."""
    if what != "class" or not inspect.isfunction(value.__init__):
        return None
    arguments = signature(value.__init__, bound_method=True)
    return stringify_signature(arguments, show_annotation=False, show_return_annotation=False), ""


def setup(app: Sphinx) -> None:
    app.connect("autodoc-process-signature", _constructor)

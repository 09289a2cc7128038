"""The tools on whole models, less what depends on a framework: that is behind an `Adapter`."""

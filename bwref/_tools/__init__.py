"""The tools on whole models, less what depends on a framework: that is behind an `Adapter`.

Write a new one against `Adapter` and `NormView`, and test it on the NumPy model in
``tests/ref/tools``. Then give each framework a short public function that makes the adapter and
calls it, as the two ``recalibrate.py`` do. Keras reaches it through `bwref.internal`.
"""

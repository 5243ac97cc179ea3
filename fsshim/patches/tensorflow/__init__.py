"""TensorFlow does its I/O from C++, where no other patch sees it.

These modules are loaded while TensorFlow is still being imported, so they import it inside functions.
"""

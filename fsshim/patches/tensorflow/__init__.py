"""TensorFlow does its I/O from C++, where no other patch sees it.

`gfile` and `summaries` are applied while TensorFlow is still being imported. The others wait until it is whole, and
import all that they use at their top, so that a release that they do not fit shows at once and not at a save.
"""

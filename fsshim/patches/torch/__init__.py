"""PyTorch saves through `open`. These cover what it does besides."""

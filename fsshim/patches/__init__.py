"""One module per library, saying where to hook. Each has `apply(module, patcher)`."""

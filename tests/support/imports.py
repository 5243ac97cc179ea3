"""Which of a package's modules import which, wherever in the module they do it."""

import ast
from importlib.util import resolve_name


def import_graph(package):
    """{module: the modules that it imports}, by their full names, those of other packages included."""
    paths = {
        ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in sorted(package.rglob("*.py"))
    }
    graph = {}
    for module, path in paths.items():
        graph[module] = set()
        for name in imported_names(path, ".".join(path.relative_to(package.parent).parts[:-1])):
            name = next((own for own in (name, f"{package.name}.{name}") if own in paths and "." in name), name)
            if name.startswith(f"{package.name}.") and name not in paths:
                name = name.rpartition(".")[0]  # a function or a class
            graph[module].add(name)
            # Importing a module runs the packages above it, unless they are running already.
            graph[module] |= {above for above in paths if is_within(name, above) and not is_within(module, above)}
        graph[module].discard(module)
    return graph


def imported_names(path, package):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == "late.Module" and node.args:
            if isinstance(node.args[0], ast.Constant):
                yield node.args[0].value


def is_within(module, package):
    return f"{module}.".startswith(f"{package}.")

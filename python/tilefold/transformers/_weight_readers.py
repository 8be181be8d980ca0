"""Finds the layers whose `.weight` a model computes with, where it might have called the layer.

Such a layer must keep its floats. They are found in the source of each module's `forward` and of
the methods that it uses, leaving out the branches that inference does not take.
"""

import ast
import contextlib
import functools
import inspect
import re
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

# A swapped layer's `.weight` answers these.
_OUTLINE = ("shape", "dtype", "device")
# `swap_layers` sets the second.
_CONDITIONS = {"self.training": False, "hasattr(self.config, '_is_quantized')": True}


def directly_read(model: nn.Module) -> set[str]:
    """The names of those layers."""
    return {
        f"{name}.{path}".removeprefix(".")
        for name, module in model.named_modules()
        for path in _reads_in_method(module, "forward", set())
    }


@functools.cache
def _parse(function: Callable[..., Any]) -> ast.AST | None:
    try:
        return ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):
        return None


def _reads_in_method(module: nn.Module, name: str, seen: set[str]) -> Iterator[str]:
    function = inspect.getattr_static(type(module), name, None)
    if name not in seen and inspect.isfunction(function) and (tree := _parse(function)):
        seen.add(name)
        yield from _reads(module, tree, seen)


def _reads(module: nn.Module, node: ast.AST, seen: set[str]) -> Iterator[str]:
    children = list(ast.iter_child_nodes(node))
    match node:
        case ast.If(test=test, body=body, orelse=otherwise):
            if (holds := _decide(module, test)) is not None:
                children = list(body if holds else otherwise)
        case ast.Call(func=ast.Name(id="isinstance")):
            return
        case ast.Attribute(attr=attribute) if attribute in _OUTLINE:
            return
        case ast.Attribute(value=ast.Name(id="self"), attr=method):
            yield from _reads_in_method(module, method, seen)
        case ast.Attribute(attr="weight"):
            if path := re.fullmatch(r"self\.([\w.]+)\.weight", ast.unparse(node)):
                yield path[1]
    for child in children:
        yield from _reads(module, child, seen)


def _decide(module: nn.Module, test: ast.expr) -> bool | None:
    """Whether a condition holds in inference. None unless the module's settings tell."""
    match test:
        case ast.BoolOp(op=operator, values=values):
            decisive, parts = isinstance(operator, ast.Or), [_decide(module, it) for it in values]
            return decisive if decisive in parts else None if None in parts else not decisive
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            holds = _decide(module, operand)
            return None if holds is None else not holds
    text = ast.unparse(test)
    if text not in _CONDITIONS and re.fullmatch(r"self(\.\w+)+", text):
        with contextlib.suppress(AttributeError):
            value = functools.reduce(getattr, text.split(".")[1:], module)
            return value if isinstance(value, bool) else None
    return _CONDITIONS.get(text)

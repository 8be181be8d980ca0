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
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn

# A swapped layer's `.weight` answers these.
_OUTLINE = ("shape", "dtype", "device")
# `swap_layers` sets the second.
_CONDITIONS = {"self.training": False, "hasattr(self.config, '_is_quantized')": True}
_text_of = functools.cache(ast.unparse)


def directly_read(model: nn.Module) -> set[str]:
    """The names of those layers."""
    return {
        f"{name}.{path}".removeprefix(".")
        for name, module in model.named_modules()
        for path in _reads_in_method(module, "forward", set())
    }


class _Uses:
    """What some source does with `self`. Each function is walked once, for all its modules."""

    def __init__(self, nodes: Iterable[ast.AST]) -> None:
        self.weights: set[str] = set()
        self.attributes: set[str] = set()
        #: Each `if`, with what runs when its condition is true, false or not known.
        self.branches: list[tuple[ast.expr, dict[bool | None, list[_Uses]]]] = []
        for node in nodes:
            self._add(node)

    def _add(self, node: ast.AST) -> None:
        match node:
            case ast.If(test=test, body=body, orelse=otherwise):
                yes, no, condition = _Uses(body), _Uses(otherwise), _Uses([test])
                self.branches.append((test, {True: [yes], False: [no], None: [condition, yes, no]}))
                return
            case ast.Call(func=ast.Name(id="isinstance")):
                return
            case ast.Attribute(attr=attribute) if attribute in _OUTLINE:
                return
            case ast.Attribute(value=ast.Name(id="self"), attr=attribute):
                self.attributes.add(attribute)
            case ast.Attribute(attr="weight"):
                if path := re.fullmatch(r"self\.([\w.]+)\.weight", ast.unparse(node)):
                    self.weights.add(path[1])
        for child in ast.iter_child_nodes(node):
            self._add(child)


@functools.cache
def _uses_in(function: Callable[..., Any]) -> _Uses:
    try:
        return _Uses([ast.parse(textwrap.dedent(inspect.getsource(function)))])
    except (OSError, SyntaxError):
        return _Uses([])


def _reads_in_method(module: nn.Module, name: str, seen: set[str]) -> Iterator[str]:
    if name not in seen:
        seen.add(name)
        if inspect.isfunction(function := inspect.getattr_static(type(module), name, None)):
            yield from _reads(module, _uses_in(function), seen)


def _reads(module: nn.Module, uses: _Uses, seen: set[str]) -> Iterator[str]:
    yield from uses.weights
    for attribute in uses.attributes:
        yield from _reads_in_method(module, attribute, seen)
    for test, outcomes in uses.branches:
        for taken in outcomes[_decide(module, test)]:
            yield from _reads(module, taken, seen)


def _decide(module: nn.Module, test: ast.expr) -> bool | None:
    """Whether a condition holds in inference. None unless the module's settings tell."""
    match test:
        case ast.BoolOp(op=operator, values=values):
            decisive, parts = isinstance(operator, ast.Or), [_decide(module, it) for it in values]
            return decisive if decisive in parts else None if None in parts else not decisive
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            holds = _decide(module, operand)
            return None if holds is None else not holds
    text = _text_of(test)
    if text not in _CONDITIONS and re.fullmatch(r"self(\.\w+)+", text):
        with contextlib.suppress(AttributeError):
            value = functools.reduce(getattr, text.split(".")[1:], module)
            return value if isinstance(value, bool) else None
    return _CONDITIONS.get(text)

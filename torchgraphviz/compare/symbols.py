"""Compares what is computed from sizes, although two exports give their symbols other names."""

from torchgraphviz.compare.pairing import Correspondence, Side
from torchgraphviz.ir import Argument, Op, Ref, Size, Tensor
from torchgraphviz.ir.dtypes import SCALAR_TYPES
from torchgraphviz.ir.sizes import substitute, symbols_in
from torchgraphviz.ir.text import argument_text


class Symbols:
    """Two symbols are one if they first occur at the same place in paired tensors."""

    def __init__(self, pairs: Correspondence) -> None:
        self._pairs = pairs
        # A new symbol without a partner must not pass for an old one of the same name.
        self._old_names = {symbol.name: f"{symbol.name}_" for symbol in pairs.new.graph.symbols}
        taken: set[str] = set()
        for old_id, new_id in pairs.tensors:
            old, new = pairs.old.graph.tensor[old_id], pairs.new.graph.tensor[new_id]
            for before, after in zip(_sizes(old), _sizes(new), strict=False):
                olds = {name for name in symbols_in(before) if name not in taken}
                news = {
                    name for name in symbols_in(after) if self._old_names.get(name) not in taken
                }
                if len(olds) == len(news) == 1:
                    self._old_names[news.pop()] = next(iter(olds))
                    taken |= olds

    def in_old_names(self, size: Size, side: Side) -> Size:
        return substitute(size, self._old_names if side is self._pairs.new else {})

    def computed_arguments(self, op: Op, side: Side) -> dict[str, Argument]:
        """The arguments that hold sizes, and the tables that only serve a kernel, as text."""
        if op.family in ("reshape", "expand"):
            return {}  # The result's shape says it all.
        operands = {operand.name for operand in op.operands}
        names = {
            name
            for name, id in op.references()
            if name in op.spec.helpers or side.graph.tensor[id].dtype in SCALAR_TYPES
        }
        return {name: self._text(op.arguments[name], side) for name in names - operands}

    def _text(self, argument: Argument, side: Side) -> str:
        if isinstance(argument, tuple):
            return f"[{', '.join(self._text(item, side) for item in argument)}]"
        if not isinstance(argument, Ref):
            return argument_text(argument, {})
        tensor = side.graph.tensor[argument.id]
        maker = side.graph.producer(argument.id)
        if tensor.size is not None:
            return str(self.in_old_names(tensor.size, side))
        if maker and maker.role == "size":
            parts = (self._text(argument, side) for argument in maker.arguments.values())
            return f"{maker.kind}({', '.join(parts)})"
        if tensor.is_stored:
            return str(list(tensor.stats.samples)) if tensor.stats else "a table"
        source = side.views.source(tensor.id)
        old_id = side.partner.get(source) if side is self._pairs.new else source
        is_paired = old_id in self._pairs.old.partner
        return f"old {old_id}" if is_paired else "a tensor"


def _sizes(tensor: Tensor) -> tuple[Size, ...]:
    return (tensor.shape or ()) if tensor.size is None else (tensor.size,)

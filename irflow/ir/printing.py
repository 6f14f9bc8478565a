"""IR as text that parses back."""

from io import StringIO

from xdsl.ir import Operation
from xdsl.printer import Printer

from irflow.dialects.flow import ConstantOp


def print_module(module: Operation, *, elide_above: int | None = None) -> str:
    """The text of a module, or of any op. Constants of more than `elide_above` elements are left out."""
    stream = StringIO()
    printer = _Printer(stream)
    printer.elide_above = elide_above
    printer.print_op(module)
    stream.write("\n")
    return stream.getvalue()


class _Printer(Printer):
    elide_above: int | None = None

    def print_op(self, op: Operation) -> None:
        if isinstance(op, ConstantOp) and self.elide_above is not None and op.value.data.array.size > self.elide_above:
            self._print_results(op)
            self.print_string(f"arith.constant dense_resource<__elided__> : {op.result.type}")
        else:
            super().print_op(op)

"""IR as text that parses back."""

from io import StringIO

from xdsl.ir import Attribute, Operation
from xdsl.printer import Printer

from irflow.dialects.flow import ElementsAttr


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

    def print_attribute(self, attribute: Attribute) -> None:
        if isinstance(attribute, ElementsAttr) and self.elide_above is not None:
            array = attribute.data.array
            if array.size > self.elide_above:
                self.print_string("dense_resource<__elided__>")
                return
        super().print_attribute(attribute)

"""The arith ops that xDSL lacks."""

from xdsl.dialects.arith import FloatingPointLikeBinaryOperation
from xdsl.ir import Dialect
from xdsl.irdl import irdl_op_definition, traits_def
from xdsl.traits import Pure

from irflow.dialects.syntax import define


@irdl_op_definition
class RemfOp(FloatingPointLikeBinaryOperation):
    name = "arith.remf"
    traits = traits_def(Pure())


Arith = Dialect("arith", [RemfOp, define("arith.index_castui", "% {} : T0 to R")])

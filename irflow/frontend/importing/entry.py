"""The function to compile, and what its caller sees."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ArrayAttr, IntegerAttr, ModuleOp, StringAttr, UnregisteredOp, i64
from xdsl.dialects.func import FuncOp
from xdsl.passes import ModulePass

from irflow.diagnostics import error_at
from irflow.dialects import flow
from irflow.dialects.stablehlo import attributes as attrs
from irflow.frontend.importing.functions import MAIN, check_function, functions, listed, public_names


@dataclass(frozen=True)
class SelectEntry(ModulePass):
    """Leaves the entry point as the only public function.

    It is the one that the module's `flow.entry` names, else `@main`, else the only public one.

        func.func @main(...)           func.func @main(...)
        func.func @other(...)     ->   func.func private @other(...)
        sdy.mesh @mesh = <[]>
    """

    name = "select-entry"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        _keep_symbols(op)
        named = functions(op)
        entry = _choose(op, named)
        if not entry.body.blocks:
            raise error_at(entry, f"@{entry.sym_name.data} has no body")
        check_function(entry)
        for function in named.values():
            if function is not entry:
                function.sym_visibility = StringAttr("private")
        entry.sym_visibility = None


def _keep_symbols(module: ModuleOp) -> None:
    """Leaves functions and globals in the module, taking them out of any module inside it."""
    if len(module.regions) != 1 or not module.body.blocks:
        raise error_at(module, "the program has no function")
    for op in list(module.ops):
        if isinstance(op, ModuleOp):
            _keep_symbols(op)
            for inner in list(op.ops):
                inner.detach()
                module.body.block.insert_op_before(inner, op)
        elif op.results or op.operands or op.name == "func.return":
            raise error_at(op, "this op must be inside a function")
        if isinstance(op, ModuleOp | UnregisteredOp):
            module.body.block.erase_op(op)


def _choose(module: ModuleOp, named: dict[str, FuncOp]) -> FuncOp:
    requested = module.attributes.pop(flow.ENTRY, None)
    if not named:
        raise error_at(module, "the program has no function")
    if requested is not None:
        if (name := str(attrs.plain(requested)).removeprefix("@")) not in named:
            raise error_at(module, f"there is no function @{name}; the program has {listed(named)}")
        return named[name]
    if MAIN in named:
        return named[MAIN]
    public = public_names(named)
    if len(public) != 1:
        raise error_at(module, f"there is no @main: name the function to compile, one of {listed(public or named)}")
    return named[public[0]]


@dataclass(frozen=True)
class RecordSignature(ModulePass):
    """Keeps on `@main` its type and which arguments are donated, and drops every other annotation.

    @main(%x: tensor<4xui8> {jax.buffer_donor = true})
    ->  @main(%x: tensor<4xui8>) attributes {flow.signature = (tensor<4xui8>) -> ..., flow.donated = [0]}
    """

    name = "record-signature"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for main in functions(op).values():
            marked = [n for n, marks in enumerate(main.arg_attrs or ()) if _is_donated(attrs.plain(marks))]
            # The printed result of this pass may be imported again.
            donated = [n for n in attrs.ints(main, flow.DONATED, tuple(marked)) if 0 <= n < len(main.args)]
            main.attributes = {flow.SIGNATURE: main.function_type}
            if donated:
                main.attributes[flow.DONATED] = ArrayAttr([IntegerAttr(n, i64) for n in donated])
            main.arg_attrs = main.res_attrs = None
        op.attributes = {name: value for name, value in op.attributes.items() if name.startswith("flow.")}


def _is_donated(marks: dict[str, object]) -> bool:
    return "tf.aliasing_output" in marks or bool(marks.get("jax.buffer_donor"))

import pytest

from irflow_spirv import Builder, BuiltIn, Decoration, Glsl, Op, StorageClass, ToolError, disassemble, validate


def checked_text(b):
    spirv = b.finish([8])
    validate(spirv)
    return disassemble(spirv)


def test_types_and_constants_are_interned():
    b = Builder()
    assert b.vector(b.f32, 4) == b.vector(b.f32, 4)
    assert b.uint(-1) == b.uint(0xFFFFFFFF)
    assert b.float32(0.0) != b.float32(-0.0)
    assert b.known[b.float32(0.5)] == 0.5


def test_every_kind_of_variable_is_valid():
    b = Builder()
    source, result = b.storage_buffer(0, b.f32, 4, Decoration.NonWritable), b.storage_buffer(1, b.f32, 4)
    shared, local = b.global_variable(StorageClass.Workgroup, b.array(b.f32, 8)), b.built_in(BuiltIn.LocalInvocationId)
    offset = b.load(b.u32, b.access(StorageClass.PushConstant, b.u32, b.push_constants(2), b.uint(1)))
    value = b.load(b.f32, b.access(StorageClass.StorageBuffer, b.f32, source, b.uint(0), offset))
    b.store(b.access(StorageClass.Workgroup, b.f32, shared, local), value)
    b.barrier()
    with b.when(b.pure(Op.IEqual, b.bool, local, b.uint(0))):
        b.store(b.variable(b.f32), value)
        b.store(b.access(StorageClass.StorageBuffer, b.f32, result, b.uint(0), local), b.glsl(Glsl.Sqrt, b.f32, value))
    assert "LocalSize 8 1 1" in checked_text(b)


def test_a_value_is_reused_only_where_it_dominates():
    b = Builder()
    x, memo = b.built_in(BuiltIn.LocalInvocationIndex), b.scoped_table()
    outer = b.pure(Op.IAdd, b.u32, x, x)
    with b.when(b.pure(Op.IEqual, b.bool, x, outer)):
        assert b.pure(Op.IAdd, b.u32, x, x) == outer
        inner = memo["square"] = b.pure(Op.IMul, b.u32, x, x)
    assert b.pure(Op.IMul, b.u32, x, x) != inner
    assert not memo


def test_precise_arithmetic_is_kept_apart_from_the_rest():
    b = Builder()
    one = b.float32(1)
    assert (
        b.precise(Op.FAdd, b.f32, one, one) == b.precise(Op.FAdd, b.f32, one, one) != b.pure(Op.FAdd, b.f32, one, one)
    )
    assert checked_text(b).count("NoContraction") == 1


def test_nested_control_flow_and_calls_are_valid():
    b = Builder()
    x = b.built_in(BuiltIn.LocalInvocationIndex)

    def below(value):
        return b.pure(Op.ULessThan, b.bool, value, x)

    def increment(value):
        def body(parameters):
            return b.pure(Op.IAdd, b.u32, parameters[0], b.uint(1)), parameters[0]

        return b.call("increment", [b.u32], [value], [b.u32, b.u32], body)[0]

    def inner(carried):
        following = b.branch(below(carried[0]), [b.u32], lambda: [increment(carried[0])], lambda: [increment(x)])
        return following, below(following[0])

    def outer(carried):
        return *b.loop_do([b.u32], carried[:1], inner), carried[0]

    increment(b.loop_while([b.u32, b.u32], [b.uint(0), x], lambda carried: below(carried[0]), outer)[1])
    assert checked_text(b).count("OpFunctionEnd") == 2


def test_the_validator_reports_a_bad_module():
    b = Builder()
    b.emit(Op.FAdd, b.f32, b.uint(1), b.uint(1))
    with pytest.raises(ToolError, match="FAdd"):
        validate(b.finish([1]))

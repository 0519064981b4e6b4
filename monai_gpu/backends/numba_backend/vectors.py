"""A numba type for `LANES` numbers at once, with Python's operators.

numba's own vectoriser gives up on gathers, so the kernels spell their vectors out. LLVM maps them to whatever
registers the CPU has. A scalar operand is converted to the vector's element type.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import lower_builtin, models, register_model, type_callable

from monai_gpu.backends.numba_backend.compiling import inline, intrinsic

LANES = 16
I32, I64 = ir.IntType(32), ir.IntType(64)
ELEMENTS = {"bool": ir.IntType(1), "int32": I32, "int64": I64, "float32": ir.FloatType(), "float64": ir.DoubleType()}
KernelType: Any = types.Type  # the base of our types, whose operators a type checker cannot see


class Vector(KernelType):
    """`LANES` values of one of the `ELEMENTS`."""

    def __init__(self, element: str) -> None:
        self.element, self.is_float = element, element.startswith("float")
        self.llvm = ir.VectorType(ELEMENTS[element], LANES)
        super().__init__(f"Vector[{element}]")

    def __reduce__(self) -> tuple[Any, ...]:
        return Vector, (self.element,)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.llvm)


def shuffle(builder: ir.IRBuilder, value: ir.Value, lanes: Sequence[int]) -> ir.Value:
    return builder.shuffle_vector(value, value, ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes)))


def _spread(context: Any, builder: ir.IRBuilder, value: ir.Value, given: types.Type, vector: Vector) -> ir.Value:
    if isinstance(given, Vector):
        return value
    scalar = context.cast(builder, value, given, getattr(types, vector.element))
    return shuffle(builder, builder.insert_element(vector.llvm(ir.Undefined), scalar, I32(0)), [0] * LANES)


def _common(*operands: types.Type) -> Vector | None:
    """The one vector type among `operands`, if all others are scalars."""
    vectors = {operand for operand in operands if not isinstance(operand, types.Number)}
    vector = vectors.pop() if len(vectors) == 1 else None
    return vector if isinstance(vector, Vector) else None


def _lanewise(emit: Callable[..., ir.Value], skip: int = 0) -> Callable[..., ir.Value]:
    """Code generation that hands `emit` the vector type and its operands, with scalars spread."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Sequence[ir.Value]) -> ir.Value:
        vector = _common(*signature.args[skip:])
        assert vector is not None
        pairs = zip(args, signature.args, strict=True)
        return emit(builder, vector, *(_spread(context, builder, *pair, vector) for pair in pairs))

    return generate


def _define(function: Callable[..., Any], emit: Callable[..., ir.Value], result: Vector | None = None) -> None:
    type_callable(function)(lambda _: lambda a, b: _common(a, b) and (result or _common(a, b)))
    for operands in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
        lower_builtin(function, *operands)(_lanewise(emit))


def _instruction(on_floats: str, on_integers: str) -> Callable[..., ir.Value]:
    return lambda builder, vector, a, b: getattr(builder, on_floats if vector.is_float else on_integers)(a, b)


def _comparison(symbol: str) -> Callable[..., ir.Value]:
    on_floats = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"
    return lambda builder, vector, a, b: getattr(builder, on_floats if vector.is_float else "icmp_signed")(symbol, a, b)


for _name, _instructions in {
    "add": ("fadd", "add"),
    "sub": ("fsub", "sub"),
    "mul": ("fmul", "mul"),
    "truediv": ("fdiv", "sdiv"),
    "and_": ("", "and_"),
    "or_": ("", "or_"),
    "xor": ("", "xor"),
    "lshift": ("", "shl"),
    "rshift": ("", "lshr"),  # fills with zeros
}.items():
    _define(getattr(operator, _name), _instruction(*_instructions))
for _name, _symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items():
    _define(getattr(operator, _name), _comparison(_symbol), Vector("bool"))


def _function(emit: Callable[..., ir.Value], *operands: types.Type) -> Any:
    vector = _common(*operands)
    return vector and (vector(*operands), _lanewise(emit))


def _llvm(name: str) -> Callable[..., ir.Value]:
    def emit(builder: ir.IRBuilder, vector: Vector, *args: ir.Value) -> ir.Value:
        signature = ir.FunctionType(vector.llvm, [vector.llvm] * len(args))
        symbol = f"llvm.{name}.v{LANES}f{vector.element[-2:]}"
        return builder.call(cgutils.get_or_insert_function(builder.module, signature, symbol), args)

    return emit


def _unary(name: str) -> Any:
    return intrinsic(lambda _, x: _function(_llvm(name), x))


floor, rint, sqrt, absolute = _unary("floor"), _unary("rint"), _unary("sqrt"), _unary("fabs")


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    return _function(_llvm("fmuladd"), a, b, c)


def _picking(symbol: str) -> Callable[..., ir.Value]:
    return lambda builder, vector, a, b: builder.select(_comparison(symbol)(builder, vector, a, b), a, b)


def _binary(emit: Callable[..., ir.Value]) -> Any:
    return intrinsic(lambda _, a, b: _function(emit, a, b))


def _across_lanes(emit: Callable[..., ir.Value]) -> Any:
    """A function that combines the lanes of a vector by `emit`, into an int64 or a float64."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        (values,), (vector,) = args, signature.args
        for bit in range(LANES.bit_length() - 1):
            values = emit(builder, vector, values, shuffle(builder, values, [lane ^ 1 << bit for lane in range(LANES)]))
        return resize(builder, builder.extract_element(values, I32(0)), context.get_value_type(signature.return_type))

    return intrinsic(lambda _, values: ((types.float64 if values.is_float else types.int64)(values), generate))


least, greatest = _binary(_picking("<")), _binary(_picking(">"))  # the second operand where either is NaN
least_lane, greatest_lane = _across_lanes(_picking("<")), _across_lanes(_picking(">"))
sum_of_lanes = _across_lanes(_instruction("fadd", "add"))


@inline
def clamp(x: Vector, low: float, high: float) -> Vector:
    """A NaN becomes `low`."""
    return least(greatest(x, low), high)


@intrinsic
def where(_: Any, mask: Any, a: Any, b: Any) -> Any:
    vector = _common(a, b)
    return vector and (vector(mask, a, b), _lanewise(lambda builder, _, *args: builder.select(*args), skip=1))


@intrinsic
def all_lanes(_: Any, mask: Any) -> Any:
    bits = ir.IntType(LANES)
    return types.boolean(mask), lambda _, builder, __, args: builder.icmp_signed(
        "==", builder.bitcast(args[0], bits), bits(-1)
    )


@intrinsic
def lane_numbers(_: Any) -> Any:
    """0, 1, 2, ... as int32."""
    vector = Vector("int32")
    return vector(), lambda *_: ir.Constant(vector.llvm, list(range(LANES)))


def element_of(like: types.Type) -> str | None:
    return like.literal_value if isinstance(like, types.StringLiteral) else getattr(like, "element", None)


def resize(builder: ir.IRBuilder, value: ir.Value, element: ir.Type, signed: bool = True) -> ir.Value:
    """A scalar or vector converted to `element` as C would, but defined for every value."""
    is_vector = isinstance(value.type, ir.VectorType)
    source = value.type.element if is_vector else value.type
    target = ir.VectorType(element, value.type.count) if is_vector else element
    if source == element:
        return value
    if isinstance(source, ir.IntType):
        if not isinstance(element, ir.IntType):
            return (builder.sitofp if signed else builder.uitofp)(value, target)
        widen = builder.sext if signed else builder.zext
        return (widen if element.width > source.width else builder.trunc)(value, target)
    if not isinstance(element, ir.IntType):
        floats = [ir.HalfType(), ir.FloatType(), ir.DoubleType()]
        return (builder.fpext if floats.index(element) > floats.index(source) else builder.fptrunc)(value, target)
    whole = I64 if element.width == 64 or source == ir.DoubleType() else I32
    integer = builder.fptosi(value, ir.VectorType(whole, target.count) if is_vector else whole)
    return resize(builder, integer, element)


@intrinsic(prefer_literal=True)
def convert(_: Any, x: Any, like: Any) -> Any:
    """`x`, a vector or a scalar, as a vector of the element type that `like` names, holds or points to."""
    element = element_of(like)
    if element is None:
        return None
    vector = Vector(element)

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        if isinstance(x, Vector):
            return resize(builder, args[0], ELEMENTS[element], signed=x.element != "bool")
        return _spread(context, builder, args[0], signature.args[0], vector)

    return vector(x, like), generate


@intrinsic(prefer_literal=True)
def reinterpret(_: Any, x: Any, like: Any) -> Any:
    """The bits of `x` as another element type of the same width."""
    element = element_of(like)
    if element is None:
        return None
    vector = Vector(element)
    return vector(x, like), lambda _, builder, __, args: builder.bitcast(args[0], vector.llvm)

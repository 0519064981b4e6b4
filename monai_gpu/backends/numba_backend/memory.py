"""Raw memory for the kernels: typed pointers that convert as they load and store, and calls by address.

Nothing here checks bounds. The job table's sizes and the kernels' clamping keep every access inside its tensor.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import lower_builtin, models, register_model, type_callable

from monai_gpu.backends.numba_backend import vectors
from monai_gpu.backends.numba_backend.compiling import intrinsic
from monai_gpu.backends.numba_backend.vectors import ELEMENTS, I32, I64, LANES, Vector, element_of, resize, shuffle

CACHE_LINE = 64
_F32 = ir.FloatType()
_BYTES = {"bool": 1, "uint8": 1, "int8": 1, "int16": 2, "uint16": 2, "float16": 2, "bfloat16": 2}
_BYTES |= {"int32": 4, "float32": 4, "int64": 8, "float64": 8}
# Pairs of 32-bit values that are loaded in this order come apart without crossing the halves of an AVX register.
_PAIR_ORDER = [first + lane for first in range(0, LANES, 8) for lane in (0, 1, 4, 5, 2, 3, 6, 7)]


class Pointer(vectors.KernelType):
    """The address of `stored` values, which kernels see as `element`s. Adding an integer counts values."""

    __add__: ClassVar[Callable[[Pointer, int], Pointer]]

    def __init__(self, stored: str, element: str) -> None:
        self.stored, self.element, self.bytes = stored, element, _BYTES[stored]
        self.llvm = ELEMENTS[stored] if stored in ("float32", "float64") else ir.IntType(8 * self.bytes)
        super().__init__(f"Pointer[{stored}, {element}]")

    def __reduce__(self) -> tuple[Any, ...]:
        return Pointer, (self.stored, self.element)

    def decode(self, builder: ir.IRBuilder, raw: ir.Value) -> ir.Value:
        if self.stored == "float16":
            raw = resize(builder, builder.bitcast(raw, _like(raw, ir.HalfType())), _F32)
        elif self.stored == "bfloat16":
            wide = resize(builder, raw, I32, signed=False)
            raw = builder.bitcast(builder.shl(wide, wide.type(16)), _like(raw, _F32))
        return resize(builder, raw, ELEMENTS[self.element], signed=self.stored.startswith("int"))

    def encode(self, builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        if self.stored == "bool":
            return builder.zext(builder.fcmp_unordered("!=", value, value.type(0)), _like(value, self.llvm))
        if self.stored == "float16":
            return builder.bitcast(
                resize(builder, resize(builder, value, _F32), ir.HalfType()), _like(value, self.llvm)
            )
        if self.stored == "bfloat16":
            value = resize(builder, value, _F32)
            bits = builder.bitcast(value, _like(value, I32))
            odd = builder.and_(builder.lshr(bits, bits.type(16)), bits.type(1))
            rounded = builder.lshr(builder.add(builder.add(bits, bits.type(0x7FFF)), odd), bits.type(16))
            value = builder.select(builder.fcmp_unordered("uno", value, value), bits.type(0x7FC0), rounded)
        return resize(builder, value, self.llvm)


def _like(value: ir.Value, element: ir.Type) -> ir.Type:
    return ir.VectorType(element, value.type.count) if isinstance(value.type, ir.VectorType) else element


@register_model(Pointer)
class _PointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Pointer) -> None:
        super().__init__(manager, kind, kind.llvm.as_pointer())


@intrinsic(prefer_literal=True)
def pointer(_: Any, address: Any, stored: Any, element: Any) -> Any:
    """A pointer to `address`. Both dtypes are names, or taken from another pointer or a vector."""
    names = element_of(stored), element_of(element)
    if names[0] is None or names[1] is None:
        return None
    kind = Pointer(names[0], names[1])
    signature = kind(types.int64, stored, element)
    return signature, lambda _, builder, __, args: builder.inttoptr(args[0], kind.llvm.as_pointer())


@intrinsic
def address_of(_: Any, place: Any) -> Any:
    return types.int64(place), lambda _, builder, __, args: builder.ptrtoint(args[0], I64)


@intrinsic(prefer_literal=True)
def on_stack(_: Any, count: Any, element: Any) -> Any:
    """Room for `count` values, until the calling function returns."""
    if not (isinstance(count, types.IntegerLiteral) and isinstance(element, types.StringLiteral)):
        return None
    kind = Pointer(element.literal_value, element.literal_value)

    def generate(_: Any, builder: ir.IRBuilder, *__: Any) -> ir.Value:
        room = cgutils.alloca_once(builder, kind.llvm, size=count.literal_value)
        room.align = 64
        return room

    return kind(count, element), generate


def _moved(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
    return builder.gep(args[0], [context.cast(builder, args[1], signature.args[1], types.int64)])


def _indexes(place: types.Type, index: types.Type) -> bool:
    return isinstance(place, Pointer) and isinstance(index, types.Integer)


type_callable(operator.add)(lambda _: lambda place, index: place if _indexes(place, index) else None)
type_callable(operator.getitem)(
    lambda _: lambda place, index: getattr(types, place.element) if _indexes(place, index) else None
)
type_callable(operator.setitem)(lambda _: lambda place, index, value: types.none if _indexes(place, index) else None)
lower_builtin(operator.add, Pointer, types.Integer)(_moved)


@lower_builtin(operator.getitem, Pointer, types.Integer)
def _get(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
    return signature.args[0].decode(builder, builder.load(_moved(context, builder, signature, args), align=1))


@lower_builtin(operator.setitem, Pointer, types.Integer, types.Number)
def _set(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
    kind = signature.args[0]
    value = context.cast(builder, args[2], signature.args[2], getattr(types, kind.element))
    builder.store(kind.encode(builder, value), _moved(context, builder, signature, args), align=1)


def _read(builder: ir.IRBuilder, place: ir.Value, kind: ir.Type) -> ir.Value:
    return builder.load(builder.bitcast(place, kind.as_pointer()), align=1)


@intrinsic
def load(_: Any, place: Any) -> Any:
    whole = ir.VectorType(place.llvm, LANES)
    return Vector(place.element)(place), lambda _, builder, __, args: place.decode(
        builder, _read(builder, args[0], whole)
    )


def _storing(place: Pointer, nontemporal: bool) -> Any:
    def generate(_: Any, builder: ir.IRBuilder, __: Any, args: Any) -> None:
        raw, align = place.encode(builder, args[1]), min(LANES * place.bytes, CACHE_LINE) if nontemporal else 1
        instruction = builder.store(raw, builder.bitcast(args[0], raw.type.as_pointer()), align=align)
        if nontemporal:
            instruction.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))

    return types.none(place, Vector(place.element)), generate


@intrinsic
def store(_: Any, place: Any, values: Any) -> Any:
    return _storing(place, nontemporal=False)


@intrinsic
def store_nontemporal(_: Any, place: Any, values: Any) -> Any:
    """`store` past the caches, at a whole number of vectors from a line's start. The next `claim` publishes it."""
    return _storing(place, nontemporal=True)


@intrinsic(prefer_literal=True)
def unpack(_: Any, address: Any, count: Any) -> Any:
    """The `count` words at `address`, as a tuple."""
    words = ir.ArrayType(I64, count.literal_value).as_pointer()
    signature = types.UniTuple(types.int64, count.literal_value)(types.int64, count)
    return signature, lambda _, builder, __, args: builder.load(builder.inttoptr(args[0], words))


@intrinsic
def reverse(_: Any, values: Any) -> Any:
    return values(values), lambda _, builder, __, args: shuffle(builder, args[0], range(LANES - 1, -1, -1))


def _collect(
    builder: ir.IRBuilder, base: ir.Value, offsets: ir.Value, kind: ir.Type, lanes: Sequence[int] = range(LANES)
) -> ir.Value:
    # Scalar loads beat the gather instruction on AMD, and on Intel since its microcode fix for Downfall.
    values = ir.VectorType(kind, LANES)(ir.Undefined)
    for place, lane in enumerate(lanes):
        # An atomic load is never merged with an earlier one, whose result would have to be spilled meanwhile.
        entry = builder.gep(offsets, [I64(lane)])
        offset = resize(builder, builder.load_atomic(entry, "monotonic", entry.type.pointee.width // 8), I64)
        values = builder.insert_element(values, _read(builder, builder.gep(base, [offset]), kind), I32(place))
    return values


@intrinsic
def load_thirds(_: Any, place: Any) -> Any:
    """`LANES` values that lie three apart. Nothing after the last is read."""

    def generate(_: Any, builder: ir.IRBuilder, __: Any, args: Any) -> ir.Value:
        span = _read(builder, args[0], ir.VectorType(place.llvm, 3 * LANES - 2))
        return place.decode(builder, shuffle(builder, span, range(0, 3 * LANES, 3)))

    return Vector(place.element)(place), generate


@intrinsic
def gather(_: Any, base: Any, offsets: Any) -> Any:
    """`base[offset]` for the `LANES` integers at `offsets`."""
    return Vector(base.element)(base, offsets), lambda _, builder, __, args: base.decode(
        builder, _collect(builder, args[0], args[1], base.llvm)
    )


@intrinsic
def gather_pairs(_: Any, base: Any, offsets: Any) -> Any:
    """`gather` at `base` and at `base + 1`, with one load for both neighbours."""
    result = types.UniTuple(Vector(base.element), 2)

    def generate(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        if base.bytes == 8:
            halves = [_collect(builder, builder.gep(args[0], [I64(i)]), args[1], base.llvm) for i in (0, 1)]
        else:
            pair = {1: ir.IntType(16), 2: _F32, 4: ir.DoubleType()}[base.bytes]
            lanes = _PAIR_ORDER if base.bytes == 4 else range(LANES)
            pairs = _collect(builder, args[0], args[1], pair, lanes)
            both = builder.bitcast(pairs, ir.VectorType(base.llvm, 2 * LANES))
            halves = [shuffle(builder, both, [2 * lanes.index(lane) + i for lane in range(LANES)]) for i in (0, 1)]
        return context.make_tuple(builder, result, [base.decode(builder, half) for half in halves])

    return result(base, offsets), generate


@intrinsic
def prefetch(_: Any, place: Any) -> Any:
    """Ask for the cache line at `place`, which need not be valid."""

    def generate(_: Any, builder: ir.IRBuilder, __: Any, args: Any) -> None:
        signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, I32, I32, I32])
        function = builder.module.declare_intrinsic("llvm.prefetch", [cgutils.voidptr_t], signature)
        builder.call(function, [builder.bitcast(args[0], cgutils.voidptr_t), I32(0), I32(3), I32(1)])

    return types.none(place), generate


def _as_words(builder: ir.IRBuilder, value: ir.Value) -> list[ir.Value]:
    if isinstance(value.type, ir.Aggregate):
        return [word for item in cgutils.unpack_tuple(builder, value) for word in _as_words(builder, item)]
    return [builder.ptrtoint(value, I64) if value.type.is_pointer else resize(builder, value, I64)]


@intrinsic
def call(_: Any, function: Any, arguments: Any) -> Any:
    """Call the kernel at an address with the integers and pointers in a tuple, and in the tuples inside that."""

    def generate(_: Any, builder: ir.IRBuilder, __: Any, args: Any) -> None:
        words = _as_words(builder, args[1])
        builder.call(builder.inttoptr(args[0], ir.FunctionType(ir.VoidType(), [I64] * len(words)).as_pointer()), words)

    return types.none(types.int64, arguments), generate


@intrinsic
def claim(_: Any, counter: Any) -> Any:
    """Add 1 to a counter that threads share, and return what it held."""
    return types.int64(counter), lambda _, builder, __, args: builder.atomic_rmw("add", args[0], I64(1), "monotonic")

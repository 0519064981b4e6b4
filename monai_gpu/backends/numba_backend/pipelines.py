"""numba's compiler, less the work that our kernels do not need, which is about half of a cold start.

Where a release of numba renames a private method that is overridden here, it compiles as usual, and more slowly.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from numba.core import codegen, compiler, typed_passes, types, untyped_passes
from numba.core.compiler_machinery import PassManager
from numba.core.registry import cpu_target
from numba.core.typing import templates
from numba.extending import lower_builtin

from monai_gpu.backends.fallback import say_compiling

OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False}
_HELPER_OPTIONS = dict.fromkeys(("nopython", "forceinline", "no_cpython_wrapper", "no_cfunc_wrapper"), True)


class _PieceLibrary(codegen.JITCodeLibrary):
    """Is optimised once, as a whole. Our loops spell their vectors out, so LLVM need not look for any."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = str(self.codegen.target_data)

    def _optimize_final_module(self) -> None:
        try:
            passes, builder = self.codegen._module_pass_manager(opt=2, loop_vectorize=False)
        except (AttributeError, TypeError):  # another release of numba
            super()._optimize_final_module()
        else:
            passes.run(self._final_module, builder)


class _HelperLibrary(_PieceLibrary):
    """Holds a function that is only ever inlined, and so needs no machine code."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


@cache
def _remembering(context: Any) -> Any:
    """A typing context that works out each kind of call once. numba would try all of NumPy's rules for every `+`."""
    twin, resolve = copy.copy(context), cache(partial(context.resolve_function_type, kws={}))
    twin.resolve_function_type = lambda function, arguments, _: resolve(function, tuple(arguments))
    type_of = context.resolve_value_type
    twin.resolve_value_type = lambda value: type_of(_min if value is min else _max if value is max else value)
    return twin


class PieceCompiler(compiler.CompilerBase):
    """For functions without closures, exceptions, `with` blocks, or values whose references are counted."""

    library: type = _PieceLibrary

    def define_pipelines(self) -> list[PassManager]:
        say_compiling()
        self.state.library = self.library(self.state.targetctx.codegen(), self.state.func_id.func_qualname)
        self.state.library.enable_object_caching()
        self.state.typingctx = _remembering(self.state.typingctx)
        passes = PassManager("monai_gpu")
        for one in (
            untyped_passes.TranslateByteCode,
            untyped_passes.FixupArgs,
            untyped_passes.IRProcessing,
            untyped_passes.DeadBranchPrune,
            untyped_passes.GenericRewrites,
            untyped_passes.ReconstructSSA,
            typed_passes.NopythonTypeInference,
            typed_passes.PreLowerStripPhis,
            typed_passes.NativeLowering,
            typed_passes.NoPythonBackend,
        ):
            passes.add_pass(one)
        passes.finalize()
        return [passes]


class _HelperCompiler(PieceCompiler):
    library = _HelperLibrary


def inline(function: Callable[..., Any]) -> Any:
    """Let kernels call `function`. One variant serves all constants, which LLVM folds after inlining."""

    @cache
    def compiled(arguments: tuple[types.Type, ...]) -> Any:
        flags: Any = compiler.Flags()
        contexts = cpu_target.typing_context, cpu_target.target_context
        cpu_target.options.parse_as_flags(flags, OPTIONS | _HELPER_OPTIONS)
        flags.no_compile = True
        return compiler.compile_extra(*contexts, function, arguments, None, flags, {}, pipeline_class=_HelperCompiler)

    class Template(templates.AbstractTemplate):
        key = staticmethod(function)

        def generic(self, arguments: Any, _: Any) -> Any:
            return compiled(tuple(map(types.unliteral, arguments))).signature

    @lower_builtin(function, types.VarArg(types.Any))
    def call(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        helper = compiled(signature.args)
        context.add_linking_libs([helper.library])
        return context.call_internal(builder, helper.fndesc, signature, values)

    templates.infer_global(function, types.Function(Template))
    return function


# What kernels get for `min` and `max`. numba would take its own through its whole compiler for each pair of types.
_min, _max = inline(lambda a, b: b if b < a else a), inline(lambda a, b: b if b > a else a)  # noqa: FURB136

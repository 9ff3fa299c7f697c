"""The CPU's copy loop, compiled on first use, as Triton compiles the GPU's.

No library call does this job. It covers all layers of a batch in one call without the GIL, which
takes 5 ms to win back while the engine's thread runs Python. And it uses streaming stores, which
spare the read of each destination line: that is a third of a copy's memory traffic.
"""

import ctypes
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

_LINE = 64  # bytes in a cache line; streaming stores pay only for whole ones
_AHEAD = 1024  # bytes; the CPU's own prefetcher cannot guess where the next run lies
_INT = ir.IntType(64)
_POINTER = ir.PointerType()
_LINE_OF_INTS = ir.VectorType(_INT, _LINE // 8)

Kernel = Callable[[int, int, int, int, int], None]
"""Takes (blocks, block count, runs, run count, whether to write to the engine).

`blocks` is the address of int64 rows (block, host address), and `runs` that of rows (start, stride,
length, the next run's start, its stride). A block's runs, at `start + block * stride`, lie end to
end from its host address on.
"""


@functools.cache
def copy_kernel() -> Kernel:
    # Not at the top: vLLM fails to start if this module is loaded when it inspects them all.
    from llvmlite import binding  # noqa: PLC0415

    binding.check_jit_execution()  # where that is forbidden, LLVM says nothing and the call crashes
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_default_triple().create_target_machine(jit=True)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(str(_module())), machine)
    engine.finalize_object()
    address = engine.get_function_address("copy")
    engine.detach()  # the code must outlive every thread, even at exit
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)(address)


def _module() -> ir.Module:
    function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), [_INT] * 5), "copy")
    blocks, block_count, runs, run_count, to_engine = function.args
    build = ir.IRBuilder(function.append_basic_block())
    to_engine = build.icmp_unsigned("!=", to_engine, _INT(0))
    cursor = build.alloca(_INT)
    with _each_row(build, blocks, block_count, columns=2) as (block, row):
        build.store(row, cursor)
        with _each_row(build, runs, run_count, columns=5) as (start, stride, length, *next_run):
            host, engine = build.load(cursor), build.add(start, build.mul(block, stride))
            target, source = (build.select(to_engine, *p) for p in ((engine, host), (host, engine)))
            next_host = build.add(host, length)
            next_engine = build.add(next_run[0], build.mul(block, next_run[1]))
            next_source = build.select(to_engine, next_host, next_engine)
            _copy_run(build, target, source, length, next_source)
            build.store(next_host, cursor)
    build.fence("seq_cst")  # streaming stores are not ordered otherwise
    build.ret_void()
    return function.module


def _copy_run(
    build: ir.IRBuilder, target: ir.Value, source: ir.Value, length: ir.Value, next_source: ir.Value
) -> None:
    """Streams the target's whole lines, and leaves the ragged ends to memcpy."""

    def at(offset: ir.Value) -> list[ir.Value]:
        return [build.inttoptr(build.add(base, offset), _POINTER) for base in (target, source)]

    to_line = build.and_(build.neg(target), _INT(_LINE - 1))
    head, lead = _least(build, to_line, length), _least(build, _INT(_AHEAD), length)
    tail = build.add(head, build.and_(build.sub(length, head), _INT(-_LINE)))
    memcpy = build.module.declare_intrinsic("llvm.memcpy", [_POINTER, _POINTER, _INT])
    for start, stop in ((_INT(0), head), (tail, length)):
        with build.if_then(build.icmp_unsigned("<", start, stop)):
            build.call(memcpy, [*at(start), build.sub(stop, start), ir.IntType(1)(0)])
    with _loop(build, head, tail, _LINE) as offset:
        ahead = build.add(offset, lead)
        inside = build.icmp_unsigned("<", ahead, length)
        base = build.select(inside, source, build.sub(next_source, length))
        _prefetch(build, build.add(base, ahead))
        to, origin = at(offset)
        store = build.store(build.load(origin, align=1, typ=_LINE_OF_INTS), to, align=_LINE)
        store.set_metadata("nontemporal", build.module.add_metadata([ir.IntType(32)(1)]))


def _least(build: ir.IRBuilder, one: ir.Value, other: ir.Value) -> ir.Value:
    return build.select(build.icmp_unsigned("<", one, other), one, other)


def _prefetch(build: ir.IRBuilder, address: ir.Value) -> None:
    """Only a hint, so any address is safe."""
    flag = ir.IntType(32)
    signature = ir.FunctionType(ir.VoidType(), [_POINTER, flag, flag, flag])
    prefetch = build.module.declare_intrinsic("llvm.prefetch", [_POINTER], signature)
    to_read, into_l1, as_data = flag(0), flag(3), flag(1)
    build.call(prefetch, [build.inttoptr(address, _POINTER), to_read, into_l1, as_data])


@contextmanager
def _each_row(build: ir.IRBuilder, table: ir.Value, rows: ir.Value, columns: int) -> Iterator[Any]:
    width = columns * 8
    with _loop(build, table, build.add(table, build.mul(rows, _INT(width))), width) as row:
        cells = (build.add(row, _INT(offset)) for offset in range(0, width, 8))
        yield [build.load(build.inttoptr(cell, _POINTER), typ=_INT) for cell in cells]


@contextmanager
def _loop(build: ir.IRBuilder, start: ir.Value, stop: ir.Value, step: int) -> Iterator[ir.Value]:
    """`for value in range(start, stop, step)` around the code that the block builds."""
    before = build.block
    test, body, after = (build.append_basic_block() for _ in range(3))
    build.branch(test)
    build.position_at_end(test)
    value = build.phi(_INT)
    value.add_incoming(start, before)
    build.cbranch(build.icmp_unsigned("<", value, stop), body, after)
    build.position_at_end(body)
    yield value
    value.add_incoming(build.add(value, _INT(step)), build.block)
    build.branch(test)
    build.position_at_end(after)

"""The launches, arithmetic and memory traffic of one operation of a compiled GPU program."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping

from experiments.gpu_model.costs import STANDARD_SIZE, Cost
from experiments.gpu_model.hlo import Instruction, Module, Shape

KERNEL = "mosaic_gpu"
# These only name memory that is already there.
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all"}
_FREE |= {"add-dependency", "opt-barrier", "copy-done", "async-done"}
# These move values and compute nothing.
_MOVES = _FREE | {"broadcast", "concatenate", "copy", "dynamic-slice", "dynamic-update-slice"}
_MOVES |= {"gather", "pad", "reshape", "reverse", "slice", "transpose", "bitcast-convert"}
_SLOW = {"divide", "exponential", "exponential-minus-one", "log", "log-plus-one", "power"}
_SLOW |= {"remainder", "rsqrt", "sqrt", "tanh"}
# An elementwise operation takes a multiply-add's place, and a slow one takes so many of them.
_SLOW_WORK = 8
# Memory is read and written in sectors, so a lone element costs this many bytes.
_SECTOR = 32


def _scattered(table: Shape, piece: tuple[int, ...], count: float) -> float:
    """Return the elements' worth of traffic for `count` elements in pieces of a table."""
    run = 1
    for axis in table.layout:
        run *= piece[axis]
        if piece[axis] < table.lengths[axis]:
            break
    sectors = count * max(_SECTOR / (run * table.itemsize), 1)
    return max(count, min(sectors, table.size))


def _scatter_traffic(scatter: Instruction) -> float:
    table, updates = scatter.shape, scatter.operands[-1].shape
    window = [updates.lengths[axis] for axis in scatter.numbers("update_window_dims")]
    for axis in sorted(
        scatter.numbers("inserted_window_dims") + scatter.numbers("input_batching_dims")
    ):
        window.insert(axis, 1)
    # Each place is read and written back.
    return 2 * table.itemsize * _scattered(table, tuple(window), updates.size)


def _written(result: Instruction) -> float:
    """Return the bytes that a kernel writes for a result. XLA updates an array in place."""
    if result.opcode in ("tuple", "bitcast"):
        return sum(map(_written, result.operands))
    if result.opcode == "dynamic-update-slice":
        return result.operands[1].shape.nbytes
    if result.opcode == "scatter":
        return _scatter_traffic(result)
    return sum(shape.nbytes for shape in result.shapes)


def _reads(instruction: Instruction, wanted: float, is_result: bool) -> list[float]:
    """Return how many elements of each operand it takes to make `wanted` elements of a result."""
    opcode, sizes = instruction.opcode, [float(own.shape.size) for own in instruction.operands]
    if opcode == "tuple":
        return sizes
    if opcode in ("scatter", "dynamic-update-slice"):
        return [0 if is_result else wanted, *sizes[1:]]
    if opcode in ("slice", "dynamic-slice", "broadcast"):
        return [min(wanted, sizes[0]), *sizes[1:]]
    shares = [size * wanted / max(instruction.shape.size, 1) for size in sizes]
    if opcode == "gather":
        table = instruction.operands[0].shape
        shares[0] = _scattered(table, instruction.numbers("slice_sizes"), wanted)
    return shares


def _arithmetic(instruction: Instruction, wanted: float) -> Cost:
    opcode = instruction.opcode
    if opcode in _MOVES or not instruction.operands:
        return Cost()
    first = instruction.operands[0].shape
    if opcode == "dot":
        axes = instruction.numbers("lhs_contracting_dims")
        return Cost(product_flops=2 * wanted * math.prod(first.lengths[axis] for axis in axes))
    count = min(wanted, instruction.shape.size)
    if opcode == "reduce":
        count = first.size * len(instruction.shapes)
    elif opcode == "reduce-window":
        count *= math.prod(map(int, instruction.find(r"size=([\dx]+)").split("x")))
    elif opcode == "scatter":
        count = instruction.operands[-1].shape.size
    elif opcode == "sort":
        stages = math.ceil(math.log2(first.lengths[instruction.numbers("dimensions")[0]]))
        count *= stages * (stages + 1) / 2
    # An H100 has half as many units for float64.
    width = 2 if "f64" in (first.dtype, instruction.shape.dtype) else 1
    return Cost(other_flops=2 * count * width * (_SLOW_WORK if opcode in _SLOW else 1))


def _kernel(body: list[Instruction], root: Instruction) -> Cost:
    """Return the cost of a kernel, by following what its `root` needs back to its inputs."""
    cost, results = Cost(memory_bytes=_written(root)), {root}
    uses: defaultdict[Instruction, list[float]] = defaultdict(list, {root: [root.shape.size]})
    inside = {own for own in body if own.opcode != "parameter"}
    outside = {operand: None for own in body for operand in own.operands if operand not in inside}
    for own in (*reversed([own for own in body if own in inside]), *outside):
        if not uses[own]:
            continue
        # A value with several users is read once. Only a gather reads one over and over.
        wanted = max(min(sum(uses[own]), own.shape.size), *uses[own])
        if own in outside:
            cost["memory_bytes"] += wanted * own.shape.itemsize
            continue
        if own in results and own.opcode in ("tuple", "bitcast"):
            results.update(own.operands)
        cost.add(_arithmetic(own, wanted))
        for operand, count in zip(own.operands, _reads(own, wanted, own in results), strict=True):
            uses[operand].append(count)
    return cost


def _library(call: Instruction) -> Cost:
    """Return the cost of a routine of cuBLAS or cuSOLVER, or of our kernel's launch."""
    target = call.target.lower()
    if KERNEL in target:  # its reading and arithmetic are in the price of a step
        return Cost(launches=1)
    inputs, first = [own.shape for own in call.operands], call.shape
    # The last result of a cuBLAS routine is its workspace.
    results = call.shapes[:1] if "cublas" in target else call.shapes
    cost = Cost(launches=1, memory_bytes=sum(shape.nbytes for shape in inputs + results))
    if "gemm" in target or "matmul" in target:
        axes = re.findall(r"\d+", call.find(r'"lhs_contracting_dimensions":\[([^]]*)'))
        depth = math.prod(inputs[0].lengths[int(axis)] for axis in axes)
        cost["product_flops"] = 2 * first.size * depth
    elif "potrf" in target or "cholesky" in target:
        # A small factor is a chain of columns, and a large one is bound by its arithmetic.
        ratio = first.lengths[-1] / STANDARD_SIZE
        cost["standard_factors"] = math.prod(first.lengths[:-2]) * max(ratio, ratio**3)
    elif "triangular" in target:
        cost["product_flops"] = first.size * inputs[0].lengths[-1]
    elif inputs and "topk" not in target:
        raise NotImplementedError(f"There is no price for the routine {call.target}.")
    return cost


def cost_of(instruction: Instruction, module: Module, launches: Mapping[str, int]) -> Cost:
    """Return the cost of running an operation once. `launches` has its kernels, by name."""
    if instruction.opcode in _FREE:
        return Cost()
    if instruction.opcode == "custom-call":
        return _library(instruction)
    body, root = [instruction], instruction
    for name in instruction.called("calls"):
        body = module.computations[name]
        root = next(own for own in body if own.is_root)
    cost = _kernel(body, root)
    cost["launches"] = 1
    if root.opcode == "sort":
        # Every pass of the sorting network reads and writes all of the arrays.
        cost["launches"] = passes = launches[re.sub(r"\W", "_", root.name)]
        cost["memory_bytes"] += 2 * (passes - 1) * _written(root)
        # It sorts in place, so an array that is needed again is copied first.
        for kept in (own for own in instruction.operands if own.last_user != instruction.name):
            cost.add(Cost(launches=1, memory_bytes=2 * kept.shape.nbytes))
    return cost

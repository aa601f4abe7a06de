"""Compiles programs for described cards, as quickly as XLA can."""

from experiments.gpu_model.cards import OPTIONS
from experiments.gpu_model.operations import KERNEL

# Every pass that could refuse a program still runs. Only the machine code is left unoptimised.
QUICK = {"xla_backend_optimization_level": 0, "xla_gpu_disable_gpuasm_optimizations": True}


def holds_kernel(lowered):
    """Compile a lowered program, and return whether it launches the inner loop's kernel."""
    return f'custom_call_target="{KERNEL}' in lowered.compile(OPTIONS | QUICK).as_text()

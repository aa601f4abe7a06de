"""Train one SVM on rows that are spread over several processes.

On one machine, run these in two terminals:

    python examples/several_hosts.py --processes 2 --process 0
    python examples/several_hosts.py --processes 2 --process 1

They use the CPU, since two processes cannot share a GPU. If there is one for each, add `--card 0`
to the first and `--card 1` to the second.

On several machines, add `--coordinator HOST:PORT` with the address of process 0, and `--card 0`
to use their GPUs.
"""

import argparse

import jax
import numpy as np

import jaxsmo


def own_rows(process: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Stand in for loading this process's part of the data."""
    generator = np.random.default_rng(process)
    X = generator.normal(size=(count, 5))
    return X, X[:, 0] * X[:, 1] + 0.2 * generator.normal(size=count) > 0


def main() -> None:
    parser = argparse.ArgumentParser(description="Train one SVM across processes.")
    parser.add_argument("--coordinator", default="127.0.0.1:47011")
    parser.add_argument("--processes", type=int, required=True)
    parser.add_argument("--process", type=int, required=True)
    parser.add_argument("--rows", type=int, default=2000, help="rows in each process")
    parser.add_argument("--card", type=int, help="which of this machine's accelerators to use")
    options = parser.parse_args()
    if options.card is None:
        # Each process would otherwise reserve 75 % of the same card's memory.
        jax.config.update("jax_platforms", "cpu")
    jax.distributed.initialize(
        options.coordinator,
        options.processes,
        options.process,
        local_device_ids=options.card,
        # Without this the coordinator would listen on every network interface.
        coordinator_bind_address=options.coordinator,
        heartbeat_timeout_seconds=30,
    )
    X, y = own_rows(options.process, options.rows)
    model = jaxsmo.fit_across_hosts(jaxsmo.SVC(C=10), X, y)
    print(f"objective {model.objective_[0]:.6f} gap {model.kkt_gap_:.2e}")
    print(f"accuracy on this process's rows {model.score(X, y):.4f}")


if __name__ == "__main__":
    main()

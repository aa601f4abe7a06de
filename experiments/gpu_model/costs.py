"""What is counted, and the seconds that an H100 is assumed to take for each unit of it."""

from collections import defaultdict
from collections.abc import Mapping

# For each count: its part of the estimate, and its seconds. None of them was measured on a card.
_PRICES = {
    # A step of a working set of up to 1,024 variables. A larger one's counts in proportion.
    "standard_steps": ("steps", 2.5e-6),
    "launches": ("launches", 4e-6),
    "waits": ("waits", 20e-6),
    "product_flops": ("products", 1 / 40e12),
    # The factor of a matrix of 1,024 rows.
    "standard_factors": ("products", 0.6e-3),
    "other_flops": ("arithmetic", 1 / 40e12),
    "memory_bytes": ("memory", 1 / 2.5e12),
    "bytes_up": ("link", 1 / 10e9),
    "bytes_down": ("link", 1 / 10e9),
    "host_s": ("host", 1.0),
}
STANDARD_SIZE = 1024


class Cost(defaultdict[str, float]):
    """Counts by name. They are priced one after the other, as if nothing overlapped."""

    def __init__(self, **counts: float) -> None:
        super().__init__(float, counts)

    def add(self, other: Mapping[str, float], times: float = 1) -> None:
        for name, count in other.items():
            self[name] += times * count

    def parts(self) -> dict[str, float]:
        """Return the seconds of each part of the estimate."""
        parts: defaultdict[str, float] = defaultdict(float)
        for name, (part, price) in _PRICES.items():
            parts[part] += price * self.get(name, 0)
        return dict(parts)

    @property
    def seconds(self) -> float:
        return sum(self.parts().values())

"""What waves did, in order. Recording is cheap: the costs are worked out only if someone reads them."""

from dataclasses import dataclass, field
from typing import Any

from ..addresses import Addresses
from ..registers import Array


@dataclass
class Trace:
    """The instructions of one path through a kernel, and their addresses."""

    operations: list[Any] = field(default_factory=list)
    addresses: list[Addresses] = field(default_factory=list)
    splits: list[tuple[int, int, Array]] = field(default_factory=list)  # Addresses so far, the axis, who came along.

    def issue(self, op: Any) -> None:
        self.operations.append(op)

    def lds_access(self, access: Any) -> None:
        """The last instruction's access to LDS."""
        self.addresses.append(Addresses.of_lds(len(self.operations) - 1, access.offsets, access.size))

    def part(self, axis: int, chosen: Array) -> "Trace":
        return Trace(list(self.operations), list(self.addresses), [*self.splits, (len(self.addresses), axis, chosen)])

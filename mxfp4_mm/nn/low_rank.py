"""A low-rank update to each expert of a stack, in torch. It never forms the update, and never waits for the device."""

from typing import NamedTuple

import torch
from torch.nn.functional import embedding

TILE = 64


class LowRank(NamedTuple):
    """Expert e's weight gains b[e] @ a[e]."""

    a: torch.Tensor  # [E, r, K]
    b: torch.Tensor  # [E, N, r]

    def __call__(self, rows: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        """[pairs, K] to [pairs, N], for one id a row. A row whose id names no expert gives arbitrary values.

        Each expert's rows fill whole tiles, so that both products are batched, with sizes that no routing changes.
        """
        (count, k), experts = rows.shape, len(self.a)
        ids = ids.long().clamp(0, experts - 1)
        tiles = min(count, count // TILE + experts)
        chosen = ids == torch.arange(experts, device=ids.device)[:, None]
        own_tiles, ranks = (chosen.sum(1) + TILE - 1) // TILE, chosen.cumsum(1, dtype=torch.int32)
        ends = own_tiles.cumsum(0)
        places = (ends - own_tiles)[ids] * TILE + ranks.gather(0, ids[None])[0] - 1
        owners = torch.searchsorted(ends[:-1], torch.arange(tiles, device=ids.device), right=True)
        tiled = rows.new_zeros(tiles * TILE, k).index_copy(0, places, rows).view(tiles, TILE, k)
        for factor in self:  # Unlike indexing, embedding sums its gradient in a fixed order.
            of_tiles = embedding(owners, factor.to(rows.dtype).flatten(1)).view(tiles, *factor.shape[1:])
            tiled = tiled @ of_tiles.mT
        return tiled.flatten(0, 1).index_select(0, places)

    def added_to(
        self, result: torch.Tensor, rows: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        """Each token's result [T, N], plus the updates of its pairs by the router's weights."""
        has_expert = (ids >= 0) & (ids < len(self.a))
        updates = self(rows.where(has_expert.view(-1, 1), 0), ids.flatten()).unflatten(0, ids.shape)
        return (result + (updates * weights.where(has_expert, 0)[..., None]).sum(1)).to(result.dtype)

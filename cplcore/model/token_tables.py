"""A network's embedding and head, and the rows of a few tokens in them that are trained beside LoRA.

The tables stay frozen, and hold a copy of those rows. So decoding and the forward pass are as without them, and no
gradient is as large as a table.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cplcore.model.config import NetworkConfig

# AdamW moves every weight by about the learning rate, which suits weights of about this size, as LoRA's are. A table's
# entries may be far larger (T5's are about 20), so a row's update is scaled to match.
_TYPICAL_WEIGHT = 0.03
_SAMPLED_ROWS = 1024


class Rows(NamedTuple):
    ids: list[int]
    values: Tensor  # [len(ids), hidden]


class TokenRows(nn.Module):
    def __init__(self, table: Tensor, rows: Rows) -> None:
        super().__init__()
        self.ids, self.start = torch.tensor(rows.ids, device=table.device), rows.values.to(table.device, torch.float32)
        self.update = nn.Parameter(torch.zeros_like(self.start))
        self.scale = table[:: 1 + len(table) // _SAMPLED_ROWS].float().square().mean().sqrt() / _TYPICAL_WEIGHT
        # Each token's index among the rows. Any other token has the one after the last.
        self.indices = self.ids.new_full((len(table),), len(self.ids))
        self.indices[self.ids] = torch.arange(len(self.ids), device=table.device)
        self.id_list = rows.ids

    def values(self) -> Tensor:
        return self.start + self.scale * self.update

    @torch.no_grad()
    def write_into(self, table: Tensor) -> None:
        table.index_copy_(0, self.ids, self.values().to(table.dtype))

    def with_gradient(self, embedded: Tensor, tokens: Tensor) -> Tensor:
        """Add a zero to tokens that were looked up in the table, through which their gradient reaches the rows."""
        zeros = F.pad(self.scale * (self.update - self.update.detach()), (0, 0, 0, 1))
        return embedded + F.embedding(self.indices[tokens], zeros).to(embedded.dtype)


class TokenTables(nn.Module, ABC):
    """The part of a network that has a row for each token. A table is known by its attribute, such as `embedding`."""

    embedding: Tensor
    untied_head: Tensor | None

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.config = config
        self.token_rows: Any = nn.ModuleDict()  # an adapter's `TokenRows`, by the attribute of their table
        self.is_merged = False  # whether an adapter has changed the base weights

    @property
    def head(self) -> Tensor:
        """The output projection [vocabulary, hidden]."""
        return self.embedding if self.untied_head is None else self.untied_head

    @property
    def head_bias(self) -> Tensor | None:
        return None

    @abstractmethod
    def table_names(self) -> dict[str, str]:
        """Return each table's attribute, by its module's name in transformers. The input embedding comes first."""

    def owner(self, attribute: str) -> str:
        """Return the attribute that holds a table. One that is None is tied to `embedding`."""
        return "embedding" if getattr(self, attribute) is None else attribute

    def set_tables(self, tables: dict[str, nn.Parameter | None]) -> None:
        """Replace the tables by others, which may have another length and other ties."""
        for attribute, table in tables.items():
            setattr(self, attribute, table)
        changes = {"vocab_size": len(self.embedding), "tie_word_embeddings": self.untied_head is None}
        self.config = replace(self.config, **changes)  # type: ignore[type-var]

    def aliases(self) -> dict[str, Tensor]:
        """Return the weights that a checkpoint must hold under a second name, since transformers does not tie them."""
        return {}

    def trained_rows(self, attribute: str) -> Any:
        """Return a table's `TokenRows`, if it has any and gradients are on."""
        return getattr(self.token_rows, self.owner(attribute), None) if torch.is_grad_enabled() else None

    def write_token_rows(self) -> None:
        """Bring the tables up to date with the rows that are being trained."""
        for attribute, rows in self.token_rows.items():
            rows.write_into(getattr(self, attribute))

    def embed(self, tokens: Tensor, attribute: str = "embedding") -> Tensor:
        embedded, rows = F.embedding(tokens, getattr(self, self.owner(attribute))), self.trained_rows(attribute)
        return embedded if rows is None else rows.with_gradient(embedded, tokens)


@torch.no_grad()
def replace_tables(network: TokenTables, tables: Mapping[str, tuple[Tensor, Rows | None]], size: int) -> None:
    """Give each of the network's table attributes `size` rows of a table, with its trained rows.

    An attribute that gets the very same two objects as `embedding` is tied to it.
    """
    like, made = network.embedding, dict[str, nn.Parameter | None].fromkeys(tables)
    network.token_rows.clear()
    for attribute, (table, rows) in tables.items():
        if attribute == "embedding" or table is not tables["embedding"][0] or rows is not tables["embedding"][1]:
            made[attribute] = new = nn.Parameter(like.new_zeros(size, like.shape[1]), requires_grad=False)
            new[: len(table)].copy_(table[:size])
            if rows:
                network.token_rows[attribute] = TokenRows(new, rows)
    network.set_tables(made)
    network.write_token_rows()
    network.is_merged = True


@torch.no_grad()
def add_token_rows(network: TokenTables, related: Mapping[int, Sequence[int]]) -> None:
    """Give each new id a trained row in every table, which starts as the mean of the rows of its `related` ids."""
    by_owner = {}
    for owner in set(map(network.owner, network.table_names().values())):
        table, earlier = getattr(network, owner), getattr(network.token_rows, owner, None)
        rows = Rows(list(related), torch.stack([table[list(ids)].float().mean(0) for ids in related.values()]))
        if earlier:
            kept = [index for index, token in enumerate(earlier.id_list) if token not in related]
            ids = [earlier.id_list[index] for index in kept]
            rows = Rows(ids + rows.ids, torch.cat([earlier.values()[kept], rows.values]))
        by_owner[owner] = table, rows
    tables = {attribute: by_owner[network.owner(attribute)] for attribute in network.table_names().values()}
    replace_tables(network, tables, max(len(network.head), max(related) + 1))

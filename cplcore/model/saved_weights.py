"""What a PEFT adapter may hold besides LoRA: whole weights that replace the model's, and the rows of a few tokens."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cplcore.model.network import Network
from cplcore.model.token_tables import Rows, replace_tables
from cplcore.runtime.errors import UserError

PEFT_PREFIX = "base_model.model."
_ROWS = ".token_adapter.trainable_tokens_delta"  # despite its name, it holds the rows themselves
_WRAPPERS = re.compile(r"(\.token_adapter)?\.(base_layer|modules_to_save)(?=\.)")
_UNUSED = re.compile(r"\.original_module\.|final_logits_bias$")  # copies of what the model has
_TABLE = re.compile(r"(^|\.)(embed_tokens|shared|lm_head)\.weight$")


def is_lora(key: str) -> bool:
    return ".lora_" in key


def is_frozen(key: str) -> bool:
    """Tell whether a tensor of an adapter is a whole weight, which further training leaves as it is."""
    return not (is_lora(key) or key.endswith(_ROWS))


class SavedWeights(NamedTuple):
    whole: dict[str, Tensor]  # by their names in a checkpoint
    rows: dict[str, Tensor]  # by module
    token_indices: Any  # PEFT's option: the ids of the rows, as a list, or by the end of a module's name
    untied: tuple[str, ...]  # the ends of the names of modules that PEFT has copied, and so untied from any others

    @classmethod
    def among(cls, tensors: Mapping[str, Tensor], config: dict[str, Any]) -> "SavedWeights":
        named = {key.removeprefix(PEFT_PREFIX): tensor for key, tensor in tensors.items() if not _UNUSED.search(key)}
        whole = {_WRAPPERS.sub("", key): tensor for key, tensor in named.items() if is_frozen(key)}
        rows = {key.removesuffix(_ROWS): tensor for key, tensor in named.items() if key.endswith(_ROWS)}
        untied = () if config.get("ensure_weight_tying") else tuple(config.get("modules_to_save") or ())
        return cls(whole, rows, config.get("trainable_token_indices") or [], untied)

    @property
    def has_whole_tables(self) -> bool:
        return any(map(_TABLE.search, self.whole))

    @property
    def changes_tables(self) -> bool:
        return bool(self.rows) or self.has_whole_tables

    @property
    def layout(self) -> list[Any]:
        """What the config says about where the tensors go, for a hash."""
        return [self.token_indices, self.untied] if self.changes_tables else []

    @torch.no_grad()
    def load_into(self, network: Network) -> None:
        unused = {
            key: tensor
            for key, tensor in self.whole.items()
            if key.removesuffix(".weight") not in network.table_names()
        }
        if self.token_indices and not self.rows:
            raise UserError("its config has trainable_token_indices, but its weights have no such rows")
        if self.changes_tables:
            self._load_tables(network)
        for weight, parts in network.checkpoint_layout() if unused else ():
            for key, part in zip(parts, weight.split(list(parts.values())), strict=True):
                if (tensor := unused.pop(key, None)) is None:
                    continue
                if not part.is_floating_point():
                    raise UserError(f"the adapter replaces {key}, which cannot be held in NF4; give --quantize none")
                if tensor.shape != part.shape:
                    raise UserError(
                        f"{key} is {tuple(tensor.shape)} in the adapter and {tuple(part.shape)} in the model"
                    )
                part.copy_(tensor)
                network.is_merged = True
        if unused:
            raise UserError(f"the model has no place for the adapter's {min(unused)}")

    def _rows_of(self, module: str) -> Rows:
        ids = self.token_indices
        if isinstance(ids, dict):  # a module that PEFT has tied to another is not listed
            by_name = {name.replace("language_model.", ""): listed for name, listed in ids.items()}
            ids = next((by_name[name] for name in by_name if module.endswith(name)), next(iter(ids.values())))
        if len(ids) != len(self.rows[module]):
            raise UserError(
                f"{module} has {len(self.rows[module])} trained rows, but trainable_token_indices {len(ids)}"
            )
        order = {token: index for index, token in sorted(enumerate(ids), key=lambda entry: entry[1])}
        return Rows(list(order), self.rows[module][list(order.values())])

    def _load_tables(self, network: Network) -> None:
        names = network.table_names()
        base = {module: getattr(network, network.owner(attribute)) for module, attribute in names.items()}
        saved = _share_equal({module: self.whole[key] for module in base if (key := f"{module}.weight") in self.whole})
        rows = _share_equal({module: self._rows_of(module) for module in self.rows})
        for module, tensor in (*saved.items(), *self.rows.items()):
            if module not in base or tensor.shape[1:] != network.head.shape[1:]:
                raise UserError(f"the model has no place for the adapter's {module} of shape {tuple(tensor.shape)}")

        input_embedding, tables = next(iter(base)), {}
        for module, attribute in names.items():
            tied = [other for other in base if base[other] is base[module] and not other.endswith(self.untied)]
            table = next((saved[other] for other in (module, *tied) if other in saved), base[module])
            inherits_rows = network.config.tie_word_embeddings and {input_embedding, module} <= set(tied)
            tables[attribute] = table, rows.get(module, rows.get(input_embedding) if inherits_rows else None)

        highest = max((max(trained.ids) for trained in rows.values()), default=0)
        size = max(highest + 1, *map(len, saved.values() or [network.head]))
        for table, trained in tables.values():
            if size - len(table) > sum(token >= len(table) for token in (trained.ids if trained else ())):
                raise UserError(
                    f"the adapter is for a vocabulary of {size} tokens, but lacks some of the rows beyond the model's "
                    f"{len(table)}; save it in PEFT with save_embedding_layers=True"
                )
        replace_tables(network, tables, size)


def _share_equal(by_module: dict[str, Any]) -> dict[str, Any]:
    """Let equal tables, or equal `Rows`, be one object. A file holds each tied tensor separately."""

    def equal(first: Any, second: Any) -> bool:
        if isinstance(first, Tensor):
            return first.equal(second)
        return first.ids == second.ids and first.values.equal(second.values)

    return {
        module: next((other for other in by_module.values() if equal(other, value)), value)
        for module, value in by_module.items()
    }


def peft_token_rows(network: Network) -> tuple[dict[str, list[int]], dict[str, Tensor]]:
    """Return PEFT's `trainable_token_indices` for the network's trained rows, and the rows under PEFT's names."""
    owners = {module: network.owner(attribute) for module, attribute in network.table_names().items()}
    is_decoder = network.config.follows_instructions
    if is_decoder and network.untied_head is None:  # PEFT then ties the head's rows to the embedding's
        del owners["lm_head"]
    indices, tensors = {}, {}
    for module, owner in owners.items():
        if rows := getattr(network.token_rows, owner, None):
            # Which tables of an encoder-decoder PEFT ties depends on the family and on transformers' release. It ties
            # none if their lists differ, so the head's list repeats its first token.
            order = [*range(len(rows.id_list)), *[0] * (module == "lm_head" and not is_decoder)]
            indices[module] = [rows.id_list[index] for index in order]
            tensors[f"{PEFT_PREFIX}{module}{_ROWS}"] = rows.values().detach()[order]
    return indices, tensors

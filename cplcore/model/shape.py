"""What is known of any kind of model from its config.json."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import TypeAdapter, ValidationError

from cplcore.runtime.errors import UserError, first_problem
from cplcore.runtime.text import read_json_object


class Shape(ABC):
    """Each kind is a frozen dataclass."""

    network: ClassVar[str]  # the class that is built from it, as MODULE:NAME
    peft_task: ClassVar[str]
    unused_kernels: ClassVar[tuple[str, ...]] = ()
    can_compile: ClassVar[bool] = False
    has_dropout: ClassVar[bool] = False
    follows_instructions: ClassVar[bool] = True

    vocab_size: int
    max_positions: int
    tie_word_embeddings: bool = False
    logit_scale: float = 1.0
    final_logit_softcapping: float | None = None
    sliding_window: int | None = None
    multimodal: bool = False
    attention_dropout: float | None = 0.0  # that the model asks for, and never gets

    @property
    @abstractmethod
    def cache_shape(self) -> tuple[int, ...]:
        """Of what decoding keeps for a token: the layers, then each one's part."""

    @property
    def library(self) -> str:
        """That loads an export."""
        return "transformers"

    def exported(self, raw: dict[str, Any]) -> dict[str, Any]:
        """The config.json of an export, from the one that this was read from."""
        return raw | {"tie_word_embeddings": self.tie_word_embeddings}

    @classmethod
    def _read(cls, folder: Path, fields_of: Callable[[dict[str, Any]], dict[str, Any]]) -> Self:
        path = folder / "config.json"
        if not path.is_file():
            hint = "; this is an adapter, for --adapter" if (folder / "adapter_config.json").is_file() else ""
            raise UserError(f"{folder}: no config.json{hint}")
        raw = read_json_object(path)
        try:
            return TypeAdapter(cls).validate_python(fields_of(raw))
        except ValidationError as error:
            raise UserError(f"{path}: {first_problem(error)}") from None
        except KeyError as error:
            raise UserError(f"{path}: the key {error} is missing") from None
        except (ValueError, TypeError, AttributeError, ArithmeticError) as error:
            raise UserError(f"{path}: {error}") from None

"""A result that a command prints as JSON, and that Python can index in the same way."""

from typing import Any

from pydantic import BaseModel


class JsonRecord(BaseModel):
    """`record.name` is a field with its Python type, and `record["name"]` is that field as its JSON has it."""

    def keys(self) -> list[str]:
        return list(self.model_dump(mode="json"))

    def __getitem__(self, key: str) -> Any:
        return self.model_dump(mode="json", include={key})[key]

    def __contains__(self, key: str) -> bool:
        return key in self.model_dump(mode="json", include={key})

    def get(self, key: str, default: Any = None) -> Any:
        return self.model_dump(mode="json", include={key}).get(key, default)

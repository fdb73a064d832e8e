"""What a stored config or checkpoint means when it lacks a key that was added later.

Such a key has a default in the schema, which says what the product did before the key existed.
"""

from typing import Any

from pydantic_core import to_jsonable_python

from nemo_lite.config.schema import config_keys


def old_meaning(dotted_key: str) -> Any:
    """The schema's default for the key, as JSON. None if the key has no default, or is not in the schema."""
    field = config_keys().get(dotted_key)
    if field is None or field.is_required():
        return None
    return to_jsonable_python(field.get_default(call_default_factory=True))

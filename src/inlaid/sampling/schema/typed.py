"""The JSON schema of a pydantic model, with constraints that pydantic checks but does not write."""

import re
from typing import Any

from pydantic import BaseModel, PydanticUserError
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from inlaid.errors import InputError, one_line

KEY_TYPES = {"int": "integer", "float": "number", "bool": "boolean", "decimal": "number"}


def schema_of(model: Any) -> dict[str, Any]:
    """The stricter schema, unless the class overrides `model_json_schema`."""
    write = model.model_json_schema
    is_pydantics = getattr(write, "__func__", None) is vars(BaseModel)["model_json_schema"].__func__
    try:
        return write(schema_generator=_Stricter) if is_pydantics else write()
    except PydanticUserError as error:
        raise InputError(f"the model has no JSON schema: {one_line(error)}") from None


class _Stricter(GenerateJsonSchema):
    def decimal_schema(self, schema: Any) -> JsonSchemaValue:
        """Of pydantic's two forms, a number and a string, keeps one that can state the limits."""
        number = super().decimal_schema(schema)["anyOf"][0]
        digits, places = schema.get("max_digits"), schema.get("decimal_places")
        if number.keys() != {"type"}:  # It has bounds.
            return {"multipleOf": 10**-places, **number} if places is not None else number
        if digits is None and places is None:
            return {"anyOf": [number, {"type": "string", "format": "decimal"}]}
        if digits is None or places is not None:
            shapes = [(None if digits is None else digits - places, places)]
        else:
            shapes = [(whole, digits - whole) for whole in range(digits + 1)]
        return {"type": "string", "pattern": f"^-?(?:{'|'.join(_digits(*s) for s in shapes)})$"}

    def dict_schema(self, schema: Any) -> JsonSchemaValue:
        written = super().dict_schema(schema)
        if kind := KEY_TYPES.get(schema.get("keys_schema", {}).get("type")):
            written["propertyNames"] = {"type": kind}
        return written

    def url_schema(self, schema: Any) -> JsonSchemaValue:
        written = super().url_schema(schema)
        if schemes := schema.get("allowed_schemes"):
            written["pattern"] = f"^(?:{'|'.join(map(re.escape, schemes))})://(?:/|[a-zA-Z0-9])"
        return written

    def multi_host_url_schema(self, schema: Any) -> JsonSchemaValue:
        return self.url_schema(schema)

    def datetime_schema(self, schema: Any) -> JsonSchemaValue:
        written = super().datetime_schema(schema)
        is_naive = schema.get("tz_constraint") == "naive"
        return {**written, "format": "date-time-local"} if is_naive else written

    def complex_schema(self, schema: Any) -> JsonSchemaValue:
        real = r"[0-9]+(?:\.[0-9]+)?"
        return {"type": "string", "pattern": f"^-?{real}(?:j|[+-]{real}j)?$"}


def _digits(whole: int | None, places: int) -> str:
    """A number with at most that many digits before and after its point."""
    before = "0" if whole == 0 else f"[0-9]{{1,{whole or ''}}}"
    return before + (rf"(?:\.[0-9]{{1,{places}}})?" if places else "")

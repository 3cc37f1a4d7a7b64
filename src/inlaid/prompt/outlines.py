"""The outline of a JSON schema, for tool calls that are not written in JSON: types, choices, fields
and items. All else that a schema demands is left to the check of the finished call."""

from collections.abc import Iterator, Mapping
from typing import Any

MAX_COUNTED_CHARACTERS = 1000  # A grammar does not count further than this.
_TYPES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


class Outline:
    def __init__(self, node: object, root: Mapping[str, Any] | None = None) -> None:
        self.node: Mapping[str, Any] = node if isinstance(node, Mapping) else {}
        self._root = self.node if root is None else root

    @staticmethod
    def types_of(value: object) -> set[str]:
        return _TYPES[type(value)]

    def document(self) -> dict[str, Any]:
        """This part as a schema of its own."""
        return {**self.node, "$defs": self._root.get("$defs", {})}

    def branches(self) -> Iterator[Mapping[str, Any]]:
        """Every schema that its references and combinations apply to the value."""
        pending: list[object] = [self.node]
        seen = set()
        while pending:
            if isinstance(node := pending.pop(), Mapping) and id(node) not in seen:
                seen.add(id(node))
                yield node
                for keyword in ("allOf", "anyOf", "oneOf"):
                    pending += _of(list, node, keyword)[::-1]
                if reference := _of(str, node, "$ref"):
                    pending.append(self._target(reference))

    def types(self) -> set[str]:
        """The JSON types that the value may have. Empty if the schema does not tell."""
        types = {name for value in self._listed() for name in self.types_of(value)}
        for node in self.branches():
            named = _of(str, node, "type")
            types.update([named] if named else map(str, _of(list, node, "type")))
        return types

    def choices(self) -> list[Any] | None:
        """All the values that are allowed, if the schema lists them."""
        keywords = {"const", "enum", "$ref", "allOf", "anyOf", "oneOf"}
        if all(node.keys() & keywords or node.get("type") == "null" for node in self.branches()):
            may_be_null = any(node.get("type") == "null" for node in self.branches())
            return [*self._listed(), *[None] * may_be_null] or None
        return None

    def fields(self) -> dict[str, "Outline"]:
        return {
            key: Outline(field, self._root)
            for node in self.branches()
            for key, field in _of(dict, node, "properties").items()
        }

    def required(self) -> set[str]:
        """The keys that every alternative requires."""
        objects = (node for node in self.branches() if "properties" in node)
        keys = [set(map(str, _of(list, node, "required"))) for node in objects]
        return set.intersection(*keys) if keys else set()

    def inner(self, keyword: str) -> "Outline":
        """The schema under a keyword such as `items`."""
        found = (node[keyword] for node in self.branches() if keyword in node)
        return Outline(next(found, None), self._root)

    def limit(self, keyword: str) -> int | None:
        found = (node[keyword] for node in self.branches() if type(node.get(keyword)) is int)
        return next(found, None)

    def any_text(self, least: int = 0) -> str:
        """A regular expression for a string of an allowed length."""
        least = min(max(least, self.limit("minLength") or 0), MAX_COUNTED_CHARACTERS)
        most = self.limit("maxLength")
        is_counted = most is not None and least <= most <= MAX_COUNTED_CHARACTERS
        return f"(?s:.{{{least},{most if is_counted else ''}}})"

    def _listed(self) -> Iterator[Any]:
        for node in self.branches():
            yield from [node["const"]] if "const" in node else _of(list, node, "enum")

    def _target(self, reference: str) -> object:
        node: object = self._root
        for key in reference.split("/")[1:]:
            node = node.get(key) if isinstance(node, Mapping) else None
        return node


def _of(kind: type, node: Mapping[str, Any], keyword: str) -> Any:
    """A keyword's value, or an empty one if it is missing or of another kind."""
    return value if isinstance(value := node.get(keyword), kind) else kind()

"""Brings a JSON schema of any draft to one form, within limits.

That form is draft 2020-12 without annotations. Every reference in it is `#/$defs/N`, so no library
that reads it has anything to fetch.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from referencing import Registry, Specification
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012, specification_with

from inlaid import cancellation
from inlaid.errors import InputError, one_line
from inlaid.prompt.values import nests_beyond, well_formed

Node = Any  # A schema or a part of one: a dictionary, True or False.

MAX_CHARACTERS = 1 << 20
MAX_NESTING = 120  # Of the JSON text. llguidance's parser stops at 128.
MAX_DEPTH = 1000  # Of schemas within schemas, with references followed.

# Keywords by what they hold: one schema, a list of them, a map of names to them, or a plain value.
HOLD_ONE = {
    *("items", "additionalProperties", "propertyNames", "contains", "not", "if", "then", "else"),
    *("unevaluatedItems", "unevaluatedProperties", "contentSchema"),
}
HOLD_LIST = {"allOf", "anyOf", "oneOf", "prefixItems"}
HOLD_MAP = {"properties", "patternProperties", "dependentSchemas"}
HOLD_VALUE: dict[str, Any] = {
    **dict.fromkeys(("pattern", "format", "contentMediaType", "contentEncoding"), str),
    **dict.fromkeys(("minLength", "maxLength", "minItems", "maxItems"), int),
    **dict.fromkeys(("minProperties", "maxProperties", "minContains", "maxContains"), int),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), int | float),
    "multipleOf": int | float,
    "type": str | list,
    "const": object,
    "enum": list,
    "required": list,
    "uniqueItems": bool,
    "dependentRequired": dict,
    "discriminator": dict,
}
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
OF_TYPE = {
    "string": ("pattern", "format", "minLength", "maxLength"),
    "number": (*BOUNDS, "multipleOf"),
    "integer": (*BOUNDS, "multipleOf"),
    "array": ("prefixItems", "minItems", "maxItems", "uniqueItems"),
    "object": ("properties", "patternProperties", "required", "minProperties", "maxProperties"),
}
REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
KEYWORDS = {*HOLD_ONE, *HOLD_LIST, *HOLD_MAP, *HOLD_VALUE, *REFERENCES}


@dataclass(frozen=True)
class Schema:
    root: Node
    definitions: dict[str, Node]

    def document(self) -> dict[str, Any]:
        root = self.root if isinstance(self.root, dict) else {"allOf": [self.root]}
        return {**root, "$defs": self.definitions}

    def target(self, node: Node) -> Node:
        return self.definitions[node["$ref"].rpartition("/")[2]]

    def branches(self, *nodes: Node) -> Iterator[dict[str, Any]]:
        """`nodes`, and every schema that their references and combinations apply to one value."""
        pending, seen = list(nodes)[::-1], set()
        while pending:
            if isinstance(node := pending.pop(), dict) and id(node) not in seen:
                seen.add(id(node))
                yield node
                for keyword in ("allOf", "anyOf", "oneOf"):
                    pending += node.get(keyword, [])[::-1]
                if "$ref" in node:
                    pending.append(self.target(node))

    def choices(self, *nodes: Node) -> list[Any] | None:
        """All values in the `const`s and `enum`s of `nodes`; None if others may be allowed."""
        values: list[Any] = []
        for node in self.branches(*nodes):
            if "const" in node or "enum" in node:
                values += [node["const"]] if "const" in node else node["enum"]
            elif node.get("type") in ("boolean", "null"):
                values += [True, False] if node["type"] == "boolean" else [None]
            elif not node.keys() & {"$ref", "allOf", "anyOf", "oneOf"}:
                return None
        return values or None


def read_schema(given: Mapping[str, Any]) -> Schema:
    try:
        text = json.dumps(dict(given), ensure_ascii=False, allow_nan=False)
    except RecursionError:
        raise _nests_too_deeply() from None
    except (TypeError, ValueError) as error:
        raise InputError(f"the schema is not JSON: {one_line(error)}") from None
    check_size(text)
    if nests_beyond(given, MAX_NESTING):
        raise _nests_too_deeply()
    return _Reader(json.loads(well_formed(text))).read()


def check_size(text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"the schema is over the limit of {MAX_CHARACTERS:,} characters")


def map_children(node: dict[str, Any], change: Callable[[Node], Node]) -> dict[str, Any]:
    """A copy of `node`, with `change` applied to each schema directly within it."""
    changed = dict(node)
    for keyword, value in node.items():
        if keyword in HOLD_ONE:
            changed[keyword] = change(value)
        elif keyword in HOLD_LIST:
            changed[keyword] = [change(child) for child in value]
        elif keyword in HOLD_MAP:
            changed[keyword] = {name: change(child) for name, child in value.items()}
    return changed


class _Reader:
    """Normalizes a schema. References are queued, so recursion goes no deeper than the JSON."""

    def __init__(self, given: dict[str, Any]) -> None:
        self._given = given
        self._draft = specification_with(str(given.get("$schema")), default=DRAFT202012)
        self._names: dict[int, str] = {}  # By the identity of a reference's target.
        self._pending: list[tuple[str, Node, Any, int]] = []  # Name, target, resolver and depth.

    def read(self) -> Schema:
        try:
            resource = self._draft.create_resource(self._given)
            base = resource.id() or ""
            resolver = Registry().with_resource(base, resource).crawl().resolver(base)
        except (AttributeError, TypeError, ValueError):  # A keyword holds the wrong kind of value.
            # Pointers still work; anchors and ids are not found.
            opaque = Specification.OPAQUE.create_resource(self._given)
            resolver = Registry().resolver_with_root(opaque)
        root, definitions = self._node(self._given, resolver, 0), {}
        while self._pending:
            name, *target = self._pending.pop()
            definitions[name] = self._node(*target)
        return Schema(root, definitions)

    def _node(self, given: Node, resolver: Any, depth: int) -> Node:
        cancellation.check()
        if depth > MAX_DEPTH:
            raise InputError(
                f"the schema is over {MAX_DEPTH:,} levels deep once its references are followed; "
                "make it shallower"
            )
        if isinstance(given, bool):
            return given
        if not isinstance(given, dict):
            raise InputError(f"the schema holds {given!r:.40} where a schema should be")

        def child(node: Node) -> Node:
            within = resolver
            if isinstance(node, dict) and node.keys() & {"$id", "id"}:
                with suppress(AttributeError, TypeError, ValueError):  # It is no URI.
                    within = resolver.in_subresource(self._draft.create_resource(node))
            return self._node(node, within, depth + 1)

        node = map_children(_current(given), child)
        if "$ref" in node:
            node["$ref"] = self._refer(node["$ref"], resolver, depth + 1)
        return {"anyOf": [node, {"type": "null"}]} if given.get("nullable") is True else node

    def _refer(self, reference: object, resolver: Any, depth: int) -> str:
        """The normalized reference. A chain of bare references collapses to its last target."""
        passed: set[int] = set()
        while True:
            cancellation.check()
            try:
                resolved = resolver.lookup(reference)
            except (Unresolvable, AttributeError, TypeError, ValueError):
                raise InputError(
                    f"the schema cannot be enforced: it refers to {reference!r:.80}, which is not "
                    "in it; nothing is fetched, so put that schema under $defs"
                ) from None
            target, resolver = resolved.contents, resolved.resolver
            if id(target) in passed:
                raise InputError(f"the schema's reference {reference!r:.80} leads only to itself")
            passed.add(id(target))
            if id(target) in self._names or not _is_alias(target):
                break
            reference = target["$ref"]
        if (name := self._names.get(id(target))) is None:
            name = str(len(self._names))
            self._pending.append((name, target, resolver, depth))
        self._names |= dict.fromkeys(passed, name)
        return f"#/$defs/{name}"


def _is_alias(node: Node) -> bool:
    return isinstance(node, dict) and node.keys() & {*KEYWORDS, "nullable"} == {"$ref"}


def _current(given: dict[str, Any]) -> dict[str, Any]:
    """The keywords that constrain, as draft 2020-12 has them. Their order sets the answer's."""
    node: dict[str, Any] = {}
    for keyword, value in given.items():
        if keyword in REFERENCES:
            node["$ref"] = value
        elif keyword == "items" and isinstance(value, list):
            node |= {"prefixItems": value, "items": given.get("additionalItems", True)}
        elif keyword in ("exclusiveMinimum", "exclusiveMaximum") and isinstance(value, bool):
            if value and (bound := keyword.removeprefix("exclusive").lower()) in given:
                node[keyword] = given[bound]
        elif keyword == "dependencies" and isinstance(value, dict):
            node["dependentSchemas"] = {
                name: {"required": need} if isinstance(need, list) else need
                for name, need in value.items()
            }
        elif keyword in KEYWORDS:
            node[keyword] = value
    for keyword, value in list(node.items()):
        kind = list if keyword in HOLD_LIST else dict if keyword in HOLD_MAP else object
        if isinstance(value, HOLD_VALUE.get(keyword, kind)):
            continue
        if value is not None and not _is_beside_the_point(keyword, node):
            raise InputError(f"the schema's {keyword!r} cannot be {value!r:.40}")
        del node[keyword]
    return node


def _is_beside_the_point(keyword: str, node: dict[str, Any]) -> bool:
    """Whether `keyword` says nothing of the node's type, like `"required": true` on a string."""
    kind = node.get("type")
    if not isinstance(kind, str) or keyword in ("enum", "allOf", "anyOf", "oneOf"):
        return keyword == "discriminator"
    return keyword not in OF_TYPE.get(kind, ())


def _nests_too_deeply() -> InputError:
    return InputError(f"the schema may nest {MAX_NESTING} levels at most; move parts to $defs")

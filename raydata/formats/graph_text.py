"""Edges in lines that only look like delimited text: NetworkX's edge lists, and N-Triples."""

import ast
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.errors import InputError
from raydata.formats.columns import TEXT, check_keys, standardise
from raydata.formats.options import ReadOptions
from raydata.formats.text import TextFile

GraphFormat = Literal["networkx", "ntriples"]
TRIPLE_COLUMNS = ("subject", "predicate", "object")
_ENDS = ("source", "target")
_LINES_SAMPLED = 2000

_IRI = r"<[^\s<>]*>"
_NODE = rf"{_IRI}|_:[^\s<]*[^\s<.]"
_LITERAL = rf'"(?:[^"\\]|\\.)*"(?:@[A-Za-z0-9-]+|\^\^{_IRI})?'
_TERMS = rf"^(?P<subject>{_NODE})\s*(?P<predicate>{_IRI})\s*(?P<object>{_NODE}|{_LITERAL})"
_TRIPLE = rf"{_TERMS}\s*\.\s*(?:#.*)?$"
_OTHER_RDF = {
    rf"{_TERMS}\s*(?:{_NODE})\s*\.": "N-Quads",
    r"(?i)@?(prefix +\S*: *|base +)<\S*>": "Turtle",
}
#: The delimiter is what stands before the dictionary, which Python writes with single quotes.
_BEFORE_ATTRIBUTES = re.compile(r"""[^{"]+([ \t,;|])\{(?:'.*)?\}""")


def graph_format(uri: str, lines: Sequence[str]) -> GraphFormat | None:
    """From a file's first lines that are not blank."""
    rows = [line for line in lines if not line.startswith("#")]
    if not rows:
        return None
    if re.match(_TRIPLE, rows[0]):
        return "ntriples"
    for pattern, name in _OTHER_RDF.items():
        if re.match(pattern, rows[0]):
            raise InputError(f"{uri} is RDF in the syntax {name}. Save it as N-Triples.")
    return "networkx" if all(map(_BEFORE_ATTRIBUTES.fullmatch, rows)) else None


def _fields(
    file: TextFile, start: int, stop: int | None, pattern: str, what: str
) -> Iterator[pa.StructArray]:
    """The named groups of `pattern` in each line that is neither blank nor a comment."""
    for block in file.blocks(start, stop):
        lines = pc.split_pattern(pa.array([block], pa.large_binary()).cast(TEXT), "\n").flatten()
        lines = pc.ascii_trim_whitespace(lines)
        lines = lines.filter(pc.match_substring_regex(lines, "^[^#]"))
        fields = pc.extract_regex(lines, pattern)
        if fields.null_count:
            line = lines.filter(fields.is_null())[0].as_py()
            raise InputError(f"{_place(file, line)}: {line[:80]!r} is not {what}.")
        yield fields


def _place(file: TextFile, text: str) -> str:
    return file.place(lambda line: line.strip().endswith(text))


def read_triples(file: TextFile, start: int, stop: int | None) -> Iterator[pa.Table]:
    """An IRI loses its brackets. A literal keeps its quotes, and so is never taken for an IRI."""
    for fields in _fields(file, start, stop, _TRIPLE, "a triple of N-Triples. Fix the line"):
        terms = [pc.replace_substring_regex(term, "^<(.*)>$", r"\1") for term in fields.flatten()]
        yield pa.table(list(map(_unescaped, terms)), TRIPLE_COLUMNS)


def _unescaped(terms: pa.Array) -> pa.Array:
    """A letter is the same whether or not it is written by its number."""
    is_escaped = pc.match_substring_regex(terms, r"\\[uU]")
    if not is_escaped.true_count:
        return terms

    def letter(escape: re.Match[str]) -> str:
        code = int(escape[0][2:] or "0", 16)
        return chr(code) if 0x80 <= code < 0xD800 or 0xE000 <= code < 0x110000 else escape[0]

    escapes = re.compile(r"\\(?:u[0-9A-Fa-f]{4}|U[0-9A-Fa-f]{8}|\\)")
    plain = [escapes.sub(letter, term) for term in terms.filter(is_escaped).to_pylist()]
    return pc.replace_with_mask(terms, is_escaped, pa.array(plain, TEXT))


def _first_rows(file: TextFile) -> Iterator[str]:
    lines = (line.strip() for _, line in file.lines())
    return itertools.islice((line for line in lines if line[:1] not in "#"), _LINES_SAMPLED)


def _edge_pattern(file: TextFile) -> str:
    first = _BEFORE_ATTRIBUTES.fullmatch(next(_first_rows(file), ""))
    mark = first[1] if first else " "
    return rf"^(?P<source>[^{mark}]+)[{mark}](?P<target>[^{mark}]+)[{mark}](?P<data>\{{.*\}})$"


def edge_columns(file: TextFile) -> list[str]:
    """The ends, and the attributes that the first edges have."""
    matches = map(re.compile(_edge_pattern(file)).match, _first_rows(file))
    texts = list(dict.fromkeys(match["data"] for match in matches if match))
    return [*_ENDS, *_attributes(file, texts).column_names]


def read_edges(
    file: TextFile, request: ReadOptions, start: int, stop: int | None
) -> Iterator[pa.Table]:
    """What `networkx.write_edgelist` writes. Attributes are parsed only if one is wanted."""
    what = (
        "two nodes and their attributes. If a node's name holds the delimiter, write the file "
        "with `delimiter='\\t'`"
    )
    ends_only = bool(request.only) and set(request.only) <= set(_ENDS)
    for fields in _fields(file, start, stop, _edge_pattern(file), what):
        columns = {end: fields.field(end) for end in _ENDS}
        if not ends_only:
            texts = fields.field("data").dictionary_encode()
            attributes = _attributes(file, texts.dictionary.to_pylist())
            for name in attributes.column_names:
                columns[name] = attributes[name].take(texts.indices)
            for name in request.only:  # an attribute that no edge of this block has
                columns.setdefault(name, pa.nulls(len(fields)))
        yield pa.table(columns)


def _attributes(file: TextFile, texts: list[str]) -> pa.Table:
    rows = list(map(functools.partial(_parse, file), texts))
    keys = dict.fromkeys(key for row in rows for key in row)
    check_keys(len(keys), len(keys) * len(rows), file.uri)
    columns = {}
    for key in keys:
        name = f"data.{key}" if key in _ENDS else str(key)
        values = [row.get(key) for row in rows]
        try:
            columns[name] = pa.array(values)
        except (pa.ArrowException, OverflowError):  # as in CSV, mixed values are text
            columns[name] = pa.array([value if value is None else str(value) for value in values])
    return standardise(pa.table(columns), file.uri)


class _PlainNumbers(ast.NodeTransformer):
    """NumPy 2 prints `np.float64(0.5)`, and Python `nan` and `inf`. Nothing is ever called."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        is_scalar = re.fullmatch(r"np\.(u?int\d+|float\d+|str_)", ast.unparse(node.func))
        return self.visit(node.args[0]) if is_scalar and len(node.args) == 1 else node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        flag = {"np.True_": True, "np.False_": False}.get(ast.unparse(node))
        return node if flag is None else ast.Constant(flag)

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(float(node.id)) if node.id in ("nan", "inf") else node


def _parse(file: TextFile, text: str) -> dict[object, object]:
    try:
        return {**ast.literal_eval(_PlainNumbers().visit(ast.parse(text, mode="eval")))}
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise InputError(
            f"{_place(file, text)}: the attributes {text[:80]!r} are not plain numbers and text. "
            "Name the ones that you need when you write the file, as in `data=['weight']`."
        ) from error

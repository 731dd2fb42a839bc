"""Walking the graph behind some Variables, and writing it in the DOT language."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypeAlias

from catenary._src.autograd.function import Function
from catenary._src.autograd.function_node import FunctionNode
from catenary._src.autograd.variable import Variable
from catenary._src.autograd.variable_node import VariableNode
from catenary._src.base.checks import check_choice

_Node: TypeAlias = VariableNode | FunctionNode
_Style: TypeAlias = Mapping[str, object] | Literal["default"] | None

_VARIABLE_STYLE = {"shape": "octagon", "fillcolor": "#E0E0E0", "style": "filled"}
_FUNCTION_STYLE = {"shape": "record", "fillcolor": "#6495ED", "style": "filled"}


class ComputationalGraph:
    """Nodes, the edges between them, and how to draw them.

    `build_computational_graph` makes one, and describes the arguments.

    Attributes:
        nodes: The nodes of Variables and of functions.
        edges: A pair of nodes for each input and each output of a function, the source first.
    """

    def __init__(
        self,
        nodes: Iterable[_Node],
        edges: Iterable[tuple[_Node, _Node]],
        variable_style: _Style = "default",
        function_style: _Style = "default",
        rankdir: str = "TB",
        remove_variable: bool = False,
        show_name: bool = True,
    ) -> None:
        check_choice("rankdir", rankdir, "TB", "BT", "LR", "RL")
        self.nodes, self.edges = list(nodes), list(edges)
        self.variable_style = _style(variable_style, _VARIABLE_STYLE)
        self.function_style = _style(function_style, _FUNCTION_STYLE)
        self.rankdir, self.remove_variable, self.show_name = rankdir, remove_variable, show_name

    def dump(self, format: str = "dot") -> str:
        """Return the graph as DOT text. `format` must be "dot". Labels are always plain text."""
        if format != "dot":
            raise NotImplementedError(f"a graph can only be dumped as 'dot', not as {format!r}")
        nodes, edges = self._functions_only() if self.remove_variable else (self.nodes, self.edges)
        numbers = {id(node): number for number, node in enumerate(nodes)}
        lines = [f"rankdir={self.rankdir}"]
        lines += [f"{numbers[id(node)]} [{self._attributes(node)}]" for node in nodes]
        lines += [f"{numbers[id(source)]} -> {numbers[id(target)]}" for source, target in edges]
        return "digraph graphname{" + "".join(f"{line};" for line in lines) + "}"

    def _functions_only(self) -> tuple[list[_Node], list[tuple[_Node, _Node]]]:
        creators = {id(b): a for a, b in self.edges if isinstance(b, VariableNode)}
        joined = [(creators[id(a)], b) for a, b in self.edges if id(a) in creators]
        return [node for node in self.nodes if isinstance(node, FunctionNode)], _distinct(joined)

    def _attributes(self, node: _Node) -> str:
        if isinstance(node, VariableNode):
            name = f"{node.name}: " if self.show_name and node.name else ""
            style = {"label": name + node.label, "shape": "oval", **self.variable_style}
        else:
            style = {"label": node.label, "shape": "box", **self.function_style}
        # Unescaped, these characters would split a record's label into fields.
        markup = "{}|<>" if style["shape"] in ("record", "Mrecord") else ""
        return ",".join(
            f"{key}={_quoted(value, markup if key == 'label' else '')}"
            for key, value in style.items()
        )


def build_computational_graph(
    outputs: Any,
    remove_split: bool = True,
    variable_style: _Style = "default",
    function_style: _Style = "default",
    rankdir: str = "TB",
    remove_variable: bool = False,
    show_name: bool = True,
) -> ComputationalGraph:
    """Collect the graph that `outputs` were computed from, for drawing with Graphviz.

    Args:
        outputs: A Variable, a function or the node of either, or several of those.
        remove_split: Makes no difference: a Variable that is used twice has no node to split it.
        variable_style: Graphviz attributes for the nodes of Variables, or None for plain ones.
        function_style: The same for functions.
        rankdir: The direction to draw in: 'TB', 'BT', 'LR' or 'RL'.
        remove_variable: Draw only the functions.
        show_name: Label Variables with their names, as well as with their shapes and dtypes.

    Returns:
        A `ComputationalGraph`, whose `dump` gives the text of a DOT file.

    >>> x = Variable(numpy.ones(3), name="x")
    >>> 'label="x: (3), float64"' in build_computational_graph([F.exp(x)]).dump()
    True
    """
    is_single = isinstance(outputs, Variable | Function | _Node)
    pending = [_node_of(output) for output in ([outputs] if is_single else outputs)]
    nodes: dict[int, _Node] = {}
    edges: list[tuple[_Node, _Node]] = []
    while pending:
        node = pending.pop()
        if id(node) not in nodes:
            nodes[id(node)] = node
            sources = node.inputs if isinstance(node, FunctionNode) else [node.creator_node]
            for source in sources:
                if source is not None:
                    edges.append((source, node))
                    pending.append(source)
    options = variable_style, function_style, rankdir, remove_variable, show_name
    return ComputationalGraph(nodes.values(), _distinct(edges), *options)


def _node_of(output: object) -> _Node:
    node = output.node if isinstance(output, Variable | Function) else output
    if not isinstance(node, _Node):
        raise TypeError(f"an output must be a Variable or a function, not {type(output).__name__}")
    return node


def _distinct(edges: list[tuple[_Node, _Node]]) -> list[tuple[_Node, _Node]]:
    return list({(id(a), id(b)): (a, b) for a, b in edges}.values())


def _style(style: _Style, default: Mapping[str, object]) -> dict[str, object]:
    if isinstance(style, str) and style != "default":
        raise ValueError(f"a style is a dict, 'default' or None, not {style!r}")
    attributes = dict(default if isinstance(style, str) else style or {})
    for key in attributes:
        if not (isinstance(key, str) and key.isidentifier()):
            raise ValueError(f"{key!r} is not the name of a Graphviz attribute")
    return attributes


def _quoted(value: object, markup: str) -> str:
    escapes = {c: "\\" + c for c in '\\"' + markup} | {"\n": "\\n", "\r": "", "&": "&amp;"}
    return '"' + "".join(escapes.get(c, c) for c in str(value)) + '"'

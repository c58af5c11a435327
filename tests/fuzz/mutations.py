"""The ways in which a model or its feeds are damaged."""

import contextlib
import random

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto, helper, numpy_helper

from ortpy.compiler.opdef.registry import OPERATORS

SMALL = [-3, -2, -1, 0, 0, 1, 1, 2, 3, 4, 5, 7, 8, 16, 17, 33, 64, 100]
LARGE = [
    sign * ((1 << bits) - less)
    for bits in (15, 20, 31, 32, 40, 55, 62, 63)
    for less in (0, 1)
    for sign in (1, 1, -1)
    if (sign, bits, less) != (1, 63, 0)
]
FLOATS = [0.0, -0.0, -1.0, 0.5, 2.0, 1e-30, 1e-42, 1e9, 3e38, -3e38, np.inf, -np.inf, np.nan]
SIZES = [0, 0, 1, 1, 2, 3, 5, 8, 15, 16, 17, 33, 65]
TEXTS = ["", "x", "\0", "é" * 300, "(", "...", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
ODD_FEEDS = [None, "text", b"\xff", 3, 2**70, [], [[1], [2, 3]], [None], {}, {1: "a"}, 1j, ...]
ODD_DTYPES = [">f4", ">i8", "M8[s]", "U3", "S2", "V4", "O", "g", "i4,f4"]
DATA_FILE = "weights.bin"
ATTRIBUTE_TYPES = {
    "int": AttributeProto.INT,
    "float": AttributeProto.FLOAT,
    "str": AttributeProto.STRING,
    "Ints": AttributeProto.INTS,
    "Floats": AttributeProto.FLOATS,
}

MUTATIONS = []


def mutation(weight):
    def register(function):
        MUTATIONS.extend([function] * weight)
        return function

    return register


class Mutant:
    def __init__(self, groups, key):
        self.rng = random.Random(key)
        self.groups, self.pick = groups, self.rng.choice
        seed = self.pick(self.pick(groups))
        self.model, self.feeds = onnx.load_from_string(seed.model), dict(seed.feeds)
        self.data = self.external_data = None
        self.history = []
        for _ in range(self.pick([1, 1, 1, 2, 2, 3, 5])):
            self.mutate()
        self.data = self.data or self.model.SerializeToString()

    def mutate(self):
        for _ in range(20):
            change = self.pick(MUTATIONS)
            # One fails where the model has nothing for it to work on.
            with contextlib.suppress(Exception):
                change(self)
                self.history.append(change.__name__)
                return

    def integer(self, near=0):
        value = self.pick([self.pick(SMALL), self.pick(LARGE), near + self.pick([-1, 1]), -near])
        return max(-(1 << 63), min(value, (1 << 63) - 1))

    def place(self, items):
        return self.rng.randrange(len(items))

    def graphs(self):
        found = [self.model.graph]
        for graph in found:
            found += [a.g for node in graph.node for a in node.attribute if a.HasField("g")]
        return found

    def node(self):
        return self.pick([n for g in (*self.graphs(), *self.model.functions) for n in g.node])

    def signature(self, node):
        """Ours, because onnx has no schemas for onnxruntime's own operators."""
        return self.pick(OPERATORS[f"{node.domain}.{node.op_type}".lstrip(".")]).signature

    def stranger(self):
        """A node of another model."""
        return self.pick(onnx.load_from_string(self.pick(self.pick(self.groups)).model).graph.node)

    def tensors(self):
        graphs = self.graphs()
        held = [a.t for g in graphs for n in g.node for a in n.attribute if a.HasField("t")]
        return held + [tensor for graph in graphs for tensor in graph.initializer]

    def arrays(self):
        """The feeds' names, and the constants."""
        return [n for n, x in self.feeds.items() if isinstance(x, np.ndarray)] + self.tensors()

    def change_array(self, change, holder=None):
        """A feed is declared anew, or the checks of feeds would keep it from the kernels."""
        holder = self.pick(self.arrays()) if holder is None else holder
        with np.errstate(all="ignore"):
            if not isinstance(holder, str):
                if holder.data_location:
                    raise LookupError
                array = np.asarray(change(numpy_helper.to_array(holder)))
                return holder.CopyFrom(numpy_helper.from_array(array, holder.name))
            array = self.feeds[holder] = np.asarray(change(self.feeds[holder]))
        shape = self.pick([array.shape, array.shape, [None] * array.ndim, None])
        dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
        for info in self.model.graph.input:
            if info.name == holder:
                info.CopyFrom(helper.make_tensor_value_info(holder, dtype, shape))

    def change_list(self, items, new):
        match self.pick(["set", "set", "set", "fill", "drop", "add", "double", "clear"]):
            case "set":
                at = self.place(items)
                items[at] = new(items[at])
            case "fill":
                items[:] = [new(items[0])] * len(items)
            case "drop":
                del items[self.place(items)]
            case "add":
                items.append(new(items[0]))
            case "double":
                items.extend(list(items) * self.pick([1, 20]))
            case "clear":
                del items[:]


def resized(array, shape):
    if np.prod(shape, dtype=float) > 200_000:
        raise ValueError
    return np.resize(array, shape)


@mutation(14)
def attribute_value(m, attribute=None):
    a = attribute or m.pick(m.node().attribute)
    match a.type:
        case AttributeProto.INT:
            a.i = m.integer(a.i)
        case AttributeProto.FLOAT:
            a.f = m.pick(FLOATS)
        case AttributeProto.STRING:
            a.s = m.pick([m.pick(TEXTS).encode(), a.s[1:], a.s + a.s[-2:], b"\xff"])
        case AttributeProto.INTS:
            m.change_list(a.ints, m.integer)
        case AttributeProto.FLOATS:
            m.change_list(a.floats, lambda _: m.pick(FLOATS))
        case AttributeProto.STRINGS:
            m.change_list(a.strings, lambda _: m.pick([*a.strings, m.pick(TEXTS).encode()]))
        case _:
            raise LookupError


@mutation(8)
def new_attribute(m):
    signature = m.signature(node := m.node())
    name = m.pick(sorted(signature.attributes))
    kind = ATTRIBUTE_TYPES[signature.annotations[name].partition(" |")[0]]
    a = node.attribute.add(name=name, type=kind)
    a.ints.extend([1] * m.pick([1, 2, 2, 3, 4, 4, 6]))
    a.floats.append(1)
    attribute_value(m, a)


@mutation(2)
def attribute_dropped_or_retyped(m):
    attributes = m.node().attribute
    if m.pick([True, False]):
        del attributes[m.place(attributes)]
    else:
        m.pick(attributes).type = m.rng.randrange(15)


@mutation(14)
def one_shape(m):
    def change(array):
        shape = list(array.shape)
        m.change_list(shape, lambda size: m.pick([*SIZES, size + 1, abs(size - 1)]))
        return resized(array, m.pick([shape] * 6 + [[1, *array.shape], array.shape[::-1]]))

    m.change_array(change)


@mutation(8)
def one_size_everywhere(m):
    """Tends to leave the model valid, and so reaches the kernels' inner loops."""
    shapes = [m.feeds[x].shape if isinstance(x, str) else x.dims for x in m.arrays()]
    old, new = m.pick(m.pick(shapes)), m.pick(SIZES)
    for holder in m.arrays():
        m.change_array(lambda x: resized(x, [new if n == old else n for n in x.shape]), holder)


@mutation(2)
def huge_and_empty(m):
    def change(array):
        shape = list(array.shape)
        shape[m.place(shape)] = abs(m.pick(LARGE))
        shape[m.place(shape)] = 0
        return np.empty(shape, array.dtype)

    m.change_array(change)


@mutation(16)
def values(m):
    def change(array):
        flat = array.flatten()
        where = m.pick([m.place(flat), m.place(flat), slice(None)])
        if array.dtype.kind in "OUS":
            flat[where] = m.pick(TEXTS)
        else:
            near = int(flat[0]) if array.dtype.kind in "iu" else None
            value = m.pick(FLOATS + SMALL + LARGE[:12]) if near is None else m.integer(near)
            flat[where] = np.array(value).astype(array.dtype)
        return flat.reshape(array.shape)

    m.change_array(change)


@mutation(6)
def element_type(m):
    dtype = helper.tensor_dtype_to_np_dtype(m.pick([1, 6, 7, 10, 11, *range(1, 27)]))
    for holder in m.pick([[None], m.arrays()]):
        m.change_array(
            lambda x: x.astype(str if dtype.kind == "O" else dtype).astype(dtype), holder
        )


@mutation(8)
def feeds_become_constants(m):
    graph = m.model.graph
    for info in m.pick([[m.pick(graph.input)], graph.input[1:], graph.input[:]]):
        if isinstance(m.feeds[info.name], np.ndarray):
            graph.initializer.append(numpy_helper.from_array(m.feeds.pop(info.name), info.name))
            graph.input.remove(info)


@mutation(2)
def constant_becomes_a_feed(m):
    graph = m.model.graph
    tensor = graph.initializer.pop(m.place(graph.initializer))
    m.feeds[tensor.name] = np.zeros(())
    graph.input.add(name=tensor.name)
    tensor.data_location = TensorProto.DEFAULT
    m.change_array(lambda _: numpy_helper.to_array(tensor), tensor.name)


@mutation(2)
def declaration(m):
    graph = m.pick(m.graphs())
    info = m.pick([*graph.input, *graph.output])
    match m.pick(["type", "size", "untyped", "sequence", "optional"]):
        case "type":
            info.type.tensor_type.elem_type = m.rng.randrange(32)
        case "size":
            m.pick(info.type.tensor_type.shape.dim).dim_value = m.integer()
        case "untyped":
            info.ClearField("type")
        case "sequence":
            info.type.CopyFrom(helper.make_sequence_type_proto(info.type))
            if info.name in m.feeds:
                m.feeds[info.name] = [m.feeds[info.name]] * m.pick([0, 1, 2])
        case "optional":
            info.type.CopyFrom(helper.make_optional_type_proto(info.type))
            m.feeds.pop(info.name, None)


@mutation(8)
def wiring(m):
    """Any name may go anywhere, which makes cycles too."""
    graphs, node = m.graphs(), m.node()
    names = [x.name for graph in graphs for x in (*graph.input, *graph.initializer)]
    names += [name for graph in graphs for other in graph.node for name in other.output]
    match m.pick(["inputs"] * 4 + ["outputs", "extra", "result"]):
        case "inputs":
            m.change_list(node.input, lambda _: m.pick([*names, ""]))
        case "outputs":
            m.change_list(node.output, lambda _: m.pick([*names, "", ""]))
        case "extra":
            node.output.append(m.pick(graphs).output.add(name=f"extra{len(names)}").name)
        case "result":
            graph = m.pick(graphs)
            m.pick([graph.output.add(), *graph.output]).name = m.pick(names)


@mutation(4)
def optional_input(m):
    """It is one number, or has some of the sizes of another tensor."""
    graph = m.model.graph
    signature = m.signature(node := m.pick(graph.node))
    at = m.rng.randrange(signature.required_inputs, len(signature.inputs))
    holder = m.pick(m.arrays())
    like = m.feeds[holder] if isinstance(holder, str) else numpy_helper.to_array(holder)
    shape = m.pick([(), like.shape, like.shape[:1], like.shape[:2], like.shape[-1:]])
    array = np.full(shape, m.pick(SMALL)).astype(m.pick([like.dtype, "f4", "i4", "i8"]))
    node.input.extend([""] * (at + 1 - len(node.input)))
    node.input[at] = f"added{len(graph.initializer)}"
    graph.initializer.append(numpy_helper.from_array(array, node.input[at]))


@mutation(4)
def operator(m):
    node, other = m.node(), m.stranger()
    node.op_type, node.domain = other.op_type, other.domain
    del node.attribute[:]
    node.attribute.extend(other.attribute)
    node.input[:] = [
        node.input[i % len(node.input)] for i in range(len(other.input) * bool(node.input))
    ]
    if all(entry.domain != other.domain for entry in m.model.opset_import):
        m.model.opset_import.add(domain=other.domain, version=1)


@mutation(2)
def opset(m):
    m.pick(m.model.opset_import).version = m.pick([*range(1, 31), m.integer()])


@mutation(2)
def stored_tensor(m):
    tensor = m.pick(m.tensors())
    match m.pick(["dims", "type", "data", "sparse"]):
        case "dims":
            m.change_list(tensor.dims, m.integer)
        case "type":
            tensor.data_type = m.rng.randrange(-1, 32)
        case "data":
            tensor.raw_data = tensor.raw_data[: m.place(tensor.raw_data)]
        case "sparse":
            indices = numpy_helper.from_array(np.array([m.integer(1)]))
            values = helper.make_tensor(tensor.name, TensorProto.FLOAT, [1], [1])
            dims = [*tensor.dims, *m.pick([[], [m.integer()]])]
            m.model.graph.initializer.remove(tensor)
            m.model.graph.sparse_initializer.append(
                helper.make_sparse_tensor(values, indices, dims)
            )


@mutation(2)
def external_data(m):
    tensor = m.pick(m.tensors())
    m.external_data, size = tensor.raw_data, len(tensor.raw_data)
    entries = {"location": DATA_FILE, "offset": "0", "length": str(size)}
    wrong = m.pick([*entries, "unused"])
    entries[wrong] = m.pick([*TEXTS, ".", str(m.integer(size))])
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=value)


@mutation(8)
def damaged_bytes(m):
    data = bytearray(m.data or m.model.SerializeToString())
    # Most bytes of a larger model are weights, and its structure lies at both ends.
    at = m.pick([m.place(data), m.place(data[:400]), len(data) - 1 - m.place(data[:200])])
    match m.pick(["cut", "bit", "bit", "byte", "byte", "drop", "repeat", "long"]):
        case "cut":
            del data[at:]
        case "bit":
            data[at] ^= 1 << m.rng.randrange(8)
        case "byte":
            data[at] = m.pick([0, 1, 0x7F, 0x80, 0xFF, m.rng.randrange(256)])
        case "drop":
            del data[at : at + m.pick([1, 2, 8])]
        case "repeat":
            data[at:at] = data[at : at + m.pick([2, 30, 1000])]
        case "long":
            data[at:at] = b"\xff" * m.pick([4, 9, 11])
    m.data = bytes(data)


@mutation(4)
def undeclared_feed(m):
    name = m.pick(list(m.feeds))
    array = np.asarray(m.feeds[name])
    match m.pick(["object", "dtype", "strided", "unaligned", "name", "rank"]):
        case "object":
            m.feeds[name] = m.pick(ODD_FEEDS)
        case "dtype":
            m.feeds[name] = np.zeros(array.shape, m.pick(ODD_DTYPES))
        case "strided":
            m.feeds[name] = m.pick([array[::-1], np.broadcast_to(array[:1], array.shape)])
        case "unaligned":
            shifted = np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1)
            m.feeds[name] = shifted.reshape(array.shape)
        case "name":
            m.feeds[m.pick([*TEXTS, 0, None])] = m.feeds.pop(name)
        case "rank":
            m.change_array(
                lambda x: x.reshape(x.shape + (1,) * (m.pick([15, 16, 17]) - x.ndim)), name
            )

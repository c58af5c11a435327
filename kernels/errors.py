"""The exceptions, defined at the bottom layer because kernels raise them."""


class Lines(str):
    """A message whose line breaks are its own, and come from no name in it."""

    __slots__ = ()

    @classmethod
    def of(cls, *lines: object) -> "Lines":
        return cls(
            "\n".join(line if isinstance(line, Lines) else printable(line) for line in lines)
        )


def printable(text: object) -> str:
    """With escapes for line breaks, and for whatever else could steer a terminal or forge a log."""
    text = str(text)
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


class Fail(Exception):
    """The base of every ortpy error. Its message is one line, unless it is given as Lines."""

    __module__ = "ortpy"

    def __init__(self, *args: object) -> None:
        super().__init__(*(printable(arg) if type(arg) is str else arg for arg in args))


class InvalidArgument(Fail):
    """A feed, an option or a value computed from them is not acceptable."""

    __module__ = "ortpy"


class InvalidGraph(Fail):
    """The model breaks the ONNX specification."""

    __module__ = "ortpy"


class InvalidProtobuf(Fail):
    """The file or bytes are not an ONNX model."""

    __module__ = "ortpy"


class NoSuchFile(Fail):
    """The model or its external data is missing."""

    __module__ = "ortpy"


class NotImplemented(Fail):
    """The model needs an operator or an element type that ortpy lacks."""

    __module__ = "ortpy"


class RuntimeException(Fail):
    """A call could not finish, for want of memory for instance."""

    __module__ = "ortpy"

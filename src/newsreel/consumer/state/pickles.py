"""Reads a pickle as data: it imports nothing, and makes instances only of classes that it is given.

Release 0.1.0 stored pickles, and rocksdict's write batches and table files still make them.
Python's own reader cannot be held to this: even with `find_class`, a pickle can alter the classes.
"""

import collections
import enum
import pickletools
import zoneinfo
from collections.abc import Callable, Sequence
from typing import Any

START = b"\x80"
# A pickle without this byte holds only plain values.
NAMES_A_CLASS = b"\x93"

# The instructions of protocols 4 and 5, which are the defaults of every Python that we run on.
_LITERALS = {
    *("NONE", "BININT", "BININT1", "BININT2", "LONG1", "LONG4", "BINFLOAT"),
    *("SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8"),
    *("SHORT_BINBYTES", "BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}
_CONSTANTS: dict[str, Callable[[], Any]] = {
    "NEWTRUE": lambda: True,
    "NEWFALSE": bool,
    "EMPTY_TUPLE": tuple,
    "EMPTY_LIST": list,
    "EMPTY_DICT": dict,
    "EMPTY_SET": set,
}
# How many items each takes from the stack; None for all since the last mark.
_TAKES = {
    **dict.fromkeys(("TUPLE", "FROZENSET", "APPENDS", "SETITEMS", "ADDITEMS", "POP_MARK")),
    **dict.fromkeys(("TUPLE1", "APPEND", "BUILD", "POP"), 1),
    **dict.fromkeys(("TUPLE2", "SETITEM", "STACK_GLOBAL", "REDUCE", "NEWOBJ"), 2),
    "TUPLE3": 3,
}
# These stand for the functions through which time zones, enums and msgspec's structs are pickled.
_ATTRIBUTE, _KEYWORDS, _ZONE = object(), object(), object()
_FUNCTIONS = {"builtins.getattr": _ATTRIBUTE, "msgspec._utils.rebuild": _KEYWORDS}


def read(data: bytes, find: Callable[[str], type]) -> Any:
    """`find` gives the class of a name, or raises."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: list[Any] = []
    argument: Any
    for opcode, argument, _ in pickletools.genops(data):
        name = opcode.name
        if name == "MEMOIZE":
            memo.append(stack[-1])
        elif name in _LITERALS:
            stack.append(argument)
        elif name in _CONSTANTS:
            stack.append(_CONSTANTS[name]())
        elif name in ("BINGET", "LONG_BINGET"):
            stack.append(memo[argument])
        elif name == "MARK":
            marks.append(len(stack))
        elif name in _TAKES:
            begin = marks.pop() if (count := _TAKES[name]) is None else len(stack) - count
            items, stack[begin:] = stack[begin:], []
            _apply(name, items, stack, find)
        elif name not in ("PROTO", "FRAME", "STOP"):
            raise ValueError(f"it is a pickle with the instruction {name}")
    [value] = stack
    return value


def instance(cls: Any, arguments: Sequence[Any] | dict[str, Any], is_bare: bool) -> Any:
    """A bare one has not been through `__init__`."""
    # A second argument would name a codec to import.
    if not isinstance(cls, type) or (cls in (str, bytes, bytearray) and len(arguments) > 1):
        raise ValueError("it calls what is no value's class")
    if isinstance(arguments, dict):
        return cls(**arguments)
    return cls.__new__(cls, *arguments) if is_bare else cls(*arguments)


def with_state(value: Any, state: Any) -> Any:
    """`state` is what `__getstate__` gave."""
    if state is None:
        return value
    if isinstance(value, type | enum.Enum):
        raise ValueError("it changes a class or an enum's member")
    if hasattr(value, "__setstate__"):
        value.__setstate__(state)
        return value
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    if attributes:
        vars(value).update(attributes)
    for name, item in slots.items():
        object.__setattr__(value, name, item)
    return value


def _apply(name: str, items: list[Any], stack: list[Any], find: Callable[[str], type]) -> None:
    match name:
        case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
            stack.append(tuple(items))
        case "FROZENSET":
            stack.append(frozenset(items))
        case "APPEND" | "APPENDS":
            _expect(stack[-1], list, collections.deque).extend(items)
        case "ADDITEMS":
            _expect(stack[-1], set).update(items)
        case "SETITEM" | "SETITEMS":
            mapping = _expect(stack[-1], dict)
            for key, item in zip(items[::2], items[1::2], strict=True):
                mapping[key] = item
        case "STACK_GLOBAL":
            wanted = ".".join(items)
            stack.append(_FUNCTIONS.get(wanted) or find(wanted))
        case "REDUCE" if items[0] is _ATTRIBUTE:
            stack.append(_attribute(*items[1]))
        case "REDUCE" if items[0] is _KEYWORDS:
            stack.append(instance(items[1][0], items[1][1], is_bare=False))
        case "REDUCE" if items[0] is _ZONE:
            stack.append(zoneinfo.ZoneInfo(items[1][0]))
        case "REDUCE" | "NEWOBJ":
            stack.append(instance(items[0], items[1], is_bare=name == "NEWOBJ"))
        case "BUILD":
            with_state(stack[-1], items[0])


def _attribute(cls: Any, name: str) -> Any:
    if cls is zoneinfo.ZoneInfo and name == "_unpickle":
        return _ZONE
    return _expect(cls, enum.EnumType)[name]


def _expect(value: Any, *kinds: type) -> Any:
    if not isinstance(value, kinds):
        raise ValueError(f"it takes a {type(value).__name__} for a {kinds[0].__name__}")
    return value

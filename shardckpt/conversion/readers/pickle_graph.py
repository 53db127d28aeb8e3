"""Reads a pickle into a graph of plain nodes. Nothing here can import or call what the pickle names."""

import pickletools
import warnings
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

from shardckpt.format import limits

MOST_OPERATIONS = 40_000_000
_LITERALS = frozenset(
    "INT BININT BININT1 BININT2 LONG LONG1 LONG4 FLOAT BINFLOAT STRING BINSTRING SHORT_BINSTRING BINBYTES "
    "SHORT_BINBYTES BINBYTES8 BYTEARRAY8 UNICODE SHORT_BINUNICODE BINUNICODE BINUNICODE8".split()
)
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_TUPLE_SIZES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_EMPTY = {"EMPTY_DICT": "builtins.dict", "EMPTY_SET": "builtins.set"}


class Global(NamedTuple):
    name: str


@dataclass(eq=False, slots=True)
class Call:
    """An object as the recipe that would build it. Dicts and sets are recipes too, so that no key is hashed yet."""

    function: Any
    args: Any = ()
    state: Any = None
    items: list[Any] = field(default_factory=list)  # appended, or added
    pairs: list[Any] = field(default_factory=list)  # keys and values in turn


@dataclass(eq=False, slots=True)
class Persistent:
    id: Any


def _global(module: Any, name: Any) -> Global:
    if type(module) is not str or type(name) is not str:
        raise ValueError("a class name is not text")
    return Global(f"{'builtins' if module == '__builtin__' else module}.{name}")


def read_pickle(file: IO[bytes]) -> Any:
    """Reads one pickle and leaves the file just after it. Malformed data raises ValueError or LookupError."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # protocol 0 strings with odd escapes
        return _run(file)


def _run(file: IO[bytes]) -> Any:
    stack: list[Any] = []
    outer: list[list[Any]] = []
    memo: dict[Any, Any] = {}
    argument: Any
    for count, (opcode, argument, _) in enumerate(pickletools.genops(file)):
        name = opcode.name
        if name in _LITERALS:
            stack.append(argument)
        elif name in ("BINPUT", "LONG_BINPUT", "PUT", "MEMOIZE"):
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif name in ("BINGET", "LONG_BINGET", "GET"):
            stack.append(memo[argument])
        elif name == "MARK":
            outer.append(stack)
            stack = []
        elif name in _CONSTANTS:
            stack.append(_CONSTANTS[name])
        elif name in _TUPLE_SIZES:
            stack.append(tuple([stack.pop() for _ in range(_TUPLE_SIZES[name])][::-1]))
        elif pickletools.markobject in opcode.stack_before:
            marked, stack = stack, outer.pop()
            _with_marked(name, argument, marked, stack)
        elif name == "STOP":
            return stack.pop()
        else:
            _on_stack(name, argument, stack)
        if count > MOST_OPERATIONS:
            limits.enforce("The pickle's number of operations", count, MOST_OPERATIONS)
    raise ValueError("the pickle has no end")


def _with_marked(name: str, argument: Any, marked: list[Any], stack: list[Any]) -> None:
    if name == "TUPLE":
        stack.append(tuple(marked))
    elif name == "LIST":
        stack.append(marked)
    elif name == "DICT":
        stack.append(Call(Global("builtins.dict"), pairs=marked))
    elif name == "FROZENSET":
        stack.append(Call(Global("builtins.frozenset"), items=marked))
    elif name in ("APPENDS", "ADDITEMS"):
        _items_of(stack[-1]).extend(marked)
    elif name == "SETITEMS":
        stack[-1].pairs.extend(marked)
    elif name == "INST":
        stack.append(Call(_global(*argument.split(" ", 1)), tuple(marked)))
    elif name == "OBJ":
        stack.append(Call(marked[0], tuple(marked[1:])))


def _items_of(node: Any) -> list[Any]:
    return node if type(node) is list else node.items


def _on_stack(name: str, argument: Any, stack: list[Any]) -> None:
    if name in ("REDUCE", "NEWOBJ"):
        args = stack.pop()
        stack[-1] = Call(stack[-1], args)
    elif name == "BINPERSID":
        stack[-1] = Persistent(stack[-1])
    elif name == "GLOBAL":
        stack.append(_global(*argument.split(" ", 1)))
    elif name == "STACK_GLOBAL":
        last = stack.pop()
        stack[-1] = _global(stack[-1], last)
    elif name == "EMPTY_LIST":
        stack.append([])
    elif name in _EMPTY:
        stack.append(Call(Global(_EMPTY[name])))
    elif name == "APPEND":
        item = stack.pop()
        _items_of(stack[-1]).append(item)
    elif name == "SETITEM":
        value, key = stack.pop(), stack.pop()
        stack[-1].pairs.extend((key, value))
    elif name == "BUILD":
        state = stack.pop()
        stack[-1].state = state
    elif name == "NEWOBJ_EX":
        keywords, args = stack.pop(), stack.pop()
        stack[-1] = Call(stack[-1], (args, keywords))
    elif name == "POP":
        stack.pop()
    elif name == "DUP":
        stack.append(stack[-1])
    elif name not in ("PROTO", "FRAME", "READONLY_BUFFER"):
        raise ValueError(f"the pickle uses {name}, which torch.save does not")

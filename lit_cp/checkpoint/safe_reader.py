"""Read a checkpoint without running anything in it.

Lightning's part of a checkpoint and torch's index of the shards are pickles, which name functions to call. Here no name
is ever imported: each object becomes an `ObjectRecord` of how it would have been made, and tensors are then built from
their records and the bytes in the zip file. `weights_only=True` would refuse these files, where this skips.
"""

import io
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

from lit_cp.checkpoint.location import Location

INDEX = ".metadata"
BLOCK = 1 << 24  # bytes read at a time

_DTYPES = {f"torch.{name}": value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
_STORAGES = {
    "Double": torch.float64, "Float": torch.float32, "Half": torch.float16, "BFloat16": torch.bfloat16,
    "Long": torch.int64, "Int": torch.int32, "Short": torch.int16, "Char": torch.int8, "Byte": torch.uint8,
    "Bool": torch.bool, "ComplexFloat": torch.complex64, "ComplexDouble": torch.complex128,
}  # fmt: skip
_DTYPES |= {f"torch.{name}Storage": dtype for name, dtype in _STORAGES.items()}


class ObjectRecord:
    """Stands for the result of calling `name` with `args`, and then giving it `state`."""

    name = ""
    args: tuple[Any, ...] = ()
    state: Any = None

    def __new__(cls, *args: object, **_: object) -> "ObjectRecord":
        record = super().__new__(cls)
        record.args = args
        return record

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __call__(self, *_: object) -> "ObjectRecord":
        return ObjectRecord()

    append = extend = add = __setitem__ = __call__  # how pickle fills a container


class _Unpickler(pickle.Unpickler):
    """An unpickler that imports nothing, and leaves each tensor's storage as a reference."""

    def find_class(self, module: str, name: str) -> Any:
        """Return a harmless stand-in for a name. Each is new or immutable, since a pickle can set attributes on it."""
        match f"{module}.{name}":
            case "collections.OrderedDict":
                return OrderedDict
            case "torch.Size":
                return tuple
            case "_codecs.encode" | "__builtin__.bytes":  # how torch.save's protocol spells bytes
                return lambda text="", encoding=None: text.encode("latin1")
            case other:
                return _DTYPES.get(other) or type("ObjectRecord", (ObjectRecord,), {"name": other})

    def persistent_load(self, reference: Any) -> Any:
        return reference


@contextmanager
def _parsing(what: object) -> Iterator[None]:
    """Turn any failure to parse into a ValueError. Damaged bytes raise almost any error in pickle and zipfile."""
    try:
        yield
    except (OSError, MemoryError):
        raise
    except Exception as error:
        raise ValueError(f"{what} cannot be read ({type(error).__name__}: {error})") from error


class Archive:
    """A file from `torch.save`. Its tensors are records in `value`, until `tensor` reads them."""

    def __init__(self, stream: IO[bytes], name: object) -> None:
        self._name = name
        with _parsing(name):
            self._zip = zipfile.ZipFile(stream)
            self._folder = self._zip.namelist()[0].partition("/")[0]
            self.value = _Unpickler(io.BytesIO(self._zip.read(f"{self._folder}/data.pkl"))).load()

    def tensor(self, record: ObjectRecord) -> Tensor:
        """Build the tensor that a record in `value` stands for, on the CPU."""
        with _parsing(self._name):
            if record.name == "torch._utils._rebuild_parameter":
                return self.tensor(record.args[0])
            storage, offset, size, stride = record.args[:4]
            _, dtype, key, *_ = storage  # torch's reference: ("storage", its type, its member of the zip, ...)
            if record.name == "torch._utils._rebuild_tensor_v3":
                dtype = record.args[6]
            member = self._zip.getinfo(f"{self._folder}/data/{key}")
            data = torch.empty(member.file_size, dtype=torch.uint8)
            with self._zip.open(member) as stream:
                for block in data.split(BLOCK):
                    block.numpy()[:] = memoryview(stream.read(BLOCK))
            return data.view(dtype).as_strided(size, stride, offset) if len(data) else torch.empty(size, dtype=dtype)


class Piece(NamedTuple):
    """Where one rank's shard of a value is kept, as a file from `torch.save` inside a larger one."""

    file: str
    start: int
    length: int
    corner: tuple[int, ...]  # in the whole tensor

    def read(self, stream: IO[bytes]) -> IO[bytes]:
        """Cut this piece out of its open `file`."""
        stream.seek(self.start)
        return io.BytesIO(stream.read(self.length))


class Entry(NamedTuple):
    """One value in a folder of shards, and the pieces that make it up."""

    shape: tuple[int, ...] | None  # None unless it is a tensor
    pieces: list[Piece]


def read_index(folder: Location) -> dict[tuple[Any, ...], Entry]:
    """List what a folder of shards holds, by each value's path in the state that was saved."""
    with _parsing(INDEX):
        index = _Unpickler(io.BytesIO((folder / INDEX).read())).load().state
        entries = {
            name: Entry((stored.state or {}).get("size"), []) for name, stored in index["state_dict_metadata"].items()
        }
        for key, place in index["storage_data"].items():
            file, start, length = (place.state[field] for field in ("relative_path", "offset", "length"))
            piece = Piece(plain_name(file), start, length, key.state.get("offset") or ())
            entries[key.state["fqn"]].pieces.append(piece)
        return {tuple(index["planner_data"][name]): entry for name, entry in entries.items()}


def assemble(folder: Location, entry: Entry) -> Tensor:
    """Build a whole tensor from its shards, along whichever dimensions it was cut."""
    whole = None
    filled = 0
    for piece in entry.pieces:
        with (folder / piece.file).open() as stream:
            archive = Archive(piece.read(stream), folder / piece.file)
        shard = archive.tensor(archive.value)
        with _parsing(folder / INDEX):
            whole = shard.new_zeros(entry.shape or ()) if whole is None else whole
            whole[tuple(slice(start, start + size) for start, size in zip(piece.corner, shard.shape))] = shard
        filled += shard.numel()
    if whole is None or filled != whole.numel():
        raise ValueError(f"The shards in {folder} do not make up a whole tensor of shape {entry.shape}.")
    return whole


def check_zip(stream: IO[bytes], name: object, subset: slice = slice(None)) -> None:
    """Raise ValueError if a member in `subset` does not match its CRC.

    A CRC of 0 is from a torch that was told to write none, and is not checked.
    """
    with _parsing(name), zipfile.ZipFile(stream) as archive:
        for member in (member for member in archive.infolist()[subset] if member.CRC):
            with archive.open(member) as contents:
                while contents.read(BLOCK):
                    pass


def plain_name(name: str) -> str:
    """Return a file name from a checkpoint, or raise ValueError if it could lead out of its folder."""
    if name in ("", ".", "..") or set(name) & set("/\\\0"):
        raise ValueError(f"{name!r} is not a plain file name")
    return name

"""A stand-in for an object store, and ways to damage a file."""

import fsspec
from fsspec.implementations.local import LocalFileSystem

from lit_cp.checkpoint import folder


class Bucket(LocalFileSystem):
    """bucket://PATH is kept at PATH, so that all ranks see it. As in an object store, a folder cannot be renamed."""

    protocol = "bucket"

    def __init__(self, **_):
        super().__init__(auto_mkdir=True)

    @classmethod
    def _strip_protocol(cls, path):
        return LocalFileSystem._strip_protocol(str(path).removeprefix("bucket://"))

    def mv(self, source, target, **options):
        assert self.isfile(source)
        super().mv(source, target, **options)


def use_buckets():
    """In this process."""
    fsspec.register_implementation("bucket", Bucket, clobber=True)
    folder.BEAT = 0.1


def zero_some(file):
    contents = file.read_bytes()
    middle = len(contents) // 2
    file.write_bytes(contents[:middle] + bytes(2000) + contents[middle + 2000 :])
    assert len(file.read_bytes()) == len(contents) and file.read_bytes() != contents


def cut_short(file):
    file.write_bytes(file.read_bytes()[:100])


def snapshot(root):
    return {path: path.is_file() and path.read_bytes() for path in root.rglob("*")}

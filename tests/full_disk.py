"""A full disk, for one process."""

import resource
import sys


def limit_file_size(size):
    """Make writes past `size` bytes of any file fail, or with None lift the limit.

    Python ignores a short write of bytecode, so a module that was first imported meanwhile would never import again.
    """
    sys.dont_write_bytecode = size is not None or bool(sys.flags.dont_write_bytecode)
    _, most = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (most if size is None else size, most))

"""Why a Hugging Face model is not sharded."""


class UnsupportedModelError(ValueError):
    """The model, or this use of it, would not give one device's result when sharded."""


class UnshardableCallError(UnsupportedModelError):
    """The inputs of one call cannot be sharded. Nothing has been sent yet, so the call may still run whole."""


class CacheError(UnshardableCallError):
    """The call has a KV cache."""

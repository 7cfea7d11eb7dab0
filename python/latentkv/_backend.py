"""The choice of where to compute."""

import json
from dataclasses import KW_ONLY, dataclass, field

from . import _native

BackendFields = tuple[str, int, int, str]


def backends() -> tuple[str, ...]:
    """The names of this build's back ends, whether or not the machine has such a GPU."""
    return tuple(_native.backend_names())


@dataclass(frozen=True)
class Backend:
    """A back end. Calls that are given none follow the device of their arrays.

    Args:
        name: "cpu", "cuda", "hip", or "reference", which computes slowly in double precision.
        device: The GPU's ordinal.
        threads: On a CPU; 0 is OpenMP's default.
        instruction_set: Such as "avx2" or "wgmma". By default the library chooses.
    """

    name: str = "cpu"
    _: KW_ONLY
    device: int = 0
    threads: int = 0
    instruction_set: str = ""
    _fields: BackendFields = field(init=False, repr=False, compare=False)
    _text: str = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        fields = (self.name, self.device, self.threads, self.instruction_set)
        _native.open_backend(fields)
        object.__setattr__(self, "_fields", fields)
        object.__setattr__(self, "_text", json.dumps(fields, default=int))

    @property
    def full_name(self) -> str:
        """The name with the choices made, such as "cpu-avx2"."""
        return _native.open_backend(self._fields)


def _checked(backend: object) -> Backend:
    if not isinstance(backend, Backend):
        raise TypeError(f"backend is a {type(backend).__name__}, expected a Backend")
    return backend


def fields_of(backend: Backend | None) -> BackendFields | None:
    """An optional back end, as the native module takes it."""
    return None if backend is None else _checked(backend)._fields


def text_of(backend: Backend | None) -> str | None:
    """An optional back end, as the operators take it."""
    return None if backend is None else _checked(backend)._text

"""Stands where something was left behind, and raises an error that names it at any use."""

import sys
from typing import Any, NoReturn

from closure_probe.shipping import shipped

# These ask about all that passes through them, and so get the answers of an ordinary object.
_CARRIERS = ("pickle", "copy", "copyreg", "cloudpickle", "dill", "joblib", "ray", "closure_probe")
_CARRIERS_IN_FULL = ("torch.serialization", "multiprocessing.reduction", "traceback")
_GO_BETWEENS = ("abc", "inspect", "typing", __name__)

_OPERATORS = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and or xor"
_USES = (
    "call bool len iter next reversed contains getitem setitem delitem setattr delattr dir "
    "enter exit aenter aexit aiter anext await str format bytes fspath int float complex index "
    "round trunc floor ceil neg pos abs invert eq ne lt le gt ge instancecheck subclasscheck"
)

_own = object.__getattribute__


class LeftBehind:
    __slots__ = ("__weakref__", "is_heard", "label", "message")

    def __new__(cls, label: str, message: str) -> "LeftBehind":
        self = object.__new__(cls)
        object.__setattr__(self, "label", label)
        object.__setattr__(self, "message", message)
        object.__setattr__(self, "is_heard", False)
        return self

    def __getattribute__(self, name: str) -> Any:
        return _own(self, name) if name == "__reduce_ex__" or _is_carried() else _refuse(self)

    def __hash__(self) -> int:
        return id(self) if _is_carried() else _refuse(self)

    def __repr__(self) -> str:
        return f"<left behind: {_own(self, 'label')}>"

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return shipped(LeftBehind), (_own(self, "label"), _own(self, "message"))


def _refuse(self: LeftBehind, /, *args: object, **kwargs: object) -> NoReturn:
    error = RuntimeError(f"{_own(self, 'label')} {_own(self, 'message')}")
    if not _own(self, "is_heard"):  # a loop may catch RuntimeError, to skip a batch
        object.__setattr__(self, "is_heard", True)
        print(error, file=sys.stderr, flush=True)
    raise error


def _is_carried() -> bool:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__") in _GO_BETWEENS:
        frame = frame.f_back
    module = str(frame.f_globals.get("__name__"))
    return module.partition(".")[0] in _CARRIERS or module in _CARRIERS_IN_FULL


for _name in _USES.split() + [side + op for op in _OPERATORS.split() for side in ("", "r", "i")]:
    setattr(LeftBehind, f"__{_name}__", _refuse)

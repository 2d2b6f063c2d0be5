"""What layouts and masks share: they never change, and they carry their indices as tensors."""

import weakref
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn, Self


class Frozen:
    # What the layers above have worked out from this object, such as plans for its kernels.
    _derived: dict[Any, Any]
    _index_tensors: Any

    _alive: ClassVar[weakref.WeakValueDictionary[int, Any]]
    _tensor_maker: ClassVar[Callable[[Any], Any] | None] = None

    def __init_subclass__(cls) -> None:
        if Frozen in cls.__bases__:
            cls._alive = weakref.WeakValueDictionary()

    def _freeze(self, **attributes: object) -> None:
        cls = type(self)
        self.__dict__.update(attributes, _derived={})
        cls._alive[id(self)] = self
        if cls._tensor_maker is not None:
            self.__dict__["_index_tensors"] = cls._tensor_maker(self)

    @classmethod
    def _provide_index_tensors(cls, maker: Callable[[Self], Any]) -> None:
        """Give every instance, present and future, `_index_tensors = maker(instance)`.

        They cannot be made on first use, since that use may be inside a graph being traced.
        """
        cls._tensor_maker = maker
        for reference in cls._alive.valuerefs():
            if (instance := reference()) is not None:
                instance.__dict__["_index_tensors"] = maker(instance)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"a {type(self).__name__} is immutable; cannot set {name!r}")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"a {type(self).__name__} is immutable; cannot delete {name!r}")

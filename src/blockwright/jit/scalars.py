"""The types of single elements."""

from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Scalar:
    name: str
    ir: str
    size: int

    @property
    def is_float(self) -> bool:
        return self.ir in ("float", "double")

    @property
    def widened(self) -> "Scalar":
        """The type that a stored element has once it is loaded."""
        return f32 if self in (f16, bf16, q8) else self

    def vector_ir(self, lanes: int) -> str:
        return self.ir if lanes == 1 else f"<{lanes} x {self.ir}>"

    def __repr__(self) -> str:
        return self.name


boolean = Scalar("bool", "i1", 1)
i8 = Scalar("i8", "i8", 1)
u8 = Scalar("u8", "i8", 1)
i16 = Scalar("i16", "i16", 2)
i32 = Scalar("i32", "i32", 4)
i64 = Scalar("i64", "i64", 8)
address = Scalar("address", "ptr", 8)
f32 = Scalar("f32", "float", 4)
f64 = Scalar("f64", "double", 8)
# The 16-bit floats are only ever stored, so LLVM sees them as integers.
f16 = Scalar("f16", "i16", 2)
bf16 = Scalar("bf16", "i16", 2)
# A weight stored as a signed byte, which loads as that number in fp32.
q8 = Scalar("int8", "i8", 1)

//! Values under construction, with their operators. Integer identities are folded.

use std::ops;

use tensor_core::DType;

use super::{Atom, AtomKind, Builder, Expression, Type};
use crate::ir::{BinaryOp, CompareOp, UnaryOp};

#[derive(Clone, Copy)]
pub(crate) struct Value<'b> {
    pub(crate) builder: &'b Builder,
    pub(crate) atom: Atom,
}

/// A value, or a literal that takes the type of the other operand.
pub(crate) trait IntoValue<'b> {
    fn into_value(self, builder: &'b Builder, ty: Type) -> Value<'b>;
}

impl<'b> IntoValue<'b> for Value<'b> {
    fn into_value(self, _: &'b Builder, ty: Type) -> Self {
        assert_eq!(self.ty(), ty, "the operands of a kernel expression must have one type");
        self
    }
}

impl<'b> IntoValue<'b> for usize {
    fn into_value(self, builder: &'b Builder, ty: Type) -> Value<'b> {
        builder.integer(ty, self as i64)
    }
}

impl<'b> IntoValue<'b> for f64 {
    fn into_value(self, builder: &'b Builder, ty: Type) -> Value<'b> {
        assert!(ty.is_float(), "the literal {self} needs a float type, got {ty:?}");
        builder.float(ty, self)
    }
}

macro_rules! define_comparisons {
    ($($name:ident => $op:ident),*) => {$(
        pub(crate) fn $name(self, other: impl IntoValue<'b>) -> Self {
            self.compare(CompareOp::$op, other)
        }
    )*};
}

impl<'b> Value<'b> {
    define_comparisons!(equal => Eq, not_equal => Ne, less => Lt, greater => Gt, greater_equal => Ge);

    pub(crate) fn ty(self) -> Type {
        self.atom.ty
    }

    pub(crate) fn as_integer(self) -> Option<i64> {
        if let AtomKind::Integer(value) = self.atom.kind { Some(value) } else { None }
    }

    /// Returns `other` as a value of this one's type.
    pub(crate) fn coerce(self, other: impl IntoValue<'b>) -> Self {
        other.into_value(self.builder, self.ty())
    }

    pub(crate) fn unary(self, op: UnaryOp) -> Self {
        match (op, self.ty(), self.as_integer()) {
            (UnaryOp::Not, Type::Scalar(DType::Bool), Some(x)) => self.builder.boolean(x == 0),
            _ => self.builder.emit(self.ty(), Expression::Unary(op, self.atom)),
        }
    }

    pub(crate) fn binary(self, op: BinaryOp, other: impl IntoValue<'b>) -> Self {
        use BinaryOp::{Add, And, Div, Mul, Or, Rem, Sub};
        let (other, ty) = (self.coerce(other), self.ty());
        let (literal, is_bool) =
            (|value| self.builder.integer(ty, value), ty == DType::Bool.into());
        match (op, self.as_integer(), other.as_integer()) {
            (Add | Sub | Or, _, Some(0)) | (Mul | Div, _, Some(1)) | (Mul | And, Some(0), _) => {
                self
            }
            (Add | Or, Some(0), _) | (Mul, Some(1), _) | (Mul | And, _, Some(0)) => other,
            (And, _, Some(1)) if is_bool => self,
            (And, Some(1), _) if is_bool => other,
            (Rem, _, Some(1)) => literal(0),
            (Add, Some(a), Some(b)) if ty == Type::Index => literal(a.wrapping_add(b)),
            (Sub, Some(a), Some(b)) if ty == Type::Index => literal(a.wrapping_sub(b)),
            (Mul, Some(a), Some(b)) if ty == Type::Index => literal(a.wrapping_mul(b)),
            _ => self.builder.emit(ty, Expression::Binary(op, self.atom, other.atom)),
        }
    }

    pub(crate) fn compare(self, op: CompareOp, other: impl IntoValue<'b>) -> Self {
        let comparison = Expression::Compare(op, self.atom, self.coerce(other).atom);
        self.builder.emit(DType::Bool.into(), comparison)
    }

    /// Returns whether `self` is in `0..len`.
    pub(crate) fn is_within(self, len: Self) -> Self {
        self.greater_equal(0) & self.less(len)
    }

    pub(crate) fn is_nan(self) -> Self {
        if self.ty().is_float() { self.not_equal(self) } else { self.builder.boolean(false) }
    }

    /// Returns `if_true` where `self` is true, and otherwise `if_false`.
    pub(crate) fn select(self, if_true: Self, if_false: impl IntoValue<'b>) -> Self {
        let if_false = if_true.coerce(if_false);
        match self.as_integer() {
            Some(0) => if_false,
            Some(_) => if_true,
            None => self
                .builder
                .emit(if_true.ty(), Expression::Select([self.atom, if_true.atom, if_false.atom])),
        }
    }

    /// Converts with one [`Expression::Convert`]. [`convert`](Self::convert) handles every type.
    pub(super) fn convert_natively(self, ty: impl Into<Type>) -> Self {
        match (ty.into(), self.as_integer()) {
            (ty, _) if ty == self.ty() => self,
            (ty, Some(value @ (0 | 1))) if !ty.is_float() => self.builder.integer(ty, value),
            (ty, _) => self.builder.emit(ty, Expression::Convert(self.atom)),
        }
    }

    pub(crate) fn bit_cast(self, dtype: DType) -> Self {
        self.builder.emit(dtype.into(), Expression::BitCast(self.atom))
    }

    /// See [`Expression::ShuffleXor`].
    pub(crate) fn shuffle_xor(self, mask: usize, width: usize) -> Self {
        self.builder
            .emit_impure(self.ty(), Expression::ShuffleXor { value: self.atom, mask, width })
    }
}

macro_rules! define_operators {
    ($($trait:ident::$method:ident => $op:ident),*) => {$(
        impl<'b, T: IntoValue<'b>> ops::$trait<T> for Value<'b> {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                self.binary(BinaryOp::$op, other)
            }
        }
    )*};
}

define_operators!(
    Add::add => Add, Sub::sub => Sub, Mul::mul => Mul, Div::div => Div, Rem::rem => Rem,
    BitAnd::bitand => And, BitOr::bitor => Or, BitXor::bitxor => Xor
);

macro_rules! define_shifts {
    ($($trait:ident::$method:ident => $expression:ident),*) => {$(
        impl<'b, T: IntoValue<'b>> ops::$trait<T> for Value<'b> {
            type Output = Self;

            fn $method(self, bits: T) -> Self {
                match self.coerce(bits) {
                    bits if bits.as_integer() == Some(0) => self,
                    bits => self.builder.emit(self.ty(), Expression::$expression(self.atom, bits.atom)),
                }
            }
        }
    )*};
}

define_shifts!(Shl::shl => ShiftLeft, Shr::shr => ShiftRight);

impl ops::Not for Value<'_> {
    type Output = Self;

    fn not(self) -> Self {
        self.unary(UnaryOp::Not)
    }
}

impl ops::Neg for Value<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.unary(UnaryOp::Neg)
    }
}

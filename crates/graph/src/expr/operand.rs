//! Rust numbers and operators in expressions.

use std::ops;

use tensor_core::{DType, Scalar, c64, c128};

use super::handle::strip_op_name;
use crate::ir::{BinaryOp, Op, Type, UnaryOp};
use crate::{Dim, Expr, Graph, Result, shape};

mod sealed {
    /// An operand before its dtype is resolved against the other operand.
    #[derive(Debug)]
    pub enum OperandValue<'g> {
        Expr(crate::Expr<'g>),
        Number(tensor_core::Scalar),
        Dim(crate::Dim),
    }

    pub trait Sealed<'g>: Copy {
        #[doc(hidden)]
        fn into_operand_value(self) -> OperandValue<'g>;
    }
}
use sealed::OperandValue;

/// An [`Expr`], or a number (`f64`, `f32`, `i64`, `i32`, `usize`, `bool`, a complex one or
/// [`Dim`]) that is converted to the other operand's dtype. In arithmetic with f16 or bf16 it keeps
/// f32 precision.
pub trait Operand<'g>: sealed::Sealed<'g> {}

macro_rules! operands {
    ($($ty:ty => $variant:ident),*) => {$(
        impl<'g> Operand<'g> for $ty {}

        impl<'g> sealed::Sealed<'g> for $ty {
            fn into_operand_value(self) -> OperandValue<'g> {
                OperandValue::$variant(self.into())
            }
        }
    )*};
}
operands!(Expr<'g> => Expr, Dim => Dim, f64 => Number, f32 => Number, bool => Number);
operands!(i64 => Number, i32 => Number, usize => Number, c64 => Number, c128 => Number);

/// Returns the dtype that operands `a` and `b` are converted to.
pub(super) fn common_dtype<'g>(a: impl Operand<'g>, b: impl Operand<'g>) -> Result<DType> {
    match (a.into_operand_value(), b.into_operand_value()) {
        (OperandValue::Expr(x), _) | (_, OperandValue::Expr(x)) => x.dtype(),
        (OperandValue::Number(a), OperandValue::Number(b)) => Ok(a.common_literal_dtype(b)),
        (OperandValue::Number(a), _) | (_, OperandValue::Number(a)) => {
            Ok(Scalar::I64(0).common_literal_dtype(a))
        }
        _ => Ok(DType::I64),
    }
}

impl Graph {
    /// Converts `operand` to an expression. A number gets `dtype`, which must be able to represent
    /// it.
    pub(crate) fn operand_to_expr<'g>(
        &'g self,
        operand: impl Operand<'g>,
        dtype: DType,
    ) -> Result<Expr<'g>> {
        match operand.into_operand_value() {
            OperandValue::Expr(expr) => Ok(expr),
            OperandValue::Number(number) => self.add_scalar_literal(number, dtype),
            OperandValue::Dim(dim) => {
                self.add_op(Op::Size(dim), &[], Some(Type::new(dtype, shape![])))
            }
        }
    }

    pub(super) fn add_scalar_literal(&self, scalar: Scalar, dtype: DType) -> Result<Expr<'_>> {
        self.add_splat(scalar.checked_cast("", dtype).map_err(strip_op_name)?, &shape![])
    }
}

impl<'g> Expr<'g> {
    /// Applies `build` to `self` and `other`, the operands of `op`. If `other` is a number that
    /// half precision cannot represent, both are upcast to f32 and only the result is rounded.
    pub(super) fn apply_with_converted_operand(
        self,
        op: BinaryOp,
        other: impl Operand<'g>,
        build: impl FnOnce(Self, Self) -> Result<Self>,
    ) -> Result<Self> {
        let dtype = self.dtype()?;
        let is_representable =
            |number: Scalar| number.cast(dtype).to::<f64>() == number.to::<f64>();
        let would_round = || match other.into_operand_value() {
            OperandValue::Expr(_) => false,
            OperandValue::Number(number) => !is_representable(number),
            OperandValue::Dim(dim) => dim.fixed().is_none_or(|len| !is_representable(len.into())),
        };
        let apply = |x: Self| build(x, self.graph.operand_to_expr(other, x.dtype()?)?);
        let is_min_or_max = matches!(op, BinaryOp::Min | BinaryOp::Max);
        if dtype.is_half() && !is_min_or_max && would_round() {
            self.with_f32_upcast(apply)
        } else {
            apply(self)
        }
    }
}

macro_rules! operators {
    ($($operator:ident $method:ident $assigning:ident $assign:ident: $op:ident,)*) => {$(
        impl<'g, O: Operand<'g>> ops::$operator<O> for Expr<'g> {
            type Output = Self;

            #[track_caller]
            fn $method(self, other: O) -> Self {
                self.apply_binary(BinaryOp::$op, other)
            }
        }

        impl<'g, O: Operand<'g>> ops::$assigning<O> for Expr<'g> {
            #[track_caller]
            fn $assign(&mut self, other: O) {
                *self = self.apply_binary(BinaryOp::$op, other);
            }
        }

        operators!(@left f64, $operator $method $op);
        operators!(@left i64, $operator $method $op);
    )*};
    (@left $number:ty, $operator:ident $method:ident $op:ident) => {
        impl<'g> ops::$operator<Expr<'g>> for $number {
            type Output = Expr<'g>;

            #[track_caller]
            fn $method(self, other: Expr<'g>) -> Expr<'g> {
                let (g, op) = (other.graph, BinaryOp::$op);
                g.define(op.name(), || {
                    other.apply_with_converted_operand(op, self, |other, number| {
                        Ok(number.apply_binary(op, other))
                    })
                })
            }
        }
    };
}

operators! {
    Add add AddAssign add_assign: Add,
    Sub sub SubAssign sub_assign: Sub,
    Mul mul MulAssign mul_assign: Mul,
    Div div DivAssign div_assign: Div,
    Rem rem RemAssign rem_assign: Rem,
    BitAnd bitand BitAndAssign bitand_assign: And,
    BitOr bitor BitOrAssign bitor_assign: Or,
    BitXor bitxor BitXorAssign bitxor_assign: Xor,
}

impl ops::Neg for Expr<'_> {
    type Output = Self;

    #[track_caller]
    fn neg(self) -> Self {
        self.apply_unary(UnaryOp::Neg)
    }
}

impl ops::Not for Expr<'_> {
    type Output = Self;

    #[track_caller]
    fn not(self) -> Self {
        self.apply_unary(UnaryOp::Not)
    }
}

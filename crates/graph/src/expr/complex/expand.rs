//! Decomposes complex primitives into primitives on their real and imaginary components.

use tensor_core::DType::Bool;

use super::arithmetic::ComplexPair;
use crate::error::bail;
use crate::ir::{CompareOp, LinalgOp, Op, Type};
use crate::{Expr, Graph, Result};

impl Graph {
    /// Decomposes a valid node with complex operands or result. Returns `None` if the node is kept.
    pub(in crate::expr) fn decompose_complex_op<'g>(
        &'g self,
        op: &Op,
        operands: &[Expr<'_>],
        ty: &Type,
    ) -> Result<Option<Expr<'g>>> {
        let operands: Vec<_> =
            self.resolve_ids(operands)?.into_iter().map(|id| self.expr(id)).collect();
        let real = Type::new(ty.dtype.real(), &ty.shape);
        let apply_real =
            |operands: &[Expr<'g>]| self.add_op(op.clone(), operands, Some(real.clone()));
        let parts = match (op, &operands[..]) {
            (Op::CustomVjp(_) | Op::LinearSolve { .. }, _)
            | (Op::Input(_) | Op::Parameter(_) | Op::Constant(_) | Op::Argument(_), _)
            | (Op::Complex | Op::Variable | Op::Custom(_) | Op::Scan(_) | Op::Output(_), _) => {
                return Ok(None);
            }
            (&Op::ComplexPart { imaginary }, &[z]) => {
                return Ok(z
                    .match_op::<2>(&Op::Complex)
                    .map(|parts| parts[usize::from(imaginary)]));
            }
            (Op::Literal(value), _) => return self.add_splat(value.0, &ty.shape).map(Some),
            (_, []) => ComplexPair::from_expr(apply_real(&[])?),

            (Op::Cast, &[x]) if x.dtype()? == ty.dtype => return Ok(Some(x)),
            (Op::Cast, &[z]) if ty.dtype == Bool => return Ok(Some(z.not_equal(0))),
            (Op::Cast, &[z]) if !ty.dtype.is_complex() => return Ok(Some(z.real().cast(ty.dtype))),
            (Op::Cast, &[x]) => ComplexPair::from_expr(x).map(|part| part.cast(real.dtype)),
            (Op::Compare(test @ (CompareOp::Eq | CompareOp::Ne)), &[a, b]) => {
                let are_equal = a.real().equal(b.real()) & a.imag().equal(b.imag());
                return Ok(Some(if *test == CompareOp::Eq { are_equal } else { !are_equal }));
            }
            (&Op::Unary(op), &[z]) => ComplexPair::from_expr(z).apply_unary(op)?,
            (&Op::Binary(op), &[a, b]) => {
                ComplexPair::from_expr(a).apply_binary(op, ComplexPair::from_expr(b))?
            }
            (Op::Linalg(LinalgOp::Solve), &[a, b]) => return Ok(Some(a.solve_complex_system(b))),
            (Op::MatMul, &[a, b]) => {
                ComplexPair::from_expr(a).apply_bilinear(ComplexPair::from_expr(b), Expr::matmul)
            }

            _ if op.is_linear() || *op == Op::StopGradient => {
                let apply_to_component = |part: fn(Expr<'g>) -> Expr<'g>| {
                    let parts = operands.iter().map(|&x| if x.is_complex() { part(x) } else { x });
                    apply_real(&parts.collect::<Vec<_>>())
                };
                ComplexPair {
                    re: apply_to_component(Expr::real)?,
                    im: apply_to_component(Expr::imag)?,
                }
            }
            _ => bail!(
                "{} is not defined for complex numbers; apply it to `real` or `abs`",
                op.name()
            ),
        };
        Ok(Some(parts.re.complex(parts.im)))
    }
}

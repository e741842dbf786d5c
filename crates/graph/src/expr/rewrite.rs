//! Rewrites that run when a node is created, and therefore before differentiation.

use smallvec::SmallVec;
use tensor_core::{DType, Scalar};

use crate::ir::{BinaryOp as B, NodeId, Op, Type, UnaryOp as U};
use crate::{Expr, Graph, Result};

/// Extra rewrite rules that a higher layer installs in a graph that will not be differentiated.
pub(crate) trait RewriteRules: Send + Sync {
    /// Returns a cheaper expression with the value of `node`, if there is one.
    fn rewrite<'g>(&self, node: &RewriteCandidate<'_, 'g>) -> Option<Expr<'g>>;
}

/// A valid node that is offered to the rewrite rules before it is stored.
pub(crate) struct RewriteCandidate<'a, 'g> {
    pub(crate) graph: &'g Graph,
    pub(crate) op: &'a Op,
    pub(crate) operands: &'a [Expr<'g>],
    pub(crate) ty: &'a Type,
}

impl<'g> RewriteCandidate<'_, 'g> {
    /// Returns the source of each operand, if every operand is a result of the op `view`.
    pub(crate) fn match_all_operands(&self, view: &Op) -> Option<Vec<Expr<'g>>> {
        self.operands.iter().map(|x| x.match_op(view).map(|[x]| x)).collect()
    }
}

impl Graph {
    /// Returns a simpler or more stable expression for a valid node, if there is one.
    pub(super) fn try_rewrite(
        &self,
        op: &Op,
        ids: &[NodeId],
        ty: &Type,
    ) -> Result<Option<Expr<'_>>> {
        if let Some(value) = self.fold_constants(op, ids, ty) {
            return self.add_splat(value, &ty.shape).map(Some);
        }
        if let Some(upcast) = self.upcast_half_op(op, ids, ty)? {
            return Ok(Some(upcast));
        }
        // Gradient rules reuse forward results on purpose, as in `1 - sigmoid(x)`.
        let stabilizes = self.should_apply_stability_rewrites() && !self.is_building_gradient();
        let simpler = match (op, ids) {
            (Op::Unary(U::Neg), &[x]) if self.should_apply_stability_rewrites() => {
                self.expr(x).match_unary(U::Neg)
            }
            (&Op::Unary(op), &[x]) if stabilizes => rewrite_unary_for_stability(op, self.expr(x)),
            (&Op::Binary(op), &[a, b]) => {
                let (a, b) = (self.expr(a), self.expr(b));
                let stable =
                    || stabilizes.then(|| rewrite_binary_for_stability(op, a, b)).flatten();
                simplify_algebraic_identity(op, a, b).or_else(stable)
            }
            (Op::StopGradient | Op::Variable, &[x]) if self.values_only => Some(self.expr(x)),
            (_, &[x]) => simplify_data_movement(op, self.expr(x), ty)?,
            _ => None,
        };
        simpler
            .or_else(|| self.apply_rewrite_rules(op, ids, ty))
            .map(|x| x.id().map(|_| x))
            .transpose()
    }

    fn apply_rewrite_rules(&self, op: &Op, ids: &[NodeId], ty: &Type) -> Option<Expr<'_>> {
        let rules = self.rules.as_ref()?;
        let operands: SmallVec<_, 5> = ids.iter().map(|&id| self.expr(id)).collect();
        let cheaper =
            rules.rewrite(&RewriteCandidate { graph: self, op, operands: &operands, ty })?;
        debug_assert_eq!(cheaper.ty().as_ref().ok(), Some(ty), "a rule changed {}", op.name());
        Some(cheaper)
    }

    /// Constant-folds a node whose operands are splats, and returns its scalar value.
    fn fold_constants(&self, op: &Op, ids: &[NodeId], ty: &Type) -> Option<Scalar> {
        if let Op::Size(dim) = op {
            return Some(Scalar::from(dim.fixed()?).cast(ty.dtype));
        }
        let first = self.expr(*ids.first()?).as_splat()?;
        if op.is_view() || matches!(op, Op::Cast | Op::StopGradient) {
            return Some(first.cast(ty.dtype));
        }
        // Computing these in f64 and rounding is bit-identical to computing them in the narrower
        // dtype.
        let a = ty.dtype.is_float().then(|| first.to::<f64>())?;
        let value = match (op, ids.get(1).and_then(|&b| self.expr(b).as_splat_f64())) {
            (Op::Unary(U::Neg), _) => -a,
            (Op::Binary(B::Add), Some(b)) => a + b,
            (Op::Binary(B::Sub), Some(b)) => a - b,
            (Op::Binary(B::Mul), Some(b)) => a * b,
            (Op::Binary(B::Div), Some(b)) => a / b,
            _ => return None,
        };
        Some(Scalar::from(value).cast(ty.dtype))
    }
}

/// Pattern matching.
impl Expr<'_> {
    /// Returns the scalar value if this is a splat: a literal, possibly reshaped and broadcast.
    pub(crate) fn as_splat(self) -> Option<Scalar> {
        let store = self.graph.store();
        let mut node = &store[self.node.ok()?];
        if matches!(node.op, Op::Broadcast) {
            node = &store[node.operands[0]];
        }
        if matches!(node.op, Op::Reshape) {
            node = &store[node.operands[0]];
        }
        match node.op {
            Op::Literal(value) => Some(value.0),
            _ => None,
        }
    }

    #[doc(hidden)]
    pub fn as_splat_f64(self) -> Option<f64> {
        self.as_splat().map(Scalar::to)
    }

    /// Returns the result of `pick` on this node's op, and the first `N` operands.
    pub(crate) fn match_op_and_operands<T, const N: usize>(
        self,
        pick: impl FnOnce(&Op) -> Option<T>,
    ) -> Option<(T, [Self; N])> {
        let node = self.graph.node(self.node.ok()?);
        let found = pick(&node.op)?;
        Some((found, node.operands.first_chunk()?.map(|id| self.graph.expr(id))))
    }

    /// Returns the operands, if this is the result of `op`.
    #[doc(hidden)]
    pub fn match_op<const N: usize>(self, op: &Op) -> Option<[Self; N]> {
        self.match_op_and_operands(|found| (found == op).then_some(()))
            .map(|((), operands)| operands)
    }

    fn match_unary(self, op: U) -> Option<Self> {
        self.match_op(&Op::Unary(op)).map(|[x]| x)
    }

    fn may_be_negative_zero(self) -> bool {
        let is_unsigned = |op: &Op| {
            matches!(op, Op::Unary(U::Abs | U::Square | U::Exp | U::Sigmoid | U::Softplus))
                .then_some(())
        };
        self.dtype().is_ok_and(DType::is_float)
            && self.match_op_and_operands::<_, 1>(is_unsigned).is_none()
    }

    /// Matches `1 + x` or `x + 1`, and returns `x`.
    fn match_one_plus(self) -> Option<Self> {
        let [a, b] = self.match_op(&Op::Binary(B::Add))?;
        [(a, b), (b, a)]
            .into_iter()
            .find(|(one, _)| one.as_splat_f64() == Some(1.0))
            .map(|(_, x)| x)
    }
}

fn simplify_algebraic_identity<'g>(op: B, a: Expr<'g>, b: Expr<'g>) -> Option<Expr<'g>> {
    // Adding +0 turns -0 into +0.
    let is_identity = |x: Expr<'g>, zero: f64| zero.is_sign_negative() || !x.may_be_negative_zero();
    Some(match (op, a.as_splat_f64(), b.as_splat_f64()) {
        (B::Add, _, Some(zero @ 0.0)) if is_identity(a, zero) => a,
        (B::Add, Some(zero @ 0.0), _) if is_identity(b, zero) => b,
        (B::Sub, _, Some(zero @ 0.0)) if is_identity(a, -zero) => a,
        (B::Mul | B::Div | B::Pow, _, Some(1.0)) => a,
        (B::Mul, Some(1.0), _) => b,
        (B::Mul, _, Some(-1.0)) => -a,
        (B::Mul, Some(-1.0), _) => -b,
        (B::Pow, _, Some(2.0)) => a.square(),
        (B::Pow, _, Some(3.0)) => a.cube(),
        (B::Add, ..) => a - b.match_unary(U::Neg)?,
        _ => return None,
    })
}

fn rewrite_unary_for_stability(op: U, x: Expr<'_>) -> Option<Expr<'_>> {
    match op {
        // The square of a magnitude is smooth at 0, but the magnitude is not.
        U::Square => x
            .match_unary(U::Abs)
            .map(Expr::square)
            .or_else(|| x.match_op(&Op::Binary(B::Hypot)).map(|[a, b]| a.square() + b.square())),
        U::Log1p => x.match_unary(U::Exp).map(Expr::softplus),
        U::Log => {
            let softmax = |op: &Op| if let Op::Softmax { axis } = op { Some(*axis) } else { None };
            let one_minus = |[one, x]: [_; 2]| (Expr::as_splat_f64(one) == Some(1.0)).then_some(x);
            // log(1 + x) is +0 for both x = +0 and x = -0.
            x.match_one_plus()
                .map(|x| x + 0.0)
                .or_else(|| x.match_op(&Op::Binary(B::Sub)).and_then(one_minus).map(|x| 0.0 - x))
                .map(Expr::log1p)
                .or_else(|| x.match_unary(U::Sigmoid).map(|x| -(-x).softplus()))
                .or_else(|| {
                    // In half precision, a softmax ends with a cast.
                    let (dtype, upcast) =
                        (x.require_float_dtype().ok()?, x.match_op(&Op::Cast).map_or(x, |[x]| x));
                    upcast
                        .match_op_and_operands(softmax)
                        .map(|(axis, [x])| x.log_softmax(axis).cast(dtype))
                })
        }
        _ => None,
    }
}

fn rewrite_binary_for_stability<'g>(op: B, a: Expr<'g>, b: Expr<'g>) -> Option<Expr<'g>> {
    match (op, a.as_splat_f64(), b.as_splat_f64()) {
        (B::Sub, _, Some(1.0)) | (B::Add, _, Some(-1.0)) => {
            a.match_unary(U::Exp).map(|x| (x + 0.0).expm1())
        }
        (B::Sub, Some(1.0), _) => b.match_unary(U::Sigmoid).map(|x| (-x).sigmoid()),
        _ => None,
    }
}

/// Eliminates a no-op data movement, and merges two consecutive ones of the same kind.
fn simplify_data_movement<'g>(op: &Op, x: Expr<'g>, ty: &Type) -> Result<Option<Expr<'g>>> {
    let unchanged = || x.ty().map(|before| before == *ty);
    Ok(match op {
        Op::Cast | Op::Concat { .. } | Op::Reshape | Op::Broadcast | Op::Reduce { .. }
            if unchanged()? =>
        {
            Some(x)
        }
        // A round trip through a wider float dtype.
        Op::Cast if ty.dtype.is_half() && x.dtype()?.is_float() && x.dtype()?.size() > 2 => {
            x.match_op(op).map(|[x]| x).filter(|x| x.dtype().is_ok_and(|dtype| dtype == ty.dtype))
        }
        Op::Slice { start, step: 1, .. } | Op::Pad { start, step: 1, .. }
            if start.fixed() == Some(0) && unchanged()? =>
        {
            Some(x)
        }
        Op::Permute(axes) if axes.is_sorted() => Some(x),
        Op::Permute(outer) => {
            let join = |op: &Op| match op {
                Op::Permute(inner) => Some(outer.iter().map(|&axis| inner[axis]).collect()),
                _ => None,
            };
            x.match_op_and_operands(join)
                .map(|(axes, [x])| x.apply_op(Op::Permute(axes), &[]))
                .transpose()?
        }
        Op::Reshape | Op::Broadcast => {
            let reapply =
                |[x]: [Expr<'g>; 1]| x.apply_op_with_shape(op.clone(), &[], ty.shape.clone());
            x.match_op(op).map(reapply).transpose()?
        }
        Op::Flip { .. } => x.match_op(op).map(|[x]| x),
        _ => None,
    })
}

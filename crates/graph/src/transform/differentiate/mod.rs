//! Automatic differentiation, which adds derivative nodes to the same graph.
//!
//! There is one set of rules, the reverse-mode VJPs, written in ordinary ops. Higher orders apply
//! them repeatedly, and forward mode is derived from them.

mod custom;
mod custom_jvp;
mod elementwise;
mod forward;
mod jacobian;
mod linalg;
mod linear_solve;
mod linearity;
mod results;
mod reverse;
mod rules;
mod scan;
mod special;
mod spectral;

use crate::error::{bail, ensure};
use crate::ir::{NodeId, Op};
use crate::{Expr, Graph, Param, ParamKind, Params, Result};

/// Derivatives with respect to inputs, parameters and [variables](Expr::variable).
impl<'g> Expr<'g> {
    /// Returns the gradient of this scalar with respect to `x`.
    ///
    /// # Errors
    /// If this is not a float scalar, does not depend on `x`, or passes through an op that has no
    /// gradient; or if an expression is poisoned.
    #[track_caller]
    pub fn grad(self, x: Self) -> Result<Self> {
        Ok(self.grads([x])?[0])
    }

    /// Returns the gradients of this scalar with respect to each of `xs`, in one backward pass.
    ///
    /// # Errors
    /// As for [`grad`](Self::grad).
    #[track_caller]
    pub fn grads(self, xs: impl AsRef<[Self]>) -> Result<Vec<Self>> {
        let (g, xs) = (self.graph, xs.as_ref());
        g.try_define("grad", || {
            let ids = g.resolve_ids(xs)?;
            xs.iter().try_for_each(|&x| check_differentiable_variable(x))?;
            let first = ids.iter().min().map_or(0, |&first| first);
            let dependencies = g.collect_dependencies(&[self.id()?], |id| id <= first);
            if let Some(unused) = ids.iter().find(|id| dependencies.binary_search(id).is_err()) {
                bail!(
                    "the result does not depend on `{}`; use `grads_or_zeros` to allow that",
                    g.expr(*unused)
                );
            }
            self.grads_or_zeros(xs)
        })
    }

    /// Differentiates like [`grads`](Self::grads), but returns zeros for unused elements of `xs`.
    ///
    /// # Errors
    /// As for [`grad`](Self::grad), except that this scalar need not depend on `xs`.
    #[track_caller]
    pub fn grads_or_zeros(self, xs: impl AsRef<[Self]>) -> Result<Vec<Self>> {
        let g = self.graph;
        g.try_define("grad", || g.build_vjp(&[self], xs.as_ref(), &[self.create_unit_seed()?]))
    }

    /// Returns each trainable parameter that has a gradient, with that gradient times `loss_scale`.
    /// The other parameters are omitted, so that an optimizer does not apply weight decay to them.
    #[track_caller]
    pub(crate) fn compute_trainable_gradients(
        self,
        loss_scale: Option<Self>,
        params: &Params,
    ) -> Result<Vec<(Param, Self)>> {
        let (mut trainable, mut nodes) = (Vec::new(), Vec::new());
        for (param, node) in self.parameters()? {
            let kind = params.slots[params.find_and_validate_slot(&param, false)?].kind;
            if kind == ParamKind::Trainable && param.dtype().real().is_float() {
                trainable.push(param);
                nodes.push(node);
            }
        }
        let backward = || {
            let seed = loss_scale
                .into_iter()
                .fold(self.create_unit_seed()?, |seed, loss_scale| seed * loss_scale);
            reverse::backpropagate(self.graph, &[(self, seed)], &nodes)
        };
        let gradients = trainable.into_iter().zip(self.graph.try_define("grad", backward)?);
        Ok(gradients.filter_map(|(param, gradient)| Some((param, gradient?))).collect())
    }

    /// Checks that `self` is a float scalar, and returns its gradient with respect to itself, 1.
    fn create_unit_seed(self) -> Result<Self> {
        let shape = self.shape()?;
        let is_scalar = shape.count().fixed() == Some(1);
        ensure!(is_scalar, "`self` must be a scalar, got shape {shape}; sum it, or use `vjp`");
        let dtype = self.dtype()?;
        ensure!(!dtype.is_complex(), "`self` must be real, got {dtype}; take its `real` or `abs`");
        self.require_float_dtype().map(|_| self.full_like(1.0))
    }
}

impl Graph {
    /// Computes the vector-Jacobian product: the gradients of `sum(output * seed)` with respect to
    /// `xs`. A gradient is zeros if no output depends on its `x`.
    ///
    /// # Errors
    /// If a seed does not have its output's type, an intermediate op has no gradient, an `x` was
    /// made a [variable](Expr::variable) after its use, or an expression is poisoned.
    #[track_caller]
    pub fn vjp<'g>(
        &'g self,
        outputs: impl AsRef<[Expr<'g>]>,
        xs: impl AsRef<[Expr<'g>]>,
        seeds: impl AsRef<[Expr<'g>]>,
    ) -> Result<Vec<Expr<'g>>> {
        let (outputs, xs) = (outputs.as_ref(), xs.as_ref());
        self.try_define("vjp", || {
            xs.iter().try_for_each(|&x| check_variable_precedes_uses(x, outputs))?;
            self.build_vjp(outputs, xs, seeds.as_ref())
        })
    }

    /// Computes the Jacobian-vector product: the directional derivative of each output along
    /// `tangents` at `xs`. It stores no loop residuals, so a while loop needs no iteration limit.
    ///
    /// # Errors
    /// If a tangent does not have the type of its `x`, an intermediate op has no gradient, an `x`
    /// was made a [variable](Expr::variable) after its use, or an expression is poisoned.
    #[track_caller]
    pub fn jvp<'g>(
        &'g self,
        outputs: impl AsRef<[Expr<'g>]>,
        xs: impl AsRef<[Expr<'g>]>,
        tangents: impl AsRef<[Expr<'g>]>,
    ) -> Result<Vec<Expr<'g>>> {
        let (outputs, xs) = (outputs.as_ref(), xs.as_ref());
        self.try_define("jvp", || {
            xs.iter().try_for_each(|&x| check_variable_precedes_uses(x, outputs))?;
            self.build_jvp(outputs, xs, tangents.as_ref())
        })
    }

    /// Like [`vjp`](Self::vjp), but allows any unused variable.
    pub(crate) fn build_vjp<'g>(
        &'g self,
        outputs: &[Expr<'g>],
        xs: &[Expr<'g>],
        seeds: &[Expr<'g>],
    ) -> Result<Vec<Expr<'g>>> {
        let seeds = zip_matching_types(outputs, seeds, "seed")?;
        xs.iter().try_for_each(|&x| check_differentiable_variable(x))?;
        let gradients = reverse::backpropagate(self, &seeds, xs)?.into_iter().zip(xs);
        Ok(gradients.map(|(dx, x)| dx.unwrap_or_else(|| x.zeros_like())).collect())
    }

    /// Like [`jvp`](Self::jvp), but allows any unused variable.
    pub(crate) fn build_jvp<'g>(
        &'g self,
        outputs: &[Expr<'g>],
        xs: &[Expr<'g>],
        tangents: &[Expr<'g>],
    ) -> Result<Vec<Expr<'g>>> {
        let input_tangents = zip_matching_types(xs, tangents, "tangent")?;
        xs.iter().try_for_each(|&x| check_differentiable_variable(x))?;
        outputs.iter().try_for_each(|y| y.real().require_float_dtype().map(drop))?;
        forward::propagate_tangents(self, &input_tangents, outputs)
    }
}

/// Rejects a variable `x` that no output depends on, if one depends on an earlier use of the value
/// that `x` wraps. The derivative would be 0, where that by the wrapped value is intended.
fn check_variable_precedes_uses(x: Expr<'_>, outputs: &[Expr<'_>]) -> Result<()> {
    let Some([wrapped]) = x.match_op(&Op::Variable) else { return Ok(()) };
    let (g, id, wrapped) = (x.graph, x.id()?, wrapped.id()?);
    let outputs = g.resolve_ids(outputs)?;
    let dependencies = g.collect_dependencies(&outputs, |other| other <= wrapped);
    let is_earlier_use = |&user: &NodeId| {
        user < id && g.node(user).op != Op::Variable && g.node(user).operands.contains(&wrapped)
    };
    let is_wrapped_used = outputs.contains(&wrapped) || dependencies.iter().any(is_earlier_use);
    ensure!(
        !is_wrapped_used || dependencies.contains(&id),
        "the result does not depend on `{x}`; call `variable` before the value is used"
    );
    Ok(())
}

fn check_differentiable_variable(x: Expr<'_>) -> Result<()> {
    let node = x.to_node()?;
    let is_variable =
        matches!(node.op, Op::Input(_) | Op::Parameter(_) | Op::Variable | Op::Argument(_));
    ensure!(
        is_variable,
        "cannot differentiate with respect to `{x}`; call `variable` on it, and use the \
         result instead"
    );
    ensure!(
        node.dtype.real().is_float(),
        "cannot differentiate with respect to `{x}`: expected a float or complex dtype, got {}",
        node.dtype
    );
    Ok(())
}

/// Zips float `values` with `vectors` of the same types. `role` names the vectors in errors.
fn zip_matching_types<'g>(
    values: &[Expr<'g>],
    vectors: &[Expr<'g>],
    role: &str,
) -> Result<Vec<(Expr<'g>, Expr<'g>)>> {
    ensure!(
        values.len() == vectors.len(),
        "expected {} {role}s, got {}",
        values.len(),
        vectors.len()
    );
    for (index, (value, vector)) in values.iter().zip(vectors).enumerate() {
        value.real().require_float_dtype()?;
        ensure!(
            value.ty()? == vector.ty()?,
            "a {role} must be {}, got {} at index {index}",
            value.ty()?,
            vector.ty()?
        );
    }
    Ok(values.iter().copied().zip(vectors.iter().copied()).collect())
}

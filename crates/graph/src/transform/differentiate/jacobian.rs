//! Jacobians and Hessians, as a `vmap` of a JVP or VJP over the standard basis.

use rustc_hash::FxHashSet;
use tensor_core::DType::I64;

use super::check_variable_precedes_uses;
use crate::error::ensure;
use crate::expr::{Closure, Tracer};
use crate::ir::{BinaryOp, IrGraph, Node, Op, Type, UnaryOp};
use crate::{Dim, Dims, Error, Expr, Result};

/// The approximate element budget for the temporaries of one block: 128 MiB in f64.
const BLOCK_ELEMENTS: usize = 1 << 24;

/// Jacobians and higher-order derivatives.
impl Expr<'_> {
    /// Computes the Hessian of this scalar with respect to `x`, times `vector`. It costs a few
    /// gradients.
    ///
    /// # Errors
    /// As for [`grad`](Self::grad), or if `vector` does not have the type of `x`.
    #[track_caller]
    pub fn hvp(self, x: Self, vector: Self) -> Result<Self> {
        self.graph
            .try_define("hvp", || Ok(self.graph.build_vjp(&[self.grad(x)?], &[x], &[vector])?[0]))
    }

    /// Computes the Jacobian with respect to `x`. Its shape is that of `self`, followed by that of
    /// `x`.
    ///
    /// It is a [`vmap`](crate::Graph::vmap) of forward mode over the columns or of reverse mode
    /// over the rows, whichever are fewer. A large Jacobian is computed in blocks.
    ///
    /// If `self` and `x` are both complex, it holds the Wirtinger derivatives `∂self/∂x`, which for
    /// a holomorphic function are its complex derivatives. If only `x` is complex, each row is a
    /// [gradient](Self::grad).
    ///
    /// # Errors
    /// If neither [`jvp`](crate::Graph::jvp) nor [`vjp`](crate::Graph::vjp) can be taken.
    #[track_caller]
    #[doc(alias = "jacfwd", alias = "jacrev")]
    pub fn jacobian(self, x: Self) -> Result<Self> {
        self.graph.try_define("jacobian", || {
            check_variable_precedes_uses(x, &[self])?;
            self.build_jacobian(x)
        })
    }

    /// Computes the Hessian of this scalar with respect to `x`. Its shape is that of `x`, twice.
    ///
    /// # Errors
    /// As for [`grad`](Self::grad).
    #[track_caller]
    pub fn hessian(self, x: Self) -> Result<Self> {
        self.graph.try_define("hessian", || {
            check_real_hessian_variable(x)?;
            self.grad(x)?.build_jacobian(x)
        })
    }

    /// Computes the Hessian of this scalar with respect to all of `xs`, flattened in row-major
    /// order and concatenated, as one square matrix.
    ///
    /// # Errors
    /// As for [`grads`](Self::grads), or if `xs` is empty or has several dtypes.
    #[track_caller]
    pub fn joint_hessian(self, xs: impl AsRef<[Self]>) -> Result<Self> {
        let (g, xs) = (self.graph, xs.as_ref());
        g.try_define("hessian", || {
            xs.iter().try_for_each(|&x| check_real_hessian_variable(x))?;
            let gradients: Vec<_> =
                self.grads(xs)?.iter().map(|gradient| gradient.flatten(0)).collect();
            let gradient = g.concat(gradients, 0);
            let block = |&x: &Self| {
                Ok(gradient.build_jacobian(x)?.reshape([gradient.dim(0), x.shape()?.count()]))
            };
            let whole = g.concat(xs.iter().map(block).collect::<Result<Vec<_>>>()?, 1);
            whole.id().map(|_| whole)
        })
    }

    /// Like [`jacobian`](Self::jacobian), but allows any unused variable.
    #[track_caller]
    pub(crate) fn build_jacobian(self, x: Self) -> Result<Self> {
        let (rows, columns) = (self.shape()?, x.shape()?);
        let (height, width) = (rows.count(), columns.count());
        // Forward mode wins ties, because it stores no loop residuals.
        let by_column = (width - height - 1).is_negative()
            || width.fixed().is_some() && height.fixed().is_none();
        // One mode may fail: a while loop may have no iteration limit, or a custom op no rule.
        let try_other_mode = |error| self.build_jacobian_elements(x, !by_column).map_err(|_| error);
        let matrix = self.build_jacobian_elements(x, by_column).or_else(try_other_mode)?;
        matrix.apply_op_with_shape(Op::Reshape, &[], rows.iter().chain(columns.iter()).collect())
    }

    /// Multiplies the Jacobian by the real vector `v`, from the right if `by_column`.
    fn multiply_jacobian(self, x: Self, v: Self, by_column: bool) -> Result<Self> {
        let g = self.graph;
        let (seed_type, product_type) =
            if by_column { (x.ty()?, self.ty()?) } else { (self.ty()?, x.ty()?) };
        let multiply = |seed: Self| match by_column {
            true => Ok::<_, Error>(g.build_jvp(&[self], &[x], &[seed])?[0]),
            false => Ok(g.build_vjp(&[self], &[x], &[seed])?[0]),
        };
        let along_real = multiply(v.cast(seed_type.dtype))?;
        if !seed_type.dtype.is_complex() {
            return Ok(along_real);
        }
        let along_imaginary = multiply(v.zeros_like().complex(v))?;
        if !product_type.dtype.is_complex() {
            return Ok(along_real.complex(along_imaginary));
        }
        let wirtinger =
            0.5 * (along_real + along_imaginary.imag().complex(-along_imaginary.real()));
        Ok(if by_column { wirtinger } else { wirtinger.conj() })
    }

    /// Builds the Jacobian's elements in row-major order, by columns (JVP) or by rows (VJP).
    fn build_jacobian_elements(self, x: Self, by_column: bool) -> Result<Self> {
        let (g, seed_type) = (self.graph, if by_column { x } else { self }.ty()?);
        let (tracer, ty) = (Tracer::new(g), Type::new(seed_type.dtype.real(), seed_type.shape));
        let unit = tracer.add_placeholder(ty.clone())?;
        let product = tracer.finish(&[unit], &[self.multiply_jacobian(x, unit, by_column)?])?;

        let axis = if by_column { -1 } else { 0 };
        let vmap = g.vmap([g.arange(I64, ty.shape.count())]).result_axes([axis]);
        let in_blocks = |block: Dim| {
            vmap.clone().block(block).run(|indices| build_jacobian_slice(indices[0], &ty, &product))
        };
        let elements = collect_element_counts(&product.ir_graph)
            .into_iter()
            .fold(ty.shape.count() + 1, |sum, n| sum + n);
        // With symbolic dimensions the block size is an expression, which nested Jacobians can
        // overflow.
        let block = (Dim::from(BLOCK_ELEMENTS) / elements).max(1);
        Ok(in_blocks(block).or_else(|_| in_blocks(Dim::ONE))?[0])
    }
}

/// Rejects a complex `x`: a gradient is not holomorphic, so one complex matrix cannot hold its
/// derivatives.
fn check_real_hessian_variable(x: Expr<'_>) -> Result<()> {
    ensure!(
        !x.is_complex(),
        "requires real values, got {} for `x`; pass real and imaginary parts separately",
        x.dtype()?
    );
    Ok(())
}

/// Returns the distinct element counts of computed nodes. Their sum estimates the memory use.
fn collect_element_counts(ir_graph: &IrGraph) -> FxHashSet<Dim> {
    let mut sizes = FxHashSet::default();
    for node in &ir_graph.nodes {
        match &node.op {
            Op::Scan(body) => sizes.extend(collect_element_counts(&body.graph)),
            op if op.is_view() || matches!(op, Op::Argument(_)) => {}
            _ => _ = sizes.insert(node.shape.count()),
        }
    }
    sizes
}

/// How a value relates to the basis vector that seeds one Jacobian row or column.
#[derive(Clone, Copy, PartialEq, Eq)]
enum BasisRelation {
    Unit,
    /// The value is zero wherever the basis vector is zero.
    Multiple,
    None,
}

/// Builds the JVP or VJP `product` for the basis vector of type `ty` that is 1 at `position`. A
/// matmul with that vector becomes a row or column selection, which avoids a matmul with the
/// identity.
fn build_jacobian_slice<'g>(
    position: Expr<'g>,
    ty: &Type,
    product: &Closure<'g>,
) -> Result<Vec<Expr<'g>>> {
    let (g, index_vector) = (position.graph, position.reshape([1]));
    let unit = g.arange(I64, ty.shape.count()).equal(position).cast(ty.dtype).reshape(&ty.shape);
    let others =
        product.random_nodes.iter().chain(&product.captured).map(|&x| (x, BasisRelation::None));
    let arguments: Vec<_> = [(unit, BasisRelation::Unit)].into_iter().chain(others).collect();
    let exprs =
        |values: &[(Expr<'g>, BasisRelation)]| values.iter().map(|x| x.0).collect::<Vec<_>>();
    let outputs = g.evaluate_graph_with_rule(
        &product.ir_graph,
        &arguments,
        |node, operands| {
            let is_basis_vector = |side: usize| {
                let (vector, relation) = operands[side];
                relation != BasisRelation::None
                    && node.shape.len() == 2
                    && vector.dim(side) == Dim::ONE
            };
            if node.op == Op::MatMul
                && let Some(side) = (0..2).find(|&side| is_basis_vector(side))
            {
                let ((vector, relation), (matrix, _)) = (operands[side], operands[1 - side]);
                let chosen = matrix.take(side, index_vector);
                let is_scaled = relation == BasisRelation::Multiple;
                let selected =
                    if is_scaled { chosen * vector.take(1 - side, index_vector) } else { chosen };
                return Ok((selected, BasisRelation::None));
            }
            let value = g.add_node(node.op.clone(), &exprs(operands), node.ty())?;
            Ok((value, infer_relation_to_one_hot_seed(node, operands)))
        },
        |node, operands| {
            let outputs = g.add_results(node.op.clone(), &exprs(operands))?;
            Ok(outputs.into_iter().map(|x| (x, BasisRelation::None)).collect())
        },
    )?;
    Ok(exprs(&outputs))
}

fn infer_relation_to_one_hot_seed(
    node: &Node,
    operands: &[(Expr<'_>, BasisRelation)],
) -> BasisRelation {
    let is_basis_multiple = |index: usize| operands[index].1 != BasisRelation::None;
    let is_vector = |shape: &Dims| shape.iter().filter(|&&len| len != Dim::ONE).count() <= 1;
    let is_multiple = match node.op {
        Op::Reshape => return operands[0].1,
        Op::Permute(_) if is_vector(&node.shape) => return operands[0].1,
        Op::Binary(BinaryOp::Mul) => is_basis_multiple(0) || is_basis_multiple(1),
        Op::Binary(BinaryOp::Div) | Op::Unary(UnaryOp::Neg) => is_basis_multiple(0),
        Op::Select => is_basis_multiple(1) && operands[2].0.as_splat_f64() == Some(0.0),
        _ => false,
    };
    if is_multiple { BasisRelation::Multiple } else { BasisRelation::None }
}

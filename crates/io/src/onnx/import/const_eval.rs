//! Constant evaluation of small expressions that depend only on constants and shapes.
//!
//! It evaluates primitives, so shape arithmetic may use any operator. Concrete values use the
//! regular kernels, and values that depend on a symbolic dim use [`Dim`] algebra.

use std::cell::RefCell;
use std::collections::HashMap;

use tensor_core::DType::{self, Bool, F64, I64};
use tensor_core::{Shape, Tensor};
use tensor_graph::ir::{BinaryOp as B, CompareOp as C, Node, NodeId, Op, ReduceOp, UnaryOp as U};
use tensor_graph::{Dim, Expr, Graph, Params, Result, Type};

use super::broadcast::{build_equality_indicator, build_less_than_indicator};
use super::context::require_some;

/// Larger tensors are not folded, and are computed at run time.
const MAX_FOLDED_ELEMENTS: usize = 1024;

pub(super) struct ConstEvaluator<'a> {
    params: &'a Params,
    /// The memoized value of each node, and whether it depends on a parameter.
    values: RefCell<HashMap<NodeId, Option<(ConstValue, bool)>>>,
}

impl<'a> ConstEvaluator<'a> {
    pub(super) fn new(params: &'a Params) -> Self {
        Self { params, values: RefCell::default() }
    }

    /// Evaluates `x`, using the parameter values stored in the model.
    pub(super) fn evaluate_with_params(&self, x: Expr<'_>) -> Option<ConstValue> {
        self.evaluate_cached(x).map(|(value, _)| value)
    }

    /// Evaluates `x` if it depends on no parameter, so that training cannot change it.
    pub(super) fn evaluate_constant(&self, x: Expr<'_>) -> Option<ConstValue> {
        self.evaluate_cached(x).and_then(|(value, has_parameter)| (!has_parameter).then_some(value))
    }

    fn evaluate_cached(&self, root: Expr<'_>) -> Option<(ConstValue, bool)> {
        let (mut values, mut pending) = (self.values.borrow_mut(), vec![root]);
        while let Some(&x) = pending.last() {
            let (id, node) = (x.id().ok()?, x.to_node().ok()?);
            let is_small = |shape: &Shape| {
                shape.element_count().is_ok_and(|count| count <= MAX_FOLDED_ELEMENTS)
            };
            let shape = node.shape.fixed().filter(is_small);
            let is_unevaluated = |x: &Expr<'_>| x.id().is_ok_and(|id| !values.contains_key(&id));
            let unevaluated: Vec<_> = x.operands().into_iter().filter(is_unevaluated).collect();
            if shape.is_some() && !unevaluated.is_empty() {
                pending.extend(unevaluated);
                continue;
            }
            if is_unevaluated(&x) {
                let value = shape.and_then(|shape| {
                    let operands = node.operands.iter().map(|id| values[id].as_ref());
                    let operands = operands.collect::<Option<Vec<_>>>()?;
                    let has_parameter =
                        matches!(node.op, Op::Parameter(_)) || operands.iter().any(|x| x.1);
                    let operands: Vec<_> = operands.iter().map(|(value, _)| value).collect();
                    Some((self.evaluate_node(&node, shape, &operands)?, has_parameter))
                });
                values.insert(id, value);
            }
            pending.pop();
        }
        values[&root.id().ok()?].clone()
    }

    fn evaluate_node(
        &self,
        node: &Node,
        shape: Shape,
        operands: &[&ConstValue],
    ) -> Option<ConstValue> {
        let numbers = operands.iter().map(|x| x.as_tensor().cloned()).collect::<Option<Vec<_>>>();
        let ratios = || operands.iter().map(|x| x.to_ratios()).collect::<Option<Vec<_>>>();
        let elements =
            match (&node.op, numbers) {
                (Op::Parameter(name), _) => {
                    return self.params.value(name).ok().map(ConstValue::Concrete);
                }
                (Op::Input(_) | Op::Argument(_) | Op::Random { .. }, _) => return None,
                (op, _) if op.has_multiple_results() => return None,
                (&Op::Size(len), _) => vec![Ratio::from(len)],
                (op, Some(numbers)) => {
                    return evaluate_concrete_op(op, &numbers, node.dtype, &shape)
                        .map(ConstValue::Concrete);
                }
                (Op::Unary(_) | Op::Binary(_) | Op::Compare(_) | Op::Select | Op::Cast, None) => {
                    let ratios = ratios()?;
                    let operands_at =
                        |i: usize| ratios.iter().map(|operand| operand[i]).collect::<Vec<_>>();
                    (0..ratios[0].len())
                        .map(|i| evaluate_elementwise_op(&node.op, &operands_at(i), node.dtype))
                        .collect::<Option<_>>()?
                }
                (Op::Reduce { op, .. }, None) if shape.iter().all(|&len| len == 1) => {
                    let op = Op::Binary(match op {
                        ReduceOp::Sum => B::Add,
                        ReduceOp::Prod => B::Mul,
                        ReduceOp::Min => B::Min,
                        ReduceOp::Max => B::Max,
                    });
                    let ratios = ratios()?;
                    let (&first, rest) = ratios[0].split_first()?;
                    vec![rest.iter().try_fold(first, |a, &b| {
                        evaluate_elementwise_op(&op, &[a, b], node.dtype)
                    })?]
                }
                (op, None) => evaluate_movement_op(op, operands, &shape)?,
            };
        ConstValue::new(elements, node.dtype, shape)
    }
}

fn evaluate_concrete_op(
    op: &Op,
    operands: &[Tensor],
    dtype: DType,
    shape: &Shape,
) -> Option<Tensor> {
    let g = Graph::new();
    let operands: Vec<_> = operands.iter().map(|x| g.constant(x)).collect();
    g.add_node(op.clone(), &operands, Type::new(dtype, shape)).ok()?.value().ok()
}

/// Evaluates a data movement op by running it on element IDs, then looking up the elements.
fn evaluate_movement_op(op: &Op, operands: &[&ConstValue], shape: &Shape) -> Option<Vec<Ratio>> {
    let has_indices = matches!(op, Op::Take { .. } | Op::Gather { .. });
    if !(op.is_view() || has_indices || matches!(op, Op::Concat { .. })) {
        return None;
    }
    let (mut elements, mut element_ids) = (Vec::new(), Vec::new());
    for (index, operand) in operands.iter().enumerate() {
        if has_indices && index == 1 {
            element_ids.push(operand.as_tensor()?.clone());
        } else {
            element_ids
                .push(Tensor::from_fn(operand.shape(), |i| (elements.len() + i) as i64).ok()?);
            elements.extend(operand.to_ratios()?);
        }
    }
    Some(
        evaluate_concrete_op(op, &element_ids, I64, shape)?
            .iter::<i64>()
            .ok()?
            .map(|i| elements[i as usize])
            .collect(),
    )
}

fn evaluate_elementwise_op(op: &Op, operands: &[Ratio], dtype: DType) -> Option<Ratio> {
    // With a common denominator, most ops apply to the numerators alone.
    let denominator =
        operands.iter().try_fold(1_i64, |denominator, x| denominator.checked_mul(x.denominator))?;
    let numerators: Vec<Dim> =
        operands.iter().map(|x| x.numerator * (denominator / x.denominator)).collect();
    let to_ratio = |numerator| Ratio { numerator, denominator };
    let not = |condition: Dim| Dim::ONE - condition;
    Some(match (op, &numerators[..]) {
        (Op::Cast, &[a]) if dtype == Bool => not(build_equality_indicator(a, 0.into())).into(),
        (Op::Cast, &[a]) if dtype.is_float() => to_ratio(a),
        (Op::Cast, &[a]) => div_toward_zero(a, denominator.into()).into(),
        (Op::Unary(U::Neg), &[a]) => to_ratio(-a),
        (Op::Unary(U::Abs), &[a]) => to_ratio(a.max(-a)),
        (Op::Unary(U::Relu), &[a]) => to_ratio(a.max(0)),
        (Op::Unary(U::Floor), &[a]) => (a / denominator).into(),
        (Op::Unary(U::Ceil), &[a]) => a.div_ceil(denominator).into(),
        (Op::Unary(U::Not), &[a]) if dtype == Bool => not(a).into(),
        (Op::Unary(U::Square), _) => {
            evaluate_elementwise_op(&Op::Binary(B::Mul), &[operands[0]; 2], dtype)?
        }
        (Op::Binary(B::Add), &[a, b]) => to_ratio(a + b),
        (Op::Binary(B::Sub), &[a, b]) => to_ratio(a - b),
        (Op::Binary(B::Mul), _) => to_ratio(operands[0].numerator * operands[1].numerator),
        (Op::Binary(B::Div), &[a, b]) if !dtype.is_float() => div_toward_zero(a, b).into(),
        (Op::Binary(B::Div), &[a, b]) => match b.fixed() {
            Some(denominator @ 1..) => Ratio { numerator: a, denominator },
            _ => (a / b * b == a).then(|| (a / b).into())?,
        },
        (Op::Binary(B::Rem), &[a, b]) => to_ratio(a - div_toward_zero(a, b) * b),
        (Op::Binary(B::Mod), &[a, b]) => to_ratio(a - a / b * b),
        (Op::Binary(op), &[a, b]) if *op == B::Min || (*op == B::And && dtype == Bool) => {
            to_ratio(a.min(b))
        }
        (Op::Binary(op), &[a, b]) if *op == B::Max || (*op == B::Or && dtype == Bool) => {
            to_ratio(a.max(b))
        }
        (Op::Compare(op), &[a, b]) => Ratio::from(match op {
            C::Eq => build_equality_indicator(a, b),
            C::Ne => not(build_equality_indicator(a, b)),
            C::Lt => build_less_than_indicator(a, b),
            C::Gt => build_less_than_indicator(b, a),
            C::Le => not(build_less_than_indicator(b, a)),
            C::Ge => not(build_less_than_indicator(a, b)),
        }),
        (Op::Select, &[_, on_true, on_false]) => {
            to_ratio(on_false + operands[0].numerator * (on_true - on_false))
        }
        _ => return None,
    })
}

/// Returns `a / b`, rounded towards zero.
fn div_toward_zero(a: Dim, b: Dim) -> Dim {
    if a / b * b == a {
        return a / b;
    }
    let sign = Dim::ONE - build_less_than_indicator(b, 0) * 2;
    let (a, b) = (a * sign, b * sign);
    a.max(0) / b - (-a).max(0) / b
}

#[derive(Clone)]
pub(super) enum ConstValue {
    Concrete(Tensor),
    /// At least one element depends on a symbolic dim.
    Symbolic(Vec<Ratio>, Shape),
}

impl ConstValue {
    fn new(elements: Vec<Ratio>, dtype: DType, shape: Shape) -> Option<Self> {
        let fixed = elements.iter().map(|x| x.numerator.fixed());
        let Some(numerators) = fixed.collect::<Option<Vec<i64>>>() else {
            return Some(Self::Symbolic(elements, shape));
        };
        let numbers = match dtype.is_float() {
            true => {
                Tensor::from_fn(shape, |i| numerators[i] as f64 / elements[i].denominator as f64)
            }
            false => Tensor::from_vec(numerators, shape),
        };
        numbers.ok()?.cast(dtype).ok().map(Self::Concrete)
    }

    /// Returns the elements as dims, rounded towards zero.
    pub(super) fn to_dims(&self) -> Result<Vec<Dim>> {
        Ok(match self {
            Self::Concrete(numbers) => numbers.cast(I64)?.iter::<i64>()?.map(Dim::from).collect(),
            Self::Symbolic(elements, _) => elements
                .iter()
                .map(|x| div_toward_zero(x.numerator, x.denominator.into()))
                .collect(),
        })
    }

    pub(super) fn to_f64_vec(&self) -> Result<Vec<f64>> {
        Ok(require_some(self.as_tensor(), "values that depend on no symbolic dim")?
            .cast(F64)?
            .to_vec()?)
    }

    fn as_tensor(&self) -> Option<&Tensor> {
        if let Self::Concrete(numbers) = self { Some(numbers) } else { None }
    }

    fn shape(&self) -> &Shape {
        match self {
            Self::Concrete(numbers) => numbers.shape(),
            Self::Symbolic(_, shape) => shape,
        }
    }

    fn to_ratios(&self) -> Option<Vec<Ratio>> {
        match self {
            Self::Symbolic(elements, _) => Some(elements.clone()),
            Self::Concrete(numbers) if numbers.dtype().is_float() => {
                self.to_f64_vec().ok()?.into_iter().map(Ratio::approximate_f32).collect()
            }
            Self::Concrete(_) => Some(self.to_dims().ok()?.into_iter().map(Ratio::from).collect()),
        }
    }
}

/// A dim divided by a positive integer, which represents a float in shape arithmetic.
#[derive(Clone, Copy)]
pub(super) struct Ratio {
    pub(super) numerator: Dim,
    pub(super) denominator: i64,
}

impl Ratio {
    /// Returns the simplest fraction that equals `number` as an f32, so that 0.7 * 10 is 7, not 6.
    pub(super) fn approximate_f32(number: f64) -> Option<Self> {
        // Any f32 above 2^-16 is a fraction over one of these powers of two.
        (1..=4096).chain((13..=40).map(|power| 1 << power)).find_map(|denominator: i64| {
            let numerator = (number * denominator as f64).round() as i64;
            let is_same = (numerator as f64 / denominator as f64) as f32 == number as f32;
            is_same.then(|| Self { numerator: numerator.into(), denominator })
        })
    }
}

impl From<Dim> for Ratio {
    fn from(numerator: Dim) -> Self {
        Self { numerator, denominator: 1 }
    }
}

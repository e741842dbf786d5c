//! The builder methods of a region, and queries on its steps.

use smallvec::SmallVec;
use tensor_core::DType;

use super::step::{RegionStep, StepKind};
use super::{Access, AffineMap, AxisSet, ElementwiseOp, Value};
use crate::op::{BinaryOp, ReduceOp, UnaryOp};

pub(super) type PerAxis<T> = SmallVec<T, 4>;
pub(super) type PerStep<T> = SmallVec<T, 6>;

/// A loop nest, and the steps that run at each of its points. A value that is invariant along some
/// axes is computed less often.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Region {
    pub dtype: DType,
    pub dims: PerAxis<usize>,
    pub accesses: SmallVec<Access, 4>,
    pub steps: PerStep<RegionStep>,
    /// The index and length of each operand that must be zero-initialized.
    pub(super) zeroed_operands: Vec<(usize, usize)>,
}

impl Region {
    /// Creates a region that computes in `dtype`, `f32` or `f64`. `dims` may be in any order, and
    /// each must be greater than 1.
    pub fn new(dtype: DType, dims: impl IntoIterator<Item = usize>) -> Self {
        let dims: PerAxis<_> = dims.into_iter().collect();
        assert!(
            dims.len() < AxisSet::CAPACITY && dims.iter().all(|&len| len > 1),
            "`dims` must be fewer than {} sizes greater than 1, got {dims:?}",
            AxisSet::CAPACITY
        );
        Self {
            dtype,
            dims,
            accesses: SmallVec::new(),
            steps: SmallVec::new(),
            zeroed_operands: Vec::new(),
        }
    }

    pub(super) fn push_step(&mut self, kind: StepKind, operands: &[Value]) -> Value {
        self.steps.push(RegionStep { kind, operands: SmallVec::from(operands) });
        Value(self.steps.len() - 1)
    }

    pub(super) fn add_access(&mut self, access: Access) -> usize {
        debug_assert!(access.maps().all(|map| map.strides.len() == self.dims.len()));
        self.accesses.push(access);
        self.accesses.len() - 1
    }

    /// Loads elements of any dtype, and converts them to the region's dtype.
    pub fn load(&mut self, access: Access) -> Value {
        let access = self.add_access(access);
        self.push_step(StepKind::Load(access), &[])
    }

    /// Adds a scalar constant.
    pub fn literal(&mut self, value: f64) -> Value {
        self.push_step(StepKind::Literal(value.to_bits()), &[])
    }

    /// Applies `elementwise_op` to `operands`, whose count must equal its arity.
    pub fn apply(&mut self, elementwise_op: ElementwiseOp, operands: &[Value]) -> Value {
        assert_eq!(
            operands.len(),
            elementwise_op.arity(),
            "wrong `operands` count for {elementwise_op:?}"
        );
        match elementwise_op {
            // A multiply can be merged with adjacent steps.
            ElementwiseOp::Unary(UnaryOp::Square) => {
                self.apply(ElementwiseOp::Binary(BinaryOp::Mul), &[operands[0]; 2])
            }
            ElementwiseOp::Binary(BinaryOp::Div)
                if let Some(reciprocal) = self.find_exact_reciprocal(operands[1]) =>
            {
                let factor = self.literal(reciprocal);
                self.apply(ElementwiseOp::Binary(BinaryOp::Mul), &[operands[0], factor])
            }
            _ => self.push_step(StepKind::Apply(elementwise_op), operands),
        }
    }

    /// Returns the reciprocal of `value` if that is a literal power of two, and both are normal f32s.
    fn find_exact_reciprocal(&self, value: Value) -> Option<f64> {
        let StepKind::Literal(bits) = self.steps[value.0].kind else { return None };
        let (literal, is_power_of_two) =
            (f64::from_bits(bits), bits.trailing_zeros() >= f64::MANTISSA_DIGITS - 1);
        let is_normal = [literal, literal.recip()].iter().all(|&x| (x as f32).is_normal());
        (self.dtype.is_float() && is_power_of_two && is_normal).then(|| literal.recip())
    }

    /// Rounds `value` as a store to `dtype`, `f16` or `bf16`, would.
    pub fn round(&mut self, value: Value, dtype: DType) -> Value {
        self.push_step(StepKind::Round(dtype), &[value])
    }

    /// Reduces `value` along `axes`. The result is broadcast along them, and any step may use it.
    pub fn reduce(&mut self, op: ReduceOp, value: Value, axes: AxisSet) -> Value {
        if axes.is_empty() { value } else { self.push_step(StepKind::Reduce(op, axes), &[value]) }
    }

    /// Stores `value`, converted to the dtype of `access`. `access` must be affine, and must vary
    /// along each axis along which `value` varies.
    pub fn store(&mut self, value: Value, access: Access) {
        assert!(access.is_affine(), "`access` must be affine, got {access:?}");
        let access = self.add_access(access);
        self.push_step(StepKind::Store(access), &[value]);
    }

    /// Adds `value`, at each point of `axes`, through `access` to a contiguous operand of `len`
    /// zeros in the region's dtype. Only points that differ along `colliding` may address the same
    /// element.
    pub fn scatter(
        &mut self,
        value: Value,
        access: Access,
        len: usize,
        [axes, colliding]: [AxisSet; 2],
    ) {
        assert_eq!(access.dtype, self.dtype, "`access` must have the region's dtype");
        self.zeroed_operands.push((access.operand, len));
        let access = self.add_access(access);
        self.push_step(StepKind::Scatter { access, axes, colliding }, &[value]);
    }

    /// Adds an axis of size `len`, with stride 0 in every access, and returns its index.
    pub fn add_axis(&mut self, len: usize) -> usize {
        self.accesses
            .iter_mut()
            .flat_map(Access::affine_maps_mut)
            .for_each(|map| map.strides.push(0));
        self.dims.push(len);
        self.dims.len() - 1
    }

    /// Returns an empty region with the same dtype and axes.
    pub(super) fn clone_without_steps(&self) -> Self {
        Self {
            dtype: self.dtype,
            dims: self.dims.clone(),
            accesses: SmallVec::new(),
            steps: SmallVec::new(),
            zeroed_operands: Vec::new(),
        }
    }

    /// Returns the product of the sizes of `axes`.
    pub fn point_count(&self, axes: AxisSet) -> usize {
        axes.iter().fold(1, |count, axis| count.saturating_mul(self.dims[axis]))
    }

    pub fn all_axes(&self) -> AxisSet {
        (0..self.dims.len()).collect()
    }

    /// Returns the map of a contiguous row-major tensor over `axes`.
    pub fn contiguous_map(&self, axes: AxisSet) -> AffineMap {
        let stride = |axis: usize| match axes.contains(axis) {
            true => self.point_count(axes.iter().filter(|&inner| inner > axis).collect()) as isize,
            false => 0,
        };
        AffineMap::new(0, (0..self.dims.len()).map(stride))
    }

    /// Returns, for each step, the axes along which its result varies or over which it writes.
    pub fn compute_step_axes(&self) -> PerStep<AxisSet> {
        let mut step_axes = PerStep::<AxisSet>::new();
        for step in &self.steps {
            let operands =
                step.operands.iter().fold(AxisSet::EMPTY, |axes, x| axes | step_axes[x.0]);
            step_axes.push(match step.kind {
                StepKind::Reduce(_, axes) => operands - axes,
                StepKind::Scatter { axes, .. } => axes,
                StepKind::Load(access) | StepKind::Store(access) => self.accesses[access].axes(),
                _ => operands,
            });
        }
        step_axes
    }

    /// Returns the axes that `step` iterates over, given the result of [`Self::compute_step_axes`].
    pub(super) fn get_iteration_axes(&self, step: usize, step_axes: &[AxisSet]) -> AxisSet {
        match self.steps[step].kind {
            StepKind::Reduce(_, axes) | StepKind::Accumulate { axes, .. } => step_axes[step] | axes,
            _ => step_axes[step],
        }
    }

    /// Returns whether the only use of `reduction` is a store that is invariant along `axes`.
    fn is_reduction_only_stored(&self, reduction: usize, axes: AxisSet) -> bool {
        let mut readers =
            self.steps[reduction..].iter().filter(|step| step.operands.contains(&Value(reduction)));
        match (readers.next().map(|step| step.kind), readers.next()) {
            (Some(StepKind::Store(access)), None) => !self.accesses[access].axes().intersects(axes),
            _ => false,
        }
    }

    /// Returns the step index and the axes of each reduction.
    pub fn reductions(&self) -> impl Iterator<Item = (usize, AxisSet)> {
        self.steps.iter().enumerate().filter_map(|(index, step)| match step.kind {
            StepKind::Reduce(_, axes) => Some((index, axes)),
            _ => None,
        })
    }

    /// Returns the reductions whose results feed further computation, so a tile must span their
    /// axes.
    pub(super) fn find_intermediate_reductions(&self) -> impl Iterator<Item = (usize, AxisSet)> {
        self.reductions().filter(|&(index, axes)| !self.is_reduction_only_stored(index, axes))
    }

    /// Returns a rewritten copy. `replace` gets each step's index and new operands, and returns
    /// `None` to copy the step, or its replacement value (arbitrary for a step without a result).
    pub fn rewrite_steps(
        &self,
        mut replace: impl FnMut(&mut Self, usize, &[Value]) -> Option<Value>,
    ) -> Self {
        let (mut region, mut new_values) = (self.clone_without_steps(), PerStep::<Value>::new());
        for (index, step) in self.steps.iter().enumerate() {
            let operands: PerAxis<_> = step.operands.iter().map(|x| new_values[x.0]).collect();
            new_values.push(replace(&mut region, index, &operands).unwrap_or_else(|| {
                let mut kind = step.kind;
                if let Some(access) = kind.access_mut() {
                    *access = region.add_access(self.accesses[*access].clone());
                }
                region.push_step(kind, &operands)
            }));
        }
        region
    }

    /// Returns a copy with only the writes that satisfy `should_keep`, and their dependencies.
    pub fn retain_writes(&self, should_keep: impl Fn(usize) -> bool) -> Self {
        let mut needed: Vec<_> = (0..self.steps.len())
            .map(|step| self.steps[step].kind.is_write() && should_keep(step))
            .collect();
        for (index, step) in self.steps.iter().enumerate().rev() {
            if needed[index] {
                step.operands.iter().for_each(|operand| needed[operand.0] = true);
            }
        }
        self.rewrite_steps(|_, step, _| (!needed[step]).then_some(Value::NONE))
    }
}

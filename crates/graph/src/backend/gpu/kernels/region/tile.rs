//! Evaluates the steps of a region on a thread's tile of points.

use rustc_hash::FxHashMap;
use tensor_core::DType;
use tensor_ops::kernel::{Access, AffineMap, ElementwiseOp, Region, StepKind};

use super::tiling::{Digit, TileGrid};
use crate::backend::gpu::ir::{Array, Builder, Memory, Type, Value, apply_elementwise};
use crate::backend::gpu::kernels::tensor::{Point, find_aligned_width, unflatten};
use crate::backend::gpu::kernels::{KernelRequest, RuntimeCheck};
use crate::ir::BinaryOp;

/// Integer literals in this range may be the values of symbolic dimensions, such as the divisor of a
/// mean. Smaller ones are left to the compiler, which simplifies their products and powers.
const SIZE_LITERALS: std::ops::Range<f64> = 4.0..(1 << 29) as f64;

/// The points that one thread has in registers.
#[derive(Clone)]
pub(super) struct Tile<'b> {
    /// The indices of the first element.
    origin: Point<'b>,
    /// Loads give zero, and stores are skipped, if this is false.
    pub(super) is_valid: Value<'b>,
    /// The value of each step at each element. It is empty until the step is evaluated.
    pub(super) values: Vec<Vec<Value<'b>>>,
}

/// A [`TileGrid`] with its sizes declared in a kernel.
pub(super) struct DeclaredGrid<'a, 'b> {
    grid: &'a TileGrid,
    extents: Point<'b>,
}

impl<'a, 'b> DeclaredGrid<'a, 'b> {
    pub(super) fn new(builder: &'b Builder, grid: &'a TileGrid) -> Self {
        // The first digit's extent is never used.
        let declare = |(index, digit): (usize, &Digit)| {
            if index == 0 { builder.index(0) } else { builder.size(digit.extent) }
        };
        Self { grid, extents: grid.digits.iter().enumerate().map(declare).collect() }
    }
}

impl<'b> Tile<'b> {
    /// Returns tile `index` of `grid` within this one, with the values evaluated so far.
    pub(super) fn advance(
        &self,
        grid: &DeclaredGrid<'_, 'b>,
        index: Value<'b>,
        is_valid: Value<'b>,
    ) -> Self {
        let mut tile = Self { is_valid: self.is_valid & is_valid, ..self.clone() };
        for (digit, position) in grid.grid.digits.iter().zip(unflatten(index, &grid.extents)) {
            tile.origin[digit.axis] = tile.origin[digit.axis] + position * digit.stride;
        }
        for &(axis, len) in &grid.grid.padded {
            tile.is_valid = tile.is_valid & tile.origin[axis].less(index.builder.size(len));
        }
        tile
    }
}

/// An [`AffineMap`] with its sizes declared in a kernel.
struct DeclaredMap<'b> {
    start: Value<'b>,
    strides: Point<'b>,
}

impl<'b> DeclaredMap<'b> {
    fn new(builder: &'b Builder, map: &AffineMap, region: &Region) -> Self {
        let axes = map.strides.iter().zip(&region.dims);
        let extents = axes.map(|(stride, &len)| stride.unsigned_abs().saturating_mul(len));
        builder.reserve_index(extents.fold(map.start.unsigned_abs(), usize::saturating_add));
        let strides = map.strides.iter().map(|&stride| builder.stride(stride)).collect();
        Self { start: builder.stride(map.start), strides }
    }

    /// Evaluates the map at `element`, which is relative to the origin of `tile`.
    fn evaluate(&self, tile: &Tile<'b>, element: &[usize]) -> Value<'b> {
        let origin = self.strides.iter().zip(&tile.origin).map(|(&stride, &index)| stride * index);
        let within = self.strides.iter().zip(element).map(|(&stride, &index)| stride * index);
        origin.chain(within).fold(self.start, |sum, term| sum + term)
    }
}

/// An [`Access`] with its sizes declared in a kernel.
struct DeclaredAccess<'b> {
    array: Array,
    element: DeclaredMap<'b>,
    /// Each coordinate, and its exclusive upper bound.
    bounds: Vec<(DeclaredMap<'b>, Value<'b>)>,
    /// The indices, their map, their stride and their exclusive upper bound.
    lookup: Option<(Array, DeclaredMap<'b>, Value<'b>, Value<'b>)>,
    /// The axis along which it takes several elements at once, and their count.
    vector: Option<(usize, usize)>,
}

pub(super) struct Evaluator<'a, 'b> {
    pub(super) builder: &'b Builder,
    pub(super) region: &'a Region,
    accesses: Vec<DeclaredAccess<'b>>,
    /// The value of each literal, keyed by its bits.
    literals: FxHashMap<u64, Value<'b>>,
    /// The indices of each element of a tile, relative to its origin.
    elements: Vec<Vec<usize>>,
}

impl<'a, 'b> Evaluator<'a, 'b> {
    /// Creates an evaluator for tiles that span `widths`: some axes, each with its width.
    pub(super) fn new(
        builder: &'b Builder,
        request: KernelRequest<'_>,
        region: &'a Region,
        widths: &[(usize, usize)],
    ) -> Self {
        let mut elements = vec![vec![0; region.dims.len()]];
        for &(axis, width) in widths {
            elements =
                elements.iter().flat_map(|element| vary_index(element, axis, width)).collect();
        }
        let declare_map = |map| DeclaredMap::new(builder, map, region);
        let declare = |access: &'a Access| DeclaredAccess {
            array: Array { memory: Memory::Operand(access.operand), dtype: access.dtype },
            element: declare_map(&access.element),
            bounds: (access.bounds.iter())
                .map(|bound| (declare_map(&bound.coordinate), builder.size(bound.len)))
                .collect(),
            lookup: access.lookup.as_ref().map(|lookup| {
                builder.reserve_index(lookup.len.saturating_mul(lookup.stride.unsigned_abs()));
                let indices = Array { memory: Memory::Operand(lookup.operand), dtype: DType::I64 };
                (
                    indices,
                    declare_map(&lookup.element),
                    builder.stride(lookup.stride),
                    builder.size(lookup.len),
                )
            }),
            vector: widths
                .iter()
                .find_map(|&(axis, width)| find_vector(request, access, axis, width)),
        };
        let declare_literal = |kind| {
            let StepKind::Literal(bits) = kind else { return None };
            let value = f64::from_bits(bits);
            let may_be_size = !builder.options.has_static_sizes
                && value.fract() == 0.0
                && SIZE_LITERALS.contains(&value);
            Some((
                bits,
                if may_be_size {
                    builder.size(value as usize)
                } else {
                    builder.float(region.dtype, value)
                },
            ))
        };
        let literals = region.steps.iter().filter_map(|step| declare_literal(step.kind)).collect();
        Self {
            builder,
            region,
            accesses: region.accesses.iter().map(declare).collect(),
            literals,
            elements,
        }
    }

    pub(super) fn create_origin(&self) -> Tile<'b> {
        Tile {
            origin: vec![self.builder.index(0); self.region.dims.len()],
            is_valid: self.builder.boolean(true),
            values: vec![Vec::new(); self.region.steps.len()],
        }
    }

    /// Evaluates `target`, and the steps that it needs, at each element of `tile`.
    pub(super) fn evaluate(&self, tile: &mut Tile<'b>, target: usize) -> Vec<Value<'b>> {
        let steps = &self.region.steps;
        let mut is_needed = vec![false; target + 1];
        is_needed[target] = true;
        for step in (0..=target).rev() {
            is_needed[step] &= tile.values[step].is_empty();
            if is_needed[step] {
                steps[step].operands.iter().for_each(|operand| is_needed[operand.0] = true);
            }
        }
        for step in (0..=target).filter(|&step| is_needed[step]) {
            let elements = 0..self.elements.len();
            tile.values[step] =
                elements.map(|element| self.evaluate_element(tile, step, element)).collect();
        }
        tile.values[target].clone()
    }

    fn evaluate_element(&self, tile: &Tile<'b>, step: usize, element: usize) -> Value<'b> {
        let (dtype, step) = (self.region.dtype, &self.region.steps[step]);
        let operands: Vec<_> = step.operands.iter().map(|x| tile.values[x.0][element]).collect();
        match step.kind {
            StepKind::Literal(bits) => self.literals[&bits].convert(dtype),
            StepKind::Load(access) => {
                self.load(tile, access, &self.elements[element]).convert(dtype)
            }
            StepKind::Round(half) => operands[0].convert(half).convert(dtype),
            StepKind::Apply(op) => {
                if let Some(op) = match_checked_op(step.kind, dtype) {
                    let rhs = operands[1];
                    let is_allowed =
                        if op == BinaryOp::Pow { rhs.greater_equal(0) } else { rhs.not_equal(0) };
                    self.builder.require(is_allowed | !tile.is_valid, rhs);
                }
                apply_elementwise(op, &operands)
            }
            other => unreachable!("expected a step that a single thread computes, got {other:?}"),
        }
    }

    /// Loads one element, through its vector. An out-of-range index reads padding here, and a
    /// separate check reports it.
    fn load(&self, tile: &Tile<'b>, access: usize, element: &[usize]) -> Value<'b> {
        let access = &self.accesses[access];
        let (mut first, mut lane, mut width) = (element.to_vec(), 0, 1);
        if let Some((axis, vector_width)) = access.vector {
            (lane, width) = (element[axis] % vector_width, vector_width);
            first[axis] -= lane;
        }
        let bounds =
            access.bounds.iter().map(|(map, len)| map.evaluate(tile, &first).is_within(*len));
        let mut predicate = bounds.fold(tile.is_valid, |all, is_inside| all & is_inside);
        let mut offset = access.element.evaluate(tile, &first);
        if let Some((indices, map, stride, len)) = &access.lookup {
            let index =
                self.builder.load_vector(*indices, map.evaluate(tile, &first), 1, predicate)[0];
            predicate = predicate & index.is_within(len.convert(DType::I64));
            offset = offset + predicate.select(index, 0).convert(Type::Index) * *stride;
        }
        self.builder.load_vector(access.array, offset, width, predicate)[lane]
    }

    /// Performs the store `step`, whose operand is evaluated, at `extra_offset` from its address.
    pub(super) fn store(&self, tile: &Tile<'b>, step: usize, extra_offset: Value<'b>) {
        let step = &self.region.steps[step];
        let (StepKind::Store(access) | StepKind::Accumulate { access, .. }) = step.kind else {
            unreachable!("expected a store, got {step:?}")
        };
        let (axes, access) = (self.region.accesses[access].axes(), &self.accesses[access]);
        let is_first_of_vector = |element: &&Vec<usize>| {
            (0..element.len()).all(|axis| axes.contains(axis) || element[axis] == 0)
                && access.vector.is_none_or(|(axis, width)| element[axis].is_multiple_of(width))
        };
        let get_value = |element: Vec<usize>| {
            let index = self.elements.iter().position(|other| *other == element);
            tile.values[step.operands[0].0][index.expect("a vector is within its tile")]
        };
        self.builder.run_if(tile.is_valid, || {
            for first in self.elements.iter().filter(is_first_of_vector) {
                let values: Vec<_> = match access.vector {
                    Some((axis, width)) => vary_index(first, axis, width).map(get_value).collect(),
                    None => vec![get_value(first.clone())],
                };
                self.builder.store(
                    access.array,
                    access.element.evaluate(tile, first) + extra_offset,
                    &values,
                );
            }
        });
    }
}

/// Runs the elementwise `region` at one `point`. A load of the kernel's first output gives `result`.
pub(in crate::backend::gpu::kernels) fn write_at_point<'b>(
    request: KernelRequest<'_>,
    region: &Region,
    point: &[Value<'b>],
    result: Value<'b>,
) {
    let evaluator = Evaluator::new(result.builder, request, region, &[]);
    let mut tile = Tile { origin: point.to_vec(), ..evaluator.create_origin() };
    let (writes, others): (Vec<_>, Vec<_>) =
        (0..region.steps.len()).partition(|&step| region.steps[step].kind.is_write());
    for step in others {
        match region.steps[step].kind {
            StepKind::Load(access) if region.accesses[access].operand == request.inputs.len() => {
                tile.values[step] = vec![result.convert(region.dtype)];
            }
            _ => _ = evaluator.evaluate(&mut tile, step),
        }
    }
    writes.into_iter().for_each(|step| evaluator.store(&tile, step, result.builder.index(0)));
}

/// Returns `first`, and the `count - 1` elements that follow it along `axis`.
fn vary_index(first: &[usize], axis: usize, count: usize) -> impl Iterator<Item = Vec<usize>> {
    (0..count).map(move |step| {
        let mut element = first.to_vec();
        element[axis] += step;
        element
    })
}

/// Returns the axis and the width of the vectors of `access` in a tile of `tile_width` along `axis`.
/// Each vector must be aligned, and all padding or none.
fn find_vector(
    request: KernelRequest<'_>,
    access: &Access,
    axis: usize,
    tile_width: usize,
) -> Option<(usize, usize)> {
    let mut offsets = vec![tile_width as isize];
    let mut require_contiguous = |map: &AffineMap, end: isize| {
        let others = (0..map.strides.len()).filter(|&other| other != axis);
        offsets.extend(others.map(|other| map.strides[other]).chain([map.start, end]));
        (map.strides[axis] == 1).then_some(())
    };
    require_contiguous(&access.element, access.lookup.as_ref().map_or(0, |lookup| lookup.stride))?;
    for bound in access.bounds.iter().filter(|bound| bound.coordinate.strides[axis] != 0) {
        require_contiguous(&bound.coordinate, bound.len as isize)?;
    }
    let width =
        find_aligned_width(request.options, request.operands().nth(access.operand)?, offsets);
    let has_one_index = access.lookup.iter().all(|lookup| lookup.element.strides[axis] == 0);
    (width > 1 && has_one_index).then_some((axis, width))
}

/// Returns the op of `step`, if it fails on some right operands of `dtype`.
fn match_checked_op(step: StepKind, dtype: DType) -> Option<BinaryOp> {
    use BinaryOp::{Div, Mod, Pow, Rem};
    match step {
        StepKind::Apply(ElementwiseOp::Binary(op @ (Div | Rem | Mod | Pow)))
            if dtype.is_integer() =>
        {
            Some(op)
        }
        _ => None,
    }
}

pub(super) fn find_runtime_check(region: &Region) -> Option<RuntimeCheck> {
    let op = region.steps.iter().find_map(|step| match_checked_op(step.kind, region.dtype));
    op.map(RuntimeCheck::RightOperand)
}

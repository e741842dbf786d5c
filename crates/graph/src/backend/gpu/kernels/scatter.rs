//! Scatters without atomics: each output element gathers its own updates, in a fixed order.

use std::ops::Range;

use tensor_core::{DType, Shape};

use super::group::{COALESCED_THREADS, Group, GroupLayout};
use super::tensor::{
    Tensor, declare_dims, find_row_width, for_each_point, replace_index, scale_last_index,
    unflatten,
};
use super::{GeneratedKernel, KernelRequest};
use crate::ScatterMode;
use crate::backend::gpu::ir::{Builder, Type, Value, Variable, combine, get_identity};
use crate::ir::ReduceOp;
use crate::optimize::fuse::compute_dtype;
use crate::plan::BufferView;

/// Longer float sums accumulate in f64 to limit rounding error.
const MAX_F32_SUM_LEN: usize = 4096;
/// The updates that a thread loads at once.
const UNROLL: usize = 8;
const MAX_CHUNK_LEN: usize = 4;
/// One thread can reduce this many updates in about the time of a launch.
const MAX_UNTILED_UPDATES: usize = 256;
const MIN_TILE_LEN: usize = 32;

/// The inputs of a scatter's kernels, which have the output's rank.
#[derive(Clone)]
pub(crate) struct ScatterInputs<T> {
    /// The index of each update along the axis. Other axes may be broadcast.
    pub(crate) indices: T,
    pub(crate) updates: T,
    /// `None` if it is zeros.
    pub(crate) base: Option<T>,
    /// If the updates are a fused gather, the index of each one in `updates`.
    pub(crate) sources: Option<T>,
    /// The permutation that sorts the indices, and the start of each index's segment in it. Without
    /// them, each output element searches all indices.
    pub(crate) segments: Option<[T; 2]>,
    /// See [`Scatter::generate_tile_partials`].
    pub(crate) tile_partials: Option<T>,
}

const BASE_OPERAND: usize = 2;

impl<T> ScatterInputs<T> {
    /// Maps the inputs in the order of the operands.
    fn map<U>(&self, mut f: impl FnMut(&T) -> U) -> ScatterInputs<U> {
        ScatterInputs {
            indices: f(&self.indices),
            updates: f(&self.updates),
            base: self.base.as_ref().map(&mut f),
            sources: self.sources.as_ref().map(&mut f),
            segments: self.segments.as_ref().map(|pair| pair.each_ref().map(&mut f)),
            tile_partials: self.tile_partials.as_ref().map(f),
        }
    }
}

impl ScatterInputs<BufferView> {
    pub(crate) fn list_operands(&self) -> Vec<BufferView> {
        let mut operands = Vec::new();
        self.map(|view| operands.push(view.clone()));
        operands
    }
}

#[derive(Clone)]
pub(crate) struct Scatter {
    pub(crate) axis: usize,
    pub(crate) mode: ScatterMode,
    pub(crate) inputs: ScatterInputs<BufferView>,
}

impl Scatter {
    pub(crate) fn update_count(&self) -> usize {
        self.inputs.indices.layout.shape()[self.axis]
    }

    /// Returns the number of sorted updates in a tile, if tiles are worth their launch. It about
    /// minimizes the terms of an index that has all updates.
    pub(crate) fn select_tile_len(&self) -> Option<usize> {
        let is_reduced = self.mode != ScatterMode::Replace && self.inputs.segments.is_some();
        (is_reduced && self.update_count() > MAX_UNTILED_UPDATES)
            .then(|| (self.update_count().isqrt() / 4).max(MIN_TILE_LEN))
    }

    pub(crate) fn select_accumulation_dtype(&self) -> DType {
        let (count, dtype) = (self.update_count(), self.inputs.updates.dtype);
        let max_reduction_len = self.select_tile_len().map_or(count, |len| count / len + 2 * len);
        match compute_dtype(dtype) {
            Some(_) if self.mode == ScatterMode::Add && max_reduction_len > MAX_F32_SUM_LEN => {
                DType::F64
            }
            float_dtype => float_dtype.unwrap_or(dtype),
        }
    }

    /// Returns the adjacent elements of `out` that one thread computes, and the shape in such chunks.
    fn split_into_chunks(&self, request: KernelRequest<'_>) -> (usize, Shape) {
        let (out, ScatterInputs { indices, sources, .. }) = (&request.outputs[0], &self.inputs);
        let (mut shape, last_axis) = (out.layout.shape().clone(), out.layout.rank() - 1);
        let shares_indices = self.axis < last_axis
            && sources.iter().chain([indices]).all(|view| view.layout.shape()[last_axis] == 1);
        let max_len = if shares_indices { MAX_CHUNK_LEN } else { 1 };
        let chunk_len = find_row_width(request.options, out).min(max_len);
        shape[last_axis] /= chunk_len;
        (chunk_len, shape)
    }

    /// Generates a kernel that reduces each tile of the sorted updates that has only one index, so
    /// that a frequent index takes little longer than the others. Here `indices` must be sorted.
    pub(crate) fn generate_tile_partials(&self, request: KernelRequest<'_>) -> GeneratedKernel {
        let tile_len = self.select_tile_len().expect("the scatter has tiles");
        let (chunk_len, shape) = self.split_into_chunks(request);
        request.generate(|builder| {
            let (inputs, out) = self.declare_operands(builder, request);
            for_each_point(builder, &shape, |point| {
                let point = &scale_last_index(point, chunk_len);
                let updates = Updates { scatter: self, inputs: &inputs, point, chunk_len };
                let start = point[self.axis] * builder.size(tile_len);
                let end = start + builder.size(tile_len);
                let [first, last] = [start, end - 1].map(|x| updates.load_at(&inputs.indices, x));
                builder.run_if(first.equal(last), || {
                    let accumulators = updates.declare_accumulators();
                    builder.run_for(start..end, 1, UNROLL, |position| {
                        accumulators
                            .accumulate(updates.load_update(updates.locate_update(position)));
                    });
                    out.store_row(point, &accumulators.get());
                });
            })
        })
    }

    pub(crate) fn generate(&self, request: KernelRequest<'_>) -> GeneratedKernel {
        let kernel = self.generate_variant(request, false);
        let out = &request.outputs[0].layout;
        if self.inputs.base.is_none() || self.update_count() >= out.shape()[self.axis] {
            return kernel;
        }
        let update_len = out.len() / out.shape()[self.axis] * self.update_count();
        GeneratedKernel {
            in_place: vec![[request.inputs.len(), BASE_OPERAND]],
            in_place_variant: Some(Box::new(GeneratedKernel {
                traffic_bytes: request.count_traffic_bytes(update_len),
                ..self.generate_variant(request, true)
            })),
            ..kernel
        }
    }

    /// Generates a kernel with a thread group per chunk of the output. If `is_in_place`, it has a thread
    /// per chunk of the updates instead, and the last update of each output chunk computes that.
    fn generate_variant(&self, request: KernelRequest<'_>, is_in_place: bool) -> GeneratedKernel {
        let (axis, is_replaced) = (self.axis, self.mode == ScatterMode::Replace);
        let (chunk_len, mut shape) = self.split_into_chunks(request);
        let layout = if is_in_place || is_replaced {
            GroupLayout::from_adjacent_lanes(1)
        } else {
            let segment_count = if self.inputs.segments.is_some() { shape[axis] } else { 1 };
            let size = [shape.iter().product(), self.update_count() / segment_count];
            GroupLayout::for_columns(request.options, size, COALESCED_THREADS)
        };
        if is_in_place {
            shape[axis] = self.update_count();
        }
        request.generate(|builder| {
            let (inputs, out) = self.declare_operands(builder, request);
            let group = Group::new(builder, layout, shape.iter().product(), 1);
            let source = unflatten(group.point, &declare_dims(builder, &shape));
            let source = scale_last_index(&source, chunk_len);
            let (mut point, mut has_point) = (source.clone(), group.has_point);
            if is_in_place {
                let index = inputs.indices.load(&source);
                has_point = has_point & index.is_within(out.dims[axis].convert(DType::I64));
                point[axis] = has_point.select(index, 0).convert(Type::Index);
            }
            let updates = Updates { scatter: self, inputs: &inputs, point: &point, chunk_len };
            let last = (is_in_place || is_replaced).then(|| updates.find_last());
            if let Some(last) = last.filter(|_| is_in_place) {
                has_point = has_point & last.equal(source[axis]);
            }
            let load_base =
                || inputs.base.iter().flat_map(|base| base.load_row(&point, chunk_len, has_point));
            if let Some(last) = last.filter(|_| is_replaced) {
                let mut values = updates.load_update(last.max(0));
                for (value, base) in values.iter_mut().zip(load_base()) {
                    *value = last.greater_equal(0).select(*value, base);
                }
                builder.run_if(has_point, || out.store_row(&point, &values));
                return group.grid;
            }

            let accumulators = updates.declare_accumulators();
            builder
                .run_if(has_point, || updates.reduce_into(&accumulators, group.lane, layout.lanes));
            let mut values = group.reduce_each(accumulators.op, &accumulators.get());
            group.run_in_leader(|| {
                for (value, base) in values.iter_mut().zip(load_base()) {
                    *value = combine(accumulators.op, base.convert(value.ty()), *value);
                }
                builder.run_if(has_point, || out.store_row(&point, &values));
            });
            group.grid
        })
    }

    fn declare_operands<'b>(
        &self,
        builder: &'b Builder,
        request: KernelRequest<'_>,
    ) -> (ScatterInputs<Tensor<'b>>, Tensor<'b>) {
        let mut tensors = request.declare_tensors(builder).into_iter();
        let mut take_tensor = || tensors.next().expect("the request has the scatter's operands");
        (self.inputs.map(|_| take_tensor()), take_tensor())
    }
}

/// The reductions of one chunk.
struct Accumulators<'b> {
    op: ReduceOp,
    variables: Vec<Variable<'b>>,
}

impl<'b> Accumulators<'b> {
    fn accumulate(&self, values: Vec<Value<'b>>) {
        for (variable, value) in self.variables.iter().zip(values) {
            let total = variable.get();
            variable.set(combine(self.op, total, value.convert(total.ty())));
        }
    }

    fn get(&self) -> Vec<Value<'b>> {
        self.variables.iter().map(|variable| variable.get()).collect()
    }
}

/// The updates of the chunk at one point of the output.
struct Updates<'a, 'b> {
    scatter: &'a Scatter,
    inputs: &'a ScatterInputs<Tensor<'b>>,
    point: &'a [Value<'b>],
    chunk_len: usize,
}

impl<'b> Updates<'_, 'b> {
    fn builder(&self) -> &'b Builder {
        self.inputs.indices.builder
    }

    fn declare_accumulators(&self) -> Accumulators<'b> {
        let op = if self.scatter.mode == ScatterMode::Max { ReduceOp::Max } else { ReduceOp::Sum };
        let dtype = self.scatter.select_accumulation_dtype();
        // Only adding -0 leaves every base unchanged.
        let identity = match op == ReduceOp::Sum && dtype.is_float() && self.inputs.base.is_some() {
            true => self.builder().float(dtype, -0.0),
            false => get_identity(self.builder(), op, dtype),
        };
        let variables = (0..self.chunk_len).map(|_| self.builder().variable(identity)).collect();
        Accumulators { op, variables }
    }

    /// Loads the element of `tensor` with this index along the axis.
    fn load_at(&self, tensor: &Tensor<'b>, index: Value<'b>) -> Value<'b> {
        tensor.load(&replace_index(self.point, self.scatter.axis, index))
    }

    fn load_chunk_at(&self, tensor: &Tensor<'b>, index: Value<'b>) -> Vec<Value<'b>> {
        let point = replace_index(self.point, self.scatter.axis, index);
        tensor.load_row(&point, self.chunk_len, self.builder().boolean(true))
    }

    fn load_update(&self, update: Value<'b>) -> Vec<Value<'b>> {
        let ScatterInputs { updates, sources, .. } = self.inputs;
        let index = sources.as_ref().map_or(update, |sources| {
            // Kernels still run after the check of these indices has failed.
            let (index, len) = (self.load_at(sources, update), updates.dims[self.scatter.axis]);
            index.is_within(len.convert(DType::I64)).select(index, 0).convert(Type::Index)
        });
        self.load_chunk_at(updates, index)
    }

    /// Returns the update at `position` among the sorted ones.
    fn locate_update(&self, position: Value<'b>) -> Value<'b> {
        let [order, _] = self.inputs.segments.as_ref().expect("the indices are sorted");
        self.load_at(order, position).convert(Type::Index)
    }

    /// Returns the positions of the point's updates among the sorted ones, if they are sorted.
    fn find_segment(&self) -> Option<Range<Value<'b>>> {
        let ([_, starts], index) = (self.inputs.segments.as_ref()?, self.point[self.scatter.axis]);
        let [start, end] = [index, index + 1].map(|x| self.load_at(starts, x).convert(Type::Index));
        Some(start..end)
    }

    /// Runs `visit`, in order, on the point's updates among every `step`th one from `first` on.
    fn search_updates(&self, first: Value<'b>, step: usize, visit: impl FnOnce(Value<'b>)) {
        let (indices, axis) = (&self.inputs.indices, self.scatter.axis);
        self.builder().run_for(first..indices.dims[axis], step, UNROLL, |update| {
            let is_match =
                self.load_at(indices, update).equal(self.point[axis].convert(DType::I64));
            self.builder().run_if(is_match, || visit(update));
        });
    }

    /// Accumulates the part of the point's updates that belongs to `lane`, of `lane_count`.
    fn reduce_into(&self, accumulators: &Accumulators<'b>, lane: Value<'b>, lane_count: usize) {
        let (builder, accumulate) =
            (self.builder(), |x| accumulators.accumulate(self.load_update(x)));
        let Some(Range { start, end }) = self.find_segment() else {
            return self.search_updates(lane, lane_count, accumulate);
        };
        // The whole tiles in the segment are already reduced.
        let (mut tiled_start, mut tiled_len) = (end, builder.index(0));
        if let Some((tiles, len)) =
            self.inputs.tile_partials.as_ref().zip(self.scatter.select_tile_len())
        {
            let len = builder.size(len);
            let (first_tile, end_tile) = ((start + len - 1) / len, end / len);
            builder.run_for(first_tile + lane..end_tile, lane_count, UNROLL, |tile| {
                accumulators.accumulate(self.load_chunk_at(tiles, tile));
            });
            (tiled_start, tiled_len) = (first_tile * len, (end_tile - first_tile).max(0) * len);
        }
        builder.run_for(start + lane..end - tiled_len, lane_count, UNROLL, |position| {
            let position = position.less(tiled_start).select(position, position + tiled_len);
            accumulate(self.locate_update(position));
        });
    }

    /// Returns the last update, or -1 if there is none.
    fn find_last(&self) -> Value<'b> {
        let builder = self.builder();
        let last = builder.variable(builder.integer(Type::Index, -1));
        match self.find_segment() {
            Some(Range { start, end }) => {
                builder.run_if(start.less(end), || last.set(self.locate_update(end - 1)));
            }
            None => self.search_updates(builder.index(0), 1, |update| last.set(update)),
        }
        last.get()
    }
}

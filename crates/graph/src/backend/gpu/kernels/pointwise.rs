//! Kernels that compute each element from its own coordinates, and that a region cannot express.

use tensor_core::DType;

use super::tensor::{Tensor, find_row_width, for_each_point, replace_index, scale_last_index};
use super::{GeneratedKernel, KernelRequest, RuntimeCheck};
use crate::backend::gpu::ir::{Array, Value};

/// More elements per thread would take too many registers.
const MAX_CHUNK_LEN: usize = 8;

impl KernelRequest<'_> {
    /// Generates a kernel that runs `visit` on the operands, at each point of the last operand.
    pub(super) fn generate_pointwise(
        self,
        visit: impl for<'b> FnOnce(&[Tensor<'b>], &[Value<'b>]),
    ) -> GeneratedKernel {
        let shape = self.operands().last().expect("a kernel has an operand").layout.shape();
        self.generate(|builder| {
            let tensors = self.declare_tensors(builder);
            for_each_point(builder, shape, |point| visit(&tensors, point))
        })
    }

    /// Generates a kernel that stores `element`, a function of the operands, at each output point.
    pub(super) fn generate_fill(
        self,
        element: impl for<'b> FnOnce(&[Tensor<'b>], &[Value<'b>]) -> Value<'b>,
    ) -> GeneratedKernel {
        self.generate_pointwise(|tensors, point| {
            tensors[tensors.len() - 1].store(point, element(tensors, point))
        })
    }

    /// Like [`generate_fill`](Self::generate_fill), for chunks along the last axis that one vector can
    /// store. `chunk` gets the first point of one, and its length.
    pub(super) fn generate_chunked_fill(
        self,
        chunk: impl for<'b> FnOnce(&[Tensor<'b>], &[Value<'b>], usize) -> Vec<Value<'b>>,
    ) -> GeneratedKernel {
        let len = find_row_width(self.options, &self.outputs[0]).min(MAX_CHUNK_LEN);
        let mut shape = self.outputs[0].layout.shape().to_vec();
        shape.last_mut().into_iter().for_each(|last| *last /= len);
        self.generate(|builder| {
            let tensors = self.declare_tensors(builder);
            for_each_point(builder, &shape, |point| {
                let point = scale_last_index(point, len);
                tensors[tensors.len() - 1].store_row(&point, &chunk(&tensors, &point, len));
            })
        })
    }
}

pub(crate) fn generate_iota(request: KernelRequest<'_>) -> GeneratedKernel {
    request.generate_fill(|_, point| point[0].convert(DType::I64))
}

/// Returns the array of the components of `complex`, and the index of the real one at `point`.
fn locate_components<'b>(complex: &Tensor<'b>, point: &[Value<'b>]) -> (Array, Value<'b>) {
    let dtype = if complex.dtype() == DType::C64 { DType::F32 } else { DType::F64 };
    (Array { dtype, ..complex.array }, complex.compute_offset(point) * 2)
}

pub(crate) fn generate_complex(request: KernelRequest<'_>) -> GeneratedKernel {
    request.generate_pointwise(|tensors, point| {
        let (components, index) = locate_components(&tensors[2], point);
        for (part, values) in tensors[..2].iter().enumerate() {
            index.builder.store(components, index + part, &[values.load(point)]);
        }
    })
}

pub(crate) fn generate_complex_part(
    request: KernelRequest<'_>,
    is_imaginary: bool,
) -> GeneratedKernel {
    request.generate_fill(|tensors, point| {
        let (components, index) = locate_components(&tensors[0], point);
        index.builder.load(components, index + usize::from(is_imaginary))
    })
}

/// Generates a kernel that fails unless all elements of its input are in `0..len`.
pub(crate) fn generate_index_check(request: KernelRequest<'_>, len: usize) -> GeneratedKernel {
    let kernel = request.generate_pointwise(|tensors, point| {
        let (builder, index) = (tensors[0].builder, tensors[0].load(point).convert(DType::I64));
        builder.require(index.is_within(builder.size(len).convert(DType::I64)), index);
    });
    GeneratedKernel { check: Some(RuntimeCheck::IndexBelow(len)), ..kernel }
}

pub(crate) fn generate_pad(
    request: KernelRequest<'_>,
    axis: usize,
    start: usize,
    step: usize,
) -> GeneratedKernel {
    let step = step.min(request.outputs[0].layout.shape()[axis]);
    request.generate_fill(|tensors, point| {
        let (builder, x) = (tensors[0].builder, &tensors[0]);
        let (distance, step) = (point[axis] - builder.size(start), builder.size(step));
        let index = distance.max(0) / step;
        let is_inside = (index * step).equal(distance) & index.less(x.dims[axis]);
        x.load_if(&replace_index(point, axis, is_inside.select(index, 0)), is_inside)
    })
}

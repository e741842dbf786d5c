//! What a GEMM or a GEMV does with each finished sum.

use tensor_ops::kernel::{ElementwiseOp, Region};

use super::KernelRequest;
use super::region::write_at_point;
use super::tensor::Tensor;
use crate::backend::gpu::ir::{Value, apply_elementwise, combine};
use crate::ir::{ReduceOp, UnaryOp};

/// The index of the addend among a kernel's inputs.
const ADDEND: usize = 2;

/// Computes `relu(sum + addend)`, the first output of the kernel, and then runs `body` on it.
#[derive(Clone, Debug, Default)]
pub(crate) struct MatmulEpilogue {
    pub(crate) has_addend: bool,
    pub(crate) has_relu: bool,
    /// An elementwise region over the result's rows and columns. Its accesses index the kernel's
    /// operands, and it gets the result by loading the first output.
    pub(crate) body: Option<Region>,
    /// Whether only `body` reads the result.
    pub(crate) skips_store: bool,
}

impl MatmulEpilogue {
    pub(super) fn write<'b>(
        &self,
        request: KernelRequest<'_>,
        tensors: &[Tensor<'b>],
        point: &[Value<'b>],
        mut sum: Value<'b>,
    ) {
        if self.has_addend {
            sum = combine(ReduceOp::Sum, sum, tensors[ADDEND].load(point).convert(sum.ty()));
        }
        if self.has_relu {
            sum = apply_elementwise(ElementwiseOp::Unary(UnaryOp::Relu), &[sum]);
        }
        let out = &tensors[request.inputs.len()];
        if let Some(body) = &self.body {
            write_at_point(request, body, point, sum.convert(out.dtype()));
        }
        if !self.skips_store {
            out.store(point, sum);
        }
    }

    /// Returns the `[output, input]` pairs that may alias.
    pub(super) fn list_in_place_pairs(&self, request: KernelRequest<'_>) -> Vec<[usize; 2]> {
        self.has_addend.then_some([request.inputs.len(), ADDEND]).into_iter().collect()
    }
}

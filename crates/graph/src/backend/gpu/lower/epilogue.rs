//! Merges an elementwise region into the generated matmul before it.

use tensor_ops::kernel::Region;

use super::{GpuBackend, Lowering};
use crate::backend::gpu::kernel::Kernel;
use crate::backend::gpu::kernels::epilogue::MatmulEpilogue;
use crate::backend::gpu::kernels::gemm::GemmPlan;
use crate::backend::gpu::kernels::gemv::{Gemv, generate_gemv};
use crate::backend::gpu::kernels::{
    GeneratedKernel, KernelRequest, MatmulKernel, count_view_bytes,
};
use crate::backend::lower::EpilogueBody;
use crate::ir::{NodeId, Op};
use crate::plan::{BufferSource, BufferView};

impl<B: GpuBackend> Lowering<'_, B> {
    /// Makes `region` the epilogue of the last instruction if that is possible, and returns whether it
    /// did. The region's accesses index `inputs`, then `outputs`.
    pub(super) fn try_lower_as_epilogue(
        &mut self,
        region: &Region,
        nodes: &[NodeId],
        inputs: &[BufferView],
        outputs: &[BufferView],
    ) -> bool {
        let Some(last) = self.plan.instructions.last().cloned() else { return false };
        let Kernel::Generated(kernel) = &last.kernel else { return false };
        // An optimizer's update is better left alone, so that it runs in place.
        let is_whole_parameter = |input: &BufferView| {
            matches!(self.plan.buffers[input.buffer].source, BufferSource::Parameter(_))
                && count_view_bytes(input, usize::MAX) / input.dtype.size()
                    >= last.outputs()[0].layout.len()
        };
        let Some(MatmulKernel { gemv_weights, epilogue }) =
            kernel.matmul.as_ref().filter(|matmul| {
                matmul.epilogue.body.is_none()
                    && region.dtype.is_float()
                    && !inputs.iter().any(is_whole_parameter)
            })
        else {
            return false;
        };
        let Some(EpilogueBody { mut region, result_operand, must_store_result }) =
            self.match_epilogue_body(region, nodes, inputs)
        else {
            return false;
        };

        let mut all_inputs = [last.inputs(), inputs].concat();
        all_inputs.remove(last.input_count + result_operand);
        for access in &mut region.accesses {
            access.operand = match access.operand {
                operand if operand == result_operand => all_inputs.len(),
                operand if operand < inputs.len() => {
                    last.input_count + operand - usize::from(operand > result_operand)
                }
                operand => all_inputs.len() + 1 + operand - inputs.len(),
            };
        }
        let epilogue =
            MatmulEpilogue { body: Some(region), skips_store: !must_store_result, ..*epilogue };
        let unstored_bytes =
            if must_store_result { 0 } else { count_view_bytes(&last.outputs()[0], usize::MAX) };
        let generate = |request: KernelRequest<'_>| {
            let KernelRequest { inputs, outputs, .. } = request;
            let kernel = match gemv_weights {
                Some(format) => generate_gemv(request, format, Gemv::Plain(&epilogue)),
                None => GemmPlan::new(
                    request.options,
                    &Op::MatMul,
                    [&inputs[0], &inputs[1]],
                    &outputs[0],
                )
                .generate(request, &epilogue),
            };
            GeneratedKernel { traffic_bytes: kernel.traffic_bytes - unstored_bytes, ..kernel }
        };
        self.plan.instructions.pop();
        self.emit_generated(
            &[&last.nodes[..], nodes].concat(),
            all_inputs,
            &[last.outputs(), outputs].concat(),
            generate,
        );
        true
    }
}

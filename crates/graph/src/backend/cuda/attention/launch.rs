//! The arguments and the launch of an attention kernel.

use std::sync::Arc;

use tensor_core::Layout;
use tensor_ops::kernel::Dropout;

use super::source::{Pass, Variant};
use crate::Result;
use crate::backend::cuda::driver::{Address, Gpu, Kernel, LaunchOptions, Module, Stream};
use crate::backend::cuda::native::{LoadedCall, NativeCall};
use crate::backend::gpu::kernels::Grid;
use crate::error::ensure;
use crate::ir::{AttentionConfig, Causality};
use crate::plan::BufferView;

/// The kernels add sequence lengths in 32 bits.
const MAX_SIZE: usize = 1 << 29;
/// The streamed rows of the heads whose blocks run together should fit in this much L2 cache.
const L2_BUDGET_BYTES: usize = 24 << 20;

/// The role of a tensor, in the order of `Parameters` in `kernels/scores.cu`. Those up to the
/// gradients are `[batch, row, head, head_dim]`, and the others `[batch, head, query, ..]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd)]
pub(crate) enum Operand {
    Queries,
    Keys,
    Values,
    Output,
    OutputGradient,
    QueryGradient,
    KeyGradient,
    ValueGradient,
    Bias,
    /// Contiguous.
    BiasGradient,
    Seeds,
    LogSumExp,
    /// A contiguous workspace with four f32 for each query.
    Statistics,
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
struct TensorView {
    address: Address,
    batch_stride: i64,
    head_stride: i64,
    row_stride: i32,
}

/// Mirrors `Parameters` in `kernels/scores.cu`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
struct Parameters {
    tensors: [TensorView; Operand::Statistics as usize + 1],
    batch_size: i32,
    head_count: i32,
    group_size: i32,
    query_count: i32,
    key_count: i32,
    band: [i32; 2],
    heads_per_wave: i32,
    scale: f32,
    soft_cap: f32,
    dropout_factor: f32,
    keep_threshold: u32,
}

/// One launch of an attention kernel.
#[derive(Clone, Debug)]
pub(crate) struct AttentionCall {
    variant: Variant,
    /// The addresses are set for each launch.
    parameters: Parameters,
    roles: Vec<Operand>,
    /// The number of heads and of rows that the blocks divide.
    grid_shape: [usize; 2],
    /// The size of a bias gradient that must be zeroed, because masked tiles are skipped.
    zeroed_bytes: usize,
}

impl AttentionCall {
    /// Plans `pass` on `operands`, which start with the queries and the keys.
    pub(crate) fn new(
        pass: Pass,
        config: &AttentionConfig,
        operands: &[(Operand, BufferView)],
    ) -> Result<Self> {
        let find = |role| operands.iter().find(|operand| operand.0 == role).map(|x| &x.1);
        let [queries, keys] = [0, 1].map(|index| operands[index].1.layout.shape());
        let [batch_size, query_count, head_count, head_dim] =
            [0, 1, 2, 3].map(|axis| queries[axis]);
        let (key_count, group_size) = (keys[1], head_count / keys[2]);
        ensure!(
            [batch_size * head_count, query_count, key_count].iter().all(|&size| size < MAX_SIZE),
            "attention on a GPU supports fewer than 2^29 heads, queries and keys, got queries \
             {queries} and keys {keys}"
        );
        let (bias, bias_gradient) = (find(Operand::Bias), find(Operand::BiasGradient));
        let variant = Variant {
            pass,
            dtype: operands[0].1.dtype,
            head_dim,
            bias_dtype: bias.map(|bias| bias.dtype),
            bias_varies_by_query: bias.is_some_and(|bias| bias.layout.strides()[2] != 0),
            has_bias_gradient: bias_gradient.is_some(),
            has_soft_cap: config.soft_cap.is_some(),
            has_dropout: config.dropout.is_some(),
            has_positive_scale: config.scale.0 as f32 > 0.0,
        };

        let (grid_shape, streamed_rows) = match pass {
            Pass::KeyValueGradients => {
                ([batch_size * keys[2], key_count], query_count * group_size)
            }
            _ => ([batch_size * head_count, query_count], key_count / group_size),
        };
        // Causal blocks differ in their work, and balance best if the longest of many heads start first.
        let is_causal = config.causality != Causality::None;
        let max_wave_heads =
            L2_BUDGET_BYTES / (2 * variant.count_row_bytes() * streamed_rows.max(1));
        let wave_count = grid_shape[0].div_ceil(if is_causal { max_wave_heads.max(1) } else { 1 });

        let [query_count, key_count] = [query_count, key_count].map(|count| count as i32);
        let band_end = config.compute_diagonal(query_count, key_count).map_or(key_count, |x| x + 1);
        let band_start = match config.window {
            window @ 1..MAX_SIZE => band_end - window as i32,
            _ => -query_count,
        };
        let dropout = Dropout::new(config.dropout.map_or(0.0, |probability| probability.0));
        let mut parameters = Parameters {
            tensors: Default::default(),
            batch_size: batch_size as i32,
            head_count: head_count as i32,
            group_size: group_size as i32,
            query_count,
            key_count,
            band: [band_start, band_end],
            heads_per_wave: grid_shape[0].div_ceil(wave_count.max(1)) as i32,
            scale: config.scale.0 as f32,
            soft_cap: config.soft_cap.map_or(0.0, |cap| cap.0 as f32),
            dropout_factor: dropout.factor as f32,
            keep_threshold: dropout.keep_threshold,
        };
        for (role, view) in operands {
            parameters.tensors[*role as usize] = describe_tensor(*role, &view.layout)?;
        }
        let zeroed = bias_gradient.filter(|_| is_causal);
        Ok(Self {
            variant,
            parameters,
            roles: operands.iter().map(|operand| operand.0).collect(),
            grid_shape,
            zeroed_bytes: zeroed.map_or(0, |view| view.layout.len() * view.dtype.size()),
        })
    }
}

fn describe_tensor(role: Operand, layout: &Layout) -> Result<TensorView> {
    let axes = if role < Operand::Bias { [0, 2, 1] } else { [0, 1, 2] };
    let element_size = if role == Operand::Statistics { 4 } else { 1 };
    let [batch_stride, head_stride, row_stride] = axes.map(|axis| {
        if layout.shape()[axis] > 1 { layout.strides()[axis] as i64 / element_size } else { 0 }
    });
    ensure!(
        i32::try_from(row_stride).is_ok(),
        "attention on a GPU supports a row stride below 2^31, got {row_stride} for {role:?}"
    );
    Ok(TensorView { address: 0, batch_stride, head_stride, row_stride: row_stride as i32 })
}

impl NativeCall for AttentionCall {
    fn name(&self) -> &'static str {
        "tensor_core_attention"
    }

    fn load(&self, gpu: &'static Gpu) -> Result<Box<dyn LoadedCall>> {
        let tiling = self.variant.select_tiling(gpu.properties.has_wgmma());
        let module = Module::get_or_load(gpu, &self.variant.generate_source(&tiling))?;
        let (kernel, shared_bytes) =
            (module.get_kernel("attention")?, self.variant.count_shared_bytes(&tiling));
        kernel.reserve_shared_memory(shared_bytes)?;
        let [heads, rows] = self.grid_shape;
        Ok(Box::new(LoadedAttention {
            call: self.clone(),
            _module: module,
            kernel,
            grid: Grid {
                blocks: heads * rows.div_ceil(tiling.block_rows),
                block_size: 32 * tiling.warp_count,
            },
            shared_bytes,
        }))
    }
}

#[derive(Debug)]
struct LoadedAttention {
    call: AttentionCall,
    _module: Arc<Module>,
    kernel: Kernel,
    grid: Grid,
    shared_bytes: usize,
}

impl LoadedCall for LoadedAttention {
    unsafe fn launch(&self, stream: &Stream, operands: &[Address]) -> Result<()> {
        let mut parameters = self.call.parameters;
        for (&role, &address) in self.call.roles.iter().zip(operands) {
            parameters.tensors[role as usize].address = address;
        }
        let bias_gradient = parameters.tensors[Operand::BiasGradient as usize].address;
        stream.zero_async(bias_gradient, self.call.zeroed_bytes)?;
        let Self { kernel, grid, shared_bytes, .. } = *self;
        let arguments = &mut [std::ptr::from_mut(&mut parameters).cast()];
        // SAFETY: `parameters` has the layout of the kernel's one parameter, and describes the
        // operands that the caller guarantees.
        unsafe {
            stream.launch_with_pointers(
                kernel,
                grid,
                LaunchOptions { shared_bytes, starts_early: false },
                arguments,
            )
        }
    }
}

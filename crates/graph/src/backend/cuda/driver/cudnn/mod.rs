//! Convolutions with cuDNN, on its deterministic engines.

mod descriptor;

use std::sync::Arc;

use cudarc::cudnn::sys::cudnnBackendAttributeName_t::{self as AttributeName, *};
use cudarc::cudnn::sys::cudnnBackendDescriptorType_t::{self as DescriptorType, *};
use cudarc::cudnn::sys::cudnnBackendHeurMode_t::{self as HeuristicMode, *};
use cudarc::cudnn::sys::cudnnBackendNumericalNote_t::*;
use cudarc::cudnn::sys::cudnnConvolutionMode_t::CUDNN_CROSS_CORRELATION;
use cudarc::cudnn::sys::cudnnDataType_t::*;
use tensor_core::DType;

use self::descriptor::{Descriptor, Handle, LockedHandle, Value};
use super::autotune::{Problem, select_algorithm};
use super::{Address, Gpu, OPERAND_ALIGNMENT, Stream};
use crate::backend::cuda::native::{LoadedCall, NativeCall};
use crate::{Error, Result};

/// The unique id of each tensor, which is its index among the operands.
const TENSOR_IDS: [i64; 3] = [0, 1, 2];

/// Selects which of `x`, `w` and `y` is computed from the other two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ConvPass {
    Forward,
    InputGradient,
    WeightGradient,
}

impl ConvPass {
    /// Returns the indices of `x`, `w` and `y` among the two inputs and the output.
    pub(crate) fn get_operand_indices(self) -> [usize; 3] {
        match self {
            Self::Forward => [0, 1, 2],
            Self::InputGradient => [2, 1, 0],
            Self::WeightGradient => [0, 2, 1],
        }
    }

    /// Returns its operation, and the attributes for `x`, `w`, `y`, the convolution, alpha and beta.
    fn get_operation(self) -> (DescriptorType, [AttributeName; 6]) {
        match self {
            Self::Forward => (
                CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
                [
                    CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA,
                ],
            ),
            Self::InputGradient => (
                CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
                [
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA,
                ],
            ),
            Self::WeightGradient => (
                CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
                [
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA,
                ],
            ),
        }
    }
}

/// The operands are two inputs, the output and a workspace. Each tensor is dense and channels-last.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CudnnConv {
    pub(crate) pass: ConvPass,
    /// f32, f16 or bf16. Sums are always f32.
    pub(crate) dtype: DType,
    pub(crate) tf32: bool,
    /// The `[N, C, H, W]` shapes of `x`, `w` and `y`, which imply the group count.
    pub(crate) shapes: [[usize; 4]; 3],
    /// The padding on both sides of each axis.
    pub(crate) padding: [usize; 2],
    pub(crate) stride: [usize; 2],
    pub(crate) dilation: [usize; 2],
    pub(crate) workspace_bytes: usize,
}

impl NativeCall for CudnnConv {
    fn name(&self) -> &'static str {
        "cuDNN"
    }

    fn count_traffic_bytes(&self, operand_bytes: &[usize]) -> usize {
        operand_bytes[..3].iter().sum()
    }

    fn load(&self, gpu: &'static Gpu) -> Result<Box<dyn LoadedCall>> {
        let handle = Handle::get_or_create(gpu)?;
        let lens = self.shapes.map(|shape| shape.iter().product::<usize>());
        let mut operands = vec![(self.dtype, 0); 3];
        (self.pass.get_operand_indices().into_iter().zip(lens))
            .for_each(|(index, len)| operands[index].1 = len);
        for mode in [CUDNN_HEUR_MODE_INSTANT, CUDNN_HEUR_MODE_FALLBACK] {
            let heuristics = Arc::new(self.query_heuristics(&handle.lock(), mode)?);
            let problem = Problem {
                description: format!("{self:?}, {mode:?}, cuDNN {}", handle.query_version()),
                multiply_adds: lens[2].saturating_mul(lens[1] / self.shapes[1][0]),
                operands: operands.clone(),
                workspace_bytes: self.workspace_bytes,
            };
            let load_plan = |index: usize| {
                let plan = self.create_plan(&handle.lock(), &heuristics.configs[index])?;
                Some(LoadedConv { handle, plan, _heuristics: heuristics.clone() })
            };
            let config_count = heuristics.configs.len();
            if let Some(call) = select_algorithm(gpu, &problem, config_count, load_plan)? {
                return Ok(Box::new(call));
            }
        }
        Err(Error::Device(format!("cuDNN has no deterministic algorithm for {self:?}")))
    }
}

/// Engine configurations, in cuDNN's order of preference.
#[derive(Debug)]
struct Heuristics {
    configs: Vec<Descriptor>,
    /// The descriptors that they refer to.
    _dependencies: [Descriptor; 7],
}

impl CudnnConv {
    fn query_heuristics(
        &self,
        handle: &LockedHandle<'_>,
        mode: HeuristicMode,
    ) -> Result<Heuristics> {
        let [x, w, y] = [0, 1, 2].map(|tensor| self.create_tensor(handle, tensor));
        let (x, w, y, convolution) = (x?, w?, y?, self.create_convolution(handle)?);
        let (operation_type, names) = self.pass.get_operation();
        let operation = handle.create_descriptor(
            operation_type,
            &[
                (names[0], Value::Descriptor(&x)),
                (names[1], Value::Descriptor(&w)),
                (names[2], Value::Descriptor(&y)),
                (names[3], Value::Descriptor(&convolution)),
                (names[4], Value::Float(1.0)),
                (names[5], Value::Float(0.0)),
            ],
        )?;
        let graph = handle.create_descriptor(
            CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR,
            &[
                (CUDNN_ATTR_OPERATIONGRAPH_OPS, Value::Descriptor(&operation)),
                (CUDNN_ATTR_OPERATIONGRAPH_HANDLE, Value::Handle),
            ],
        )?;
        let query = handle.create_descriptor(
            CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR,
            &[
                (CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, Value::Descriptor(&graph)),
                (CUDNN_ATTR_ENGINEHEUR_MODE, Value::HeuristicMode(mode)),
            ],
        )?;
        let (name, element_type) =
            (CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR);
        let configs = handle.get_descriptors(&query, name, element_type, None)?;
        Ok(Heuristics { configs, _dependencies: [query, graph, operation, convolution, x, w, y] })
    }

    /// Describes the tensor with the shape `self.shapes[tensor]`.
    fn create_tensor(&self, handle: &LockedHandle<'_>, tensor: usize) -> Result<Descriptor> {
        let data_type = match self.dtype {
            DType::F16 => CUDNN_DATA_HALF,
            DType::BF16 => CUDNN_DATA_BFLOAT16,
            _ => CUDNN_DATA_FLOAT,
        };
        let shape @ [_, channels, height, width] = self.shapes[tensor].map(|len| len as i64);
        let strides = [height * width * channels, 1, width * channels, channels];
        let id = TENSOR_IDS[self.pass.get_operand_indices()[tensor]];
        handle.create_descriptor(
            CUDNN_BACKEND_TENSOR_DESCRIPTOR,
            &[
                (CUDNN_ATTR_TENSOR_DATA_TYPE, Value::DataType(data_type)),
                (CUDNN_ATTR_TENSOR_DIMENSIONS, Value::Integers(&shape)),
                (CUDNN_ATTR_TENSOR_STRIDES, Value::Integers(&strides)),
                (CUDNN_ATTR_TENSOR_UNIQUE_ID, Value::Integers(&[id])),
                (CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, Value::Integers(&[OPERAND_ALIGNMENT as i64])),
            ],
        )
    }

    fn create_convolution(&self, handle: &LockedHandle<'_>) -> Result<Descriptor> {
        let [padding, stride, dilation] =
            [self.padding, self.stride, self.dilation].map(|pair| pair.map(|x| x as i64));
        handle.create_descriptor(
            CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR,
            &[
                (CUDNN_ATTR_CONVOLUTION_COMP_TYPE, Value::DataType(CUDNN_DATA_FLOAT)),
                (CUDNN_ATTR_CONVOLUTION_CONV_MODE, Value::ConvolutionMode(CUDNN_CROSS_CORRELATION)),
                (CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, Value::Integers(&[2])),
                (CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, Value::Integers(&padding)),
                (CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, Value::Integers(&padding)),
                (CUDNN_ATTR_CONVOLUTION_DILATIONS, Value::Integers(&dilation)),
                (CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, Value::Integers(&stride)),
            ],
        )
    }

    /// Returns the execution plan for `config`, unless its numerics or workspace are unacceptable,
    /// or cuDNN does not support it.
    fn create_plan(&self, handle: &LockedHandle<'_>, config: &Descriptor) -> Option<Descriptor> {
        let (name, element_type) = (CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR);
        let engine = handle.get_descriptors(config, name, element_type, Some(1)).ok()?.pop()?;
        if !self.accepts_numerical_notes(&handle.get_numerical_notes(&engine).ok()?) {
            return None;
        }
        let attributes = [
            (CUDNN_ATTR_EXECUTION_PLAN_HANDLE, Value::Handle),
            (CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, Value::Descriptor(config)),
        ];
        let plan =
            handle.create_descriptor(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR, &attributes).ok()?;
        let bytes = handle.get_integer(&plan, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE).ok()?;
        (bytes as usize <= self.workspace_bytes).then_some(plan)
    }

    fn accepts_numerical_notes(&self, notes: &[u32]) -> bool {
        // FFT and Winograd algorithms are less accurate, and spread non-finite values.
        let rejected = [
            CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC,
            CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS,
            CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION,
            CUDNN_NUMERICAL_NOTE_FFT,
            CUDNN_NUMERICAL_NOTE_WINOGRAD,
        ];
        // Tensor cores round f32 operands to TF32.
        let is_exact_f32 = self.dtype == DType::F32 && !self.tf32;
        let tensor_core = is_exact_f32.then_some(CUDNN_NUMERICAL_NOTE_TENSOR_CORE);
        !rejected.into_iter().chain(tensor_core).any(|note| notes.contains(&(note as u32)))
    }
}

#[derive(Debug)]
struct LoadedConv {
    handle: &'static Handle,
    plan: Descriptor,
    _heuristics: Arc<Heuristics>,
}

impl LoadedCall for LoadedConv {
    unsafe fn launch(&self, stream: &Stream, operands: &[Address]) -> Result<()> {
        let handle = self.handle.lock();
        let variant_pack = handle.create_descriptor(
            CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR,
            &[
                (CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, Value::Integers(&TENSOR_IDS)),
                (CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, Value::Addresses(&operands[..3])),
                (CUDNN_ATTR_VARIANT_PACK_WORKSPACE, Value::Addresses(&operands[3..])),
            ],
        )?;
        // SAFETY: the caller guarantees valid `operands`.
        unsafe { handle.execute_plan(stream, &self.plan, &variant_pack) }
    }
}

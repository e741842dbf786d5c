//! The interface of kernels that are written in safe code.

use smallvec::SmallVec;
use tensor_core::{DType, Layout};

use super::{Operands, PreparedKernel};
use crate::simd::{IsaToken, SimdIsa, Vector};

/// A [`PreparedKernel`] that receives its operands as views instead of raw pointers.
pub(crate) trait Kernel: PreparedKernel {
    fn signature(&self) -> &Signature;

    /// Runs the kernel. `V` matches the signature's SIMD ISA and dtype.
    fn compute<V: Vector>(&self, isa: IsaToken<V>, operands: Operands<'_, V::Elem>);
}

/// The SIMD ISA, dtypes and layouts that a kernel was prepared for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Signature {
    pub(crate) simd_isa: SimdIsa,
    pub(crate) dtype: DType,
    /// The input layouts, followed by the output layouts.
    pub(crate) layouts: SmallVec<Layout, 4>,
    pub(super) input_count: usize,
    /// The index and dtype of each input whose dtype is not `dtype`.
    pub(super) dtype_overrides: Vec<(usize, DType)>,
    /// Whether the last input is a bias, which may alias the output.
    pub(super) has_bias: bool,
}

impl Signature {
    /// Creates a signature for this thread's SIMD ISA. The last `output_count` layouts are outputs.
    pub(crate) fn new(dtype: DType, layouts: &[&Layout], output_count: usize) -> Self {
        Self {
            simd_isa: SimdIsa::current(),
            dtype,
            layouts: layouts.iter().map(|&layout| layout.clone()).collect(),
            input_count: layouts.len() - output_count,
            dtype_overrides: Vec::new(),
            has_bias: false,
        }
    }

    /// Overrides the dtype of input `index`.
    pub(crate) fn with_input_dtype(mut self, index: usize, dtype: DType) -> Self {
        self.dtype_overrides.push((index, dtype));
        self
    }

    #[inline]
    pub(crate) fn operand_dtype(&self, index: usize) -> DType {
        self.dtype_overrides
            .iter()
            .find(|other| other.0 == index)
            .map_or(self.dtype, |other| other.1)
    }

    pub(crate) fn set_bias(&mut self, bias: Option<&Layout>) {
        if self.has_bias {
            self.input_count -= 1;
            self.layouts.remove(self.input_count);
        }
        self.has_bias = bias.is_some();
        if let Some(bias) = bias {
            self.layouts.insert(self.input_count, bias.clone());
            self.input_count += 1;
        }
    }

    pub(super) fn output_count(&self) -> usize {
        self.layouts.len() - self.input_count
    }
}

/// The tensor that is added to a kernel's result.
#[derive(Clone, Copy)]
pub(crate) enum Bias<A> {
    None,
    /// The previous contents of the output.
    Output,
    Tensor(A),
}

impl<A> Bias<A> {
    #[inline(always)]
    pub(crate) fn map<B>(self, f: impl FnOnce(A) -> B) -> Bias<B> {
        match self {
            Self::None => Bias::None,
            Self::Output => Bias::Output,
            Self::Tensor(bias) => Bias::Tensor(f(bias)),
        }
    }
}

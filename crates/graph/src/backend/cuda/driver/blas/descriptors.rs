//! cuBLASLt's handle, and the objects that describe a matmul to it.

use std::ffi::{c_int, c_void};
use std::ptr;

use cudarc::cublaslt::sys::cublasLtMatmulDescAttributes_t::*;
use cudarc::cublaslt::sys::cublasLtMatmulPreferenceAttributes_t::*;
use cudarc::cublaslt::sys::cublasLtMatrixLayoutAttribute_t::*;
use cudarc::cublaslt::sys::{
    self, cublasComputeType_t as ComputeType, cublasLtHandle_t as RawHandle,
    cublasLtMatmulAlgo_t as Algorithm, cublasLtMatmulDesc_t as RawDescriptor,
    cublasLtMatmulPreference_t as RawPreference, cublasLtMatrixLayout_t as RawLayout,
    cublasStatus_t as Status, cudaDataType_t as DataType,
};
use cudarc::driver::sys::CUstream;
use tensor_core::DType;

use super::{Addend, CublasLtMatmul, MatrixLayout};
use crate::backend::cuda::driver::autotune::MAX_CANDIDATES;
use crate::backend::cuda::driver::library::declare_library;
use crate::backend::cuda::driver::{
    Address, Gpu, OUT_OF_MEMORY_HINT, PerGpu, Stream, ensure_or_device_error,
};
use crate::{Error, Result};

/// Split-K partial sums must have the accumulation dtype. The other schemes round them to the
/// output dtype, or add them in an unspecified order.
const REDUCTION_SCHEME_MASK: u32 =
    sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;

declare_library!(CublasLt("cublasLt") -> Status {
    cublasLtGetVersion() -> usize;
    cublasLtCreate(*mut RawHandle);
    cublasLtMatrixLayoutCreate(*mut RawLayout, DataType, u64, u64, i64);
    cublasLtMatrixLayoutSetAttribute(RawLayout, sys::cublasLtMatrixLayoutAttribute_t, *const c_void, usize);
    cublasLtMatrixLayoutDestroy(RawLayout);
    cublasLtMatmulDescCreate(*mut RawDescriptor, ComputeType, DataType);
    cublasLtMatmulDescSetAttribute(
        RawDescriptor, sys::cublasLtMatmulDescAttributes_t, *const c_void, usize,
    );
    cublasLtMatmulDescDestroy(RawDescriptor);
    cublasLtMatmulPreferenceCreate(*mut RawPreference);
    cublasLtMatmulPreferenceSetAttribute(
        RawPreference, sys::cublasLtMatmulPreferenceAttributes_t, *const c_void, usize,
    );
    cublasLtMatmulPreferenceDestroy(RawPreference);
    cublasLtMatmulAlgoGetHeuristic(
        RawHandle, RawDescriptor, RawLayout, RawLayout, RawLayout, RawLayout, RawPreference,
        c_int, *mut sys::cublasLtMatmulHeuristicResult_t, *mut c_int,
    );
    cublasLtMatmul(
        RawHandle, RawDescriptor, *const c_void, Address, RawLayout, Address, RawLayout,
        *const c_void, Address, RawLayout, Address, RawLayout, *const Algorithm,
        Address, usize, CUstream,
    );
});

/// cuBLASLt's description of a matmul at given addresses.
pub(super) struct Descriptors<'a> {
    handle: &'static Handle,
    matmul: &'a CublasLtMatmul,
    operands: &'a [Address],
    operation: Object<RawDescriptor, sys::cublasLtMatmulDescAttributes_t>,
    layouts: [Object<RawLayout, sys::cublasLtMatrixLayoutAttribute_t>; 4],
}

impl<'a> Descriptors<'a> {
    pub(super) fn new(
        handle: &'static Handle,
        matmul: &'a CublasLtMatmul,
        operands: &'a [Address],
    ) -> Result<Self> {
        let operation = handle.create_operation(matmul)?;
        if let Some(Addend::Bias) = matmul.addend {
            let epilogue = sys::cublasLtEpilogue_t::CUBLASLT_EPILOGUE_BIAS;
            operation.set_attribute(CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue)?;
            operation.set_attribute(CUBLASLT_MATMUL_DESC_BIAS_POINTER, operands[2])?;
        }
        let [a, b, c, d] = matmul
            .select_matrices(operands)
            .map(|(_, matrix)| handle.create_layout(&matrix, matmul.batches));
        Ok(Self { handle, matmul, operands, operation, layouts: [a?, b?, c?, d?] })
    }

    /// # Safety
    /// The addresses must be those of the matmul's operands.
    pub(super) unsafe fn launch_matmul(
        &self,
        stream: &Stream,
        algorithm: &Algorithm,
    ) -> Result<()> {
        let Self { handle, matmul, operands, .. } = *self;
        let scales =
            [1.0, if matches!(matmul.addend, Some(Addend::Matrix(_))) { 1.0 } else { 0.0 }];
        let f32_scales = scales.map(|scale: f64| scale as f32);
        let [alpha, beta]: [*const c_void; 2] = match matmul.lhs.dtype {
            DType::F64 => scales.each_ref().map(|scale| ptr::from_ref(scale).cast()),
            _ => f32_scales.each_ref().map(|scale| ptr::from_ref(scale).cast()),
        };
        let [a, b, c, d] = matmul.select_matrices(operands).map(|(address, _)| address);
        let [a_layout, b_layout, c_layout, d_layout] = self.layouts.each_ref().map(|x| x.raw);
        // SAFETY: the descriptors are alive, and the caller guarantees valid `operands`.
        #[rustfmt::skip]
        let status = unsafe {
            (handle.library.cublasLtMatmul)(
                handle.raw, self.operation.raw, alpha, a, a_layout, b, b_layout, beta, c,
                c_layout, d, d_layout, algorithm, operands[operands.len() - 1],
                matmul.workspace_bytes, stream.1,
            )
        };
        check_cublas_status(status)
    }

    /// Returns at least one deterministic algorithm, in cuBLASLt's order of preference.
    pub(super) fn list_algorithms(&self) -> Result<Vec<Algorithm>> {
        let Self { handle, matmul, operation, .. } = self;
        let preference = handle.create_preference(matmul, self.operands)?;
        let [a, b, c, d] = self.layouts.each_ref().map(|layout| layout.raw);
        let (mut results, mut result_count) = (Vec::with_capacity(MAX_CANDIDATES), 0);
        // SAFETY: the objects are alive, and the call initializes `result_count` results.
        #[rustfmt::skip]
        unsafe {
            check_cublas_status((handle.library.cublasLtMatmulAlgoGetHeuristic)(
                handle.raw, operation.raw, a, b, c, d, preference.raw, MAX_CANDIDATES as c_int,
                results.as_mut_ptr(), &mut result_count,
            ))?;
            results.set_len(result_count as usize);
        };
        match results.is_empty() {
            true => Err(Error::Device(format!("cuBLASLt has no algorithm for {matmul:?}"))),
            false => Ok(results.iter().map(|result| result.algo).collect()),
        }
    }
}

/// A cuBLASLt object with attributes of type `Attribute`, which is destroyed on drop.
struct Object<Raw: Copy, Attribute> {
    raw: Raw,
    setter: unsafe extern "C" fn(Raw, Attribute, *const c_void, usize) -> Status,
    destructor: unsafe extern "C" fn(Raw) -> Status,
}

impl<Raw: Copy, Attribute> Object<Raw, Attribute> {
    fn set_attribute<T: Copy>(&self, attribute: Attribute, value: T) -> Result<()> {
        // SAFETY: `self` owns the object, and cuBLASLt rejects a value of the wrong size.
        check_cublas_status(unsafe {
            (self.setter)(self.raw, attribute, ptr::from_ref(&value).cast(), size_of::<T>())
        })
    }
}

impl<Raw: Copy, Attribute> Drop for Object<Raw, Attribute> {
    fn drop(&mut self) {
        // SAFETY: `self` owns the object, and neither queued work nor a graph refers to it.
        unsafe { (self.destructor)(self.raw) };
    }
}

/// The one handle of a GPU.
#[derive(Debug)]
pub(super) struct Handle {
    library: &'static CublasLt,
    raw: RawHandle,
}

// SAFETY: a cuBLASLt handle is thread-safe.
unsafe impl Send for Handle {}
// SAFETY: a cuBLASLt handle is thread-safe.
unsafe impl Sync for Handle {}

impl Handle {
    /// Returns the handle of `gpu`, whose context must be current.
    pub(super) fn get_or_create(gpu: &Gpu) -> Result<&'static Self> {
        static HANDLES: PerGpu<Handle> = PerGpu::new();
        HANDLES.get_or_create(gpu.index, || {
            let library = CublasLt::get_or_load(gpu.properties.driver_version)?;
            let mut raw = ptr::null_mut();
            // SAFETY: the call writes one handle.
            check_cublas_status(unsafe { (library.cublasLtCreate)(&mut raw) })?;
            Ok(Self { library, raw })
        })
    }

    pub(super) fn query_version(&self) -> usize {
        // SAFETY: the call has no preconditions.
        unsafe { (self.library.cublasLtGetVersion)() }
    }

    fn create_operation(
        &self,
        &CublasLtMatmul { lhs: b, rhs: a, tf32, .. }: &CublasLtMatmul,
    ) -> Result<Object<RawDescriptor, sys::cublasLtMatmulDescAttributes_t>> {
        let (compute_type, scale_type) = match a.dtype {
            DType::F64 => (ComputeType::CUBLAS_COMPUTE_64F, DataType::CUDA_R_64F),
            DType::F32 if tf32 => (ComputeType::CUBLAS_COMPUTE_32F_FAST_TF32, DataType::CUDA_R_32F),
            _ => (ComputeType::CUBLAS_COMPUTE_32F, DataType::CUDA_R_32F),
        };
        let (library, mut raw) = (self.library, ptr::null_mut());
        // SAFETY: the call writes one handle.
        check_cublas_status(unsafe {
            (library.cublasLtMatmulDescCreate)(&mut raw, compute_type, scale_type)
        })?;
        let descriptor = Object {
            raw,
            setter: library.cublasLtMatmulDescSetAttribute,
            destructor: library.cublasLtMatmulDescDestroy,
        };
        descriptor.set_attribute(CUBLASLT_MATMUL_DESC_TRANSA, i32::from(a.transposed))?;
        descriptor.set_attribute(CUBLASLT_MATMUL_DESC_TRANSB, i32::from(b.transposed))?;
        Ok(descriptor)
    }

    fn create_preference(
        &self,
        matmul: &CublasLtMatmul,
        operands: &[Address],
    ) -> Result<Object<RawPreference, sys::cublasLtMatmulPreferenceAttributes_t>> {
        let (library, mut raw) = (self.library, ptr::null_mut());
        // SAFETY: the call writes one handle.
        check_cublas_status(unsafe { (library.cublasLtMatmulPreferenceCreate)(&mut raw) })?;
        let preference = Object {
            raw,
            setter: library.cublasLtMatmulPreferenceSetAttribute,
            destructor: library.cublasLtMatmulPreferenceDestroy,
        };
        preference.set_attribute(
            CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
            matmul.workspace_bytes as u64,
        )?;
        preference
            .set_attribute(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, REDUCTION_SCHEME_MASK)?;
        let attributes = [
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
        ];
        for (attribute, (address, matrix)) in
            attributes.into_iter().zip(matmul.select_matrices(operands))
        {
            preference.set_attribute(attribute, matrix.compute_alignment(address))?;
        }
        Ok(preference)
    }

    fn create_layout(
        &self,
        matrix: &MatrixLayout,
        batches: usize,
    ) -> Result<Object<RawLayout, sys::cublasLtMatrixLayoutAttribute_t>> {
        let data_type = match matrix.dtype {
            DType::F64 => DataType::CUDA_R_64F,
            DType::F16 => DataType::CUDA_R_16F,
            DType::BF16 => DataType::CUDA_R_16BF,
            _ => DataType::CUDA_R_32F,
        };
        let (library, mut raw) = (self.library, ptr::null_mut());
        let (rows, columns) = (matrix.inner_dim as u64, matrix.outer_dim as u64);
        // SAFETY: the call writes one handle.
        check_cublas_status(unsafe {
            (library.cublasLtMatrixLayoutCreate)(
                &mut raw,
                data_type,
                rows,
                columns,
                matrix.leading_dim as i64,
            )
        })?;
        let layout = Object {
            raw,
            setter: library.cublasLtMatrixLayoutSetAttribute,
            destructor: library.cublasLtMatrixLayoutDestroy,
        };
        layout.set_attribute(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, batches as i32)?;
        layout.set_attribute(
            CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
            matrix.batch_stride as i64,
        )?;
        Ok(layout)
    }
}

fn check_cublas_status(status: Status) -> Result<()> {
    ensure_or_device_error(status == Status::CUBLAS_STATUS_SUCCESS, || match status {
        Status::CUBLAS_STATUS_ALLOC_FAILED => {
            format!("cuBLASLt is out of memory: {OUT_OF_MEMORY_HINT}")
        }
        _ => format!("cuBLASLt failed with {status:?}"),
    })
}

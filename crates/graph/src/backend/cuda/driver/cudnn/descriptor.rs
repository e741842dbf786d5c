//! cuDNN's graph API, in which every object is a descriptor with typed attributes.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use cudarc::cudnn::sys::cudnnBackendAttributeType_t::{self as AttributeType, *};
use cudarc::cudnn::sys::{
    self, cudnnBackendAttributeName_t as AttributeName,
    cudnnBackendDescriptorType_t as DescriptorType, cudnnHandle_t as RawHandle,
};
use cudarc::driver::sys::CUstream;

use crate::Result;
use crate::backend::cuda::driver::library::declare_library;
use crate::backend::cuda::driver::{Address, Gpu, PerGpu, Stream, ensure_or_device_error};

/// Each release adds status codes, so they are not an enum.
type Status = c_int;
type RawDescriptor = *mut c_void;

declare_library!(Cudnn("cudnn") -> Status {
    cudnnGetVersion() -> usize;
    cudnnGetErrorString(Status) -> *const c_char;
    cudnnCreate(*mut RawHandle);
    cudnnSetStream(RawHandle, CUstream);
    cudnnBackendCreateDescriptor(DescriptorType, *mut RawDescriptor);
    cudnnBackendDestroyDescriptor(RawDescriptor);
    cudnnBackendSetAttribute(RawDescriptor, AttributeName, AttributeType, i64, *const c_void);
    cudnnBackendGetAttribute(RawDescriptor, AttributeName, AttributeType, i64, *mut i64, *mut c_void);
    cudnnBackendFinalize(RawDescriptor);
    cudnnBackendExecute(RawHandle, RawDescriptor, RawDescriptor);
});

impl Cudnn {
    fn check_status(&self, status: Status) -> Result<()> {
        ensure_or_device_error(status == 0, || {
            // SAFETY: the call returns a static string for every status.
            let name = unsafe { CStr::from_ptr((self.cudnnGetErrorString)(status)) };
            format!("cuDNN failed with {}", name.to_string_lossy())
        })
    }
}

/// The one handle of a GPU.
#[derive(Debug)]
pub(super) struct Handle {
    library: &'static Cudnn,
    /// A handle and its descriptors may be used by one thread at a time.
    raw: Mutex<RawHandle>,
}

// SAFETY: any thread may use the handle while it holds the lock.
unsafe impl Send for Handle {}
// SAFETY: any thread may use the handle while it holds the lock.
unsafe impl Sync for Handle {}

impl Handle {
    /// Returns the handle of `gpu`, whose context must be current.
    pub(super) fn get_or_create(gpu: &Gpu) -> Result<&'static Self> {
        static HANDLES: PerGpu<Handle> = PerGpu::new();
        HANDLES.get_or_create(gpu.index, || {
            let library = Cudnn::get_or_load(gpu.properties.driver_version)?;
            let mut raw = ptr::null_mut();
            // SAFETY: the call writes one handle.
            library.check_status(unsafe { (library.cudnnCreate)(&mut raw) })?;
            Ok(Self { library, raw: Mutex::new(raw) })
        })
    }

    pub(super) fn query_version(&self) -> usize {
        // SAFETY: the call has no preconditions.
        unsafe { (self.library.cudnnGetVersion)() }
    }

    pub(super) fn lock(&self) -> LockedHandle<'_> {
        let raw = self.raw.lock().unwrap_or_else(PoisonError::into_inner);
        LockedHandle { library: self.library, raw }
    }
}

pub(super) struct LockedHandle<'a> {
    library: &'static Cudnn,
    raw: MutexGuard<'a, RawHandle>,
}

/// The value of an attribute. A descriptor must outlive those that refer to it.
pub(super) enum Value<'a> {
    Integers(&'a [i64]),
    Float(f32),
    Addresses(&'a [Address]),
    DataType(sys::cudnnDataType_t),
    ConvolutionMode(sys::cudnnConvolutionMode_t),
    HeuristicMode(sys::cudnnBackendHeurMode_t),
    Descriptor(&'a Descriptor),
    /// The handle that creates the descriptor.
    Handle,
}

impl LockedHandle<'_> {
    fn create_empty_descriptor(&self, descriptor_type: DescriptorType) -> Result<Descriptor> {
        let (library, mut raw) = (self.library, ptr::null_mut());
        // SAFETY: the call writes one descriptor.
        let status = unsafe { (library.cudnnBackendCreateDescriptor)(descriptor_type, &mut raw) };
        library.check_status(status).map(|()| Descriptor { library, raw })
    }

    /// Creates a finalized descriptor.
    pub(super) fn create_descriptor(
        &self,
        descriptor_type: DescriptorType,
        attributes: &[(AttributeName, Value<'_>)],
    ) -> Result<Descriptor> {
        fn to_array<T>(value: &T) -> (usize, *const c_void) {
            (1, ptr::from_ref(value).cast())
        }
        let (library, descriptor) = (self.library, self.create_empty_descriptor(descriptor_type)?);
        for (name, value) in attributes {
            let (value_type, (count, elements)) = match value {
                Value::Integers(x) => (CUDNN_TYPE_INT64, (x.len(), x.as_ptr().cast())),
                Value::Addresses(x) => (CUDNN_TYPE_VOID_PTR, (x.len(), x.as_ptr().cast())),
                Value::Float(x) => (CUDNN_TYPE_FLOAT, to_array(x)),
                Value::DataType(x) => (CUDNN_TYPE_DATA_TYPE, to_array(x)),
                Value::ConvolutionMode(x) => (CUDNN_TYPE_CONVOLUTION_MODE, to_array(x)),
                Value::HeuristicMode(x) => (CUDNN_TYPE_HEUR_MODE, to_array(x)),
                Value::Descriptor(x) => (CUDNN_TYPE_BACKEND_DESCRIPTOR, to_array(&x.raw)),
                Value::Handle => (CUDNN_TYPE_HANDLE, to_array(&*self.raw)),
            };
            let set_attribute = library.cudnnBackendSetAttribute;
            // SAFETY: `elements` points to `count` values of `value_type`.
            library.check_status(unsafe {
                set_attribute(descriptor.raw, *name, value_type, count as i64, elements)
            })?;
        }
        // SAFETY: the descriptor is alive.
        library.check_status(unsafe { (library.cudnnBackendFinalize)(descriptor.raw) })?;
        Ok(descriptor)
    }

    /// Reads an attribute into `elements`, and returns how many it has.
    ///
    /// # Safety
    /// `T` must be the representation of `value_type`.
    unsafe fn get_attribute<T>(
        &self,
        descriptor: &Descriptor,
        (name, value_type): (AttributeName, AttributeType),
        elements: &mut [T],
    ) -> Result<usize> {
        let (capacity, mut count) = (elements.len() as i64, 0);
        let first =
            if elements.is_empty() { ptr::null_mut() } else { elements.as_mut_ptr().cast() };
        let get_attribute = self.library.cudnnBackendGetAttribute;
        // SAFETY: the call writes at most `capacity` elements, whose type the caller guarantees.
        self.library.check_status(unsafe {
            get_attribute(descriptor.raw, name, value_type, capacity, &mut count, first)
        })?;
        Ok(count as usize)
    }

    /// Returns the value of attribute `name`, which is a list of descriptors of `element_type`.
    pub(super) fn get_descriptors(
        &self,
        descriptor: &Descriptor,
        name: AttributeName,
        element_type: DescriptorType,
        count: Option<usize>,
    ) -> Result<Vec<Descriptor>> {
        // SAFETY: the elements are empty descriptors, which the call initializes.
        let get_elements = |elements: &mut [RawDescriptor]| unsafe {
            self.get_attribute(descriptor, (name, CUDNN_TYPE_BACKEND_DESCRIPTOR), elements)
        };
        let elements = (0..count.map_or_else(|| get_elements(&mut []), Ok)?)
            .map(|_| self.create_empty_descriptor(element_type));
        let mut elements = elements.collect::<Result<Vec<_>>>()?;
        let mut raw: Vec<_> = elements.iter().map(|element| element.raw).collect();
        elements.truncate(get_elements(&mut raw)?);
        Ok(elements)
    }

    pub(super) fn get_integer(&self, descriptor: &Descriptor, name: AttributeName) -> Result<i64> {
        let mut value = [0_i64];
        // SAFETY: the element type matches.
        unsafe { self.get_attribute(descriptor, (name, CUDNN_TYPE_INT64), &mut value) }?;
        Ok(value[0])
    }

    /// Returns the `cudnnBackendNumericalNote_t` values of `engine`.
    pub(super) fn get_numerical_notes(&self, engine: &Descriptor) -> Result<Vec<u32>> {
        const MAX_NOTE_COUNT: usize = 32;
        let attribute =
            (AttributeName::CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE);
        let mut notes = vec![0_u32; MAX_NOTE_COUNT];
        // SAFETY: a C enum has 32 bits.
        let count = unsafe { self.get_attribute(engine, attribute, &mut notes) }?;
        notes.truncate(count);
        Ok(notes)
    }

    /// # Safety
    /// `variant_pack` must hold valid addresses for the tensors and the workspace of `plan`.
    pub(super) unsafe fn execute_plan(
        &self,
        stream: &Stream,
        plan: &Descriptor,
        variant_pack: &Descriptor,
    ) -> Result<()> {
        let (library, raw) = (self.library, *self.raw);
        // SAFETY: the caller guarantees valid addresses, and the lock is held.
        unsafe {
            library.check_status((library.cudnnSetStream)(raw, stream.1))?;
            library.check_status((library.cudnnBackendExecute)(raw, plan.raw, variant_pack.raw))
        }
    }
}

#[derive(Debug)]
pub(super) struct Descriptor {
    library: &'static Cudnn,
    raw: RawDescriptor,
}

// SAFETY: a descriptor does not belong to a thread.
unsafe impl Send for Descriptor {}
// SAFETY: a shared descriptor is only used through a `LockedHandle`.
unsafe impl Sync for Descriptor {}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: `self` owns the descriptor.
        unsafe { (self.library.cudnnBackendDestroyDescriptor)(self.raw) };
    }
}

//! Storage of one parameter.
//!
//! A value may be on the host, on a device or on both, and is transferred only on demand.

use std::any::Any;
use std::fmt::Debug;
use std::future::ready;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};

use tensor_core::{DType, EncodedTensor, Shape, Tensor};

use super::{ParamKind, Role};
use crate::ir::Param;
use crate::{Error, Result};

const ALIGNMENT: usize = 64;

pub(crate) type BoxedFuture<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;

/// Device memory that holds a contiguous tensor.
pub(crate) trait DeviceMemory: Any + Debug + Send + Sync {
    /// Fills `bytes` from the memory, starting at byte `offset`.
    fn download(&self, offset: usize, bytes: &mut [u8]) -> Result<()>;

    /// Like [`download`](Self::download). It blocks only where the platform allows that.
    fn download_async<'a>(
        &'a self,
        offset: usize,
        bytes: &'a mut [u8],
    ) -> BoxedFuture<'a, Result<()>> {
        Box::pin(ready(self.download(offset, bytes)))
    }
}

impl dyn DeviceMemory {
    pub(crate) async fn download_tensor_async(
        &self,
        offset: usize,
        dtype: DType,
        shape: &Shape,
    ) -> Result<Tensor> {
        let mut downloaded = vec![0; shape.byte_count(dtype)?];
        self.download_async(offset, &mut downloaded).await?;
        Tensor::from_bytes_with(dtype, shape, |bytes| {
            bytes.copy_from_slice(&downloaded);
            Ok::<_, Error>(())
        })
    }
}

/// The device copy of a value. Stale memory is retained, so that the value keeps its address.
#[derive(Clone, Debug, Default)]
pub(crate) struct DeviceCopy {
    pub(crate) memory: Option<Arc<dyn DeviceMemory>>,
    pub(crate) is_current: bool,
}

/// Uniquely identifies a value. Clones of a store share a version until one of them writes.
#[derive(Clone, Debug, Default)]
pub(crate) struct Version {
    pub(crate) lineage: Arc<()>,
    pub(crate) write_count: u64,
}

/// Identifies the value that something was derived from, without sharing its version.
#[derive(Debug)]
pub(crate) struct WeakVersion {
    pub(crate) lineage: Weak<()>,
    write_count: u64,
}

impl WeakVersion {
    pub(crate) fn matches(&self, version: &Version) -> bool {
        self.lineage.as_ptr() == Arc::as_ptr(&version.lineage)
            && self.write_count == version.write_count
    }
}

impl Version {
    pub(crate) fn downgrade(&self) -> WeakVersion {
        WeakVersion { lineage: Arc::downgrade(&self.lineage), write_count: self.write_count }
    }

    fn record_write(&mut self) {
        if Arc::strong_count(&self.lineage) > 1 {
            self.lineage = Arc::default();
        }
        self.write_count += 1;
    }
}

#[derive(Debug)]
pub(crate) struct Slot {
    pub(crate) param: Param,
    /// Contiguous and aligned to [`ALIGNMENT`], or the bytes of `encoded`. It is unset while only a
    /// device has the value.
    host: OnceLock<Tensor>,
    device: Mutex<DeviceCopy>,
    /// Set for a frozen parameter that is quantized or file-backed.
    pub(crate) encoded: Option<Arc<EncodedTensor>>,
    pub(crate) kind: ParamKind,
    pub(crate) role: Role,
    pub(crate) version: Version,
    pub(crate) gradient: Option<Tensor>,
}

impl Slot {
    pub(super) fn new(param: Param, value: Tensor, kind: ParamKind) -> Self {
        let (host, device) = (value.into(), Mutex::default());
        Self {
            param,
            host,
            device,
            encoded: None,
            kind,
            role: Role::default(),
            version: Version::default(),
            gradient: None,
        }
    }

    /// Returns the value, decoded if necessary.
    pub(crate) fn decoded_value(&self) -> Result<Tensor> {
        let Some(encoded) = &self.encoded else { return self.host_tensor().cloned() };
        Ok(encoded.decode()?.cast(self.param.dtype)?)
    }

    #[inline]
    pub(crate) fn host_tensor(&self) -> Result<&Tensor> {
        self.host.get().map_or_else(|| self.download_to_host(), Ok)
    }

    /// Returns the host copy for writing, and invalidates the device copy.
    #[inline]
    pub(crate) fn host_tensor_mut(&mut self) -> Result<&mut Tensor> {
        self.host_tensor()?;
        self.invalidate_device_copy();
        Ok(self.host.get_mut().expect("the host copy was just downloaded"))
    }

    pub(crate) fn lock_device_copy(&self) -> MutexGuard<'_, DeviceCopy> {
        self.device.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn set_value(&mut self, value: Tensor) {
        (self.host, self.encoded) = (value.into(), None);
        self.invalidate_device_copy();
    }

    /// Invalidates the host copy, for a step that writes the up-to-date device copy. Returns it.
    #[allow(dead_code, reason = "only optional backends call it")]
    pub(crate) fn invalidate_host_copy(&mut self) -> Option<Tensor> {
        self.version.record_write();
        self.host.take()
    }

    fn invalidate_device_copy(&mut self) {
        self.device.get_mut().unwrap_or_else(PoisonError::into_inner).is_current = false;
        self.version.record_write();
    }

    /// Makes the host copy valid, if it is not.
    pub(super) async fn download_async(&self) -> Result<()> {
        let memory = self.lock_device_copy().memory.clone();
        if let Some(memory) = memory.filter(|_| self.host.get().is_none()) {
            let value =
                memory.download_tensor_async(0, self.param.dtype, &self.param.shape).await?;
            _ = self.host.set(into_aligned_contiguous(value)?);
        }
        Ok(())
    }

    #[cold]
    fn download_to_host(&self) -> Result<&Tensor> {
        let memory = self
            .lock_device_copy()
            .memory
            .clone()
            .expect("a slot without a host copy has a device copy");
        let Param { dtype, shape, .. } = &self.param;
        let value = into_aligned_contiguous(Tensor::from_bytes_with(*dtype, shape, |bytes| {
            memory.download(0, bytes)
        })?)?;
        Ok(self.host.get_or_init(|| value))
    }
}

impl Clone for Slot {
    fn clone(&self) -> Self {
        Self {
            param: self.param.clone(),
            host: self.host.clone(),
            device: Mutex::new(self.lock_device_copy().clone()),
            encoded: self.encoded.clone(),
            kind: self.kind,
            role: self.role,
            version: self.version.clone(),
            gradient: self.gradient.clone(),
        }
    }
}

pub(super) fn into_aligned_contiguous(value: Tensor) -> Result<Tensor> {
    let is_aligned_contiguous =
        value.is_contiguous() && value.as_ptr().addr().is_multiple_of(ALIGNMENT);
    Ok(if is_aligned_contiguous { value } else { value.to_tensor()? })
}

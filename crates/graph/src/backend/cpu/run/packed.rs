//! A cache of packed weights, shared by all plans and runners of a program, and by parameter
//! stores that hold the same value.

use std::sync::{Arc, Mutex, PoisonError, RwLock, Weak};

use rustc_hash::FxHashMap;
use tensor_core::Tensor;

use crate::Result;
use crate::backend::cpu::WeightPacking;
use crate::params::{Version, WeakVersion};
use crate::plan::BufferSource;

/// One packed form of one weight, with an entry for each version in a live parameter store.
#[derive(Debug, Default)]
pub(crate) struct PackedVersions(RwLock<Vec<Entry>>);

#[derive(Debug)]
struct Entry {
    /// `None` for a constant.
    version: Option<WeakVersion>,
    packed: Tensor,
}

impl Entry {
    /// Returns whether this entry was packed from `version`, or from a value that it overwrote.
    fn is_from_version_or_predecessor(&self, version: Option<&Version>) -> bool {
        self.version.as_ref().map(|own| own.lineage.as_ptr())
            == version.map(|version| Arc::as_ptr(&version.lineage))
    }

    fn matches_version(&self, version: Option<&Version>) -> bool {
        match (&self.version, version) {
            (Some(own), Some(version)) => own.matches(version),
            (own, version) => own.is_none() && version.is_none(),
        }
    }

    fn is_orphan(&self) -> bool {
        self.version.as_ref().is_some_and(|own| own.lineage.strong_count() == 0)
    }
}

impl PackedVersions {
    /// Returns the packed weights for `version`, packing them on a cache miss.
    ///
    /// # Safety
    /// `buffer` must be the base address of the buffer that holds the weights of `packing`.
    pub(super) unsafe fn get_or_pack(
        &self,
        packing: &WeightPacking,
        buffer: *mut u8,
        version: Option<&Version>,
    ) -> Result<Tensor> {
        let find = |entries: &[Entry]| {
            Some(entries.iter().find(|entry| entry.matches_version(version))?.packed.clone())
        };
        if let Some(packed) = find(&self.0.read().unwrap_or_else(PoisonError::into_inner)) {
            return Ok(packed);
        }
        let mut entries = self.0.write().unwrap_or_else(PoisonError::into_inner);
        if let Some(packed) = find(&entries) {
            return Ok(packed);
        }
        let stale = entries
            .extract_if(.., |entry| {
                entry.is_from_version_or_predecessor(version) || entry.is_orphan()
            })
            .last();
        let mut packed = stale.map_or_else(
            || Tensor::zeros(packing.weights.dtype, [packing.len]),
            |stale| Ok(stale.packed),
        )?;
        let weights =
            buffer.wrapping_add(packing.weights.layout.offset() * packing.weights.dtype.size());
        // SAFETY: the kernel was prepared for these weights and `packing.len` output elements.
        unsafe { packing.kernel.run(&[weights, packed.view_mut()?.as_mut_ptr()]) };
        let version = version.map(Version::downgrade);
        Ok(entries.push_mut(Entry { version, packed }).packed.clone())
    }
}

/// Shares [`PackedVersions`] between live plans that pack the same weights in the same form.
#[derive(Debug, Default)]
pub(crate) struct PackedWeights(Mutex<FxHashMap<String, Weak<PackedVersions>>>);

impl PackedWeights {
    pub(crate) fn get_or_insert_all<'a>(
        &self,
        packings: impl Iterator<Item = (&'a WeightPacking, &'a BufferSource)>,
    ) -> Vec<Arc<PackedVersions>> {
        let mut cache = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        cache.retain(|_, packed| packed.strong_count() > 0);
        let get_or_insert = |(packing, source): (&WeightPacking, &BufferSource)| {
            let weights = match source {
                BufferSource::Constant(tensor) => format!("{:?}", tensor.as_ptr()),
                other => format!("{other:?}"),
            };
            // A kernel's `Debug` output includes everything that determines its result.
            let key = format!("{weights} {} {:?}", packing.weights.layout.offset(), packing.kernel);
            let entry = cache.entry(key).or_default();
            let packed = entry.upgrade().unwrap_or_default();
            *entry = Arc::downgrade(&packed);
            packed
        };
        packings.map(get_or_insert).collect()
    }
}

//! Loading floats of any dtype into vectors.

use tensor_core::{Element, bf16, f16};

use super::{IsaToken, Real, Vector};

/// A float type that tensors store.
pub(crate) trait StorageFloat: Element + bytemuck::Pod + Send + Sync {
    /// Loads the first `LANES` elements of `from`. Panics if it is shorter.
    fn load_vector<V: Vector>(isa: IsaToken<V>, from: &[Self]) -> V;

    /// Loads up to `LANES` elements of `from`, and zeroes the remaining lanes.
    #[inline(always)]
    fn load_partial_vector<V: Vector>(isa: IsaToken<V>, from: &[Self]) -> V {
        if from.len() >= V::LANES {
            return Self::load_vector(isa, from);
        }
        let mut padded = [Self::zeroed(); 16];
        padded[..from.len()].copy_from_slice(from);
        Self::load_vector(isa, &padded)
    }
}

impl StorageFloat for f16 {
    #[inline(always)]
    fn load_vector<V: Vector>(isa: IsaToken<V>, from: &[Self]) -> V {
        V::load_f16(isa, from)
    }
}

impl StorageFloat for bf16 {
    #[inline(always)]
    fn load_vector<V: Vector>(isa: IsaToken<V>, from: &[Self]) -> V {
        V::load_bf16(isa, from)
    }
}

macro_rules! impl_full_precision_storage {
    ($($float:ty),*) => {$(
        /// Loads only into vectors of the same element type.
        impl StorageFloat for $float {
            #[inline(always)]
            fn load_vector<V: Vector>(isa: IsaToken<V>, from: &[Self]) -> V {
                assert_eq!(Self::IS_F64, V::Elem::IS_F64);
                isa.load(bytemuck::cast_slice(from))
            }
        }
    )*};
}

impl_full_precision_storage!(f32, f64);

/// Upcasts `from` into the start of `to`, and pads with zeros to a multiple of `LANES`.
#[inline(always)]
pub(crate) fn upcast_slice<V: Vector, T: StorageFloat>(
    isa: IsaToken<V>,
    from: &[T],
    to: &mut [V::Elem],
) {
    for (from, to) in from.chunks(V::LANES).zip(to.chunks_exact_mut(V::LANES)) {
        isa.store(to, T::load_partial_vector(isa, from));
    }
}

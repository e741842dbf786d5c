//! The transform of one contiguous line, and a cache of recently created plans.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError};

use bytemuck::{Pod, cast_slice_mut};
use num_complex::Complex;
use realfft::{ComplexToReal, RealFftPlanner, RealToComplex};
use rustfft::{Fft, FftNum, FftPlanner};

use super::Fourier;

/// Bounds the cache. A rustfft planner's cache would retain every length indefinitely.
const MAX_CACHED_PLANS: usize = 16;

type CacheEntry = (Fourier, usize, Arc<dyn Any + Send + Sync>);

static PLAN_CACHE: Mutex<VecDeque<CacheEntry>> = Mutex::new(VecDeque::new());

pub(super) enum FftPlan<T: FftNum> {
    Complex(Arc<dyn Fft<T>>),
    OfReal(Arc<dyn RealToComplex<T>>),
    ToReal(Arc<dyn ComplexToReal<T>>),
}

impl<T: FftNum + Pod> FftPlan<T> {
    pub(super) fn get_or_create(kind: Fourier, len: usize) -> Arc<Self> {
        let lock_cache = || PLAN_CACHE.lock().unwrap_or_else(PoisonError::into_inner);
        let match_entry = |entry: &CacheEntry| {
            ((entry.0, entry.1) == (kind, len)).then(|| entry.2.clone().downcast().ok())?
        };
        if let Some(plan) = lock_cache().iter().find_map(match_entry) {
            return plan;
        }
        let plan = Arc::new(match kind {
            Fourier::Forward => Self::Complex(FftPlanner::new().plan_fft_forward(len)),
            Fourier::Backward => Self::Complex(FftPlanner::new().plan_fft_inverse(len)),
            Fourier::OfReal => Self::OfReal(RealFftPlanner::new().plan_fft_forward(len)),
            Fourier::ToReal => Self::ToReal(RealFftPlanner::new().plan_fft_inverse(len)),
        });
        let mut cache = lock_cache();
        cache.push_front((kind, len, plan.clone()));
        cache.truncate(MAX_CACHED_PLANS);
        plan
    }

    /// Returns the scratch size, in floats, that [`Self::transform_line`] requires.
    pub(super) fn scratch_len(&self) -> usize {
        2 * match self {
            Self::Complex(plan) => plan.get_outofplace_scratch_len(),
            Self::OfReal(plan) => plan.get_scratch_len(),
            Self::ToReal(plan) => plan.get_scratch_len(),
        }
    }

    /// Transforms one line. Complex numbers are interleaved floats. `x` is clobbered.
    pub(super) fn transform_line(&self, x: &mut [T], out: &mut [T], scratch: &mut [T]) {
        let as_complex = cast_slice_mut::<T, Complex<T>>;
        let result = match self {
            Self::Complex(plan) => {
                return plan.process_outofplace_with_scratch(
                    as_complex(x),
                    as_complex(out),
                    as_complex(scratch),
                );
            }
            Self::OfReal(plan) => {
                plan.process_with_scratch(x, as_complex(out), as_complex(scratch))
            }
            Self::ToReal(plan) => {
                // The DC and Nyquist bins must be real.
                x[1] = T::zero();
                if out.len().is_multiple_of(2) {
                    x[out.len() + 1] = T::zero();
                }
                plan.process_with_scratch(as_complex(x), out, as_complex(scratch))
            }
        };
        result.expect("the lengths of `x`, `out` and `scratch` should match the FFT plan");
    }
}

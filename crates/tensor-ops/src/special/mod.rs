//! Scalar special functions in `f64`. `tests/suite/special.rs` holds the error bounds.

mod bessel;
mod gamma;
mod incomplete;
mod normal;
mod quantile;

use crate::op::{BinaryOp, UnaryOp};

impl UnaryOp {
    /// Returns the scalar implementation of a special function: an op with no SIMD or ONNX form.
    pub fn special_function(self) -> Option<fn(f64) -> f64> {
        Some(match self {
            Self::Lgamma => libm::lgamma,
            Self::Erfc => libm::erfc,
            Self::Erfcx => normal::erfcx,
            Self::Erfinv => normal::erfinv,
            Self::LogNdtr => normal::log_ndtr,
            _ => return None,
        })
    }
}

impl BinaryOp {
    /// Like [`UnaryOp::special_function`].
    pub fn special_function(self) -> Option<fn(f64, f64) -> f64> {
        Some(match self {
            Self::Polygamma => gamma::polygamma,
            Self::BesselI => bessel::bessel_i,
            Self::BesselIScaled => bessel::bessel_i_scaled,
            Self::BesselJ => bessel::bessel_j,
            Self::GammaP => |a, x| incomplete::compute_gamma_tails(a, x).lower,
            Self::GammaQ => |a, x| incomplete::compute_gamma_tails(a, x).upper,
            Self::GammaPGrad => |a, x| incomplete::compute_gamma_tails(a, x).derivative,
            Self::GammaQuantile => quantile::gamma_quantile,
            Self::PoissonQuantile => quantile::poisson_quantile,
            _ => return None,
        })
    }
}

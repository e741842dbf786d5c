//! `Eq` and `Hash` for op attributes whose types do not implement them.

use std::hash::{Hash, Hasher};
use std::ops::Deref;
use std::sync::Arc;

use tensor_core::{Scalar, Tensor};

use super::{Body, CustomKernel, IrGraph};

/// Compares equal only to an interchangeable value: numbers by their bits, a loop body by its
/// nodes, and a custom op or VJP rule by its address.
#[derive(Clone, Copy, Debug)]
pub struct BitwiseEq<T>(pub T);

impl<T> Deref for BitwiseEq<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

macro_rules! impl_eq_and_hash {
    ($($ty:ty: |$x:ident| $identity:expr, hash $digest:expr;)*) => {$(
        impl PartialEq for BitwiseEq<$ty> {
            fn eq(&self, other: &Self) -> bool {
                let [a, b] = [self, other].map(|BitwiseEq($x)| $identity);
                a == b
            }
        }

        impl Eq for BitwiseEq<$ty> {}

        impl Hash for BitwiseEq<$ty> {
            fn hash<H: Hasher>(&self, state: &mut H) {
                let $x = &self.0;
                $digest.hash(state);
            }
        }
    )*};
}

impl_eq_and_hash! {
    f64: |x| x.to_bits(), hash x.to_bits();
    Scalar: |x| (x.dtype(), x.to_bits(), x.to::<tensor_core::c128>().im.to_bits()), hash x.to_bits();
    Arc<Tensor>: |x| (x.dtype(), x.shape(), x.as_bytes().map_err(|_| Arc::as_ptr(x))),
        hash x.as_bytes().ok().map(|bytes| &bytes[..bytes.len().min(1024)]);
    Arc<Body>: |x| x, hash (x.length, x.reverse, x.graph.nodes.len(), &x.graph.outputs);
    Arc<IrGraph>: |x| Arc::as_ptr(x), hash Arc::as_ptr(x);
    Arc<dyn CustomKernel>: |x| (x.identity(), x.has_multiple_results()), hash x.identity();
}

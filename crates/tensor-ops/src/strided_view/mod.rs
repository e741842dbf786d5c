//! Borrowed strided views, through which kernels access memory in safe code.
//!
//! A [`StridedView`] is a multi-dimensional slice. It is cheap to copy, and every constructor and
//! slicing method is checked, so an access only has to compare its index with the shape.

mod batched;
#[cfg(test)]
mod tests;
mod view;

pub(crate) use batched::{AxisSplit, BatchedView, BatchedViewMut, parallel_for_each_partition};
pub(crate) use view::{Matrix, MatrixMut, StridedView, StridedViewMut};

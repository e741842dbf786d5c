//! Tensors in scalar code, stored as SSA values or in memory. A view changes only the layout, and
//! an element in memory is loaded on first use.

use std::rc::Rc;

use tensor_core::DType::{self, I64};
use tensor_core::{Layout, Shape};

use super::builder::CodeBuilder;
use super::code::{MemoryOperand, Value};
use crate::Result;
use crate::ir::{BinaryOp, CompareOp};

/// Copies of more elements are emitted as a loop.
pub(super) const MAX_UNROLLED_COPY: usize = 64;

#[derive(Clone)]
pub(super) struct ScalarTensor {
    pub(super) dtype: DType,
    pub(super) layout: Layout,
    storage: Storage,
}

/// The storage that a layout's offsets index.
#[derive(Clone)]
enum Storage {
    Values(Rc<[Value]>),
    /// `address` points to the element at offset `origin`.
    Memory {
        address: Value,
        origin: usize,
    },
}

impl ScalarTensor {
    /// Creates a tensor from `values` in row-major order.
    pub(super) fn new(dtype: DType, shape: &Shape, values: Vec<Value>) -> Self {
        Self { dtype, layout: Layout::contiguous(shape), storage: Storage::Values(values.into()) }
    }

    /// Creates a tensor in memory whose first element is at `address`.
    pub(super) fn from_address(address: Value, dtype: DType, layout: Layout) -> Self {
        Self { dtype, storage: Storage::Memory { address, origin: layout.offset() }, layout }
    }

    pub(super) fn with_layout(&self, layout: Layout) -> Self {
        Self { layout, ..self.clone() }
    }

    pub(super) fn shape(&self) -> &Shape {
        self.layout.shape()
    }
}

/// Returns the offset of each element, in row-major order.
pub(super) fn iter_element_offsets(layout: &Layout) -> Vec<usize> {
    let axes = layout.shape().iter().zip(layout.strides());
    let first = if layout.is_empty() { Vec::new() } else { vec![layout.offset()] };
    axes.fold(first, |starts, (&len, &stride)| {
        let offsets_along_axis =
            |start: usize| (0..len as isize).map(move |i| start.wrapping_add_signed(i * stride));
        starts.into_iter().flat_map(offsets_along_axis).collect()
    })
}

impl CodeBuilder {
    /// Returns all elements of `x`, in row-major order.
    pub(super) fn load_elements(&mut self, x: &ScalarTensor) -> Vec<Value> {
        iter_element_offsets(&x.layout)
            .into_iter()
            .map(|position| self.load_element(x, position))
            .collect()
    }

    pub(super) fn load_element(&mut self, x: &ScalarTensor, position: usize) -> Value {
        match &x.storage {
            Storage::Values(values) => values[position],
            Storage::Memory { .. } => {
                let memory = self.build_memory_operand(x, position);
                self.load(x.dtype, memory)
            }
        }
    }

    pub(super) fn store_element(&mut self, x: &ScalarTensor, position: usize, value: Value) {
        let memory = self.build_memory_operand(x, position);
        self.store(memory, value);
    }

    /// Returns a tensor that reads the memory of `x` as the preceding stores left it.
    pub(super) fn observe_stores(&mut self, x: &ScalarTensor) -> ScalarTensor {
        let Storage::Memory { address, origin } = x.storage else {
            unreachable!("`x` must be stored in memory")
        };
        let address = self.redefine_address(address);
        ScalarTensor { storage: Storage::Memory { address, origin }, ..x.clone() }
    }

    pub(super) fn zeros(&mut self, dtype: DType, shape: &Shape) -> Result<ScalarTensor> {
        let zero = ScalarTensor::new(dtype, &Shape::default(), vec![self.constant(dtype, 0)]);
        Ok(zero.with_layout(zero.layout.broadcast_to(shape)?))
    }

    /// Allocates a contiguous tensor in scratch memory.
    pub(super) fn allocate_scratch_tensor(
        &mut self,
        dtype: DType,
        shape: &Shape,
    ) -> Result<ScalarTensor> {
        Ok(ScalarTensor::from_address(
            self.allocate_scratch(shape.byte_count(dtype)?),
            dtype,
            Layout::contiguous(shape),
        ))
    }

    pub(super) fn reshape(&mut self, x: &ScalarTensor, shape: &Shape) -> Result<ScalarTensor> {
        if let Some(layout) = x.layout.reshape(shape) {
            return Ok(x.with_layout(layout));
        } else if x.layout.len() <= MAX_UNROLLED_COPY {
            return Ok(ScalarTensor::new(x.dtype, shape, self.load_elements(x)));
        }
        let copy = self.allocate_scratch_tensor(x.dtype, x.shape())?;
        self.copy_tensor(x, &copy)?;
        Ok(copy.with_layout(Layout::contiguous(shape)))
    }

    /// Returns `x`, spilled to memory if a dynamic index along `axis` requires that.
    pub(super) fn spill_for_dynamic_indexing(
        &mut self,
        x: &ScalarTensor,
        axis: usize,
    ) -> ScalarTensor {
        let Storage::Values(values) = &x.storage else { return x.clone() };
        if x.shape()[axis] <= 1 || x.layout.strides()[axis] == 0 {
            return x.clone();
        }
        let address = self.allocate_scratch(values.len() * x.dtype.size());
        let stored = ScalarTensor { storage: Storage::Memory { address, origin: 0 }, ..x.clone() };
        for (position, &value) in values.iter().enumerate() {
            self.store_element(&stored, position, value);
        }
        stored
    }

    /// Returns `x` advanced by `index` along `axis`. A dynamic `index` requires `spill_for_dynamic_indexing`.
    pub(super) fn advance_along_axis(
        &mut self,
        x: &ScalarTensor,
        axis: usize,
        index: Value,
    ) -> ScalarTensor {
        let stride = x.layout.strides()[axis];
        match (self.constant_bits(index), &x.storage) {
            (Some(index), _) => {
                let offset = x.layout.offset().wrapping_add_signed(index as isize * stride);
                x.with_layout(x.layout.clone().with_offset(offset))
            }
            (None, Storage::Values(_)) => x.clone(),
            (None, &Storage::Memory { address, origin }) => {
                let bytes = self.constant(I64, stride as i64 * x.dtype.size() as i64);
                let distance = self.binary(BinaryOp::Mul, index, bytes);
                let address = self.binary(BinaryOp::Add, address, distance);
                ScalarTensor { storage: Storage::Memory { address, origin }, ..x.clone() }
            }
        }
    }

    /// Returns row `index` of `x`, which must be indexable along axis 0.
    pub(super) fn select_row(&mut self, x: &ScalarTensor, index: Value) -> Result<ScalarTensor> {
        let shifted = self.advance_along_axis(x, 0, index);
        Ok(shifted.with_layout(shifted.layout.index(0, 0)?))
    }

    /// Writes `from` to `to`, a tensor in memory with the same shape.
    pub(super) fn copy_tensor(&mut self, from: &ScalarTensor, to: &ScalarTensor) -> Result<()> {
        if from.layout.len() > MAX_UNROLLED_COPY {
            let first = self.constant(I64, 0);
            return self.copy_rows(from, to, first);
        }
        for (value, position) in
            self.load_elements(from).into_iter().zip(iter_element_offsets(&to.layout))
        {
            self.store_element(to, position, value);
        }
        Ok(())
    }

    /// Like [`copy_tensor`](Self::copy_tensor), but starts at row `first`.
    pub(super) fn copy_rows(
        &mut self,
        from: &ScalarTensor,
        to: &ScalarTensor,
        first: Value,
    ) -> Result<()> {
        let [one, end] = [1, from.shape()[0]].map(|number| self.constant(I64, number));
        let (from, enter) =
            (self.spill_for_dynamic_indexing(from, 0), self.compare(CompareOp::Lt, first, end));
        let step = |builder: &mut Self, row: &[Value]| {
            let (from, to) = (builder.select_row(&from, row[0])?, builder.select_row(to, row[0])?);
            builder.copy_tensor(&from, &to)?;
            let next = builder.binary(BinaryOp::Add, row[0], one);
            Ok((vec![next], builder.compare(CompareOp::Lt, next, end)))
        };
        self.build_loop(enter, &[first], false, step).map(drop)
    }

    fn build_memory_operand(&mut self, x: &ScalarTensor, position: usize) -> MemoryOperand {
        let Storage::Memory { address, origin } = x.storage else {
            unreachable!("`x` must be stored in memory")
        };
        let bytes = position.wrapping_sub(origin) as isize as i64 * x.dtype.size() as i64;
        match i32::try_from(bytes) {
            Ok(offset) => MemoryOperand { address, offset },
            Err(_) => {
                let bytes = self.constant(I64, bytes);
                MemoryOperand { address: self.binary(BinaryOp::Add, address, bytes), offset: 0 }
            }
        }
    }
}

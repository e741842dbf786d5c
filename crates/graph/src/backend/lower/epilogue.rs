//! Views a matmul's bias and epilogue output, which may be reshaped, in the matmul's shape.

use tensor_ops::kernel::MemoryFormat;

use super::{Backend, Lowering};
use crate::Result;
use crate::optimize::fuse::Epilogue;
use crate::plan::BufferView;

impl<B: Backend> Lowering<'_, B> {
    pub(crate) fn lower_bias(
        &mut self,
        epilogue: &Epilogue,
        order: MemoryFormat,
    ) -> Result<Option<BufferView>> {
        let Some(bias) = epilogue.addend else { return Ok(None) };
        let mut value = self.resolve_in_order(bias, order)?;
        if self.view_as_matmul_shape(epilogue, &value).is_none() {
            value = self.copy_to_temporary(bias, value, order)?;
        }
        Ok(self.view_as_matmul_shape(epilogue, &value))
    }

    pub(crate) fn allocate_epilogue_output(
        &mut self,
        epilogue: &Epilogue,
        order: MemoryFormat,
    ) -> Result<BufferView> {
        let result = epilogue.members[epilogue.members.len() - 1];
        let mut destination = self.allocate_output(result, order)?;
        if self.view_as_matmul_shape(epilogue, &destination).is_none() {
            destination = self.assign_location(result, None, order)?;
        }
        Ok(self
            .view_as_matmul_shape(epilogue, &destination)
            .expect("a contiguous tensor can be reshaped"))
    }

    /// Returns `value` reshaped to the matmul's shape, or `None` if that requires a copy.
    fn view_as_matmul_shape(&self, epilogue: &Epilogue, value: &BufferView) -> Option<BufferView> {
        let shape = &self.nodes[epilogue.members[0]].shape;
        let layout = if value.layout.shape() == shape {
            value.layout.clone()
        } else {
            value.layout.reshape(shape.clone())?
        };
        Some(BufferView { layout, ..*value })
    }
}

//! Access to the inputs and attributes of the node that is being lowered.

use std::cell::Cell;

use tensor_core::{DType, Tensor};
use tensor_graph::{Dim, Error, Expr, Graph, Result};

use super::scope::Scope;
use super::shape_element::ShapeElement;
use super::value::OnnxValue;
use crate::onnx::proto::{self, Attribute, AttributeKind};
use crate::onnx::tensors::dtype_from_code;

pub(super) struct NodeContext<'a, 'g> {
    pub(super) scope: &'a Scope<'a, 'g>,
    pub(super) node: &'a proto::Node,
    inputs: Vec<OnnxValue<'g>>,
    /// One more than the highest input index that the lowering has accessed.
    accessed_input_count: Cell<usize>,
}

/// Inputs.
impl<'a, 'g> NodeContext<'a, 'g> {
    pub(super) fn new(
        scope: &'a Scope<'a, 'g>,
        node: &'a proto::Node,
        inputs: Vec<OnnxValue<'g>>,
    ) -> Self {
        Self { scope, node, inputs, accessed_input_count: Cell::new(0) }
    }

    pub(super) fn graph(&self) -> &'g Graph {
        self.scope.graph
    }

    pub(super) fn opset(&self) -> i64 {
        self.scope.opsets.standard
    }

    pub(super) fn has_sequence_input(&self) -> bool {
        self.inputs.iter().any(|x| matches!(x, OnnxValue::Sequence(_)))
    }

    /// Returns the index of the last input if the lowering ignored it, as it may change semantics.
    pub(super) fn find_unused_input(&self) -> Option<usize> {
        let last = self.inputs.iter().rposition(|x| !matches!(x, OnnxValue::Absent));
        last.filter(|&last| last >= self.accessed_input_count.get())
    }

    pub(super) fn input_values(&self) -> &[OnnxValue<'g>] {
        self.accessed_input_count.set(usize::MAX);
        &self.inputs
    }

    pub(super) fn input_value(&self, index: usize) -> &OnnxValue<'g> {
        self.accessed_input_count.set(self.accessed_input_count.get().max(index + 1));
        self.inputs.get(index).unwrap_or(&OnnxValue::Absent)
    }

    pub(super) fn optional_input(&self, index: usize) -> Option<Expr<'g>> {
        if let OnnxValue::Tensor(x) = self.input_value(index) { Some(*x) } else { None }
    }

    pub(super) fn input(&self, index: usize) -> Result<Expr<'g>> {
        require_some(self.optional_input(index), format_args!("input {index}"))
    }

    /// Returns input 0.
    pub(super) fn first_input(&self) -> Result<Expr<'g>> {
        self.input(0)
    }

    /// Returns all inputs, and requires at least one.
    pub(super) fn require_all_inputs(&self) -> Result<Vec<Expr<'g>>> {
        (0..self.inputs.len().max(1)).map(|index| self.input(index)).collect()
    }

    /// Converts a scalar to an integer, which is static if it depends only on constants and shapes.
    pub(super) fn to_shape_element(&self, x: Expr<'g>) -> Result<ShapeElement<'g>> {
        ShapeElement::from_scalar(x, self.scope.evaluator)
    }

    /// Returns the integers of input `index`, or else of `attribute`, which held them in earlier
    /// opsets.
    pub(super) fn read_shape_elements(
        &self,
        index: usize,
        attribute: &str,
    ) -> Result<Option<Vec<ShapeElement<'g>>>> {
        let to_elements =
            |ints: Vec<i64>| ints.into_iter().map(|int| ShapeElement::Static(int.into())).collect();
        match self.optional_input(index) {
            Some(x) => ShapeElement::from_tensor(x, self.scope.evaluator).map(Some),
            None => Ok(self.get_int_list_attribute(attribute)?.map(to_elements)),
        }
    }

    /// Like [`read_shape_elements`](Self::read_shape_elements), converted to dims.
    pub(super) fn read_input_as_dims(
        &self,
        index: usize,
        attribute: &str,
    ) -> Result<Option<Vec<Dim>>> {
        let elements = self.read_shape_elements(index, attribute)?;
        elements
            .map(|elements| elements.into_iter().map(ShapeElement::to_dim).collect())
            .transpose()
    }

    /// Like [`read_shape_elements`](Self::read_shape_elements), for constants that determine a rank or mode.
    pub(super) fn read_static_ints(
        &self,
        index: usize,
        attribute: &str,
    ) -> Result<Option<Vec<i64>>> {
        let Some(elements) = self.read_shape_elements(index, attribute)? else { return Ok(None) };
        let fixed = elements.into_iter().map(ShapeElement::as_constant).collect::<Option<_>>();
        let name = self.node.input.get(index).map_or(attribute, |name| name);
        ensure!(fixed.is_some(), "`{name}` must depend only on constants and static dims");
        Ok(fixed)
    }

    /// Returns the required scalar input `index` as a dim.
    pub(super) fn read_input_as_dim(&self, index: usize) -> Result<Dim> {
        self.to_shape_element(self.input(index)?)?.to_dim()
    }
}

/// Attributes.
impl NodeContext<'_, '_> {
    fn find_attribute(&self, name: &str, kind: AttributeKind) -> Result<Option<&Attribute>> {
        let attribute = self.node.attribute.iter().find(|attribute| attribute.name == name);
        ensure!(
            // The earliest ONNX files omit the attribute type.
            attribute.is_none_or(|attribute| attribute.kind == kind as i32 || attribute.kind == 0),
            "`{name}` must be of type {kind:?}, got type code {}",
            attribute.map_or(0, |attribute| attribute.kind)
        );
        Ok(attribute)
    }

    pub(super) fn get_optional_int_attribute(&self, name: &str) -> Result<Option<i64>> {
        Ok(self.find_attribute(name, AttributeKind::Int)?.map(Attribute::i))
    }

    pub(super) fn get_int_attribute_or(&self, name: &str, default: i64) -> Result<i64> {
        Ok(self.get_optional_int_attribute(name)?.unwrap_or(default))
    }

    pub(super) fn require_int_attribute(&self, name: &str) -> Result<i64> {
        require_some(self.get_optional_int_attribute(name)?, format_args!("attribute `{name}`"))
    }

    /// Returns an integer attribute as a bool, which defaults to false.
    pub(super) fn get_bool_attribute(&self, name: &str) -> Result<bool> {
        Ok(self.get_int_attribute_or(name, 0)? != 0)
    }

    /// Returns the attribute `axis` as a non-negative axis of `x`.
    pub(super) fn resolve_axis_attribute(&self, x: Expr<'_>, default: i64) -> Result<usize> {
        Ok(x.shape_and_axis(self.get_int_attribute_or("axis", default)?)?.1)
    }

    pub(super) fn get_int_list_attribute(&self, name: &str) -> Result<Option<Vec<i64>>> {
        Ok(self.find_attribute(name, AttributeKind::Ints)?.map(|attribute| attribute.ints.clone()))
    }

    pub(super) fn get_optional_float_attribute(&self, name: &str) -> Result<Option<f64>> {
        Ok(self.find_attribute(name, AttributeKind::Float)?.map(|attribute| attribute.f().into()))
    }

    pub(super) fn get_float_attribute_or(&self, name: &str, default: f64) -> Result<f64> {
        Ok(self.get_optional_float_attribute(name)?.unwrap_or(default))
    }

    pub(super) fn get_float_list_attribute(&self, name: &str) -> Result<Option<&[f32]>> {
        Ok(self.find_attribute(name, AttributeKind::Floats)?.map(|attribute| &*attribute.floats))
    }

    pub(super) fn get_string_attribute_or<'s>(
        &'s self,
        name: &str,
        default: &'s str,
    ) -> Result<&'s str> {
        self.find_attribute(name, AttributeKind::String)?
            .map_or(Ok(default), |attribute| decode_utf8(attribute.s()))
    }

    pub(super) fn get_string_list_attribute(&self, name: &str) -> Result<Option<Vec<&str>>> {
        let attribute = self.find_attribute(name, AttributeKind::Strings)?;
        attribute
            .map(|attribute| attribute.strings.iter().map(|bytes| decode_utf8(bytes)).collect())
            .transpose()
    }

    /// Returns an element type attribute, or `None` if it is absent or 0.
    pub(super) fn get_dtype_attribute(&self, name: &str) -> Result<Option<DType>> {
        let code = self.get_optional_int_attribute(name)?.filter(|&code| code != 0);
        code.map(dtype_from_code).transpose().map_err(Error::Invalid)
    }

    pub(super) fn get_tensor_attribute(&self, name: &str) -> Result<Option<Tensor>> {
        let stored = self
            .find_attribute(name, AttributeKind::Tensor)?
            .and_then(|attribute| attribute.t.as_deref());
        stored.map(|stored| self.scope.read_tensor(stored)).transpose()
    }

    pub(super) fn get_sparse_tensor_attribute(&self, name: &str) -> Result<Option<Tensor>> {
        let attribute = self.find_attribute(name, AttributeKind::SparseTensor)?;
        attribute
            .and_then(|x| x.sparse.as_deref())
            .map(|x| self.scope.read_sparse_tensor(x))
            .transpose()
    }

    pub(super) fn get_graph_attribute(&self, name: &str) -> Result<&proto::Graph> {
        require_some(
            self.find_attribute(name, AttributeKind::Graph)?
                .and_then(|attribute| attribute.g.as_deref()),
            format_args!("attribute `{name}`"),
        )
    }
}

pub(super) fn require_some<T>(value: Option<T>, description: impl std::fmt::Display) -> Result<T> {
    value.ok_or_else(|| Error::Invalid(format!("expected {description}")))
}

fn decode_utf8(bytes: &[u8]) -> Result<&str> {
    str::from_utf8(bytes)
        .map_err(|error| Error::Invalid(format!("a string attribute must be UTF-8: {error}")))
}

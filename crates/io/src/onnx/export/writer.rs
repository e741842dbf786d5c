//! Collecting ONNX nodes, and naming their values.

use std::collections::{HashMap, HashSet};

use tensor_core::Tensor;
use tensor_graph::ir::{Node, NodeId};
use tensor_graph::{Dim, Expr, Graph, Result, Type};

use super::decompose::{decompose_op, get_emitted_operands};
use super::external_data::ExternalData;
use super::guards::Guards;
use crate::onnx::proto::{self, Attribute, AttributeKind};
use crate::onnx::tensors;

pub(super) struct GraphWriter<'a> {
    /// The input name, axis and dim of each input axis not yet used to solve for a symbol.
    pub(super) unused_input_axes: Vec<(&'a str, usize, Dim)>,
    /// A stack of node lists: the main graph, then each subgraph that is being emitted.
    pub(super) graphs: Vec<Vec<proto::Node>>,
    /// The value name of each dim that has been emitted.
    pub(super) dim_values: HashMap<Dim, String>,
    /// User-defined names, which generated names must avoid.
    reserved_names: HashSet<&'a str>,
    name_counter: usize,
    external_data: Option<&'a mut ExternalData>,
}

impl<'a> GraphWriter<'a> {
    pub(super) fn new(
        reserved_names: HashSet<&'a str>,
        inputs: impl Iterator<Item = (&'a str, &'a Type)>,
        external_data: Option<&'a mut ExternalData>,
    ) -> Self {
        let unused_input_axes = inputs.flat_map(|(name, ty)| {
            (0..ty.shape.len()).map(move |axis| (name, axis, ty.shape[axis]))
        });
        Self {
            unused_input_axes: unused_input_axes.collect(),
            graphs: vec![Vec::new()],
            dim_values: HashMap::new(),
            reserved_names,
            name_counter: 0,
            external_data,
        }
    }

    /// Closes the innermost graph and returns its nodes.
    pub(super) fn finish_graph(&mut self) -> Vec<proto::Node> {
        self.graphs.pop().unwrap_or_default()
    }

    /// Emits `roots` and their dependencies, and returns their value names. `arguments` are the
    /// inputs of a scan body.
    pub(super) fn emit_nodes(
        &mut self,
        nodes: &[Node],
        roots: &[NodeId],
        arguments: &[String],
    ) -> Result<Vec<String>> {
        let g = Graph::new();
        // Stabilization would undo some decompositions.
        g.set_stabilize(false);
        let exprs = g.replay_nodes(nodes, |_, _| Ok(None))?;
        let mut guards = Guards::default();
        let mut written = HashMap::<NodeId, Vec<String>>::new();
        // Post-order traversal: the first visit pushes a node's dependencies, the second emits it.
        let dim_bindings = (0..nodes.len()).filter(|&id| nodes[id].bound_dim_name().is_some());
        let first = dim_bindings.chain(roots.iter().copied());
        let mut pending: Vec<(Expr<'_>, _)> = first.rev().map(|root| (exprs[root], None)).collect();
        while let Some((x, decomposition)) = pending.pop() {
            let values = match decomposition {
                _ if written.contains_key(&x.id()?) => continue,
                None => {
                    let decomposition = match decompose_op(x)? {
                        None => guards.guard_op_semantics(x)?,
                        decomposed => decomposed,
                    };
                    let dependencies = decomposition.map_or_else(
                        || get_emitted_operands(x),
                        |decomposed| Ok(vec![decomposed]),
                    )?;
                    pending.push((x, Some(decomposition)));
                    pending.extend(dependencies.into_iter().rev().map(|source| (source, None)));
                    continue;
                }
                Some(Some(decomposed)) => written[&decomposed.id()?].clone(),
                Some(None) => {
                    let operands = get_emitted_operands(x)?
                        .into_iter()
                        .map(|source| Ok(&*written[&source.id()?]));
                    self.emit_node(x, &operands.collect::<Result<Vec<_>>>()?.concat(), arguments)?
                }
            };
            written.insert(x.id()?, values);
        }
        roots.iter().map(|&root| Ok(written[&exprs[root].id()?][0].clone())).collect()
    }

    pub(super) fn generate_value_name(&mut self) -> String {
        loop {
            self.name_counter += 1;
            let name = format!("v{}", self.name_counter);
            if !self.reserved_names.contains(&*name) {
                return name;
            }
        }
    }

    pub(super) fn push_node(
        &mut self,
        op: &str,
        inputs: &[impl AsRef<str>],
        outputs: &[String],
        attribute: Vec<Attribute>,
    ) -> &mut proto::Node {
        let input = inputs.iter().map(|name| name.as_ref().into()).collect();
        let node = proto::Node {
            op_type: op.into(),
            input,
            output: outputs.into(),
            attribute,
            ..Default::default()
        };
        let innermost = self.graphs.len() - 1;
        self.graphs[innermost].push_mut(node)
    }

    /// Emits a single-output node, and returns the name of its output.
    pub(super) fn emit_op(
        &mut self,
        op: &str,
        inputs: &[impl AsRef<str>],
        attributes: impl Into<Vec<Attribute>>,
    ) -> String {
        let output = self.generate_value_name();
        self.push_node(op, inputs, std::slice::from_ref(&output), attributes.into());
        output
    }

    pub(super) fn encode_tensor(&mut self, name: &str, value: &Tensor) -> Result<proto::Tensor> {
        let external = self.external_data.as_mut().and_then(|data| data.append_tensor(name, value));
        Ok(external.map_or_else(|| tensors::to_proto(name, value), Ok)?)
    }

    /// Emits a `Constant` node. An initializer would become a parameter on import.
    pub(super) fn emit_constant(&mut self, value: &Tensor) -> Result<String> {
        let t = Some(Box::new(self.encode_tensor("", value)?));
        Ok(self.emit_op(
            "Constant",
            &[""; 0],
            [Attribute { t, ..make_attribute("value", AttributeKind::Tensor) }],
        ))
    }

    /// Makes a value an output of the innermost graph.
    pub(super) fn emit_output(&mut self, name: &str, value: &str, ty: &Type) -> proto::ValueInfo {
        self.push_node("Identity", &[value], &[name.into()], Vec::new());
        make_value_info(name, ty)
    }
}

pub(super) fn make_value_info(name: &str, ty: &Type) -> proto::ValueInfo {
    let dimension = |len: &Dim| proto::Dimension {
        value: len.fixed(),
        name: len
            .fixed()
            .is_none()
            .then(|| len.name().map_or_else(|| len.to_string(), |name| name.to_string())),
    };
    let shape = Some(proto::Shape { dim: ty.shape.iter().map(dimension).collect() });
    let tensor = Some(proto::TensorType { elem_type: tensors::dtype_to_code(ty.dtype), shape });
    proto::ValueInfo { name: name.into(), ty: Some(proto::Type { tensor }) }
}

pub(super) fn make_attribute(name: &str, kind: AttributeKind) -> Attribute {
    Attribute { name: name.into(), kind: kind as i32, ..Default::default() }
}

pub(super) fn make_int_attribute(name: &str, value: usize) -> Attribute {
    Attribute { i: Some(value as i64), ..make_attribute(name, AttributeKind::Int) }
}

pub(super) fn make_ints_attribute(name: &str, values: &[usize]) -> Attribute {
    Attribute {
        ints: values.iter().map(|&value| value as i64).collect(),
        ..make_attribute(name, AttributeKind::Ints)
    }
}

pub(super) fn make_string_attribute(name: &str, value: &str) -> Attribute {
    Attribute { s: Some(value.into()), ..make_attribute(name, AttributeKind::String) }
}

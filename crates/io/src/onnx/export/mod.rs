//! Exporting a program as an ONNX model.

mod conv_pool;
mod decompose;
mod emit;
mod external_data;
mod fourier;
mod guards;
mod linalg;
mod loops;
mod symbolic_dims;
mod writer;

use std::collections::HashSet;
use std::path::Path;

use prost::Message;
use tensor_graph::{Params, Program};

use self::external_data::ExternalData;
use self::writer::{GraphWriter, make_value_info};
use super::{proto, tensors};
use crate::error::{Error, Result, quote_truncated, with_file_context};

const OPSET: i64 = 20;

/// The ONNX IR version that was released with [`OPSET`].
const IR_VERSION: i64 = 9;

/// Protocol Buffers readers reject larger messages.
const MAX_MODEL_BYTES: usize = i32::MAX as usize;

/// A program with its parameters, to be saved as an ONNX model of opset 20.
///
/// Symbolic dimensions stay symbolic. The updated value of each parameter that the program assigns
/// to is an additional output, `next/NAME`. A model of 2 GiB or more is saved with
/// [external data](Self::external_data).
///
/// ```
/// use tensor_graph::prelude::*;
/// use tensor_io::onnx::{Export, Model};
///
/// let g = Graph::new();
/// let program = g.program([g.input("x", F32, shape!["batch", 3]).softmax(1)]).compile()?;
/// let bytes = Export::new(&program, &Params::new()).outputs(["p"]).to_bytes()?;
/// assert!(Model::from_bytes(&bytes)?.outputs().eq(["p"]));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Export<'a> {
    program: &'a Program,
    params: &'a Params,
    outputs: Vec<String>,
    always_external: bool,
}

impl<'a> Export<'a> {
    /// Creates an export. A [named](tensor_graph::Expr::named) output keeps its name, unless an
    /// input or a parameter has it. The others are `output_0`, `output_1` and so on, by index.
    pub fn new(program: &'a Program, params: &'a Params) -> Self {
        let mut outputs: Vec<_> =
            (0..program.outputs().count()).map(|index| format!("output_{index}")).collect();
        let mut used_names: HashSet<_> = iter_input_and_parameter_names(program)
            .map(String::from)
            .chain(outputs.clone())
            .collect();
        for (name, index) in program.named_outputs() {
            if !name.is_empty() && used_names.insert(name.into()) {
                outputs[index] = name.into();
            }
        }
        Self { program, params, outputs, always_external: false }
    }

    /// Names each of the program's outputs.
    pub fn outputs(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { outputs: names.into_iter().map(Into::into).collect(), ..self }
    }

    /// Sets whether [`save`](Self::save) writes large tensors to a data file even if the model is
    /// under 2 GiB. That file is next to the model, and is named `MODEL_FILE.ID.data`.
    pub fn external_data(self, always_external: bool) -> Self {
        Self { always_external, ..self }
    }

    /// Writes the model atomically: after a failure, `path` holds the old model with its data.
    /// After a success, the data file of the old model is removed.
    ///
    /// # Errors
    /// If a file cannot be written, and as for [`to_bytes`](Self::to_bytes), except for the size.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        // The data file must be next to the model itself, not next to a link to it.
        let path =
            &with_file_context(path.as_ref(), || crate::atomic::resolve_symlinks(path.as_ref()))?;
        let (bytes, data) = with_file_context(path, || {
            let mut data = ExternalData::for_model(path);
            let model = self.build_model(Some(&mut data))?;
            if self.always_external || model.encoded_len() + data.byte_count() > MAX_MODEL_BYTES {
                return Ok((encode_model(&model)?, data));
            }
            drop(data);
            Ok((self.to_bytes()?, ExternalData::for_model(path)))
        })?;
        data.save_with_model(path, &bytes)
    }

    /// Serializes the model, with all of its data.
    ///
    /// # Errors
    /// If an op has no ONNX equivalent (e.g. a custom op); a parameter is missing or has the wrong
    /// type; two inputs, parameters or outputs share a name; or the model is 2 GiB or larger.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        encode_model(&self.build_model(None)?)
    }

    /// Builds the model. Large tensors go to `external_data`, if it is given.
    fn build_model(&self, external_data: Option<&mut ExternalData>) -> Result<proto::Model> {
        Ok(proto::Model {
            ir_version: IR_VERSION,
            producer_name: env!("CARGO_PKG_NAME").into(),
            graph: Some(self.build_graph(external_data)?),
            opset_import: vec![proto::OperatorSet { domain: String::new(), version: OPSET }],
            functions: Vec::new(),
        })
    }

    fn build_graph(&self, external_data: Option<&mut ExternalData>) -> Result<proto::Graph> {
        let (program, ir_graph) = (self.program, self.program.ir_graph());
        let (count, name_count) = (program.outputs().count(), self.outputs.len());
        if count != name_count {
            return Err(Error::invalid(format!("expected {count} output names, got {name_count}")));
        }
        let next =
            ir_graph.assignments.iter().map(|(name, value)| (format!("next/{name}"), *value));
        let named = self.outputs.iter().cloned().zip(ir_graph.outputs.iter().copied());
        let (outputs, roots): (Vec<_>, Vec<_>) = named.chain(next).unzip();

        let mut names = HashSet::new();
        let mut all_names =
            iter_input_and_parameter_names(program).chain(outputs.iter().map(String::as_str));
        if let Some(name) = all_names.find(|name| name.is_empty() || !names.insert(*name)) {
            return Err(Error::invalid(format!(
                "the name {} is empty or used twice; inputs, parameters and outputs need \
                 distinct, non-empty names",
                quote_truncated(name)
            )));
        }

        let mut writer = GraphWriter::new(names, program.inputs(), external_data);
        let values = writer.emit_nodes(&ir_graph.nodes, &roots, &[])?;
        let output = outputs.iter().zip(values).zip(roots);
        let output = output.map(|((name, value), root)| {
            writer.emit_output(name, &value, &ir_graph.nodes[root].ty())
        });
        Ok(proto::Graph {
            name: "program".into(),
            input: program.inputs().map(|(name, ty)| make_value_info(name, ty)).collect(),
            output: output.collect(),
            initializer: self.build_initializers(&mut writer)?,
            node: writer.finish_graph(),
            ..Default::default()
        })
    }

    fn build_initializers(&self, writer: &mut GraphWriter<'_>) -> Result<Vec<proto::Tensor>> {
        let stored = self.program.parameters().map(|param| {
            let name = param.name();
            let actual = self.params.param(name)?;
            if actual != param {
                let (name, dtype, shape) = (quote_truncated(name), param.dtype(), param.shape());
                return Err(Error::invalid(format!(
                    "parameter {name} must be {dtype}{shape}, got {}{}",
                    actual.dtype(),
                    actual.shape()
                )));
            }
            let doc_string = self.params.kind(name).map_or("", tensors::format_param_kind).into();
            Ok(proto::Tensor {
                doc_string,
                ..writer.encode_tensor(name, &self.params.value(name)?)?
            })
        });
        stored.collect()
    }
}

/// Returns the names of the inputs and the parameters.
fn iter_input_and_parameter_names(program: &Program) -> impl Iterator<Item = &str> {
    program.inputs().map(|(name, _)| name).chain(program.parameters().map(|param| param.name()))
}

fn encode_model(model: &proto::Model) -> Result<Vec<u8>> {
    match model.encoded_len() {
        ..=MAX_MODEL_BYTES => Ok(model.encode_to_vec()),
        len => Err(Error::unsupported(format!(
            "an ONNX file must be under 2 GiB, got {len} bytes: `save` writes external data"
        ))),
    }
}

//! Loading an ONNX model and lowering it into a graph.

mod broadcast;
mod const_eval;
mod context;
mod dataflow;
mod function;
mod operators;
mod param_kinds;
mod param_names;
mod patterns;
mod scope;
mod shape_element;
mod support;
mod value;

use std::cell::Cell;
use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use prost::Message;
use tensor_core::Tensor;
use tensor_graph::{Dim, Expr, Graph, Params, Type};

use self::const_eval::ConstEvaluator;
use self::function::FunctionTable;
use self::param_kinds::ParamClassifier;
use self::scope::Scope;
use self::support::Opsets;
use self::value::{OnnxValue, require_tensors};
use super::{proto, tensors};
use crate::error::{Error, Result, quote_truncated, with_file_context};

/// An ONNX model whose operators are all supported, with its weights.
///
/// Building it produces ordinary expressions, which can be run, differentiated and trained.
pub struct Model {
    /// The graph, without its initializers and the inputs that have one.
    graph: proto::Graph,
    /// The inputs that have an initializer.
    optional: Vec<proto::ValueInfo>,
    opsets: Opsets,
    functions: FunctionTable,
    path: Option<PathBuf>,
    params: Params,
    /// The initializer of each parameter whose name was recovered.
    initializer_of_param: HashMap<String, String>,
    /// The initializers that are not floats.
    constants: Vec<(String, Tensor)>,
}

impl Model {
    /// Reads a model, and its external data from the same directory.
    ///
    /// # Errors
    /// If a file cannot be read, external data is outside the model's directory, and as for
    /// [`from_bytes`](Self::from_bytes).
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        with_file_context(path, || {
            let stored = decode_model(&fs::read(path)?)?;
            Self::new(stored, Some(std::path::absolute(path)?))
        })
    }

    /// Reads a model that has no external data.
    ///
    /// # Errors
    /// If the bytes are corrupt, or the model uses opsets, operators, attributes or element types
    /// that are not supported. The error lists them all.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Self::new(decode_model(bytes)?, None)
    }

    fn new(stored: proto::Model, path: Option<PathBuf>) -> Result<Self> {
        let opsets = Opsets::from_imports(&stored.opset_import);
        let Some(mut graph) = stored.graph else {
            return Err(Error::invalid("invalid ONNX model: the field `graph` is missing"));
        };
        let Some(opsets) = opsets else {
            return Err(Error::invalid(
                "invalid ONNX model: `opset_import` has no version for the domain `ai.onnx`",
            ));
        };
        let functions = FunctionTable::new(stored.functions);
        support::check_supported(&graph, opsets, &functions)?;
        let mut inputs = graph.input.iter();
        if let Some(input) = inputs.find(|x| x.ty.as_ref().is_some_and(|ty| ty.tensor.is_none())) {
            return Err(Error::unsupported(format!(
                "not supported: inputs that are not tensors, such as {}",
                quote_truncated(&input.name)
            )));
        }

        tensors::inline_external_constants(&mut graph, path.as_deref())?;
        let (mut recovered_names, mut initializer_of_param) =
            (param_names::recover_param_names(&graph), HashMap::new());
        let dense = std::mem::take(&mut graph.initializer).into_iter().map(|stored| {
            let kind = tensors::parse_param_kind(&stored.doc_string);
            (tensors::from_proto(&stored, path.as_deref()), stored.name, kind)
        });
        let sparse = std::mem::take(&mut graph.sparse_initializer).into_iter().map(|stored| {
            (tensors::from_sparse_proto(&stored, path.as_deref()), stored.name().into(), None)
        });
        let classifier = ParamClassifier::new(&graph, &functions);
        let (mut params, mut constants, mut initializer_names) =
            (Params::new(), Vec::new(), HashSet::new());
        for (value, name, stored_kind) in dense.chain(sparse) {
            if !initializer_names.insert(name.clone()) {
                return Err(Error::invalid(format!(
                    "two initializers are named {}; names must be unique",
                    quote_truncated(&name)
                )));
            }
            let value = value?;
            if value.dtype().is_float() {
                let kind = stored_kind.map_or_else(|| classifier.infer_kind(&name, &value), Ok)?;
                let recovered = recovered_names.remove(&name);
                params.insert(recovered.as_ref().unwrap_or(&name), value, kind)?;
                initializer_of_param.extend(recovered.map(|recovered| (recovered, name)));
            } else {
                constants.push((name, value));
            }
        }
        let optional =
            graph.input.extract_if(.., |input| initializer_names.contains(&input.name)).collect();
        Ok(Self {
            graph,
            optional,
            opsets,
            functions,
            path,
            params,
            initializer_of_param,
            constants,
        })
    }

    /// Returns the names of the inputs that have no initializer.
    pub fn inputs(&self) -> impl ExactSizeIterator<Item = &str> {
        self.graph.input.iter().map(|input| &*input.name)
    }

    /// Returns the names of the inputs that have an initializer as their default value.
    /// [`build_with`](Self::build_with) can override them.
    pub fn optional_inputs(&self) -> impl ExactSizeIterator<Item = &str> {
        self.optional.iter().map(|input| &*input.name)
    }

    /// Returns the names of the outputs.
    pub fn outputs(&self) -> impl ExactSizeIterator<Item = &str> {
        self.graph.output.iter().map(|output| &*output.name)
    }

    /// Returns the float initializers as named parameters. Their memory is copy-on-write.
    ///
    /// A batch norm's statistics are state. Scalars and buffers, such as masks, epsilons, rotary
    /// frequencies and quantization scales, are frozen. The rest are trainable. A model that
    /// [`Export`](super::Export) wrote keeps the kinds that its parameters had.
    ///
    /// A weight that PyTorch exported under a generated name, such as `val_81`, gets the path of its
    /// module as a prefix, if its node records one: `encoder.query.val_81`.
    pub fn params(&self) -> Params {
        self.params.clone()
    }

    /// Adds the model to `graph`, with the input types that the model declares.
    ///
    /// # Errors
    /// If a node is not valid, or a rank depends on the values of an input.
    pub fn build<'g>(&self, graph: &'g Graph) -> Result<Values<'g>> {
        self.build_with(graph, [] as [(&str, Expr<'g>); 0])
    }

    /// Like [`build`](Self::build), with `replacements` for some inputs or initializers.
    ///
    /// # Errors
    /// Also if a name is unknown, or an expression differs in dtype, rank or a static dim from the
    /// value that it replaces.
    pub fn build_with<'g>(
        &self,
        graph: &'g Graph,
        replacements: impl IntoIterator<Item = (impl AsRef<str>, Expr<'g>)>,
    ) -> Result<Values<'g>> {
        let replacements =
            replacements.into_iter().map(|(name, x)| (name.as_ref().to_owned(), x)).collect();
        let build = || self.lower_model(graph, replacements);
        self.path.as_deref().map_or_else(build.clone(), |path| with_file_context(path, build))
    }

    fn lower_model<'g>(
        &self,
        g: &'g Graph,
        mut replacements: HashMap<String, Expr<'g>>,
    ) -> Result<Values<'g>> {
        let (evaluator, expanded_node_count) = (ConstEvaluator::new(&self.params), Cell::new(0));
        let mut scope = Scope::new(self, g, &evaluator, &expanded_node_count);
        for input in &self.graph.input {
            let x = match (replacements.remove(&input.name), get_declared_type(input)) {
                (Some(x), declared) => check_replacement_type(&input.name, x, declared)?,
                (None, Some(ty)) => g.input(&input.name, ty.dtype, ty.shape),
                (None, None) => {
                    let name = quote_truncated(&input.name);
                    return Err(Error::invalid(format!(
                        "input {name} has no declared shape: pass it to `build_with`"
                    )));
                }
            };
            scope.define_value(&input.name, OnnxValue::Tensor(x))?;
        }
        let constants = self.constants.iter().map(|(name, value)| (&**name, value.clone()));
        for (param_name, value) in self.params.values()?.into_iter().chain(constants) {
            let name = self.initializer_of_param.get(param_name).map_or(param_name, String::as_str);
            let x = match replacements.remove(name).or_else(|| replacements.remove(param_name)) {
                Some(x) => {
                    let input = self.optional.iter().find(|input| input.name == name);
                    let stored_type = Type::new(value.dtype(), value.shape());
                    check_replacement_type(
                        name,
                        x,
                        input.and_then(get_declared_type).or(Some(stored_type)),
                    )?
                }
                None if self.params.contains(param_name) => {
                    g.parameter(self.params.param(param_name)?)
                }
                None => g.constant(&value),
            };
            scope.define_value(name, OnnxValue::Tensor(x))?;
        }
        if let Some(name) = replacements.keys().min() {
            return Err(Error::invalid(format!(
                "no input or initializer is named {}",
                quote_truncated(name)
            )));
        }
        let outputs = require_tensors(&scope.lower_graph(&self.graph)?).map_err(|error| {
            Error::unsupported(format!("not supported: outputs that are not tensors; {error}"))
        })?;
        let mut named = scope.into_tensors();
        for (param_name, name) in &self.initializer_of_param {
            if let Some(&x) = named.get(name) {
                named.entry(param_name.clone()).or_insert(x);
            }
        }
        Ok(Values { outputs, named })
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (inputs, outputs): (Vec<_>, Vec<_>) =
            (self.inputs().collect(), self.outputs().collect());
        f.debug_struct("Model")
            .field("inputs", &inputs)
            .field("outputs", &outputs)
            .finish_non_exhaustive()
    }
}

/// The expressions of a [`Model`] in one graph.
#[derive(Clone, Debug)]
pub struct Values<'g> {
    outputs: Vec<Expr<'g>>,
    named: HashMap<String, Expr<'g>>,
}

impl<'g> Values<'g> {
    /// Returns the outputs, in the order of [`Model::outputs`].
    pub fn outputs(&self) -> &[Expr<'g>] {
        &self.outputs
    }

    /// Returns an input, an initializer or any node output, such as the features before a head.
    ///
    /// # Errors
    /// If the model has no value of this name.
    pub fn get(&self, name: &str) -> Result<Expr<'g>> {
        self.named.get(name).copied().ok_or_else(|| Error::no_such_tensor(name, self.named.keys()))
    }
}

fn decode_model(bytes: &[u8]) -> Result<proto::Model> {
    proto::Model::decode(bytes)
        .map_err(|error| Error::invalid(format!("invalid ONNX model: {error}")))
}

/// Returns the input's type. An axis with no size or name gets the symbol `INPUT_AXIS`.
fn get_declared_type(input: &proto::ValueInfo) -> Option<Type> {
    let ty = input.ty.as_ref()?.tensor.as_ref()?;
    let to_dim = |(axis, dim): (usize, &proto::Dimension)| match (dim.value, dim.name.as_deref()) {
        (Some(len @ 0..), _) => Dim::from(len),
        (_, None | Some("" | "?" | "None" | "-1")) => Dim::from(&*format!("{}_{axis}", input.name)),
        (_, Some(name)) => Dim::from(name),
    };
    let shape: Vec<Dim> = ty.shape.as_ref()?.dim.iter().enumerate().map(to_dim).collect();
    Some(Type::new(tensors::dtype_from_code(ty.elem_type).ok()?, shape))
}

fn check_replacement_type<'g>(name: &str, x: Expr<'g>, declared: Option<Type>) -> Result<Expr<'g>> {
    let (ty, Some(declared)) = (x.ty()?, declared) else { return Ok(x) };
    let mut dims = declared.shape.iter().zip(ty.shape.iter());
    let is_valid = dims.all(|(declared, len)| declared.fixed().is_none() || declared == len);
    if is_valid && ty.dtype == declared.dtype && ty.shape.len() == declared.shape.len() {
        return Ok(x);
    }
    Err(Error::invalid(format!("{} must be {declared}, got {ty}", quote_truncated(name))))
}

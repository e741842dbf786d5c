//! A program's inputs and parameters, and allocation-free validation of each run's arguments.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;
use tensor_core::TensorView;

use crate::backend::{InputValue, RunInput};
use crate::error::{bail, ensure};
use crate::ir::{IrGraph, Node, Op, RetainedDims, Type};
use crate::params::Role;
use crate::{Dim, Error, Graph, Param, Params, Result};

/// The inputs of a program that has none.
pub const NO_INPUTS: [(&str, TensorView<'static>); 0] = [];

/// A run's tensors, in the order of [`Signature::inputs`]. Each required input is `Some`.
pub(crate) type Arguments<'a> = SmallVec<Option<InputValue<'a>>, 8>;

#[derive(Clone, Debug)]
pub(crate) struct Input {
    pub(crate) name: Arc<str>,
    pub(crate) ty: Type,
    /// Whether the input is required. A run also accepts graph inputs that the program does not
    /// use.
    pub(crate) needed: bool,
}

/// The input axis that determines a symbolic dimension. The axis size is linear in that dimension.
#[derive(Clone, Debug)]
struct DimSource {
    name: Arc<str>,
    /// The dimension that is exactly `name`.
    symbol: Dim,
    input: usize,
    axis: usize,
    /// Whether the axis size is the symbol itself.
    is_bare_symbol: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Signature {
    pub(crate) inputs: Vec<Input>,
    input_indices: FxHashMap<Arc<str>, usize>,
    /// Each parameter, and whether a step assigns to it.
    pub(crate) parameters: Vec<(Param, bool)>,
    /// The index of each [named](crate::Expr::named) output, in name order.
    pub(crate) outputs: Vec<(Arc<str>, usize)>,
    /// Ordered so that each dimension can be solved from the preceding ones.
    dim_sources: Vec<DimSource>,
    /// Keeps the graph's symbolic dimensions valid after the graph is dropped.
    _retained_dims: RetainedDims,
}

impl Signature {
    pub(super) fn new(graph: &Graph, ir_graph: &IrGraph) -> Result<Self> {
        let (mut read, mut parameters) = (FxHashSet::default(), Vec::new());
        let mut unread: FxHashSet<_> = ir_graph.assignments.iter().map(|(name, _)| name).collect();
        for node in &ir_graph.nodes {
            match &node.op {
                Op::Input(name) => _ = read.insert(name),
                Op::Parameter(name) => parameters.push((node.to_param(name), unread.remove(name))),
                _ => {}
            }
        }
        let overwritten = ir_graph.assignments.iter().filter(|(name, _)| unread.contains(name));
        parameters
            .extend(overwritten.map(|(name, value)| (ir_graph.nodes[*value].to_param(name), true)));

        let store = graph.store();
        let inputs = store.inputs.iter().filter_map(|&id| match &store[id] {
            node @ Node { op: Op::Input(name), .. } => {
                Some(Input { name: name.clone(), ty: node.ty(), needed: read.contains(name) })
            }
            _ => None,
        });
        let inputs: Vec<_> = inputs.collect();
        let mut signature = Self {
            input_indices: inputs.iter().map(|input| input.name.clone()).zip(0..).collect(),
            inputs,
            parameters,
            outputs: Vec::new(),
            dim_sources: Vec::new(),
            _retained_dims: store.retained_dims.clone(),
        };
        let is_data_dependent = |name: &Arc<str>| store.dim_bindings.contains_key(name);
        let has_data_dependent_dim = |input: &&Input| {
            input.ty.shape.iter().flat_map(|dim| dim.names()).any(|name| is_data_dependent(&name))
        };
        if let Some(input) = signature.inputs.iter().find(has_data_dependent_dim) {
            return Err(Error::invalid_input(
                &input.name,
                format!(
                    "cannot have a data-dependent dimension, got shape {}; declare it with a \
                     static size or a symbolic name",
                    input.ty.shape
                ),
            ));
        }
        let mut names = ir_graph.dim_names();
        names.retain(|name| !is_data_dependent(name));
        signature.find_dim_sources(&names)?;
        Ok(signature)
    }

    /// Solves for `names` from the required inputs, and requires more inputs if those are not
    /// enough.
    fn find_dim_sources(&mut self, names: &[Arc<str>]) -> Result<()> {
        loop {
            while let Some(source) = self.find_solvable_axis(|input| input.needed, |_| true) {
                self.dim_sources.push(source);
            }
            let missing = |name: &str| self.dim_names().all(|known| known != name);
            let mut unresolved = names.to_vec();
            let needed = self.inputs.iter().filter(|input| input.needed);
            unresolved
                .extend(needed.flat_map(|input| input.ty.shape.iter().flat_map(|dim| dim.names())));
            unresolved.retain(|name| missing(name));
            let Some(name) = unresolved.first() else { return Ok(()) };
            let Some(source) = self.find_solvable_axis(|_| true, |name| unresolved.contains(name))
            else {
                bail!(
                    "dimension `{name}` cannot be inferred from the axes of any input; declare an \
                     input with an axis of size `{name}`"
                );
            };
            self.inputs[source.input].needed = true;
        }
    }

    /// Finds an axis that is linear in exactly one unresolved symbol. A bare symbol is preferred.
    fn find_solvable_axis(
        &self,
        is_candidate: impl Fn(&Input) -> bool,
        is_required: impl Fn(&Arc<str>) -> bool,
    ) -> Option<DimSource> {
        let inputs = self.inputs.iter().enumerate().filter(|(_, input)| is_candidate(input));
        let axes = inputs
            .flat_map(|(i, input)| input.ty.shape.iter().enumerate().map(move |axis| (i, axis)));
        let solve = |(input, (axis, dim)): (usize, (usize, &Dim))| {
            let mut unknown = dim.names();
            unknown.retain(|name| self.dim_names().all(|known| *known != **name));
            let [name] = &unknown[..] else { return None };
            let symbol = Dim::from(&**name);
            let is_bare_symbol = *dim == symbol;
            (is_required(name) && dim.is_linear_in(name)).then(|| DimSource {
                name: name.clone(),
                symbol,
                input,
                axis,
                is_bare_symbol,
            })
        };
        axes.filter_map(solve).min_by_key(|source| !source.is_bare_symbol)
    }

    /// Returns the symbolic dimensions, in the order of [`Self::resolve_dim_values`].
    pub(crate) fn dim_names(&self) -> impl Iterator<Item = &str> {
        self.dim_sources.iter().map(|source| &*source.name)
    }

    /// Fills the empty `arguments` with `given` in input order, and checks dtypes and ranks.
    #[inline]
    pub(crate) fn collect_arguments<'a>(
        &self,
        given: impl IntoIterator<Item = (impl AsRef<str>, impl Into<RunInput<'a>>)>,
        arguments: &mut Arguments<'a>,
    ) -> Result<()> {
        arguments.reserve(self.inputs.len());
        self.inputs.iter().for_each(|_| arguments.push(None));
        for (index, (name, tensor)) in given.into_iter().enumerate() {
            let (name, tensor) = (name.as_ref(), tensor.into().0);
            // Inputs are usually given in declaration order, which needs no hashing.
            let is_in_order = self.inputs.get(index).is_some_and(|input| *input.name == *name);
            let position = if is_in_order { index } else { self.input_index(name)? };
            let input = &self.inputs[position];
            if tensor.dtype() != input.ty.dtype || tensor.shape().rank() != input.ty.shape.len() {
                return Err(input.create_type_mismatch_error(&tensor, ""));
            }
            if arguments[position].replace(tensor).is_some() {
                return Err(Error::invalid_input(name, "is given twice, expected once"));
            }
        }
        Ok(())
    }

    #[inline]
    fn check_required_inputs(&self, arguments: &Arguments<'_>) -> Result<()> {
        match self
            .inputs
            .iter()
            .zip(arguments)
            .find(|(input, given)| input.needed && given.is_none())
        {
            Some((input, _)) => Err(Error::invalid_input(
                &input.name,
                format!("is missing; it must be {}", input.ty),
            )),
            None => Ok(()),
        }
    }

    /// Checks that no input is missing, solves for the symbolic dimensions into `dim_values`, and
    /// checks every axis against them.
    pub(crate) fn resolve_dim_values(
        &self,
        arguments: &Arguments<'_>,
        dim_values: &mut Vec<usize>,
    ) -> Result<()> {
        self.check_required_inputs(arguments)?;
        dim_values.clear();
        for &DimSource { input, axis, is_bare_symbol, .. } in &self.dim_sources {
            let len = arguments[input].as_ref().map_or(0, |tensor| tensor.shape()[axis]);
            let dim = self.inputs[input].ty.shape[axis];
            let solve = || {
                let evaluate_at =
                    |guess| dim.evaluate(&|name| self.dim_value(dim_values, name).or(Some(guess)));
                let slope = evaluate_at(1)?.checked_sub(evaluate_at(0)?)?;
                usize::try_from((len as i64).checked_sub(evaluate_at(0)?)?.checked_div(slope)?).ok()
            };
            // Without a solution, either the check below fails or any value is valid.
            let length = if is_bare_symbol { len } else { solve().unwrap_or(0) };
            dim_values.push(length);
        }
        for (position, (input, tensor)) in self.inputs.iter().zip(arguments).enumerate() {
            let Some(tensor) = tensor else { continue };
            for (dim, &len) in input.ty.shape.iter().zip(tensor.shape()) {
                let expected = self.evaluate_dim(*dim, dim_values);
                if expected.map_or(input.needed, |expected| expected != len as i64) {
                    return Err(input.create_type_mismatch_error(
                        tensor,
                        &self.describe_dim_sources(*dim, position, dim_values),
                    ));
                }
            }
        }
        Ok(())
    }

    /// Finds and validates the slot of each of [`parameters`](Self::parameters). The result is
    /// valid while [`Params::revision`] is unchanged.
    pub(crate) fn resolve_param_slots(
        &self,
        params: &Params,
        is_step: bool,
        slots: &mut Vec<usize>,
    ) -> Result<()> {
        slots.clear();
        for (param, assigned) in &self.parameters {
            let slot = params.find_and_validate_slot(param, is_step && *assigned)?;
            ensure!(
                !is_step || *assigned || params.slots[slot].role != Role::Cache,
                "the step would not append to `{}`: compile it `with(g.assignments())`",
                param.name()
            );
            slots.push(slot);
        }
        Ok(())
    }

    pub(crate) fn input_index(&self, name: &str) -> Result<usize> {
        self.input_indices.get(name).copied().ok_or_else(|| self.create_unknown_input_error(name))
    }

    pub(crate) fn find_host_argument_by_name<'s, 'a>(
        &self,
        arguments: &'s Arguments<'a>,
        name: &str,
    ) -> Result<&'s TensorView<'a>> {
        arguments[self.input_index(name)?]
            .as_ref()
            .and_then(InputValue::as_host_view)
            .ok_or_else(|| Error::invalid_input(name, "is missing"))
    }

    /// Returns the value of `dim`. A bare symbol needs no lookup in the table of expressions.
    fn evaluate_dim(&self, dim: Dim, dim_values: &[usize]) -> Option<i64> {
        match self.dim_sources.iter().position(|source| source.symbol == dim) {
            Some(index) => Some(dim_values[index] as i64),
            None => dim.evaluate(&|name| self.dim_value(dim_values, name)),
        }
    }

    fn dim_value(&self, dim_values: &[usize], name: &str) -> Option<i64> {
        self.dim_names()
            .zip(dim_values)
            .find(|(known, _)| *known == name)
            .map(|(_, &len)| len as i64)
    }

    #[cold]
    fn create_unknown_input_error(&self, name: &str) -> Error {
        let known: Vec<_> = self.inputs.iter().map(|input| format!("`{}`", input.name)).collect();
        Error::invalid_input(name, format!("is unknown; the inputs are [{}]", known.join(", ")))
    }

    /// Describes which inputs determined the values of the symbols in `dim`.
    #[cold]
    fn describe_dim_sources(&self, dim: Dim, position: usize, dim_values: &[usize]) -> String {
        let involved = self.dim_sources.iter().zip(dim_values).filter(|(source, _)| {
            dim.names().contains(&source.name)
                && (source.is_bare_symbol || source.input != position)
        });
        let clause = |(source, len): (&DimSource, _)| {
            let DimSource { name, input, axis, .. } = source;
            format!("; `{name}` is {len} from axis {axis} of input `{}`", self.inputs[*input].name)
        };
        involved.map(clause).collect()
    }
}

impl Input {
    #[cold]
    fn create_type_mismatch_error(&self, actual: &InputValue<'_>, detail: &str) -> Error {
        let (dtype, shape) = (actual.dtype(), actual.shape());
        Error::invalid_input(&self.name, format!("must be {}, got {dtype}{shape}{detail}", self.ty))
    }
}

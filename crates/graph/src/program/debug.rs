//! Runs a program on the reference interpreter, where each value can be inspected.

use std::fmt;
use std::sync::Arc;

use tensor_core::{DType, Shape, Tensor};

use super::Program;
use super::signature::Arguments;
use crate::backend::ParamsRef;
use crate::interpret::{ComputedNode, interpret_graph};
use crate::ir::{IrGraph, Node, Op};
use crate::{Error, Origin, Result};

type Watcher = Arc<dyn Fn(&Tensor) + Send + Sync>;
type Tracer = Arc<dyn Fn(&Traced<'_>) + Send + Sync>;

#[derive(Clone, Default)]
pub(super) struct DebugOptions {
    pub(super) stop_at_non_finite: bool,
    /// One watcher for each of the IR graph's trailing outputs.
    pub(super) watchers: Vec<Watcher>,
    pub(super) tracer: Option<Tracer>,
}

impl DebugOptions {
    /// Returns the options for one stage. Watched values are outputs of the last stage.
    pub(super) fn for_stage(&self, is_last: bool) -> Self {
        Self { watchers: if is_last { self.watchers.clone() } else { Vec::new() }, ..self.clone() }
    }

    pub(super) fn is_enabled(&self) -> bool {
        self.stop_at_non_finite || !self.watchers.is_empty() || self.tracer.is_some()
    }
}

impl fmt::Debug for DebugOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Debugging").field("is_on", &self.is_enabled()).finish()
    }
}

/// A primitive that has just run. It prints as one line, without the value.
#[derive(Debug)]
pub struct Traced<'a> {
    id: usize,
    node: &'a Node<Shape>,
    value: &'a Tensor,
}

impl Traced<'_> {
    /// Returns the primitive's name.
    pub fn op(&self) -> &str {
        self.node.op.name()
    }

    /// Returns the source location of the call that created the primitive.
    pub fn origin(&self) -> &Origin {
        &self.node.origin
    }

    /// Returns the primitive's result.
    pub fn value(&self) -> &Tensor {
        self.value
    }
}

impl fmt::Display for Traced<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "%{} = {}  # {}", self.id, self.node, self.node.origin)
    }
}

/// The class of a tensor's least finite element, ordered by severity.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Finiteness {
    Finite,
    Infinite,
    NaN,
}

fn classify_finiteness(value: &Tensor) -> Result<Finiteness> {
    if value.dtype().is_complex() {
        return Ok(classify_finiteness(&value.real()?)?.max(classify_finiteness(&value.imag()?)?));
    } else if !value.dtype().is_float() {
        return Ok(Finiteness::Finite);
    }
    let classify = |x: f64| match x {
        _ if x.is_nan() => Finiteness::NaN,
        _ if x.is_infinite() => Finiteness::Infinite,
        _ => Finiteness::Finite,
    };
    Ok(value.cast(DType::F64)?.iter()?.map(classify).max().unwrap_or(Finiteness::Finite))
}

/// Returns "NaN" or "infinity" if a non-constant node's value is less finite than its operands.
fn find_new_non_finite(
    node: &Node<Shape>,
    operands: &[Tensor],
    value: &Tensor,
) -> Result<Option<&'static str>> {
    let finiteness = classify_finiteness(value)?;
    if finiteness == Finiteness::Finite || matches!(node.op, Op::Literal(_) | Op::Constant(_)) {
        return Ok(None);
    }
    let inherited =
        operands.iter().map(classify_finiteness).collect::<Result<Vec<_>>>()?.into_iter().max();
    Ok((Some(finiteness) > inherited).then_some(if finiteness == Finiteness::NaN {
        "NaN"
    } else {
        "infinity"
    }))
}

impl Program {
    /// Interprets `concrete_ir`. Returns the outputs, and the values to assign.
    pub(crate) fn run_interpreter(
        &self,
        concrete_ir: &IrGraph<Shape>,
        params_ref: &ParamsRef<'_>,
        arguments: &Arguments<'_>,
    ) -> Result<(Vec<Tensor>, Vec<Tensor>)> {
        let DebugOptions { stop_at_non_finite, watchers, tracer } = &self.0.debugging;
        let input = |name: &str| {
            Ok(self.0.signature.find_host_argument_by_name(arguments, name)?.to_tensor()?)
        };
        let mut outputs = interpret_graph(
            concrete_ir,
            params_ref.params(),
            params_ref.random_key(),
            input,
            |ComputedNode { id, node, operands, value }| {
                tracer.iter().for_each(|tracer| tracer(&Traced { id, node, value }));
                if *stop_at_non_finite
                    && let Some(kind) = find_new_non_finite(node, operands, value)?
                {
                    let reason = format!("the first {kind} is in {node}");
                    return Err(Error::run_failure(&node.origin, reason));
                }
                Ok(())
            },
        )?;
        let assigned = outputs.split_off(concrete_ir.outputs.len());
        let watched = outputs.split_off(outputs.len() - watchers.len());
        watchers.iter().zip(&watched).for_each(|(watcher, value)| watcher(value));
        Ok((outputs, assigned))
    }
}

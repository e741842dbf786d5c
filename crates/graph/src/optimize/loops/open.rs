//! An open loop: one whose body is inlined in the enclosing graph, with placeholder arguments.
//!
//! Rewrite rules then see through its invariants, and loop-invariant nodes stay outside when it is
//! closed. A loop that may skip iterations has placeholders for its invariants too, so nothing is
//! hoisted from it.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::expr::NodeStore;
use crate::ir::{
    BitwiseEq, Body, IrGraph, LoopKind, Node, NodeId, Op, Operands, Type, collect_postorder,
};
use crate::optimize::constants::constant_element_count;
use crate::{Dim, Expr, Graph, Result};

/// A constant of at most this many elements is copied into each body that reads it.
const MAX_INLINED_CONSTANT_ELEMENTS: usize = 64;

#[derive(Clone, Copy)]
pub(super) struct Carry<'g> {
    pub(super) initial: Expr<'g>,
    /// The placeholder for the value at the start of an iteration.
    pub(super) current: Expr<'g>,
    pub(super) next: Expr<'g>,
}

/// A loop operand, and the placeholder for it (or for its row) in the body.
#[derive(Clone, Copy)]
pub(super) struct Binding<'g> {
    pub(super) outer: Expr<'g>,
    pub(super) inner: Expr<'g>,
}

/// A value that is requested from a loop.
#[derive(Clone, Copy)]
pub(super) enum LoopOutput<'g> {
    /// The final value of the carry with this placeholder.
    FinalCarry(Expr<'g>),
    /// This value from each iteration, stacked.
    Stacked(Expr<'g>),
    /// A value that is computed outside the loop.
    Outer(Expr<'g>),
}

impl<'g> LoopOutput<'g> {
    pub(super) fn is_final_value_of(self, carry: &Carry<'g>) -> bool {
        matches!(self, Self::FinalCarry(x) if x.is(carry.current))
    }
}

pub(super) struct OpenLoop<'g> {
    pub(super) graph: &'g Graph,
    pub(super) length: Dim,
    pub(super) steps: LoopKind,
    reverse: bool,
    /// The trip count of a counted loop.
    count: Option<Expr<'g>>,
    /// The first node of the body.
    start: NodeId,
    pub(super) carries: Vec<Carry<'g>>,
    pub(super) sequences: Vec<Binding<'g>>,
    invariants: Vec<Binding<'g>>,
}

impl<'g> OpenLoop<'g> {
    /// Creates a loop that executes every iteration, and has no operands yet.
    pub(super) fn new(graph: &'g Graph, length: Dim, reverse: bool) -> Self {
        let (carries, sequences, invariants) = Default::default();
        let (steps, count, start) = (LoopKind::Scan, None, graph.node_count());
        Self { graph, length, steps, reverse, count, start, carries, sequences, invariants }
    }

    /// Opens a loop. `step` builds the body's outputs from its arguments. A carry that never
    /// changes becomes an invariant.
    pub(super) fn from_body(
        g: &'g Graph,
        body: &Body,
        operands: &[Expr<'g>],
        step: impl FnOnce(&[Expr<'g>]) -> Result<Vec<Expr<'g>>>,
    ) -> Result<(Self, Vec<LoopOutput<'g>>)> {
        let count = operands.last().copied().filter(|_| body.kind == LoopKind::Counted);
        let mut open_loop =
            Self { steps: body.kind, count, ..Self::new(g, body.length, body.reverse) };
        let is_mutated: Vec<_> = (0..body.carry_count)
            .map(|position| is_carry_mutated(body, position, operands[position]))
            .collect();
        let arguments =
            operands.iter().enumerate().map(|(index, &x)| match is_mutated.get(index) {
                Some(true) => open_loop.add_carry(x),
                None if index < body.carry_count + body.sequence_count => {
                    open_loop.bind_sequence(x)
                }
                _ => open_loop.bind_invariant(x),
            });
        let arguments = arguments.collect::<Result<Vec<_>>>()?;
        let outputs = step(&arguments)?;

        let next = outputs.iter().zip(&is_mutated).filter(|(_, mutated)| **mutated);
        open_loop.carries.iter_mut().zip(next).for_each(|(carry, (&next, _))| carry.next = next);
        let reads = outputs.iter().enumerate().map(|(index, &x)| match is_mutated.get(index) {
            Some(true) => LoopOutput::FinalCarry(arguments[index]),
            Some(false) => LoopOutput::Outer(operands[index]),
            None => LoopOutput::Stacked(x),
        });
        Ok((open_loop, reads.collect()))
    }

    /// Adds a carry, whose `next` is still to be set, and returns its placeholder.
    pub(super) fn add_carry(&mut self, initial: Expr<'g>) -> Result<Expr<'g>> {
        let current = self.add_placeholder(initial.ty()?)?;
        self.carries.push(Carry { initial, current, next: current });
        Ok(current)
    }

    /// Returns the body's expression for the current row of `sequence`.
    pub(super) fn bind_sequence(&mut self, sequence: Expr<'g>) -> Result<Expr<'g>> {
        let Type { dtype, shape } = sequence.ty()?;
        if let Some(existing) = self.sequences.iter().find(|existing| existing.outer.is(sequence)) {
            return Ok(existing.inner);
        } else if let Some([rows]) = sequence.match_op(&Op::Broadcast)
            && rows.dim(0) == Dim::ONE
        {
            return self.bind_invariant(rows.squeeze(0).broadcast_to(&shape[1..]));
        }
        let inner = self.add_placeholder(Type::new(dtype, &shape[1..]))?;
        self.sequences.push(Binding { outer: sequence, inner });
        Ok(inner)
    }

    /// Returns the body's expression for the invariant `outer`.
    fn bind_invariant(&mut self, outer: Expr<'g>) -> Result<Expr<'g>> {
        if self.steps == LoopKind::Scan || is_small_constant(&self.graph.store(), outer.id()?) {
            return Ok(outer);
        } else if let Some([source]) = outer.match_op(&Op::Broadcast) {
            return Ok(self.bind_invariant(source)?.broadcast_to(outer.shape()?));
        } else if let Some(existing) =
            self.invariants.iter().find(|existing| existing.outer.is(outer))
        {
            return Ok(existing.inner);
        }
        let inner = self.add_placeholder(outer.ty()?)?;
        self.invariants.push(Binding { outer, inner });
        Ok(inner)
    }

    fn add_placeholder(&self, ty: Type) -> Result<Expr<'g>> {
        self.graph.add_op(Op::Argument(0), &[], Some(ty))
    }

    /// Returns the placeholders of the operands, in operand order.
    fn argument_ids(&self) -> Result<Vec<NodeId>> {
        let bound = self.sequences.iter().chain(&self.invariants).map(|binding| binding.inner);
        self.carries.iter().map(|carry| carry.current).chain(bound).map(Expr::id).collect()
    }

    /// Returns the sorted body nodes, arguments included, that the next carries and `results` need.
    pub(super) fn collect_body_nodes(&self, results: &[Expr<'g>]) -> Result<Vec<NodeId>> {
        let g = self.graph;
        let roots = self.carries.iter().map(|carry| &carry.next).chain(results);
        let roots = roots.map(|root| root.id()).collect::<Result<Vec<_>>>()?;
        let mut inside: FxHashSet<_> = self.argument_ids()?.into_iter().collect();
        let mut ids = g.collect_dependencies(&roots, |id| id < self.start || inside.contains(&id));
        ids.retain(|&id| {
            let varies = g.node(id).operands.iter().any(|operand| inside.contains(operand));
            inside.contains(&id) || varies && inside.insert(id)
        });
        Ok(ids)
    }

    /// Adds the loop to the graph, and returns the values requested in `reads`.
    pub(super) fn close_loop(&self, reads: &[LoopOutput<'g>]) -> Result<Vec<Expr<'g>>> {
        let g = self.graph;
        let step = self.collect_body_nodes(&collect_stacked_values(reads))?;
        let mut outputs: Vec<_> = self.carries.iter().map(|carry| carry.next).collect();
        // `Ok` holds an output index, and `Err` a value that needs no loop output.
        let mut find = |read| match read {
            LoopOutput::Outer(x) => Err(x),
            LoopOutput::FinalCarry(x) => {
                self.carries.iter().position(|carry| carry.current.is(x)).ok_or(x)
            }
            LoopOutput::Stacked(x) => {
                self.stack_without_loop(x, &step).map_or(Ok(()), Err).map(|()| {
                    let existing = (self.carries.len()..outputs.len())
                        .find(|&position| outputs[position].is(x));
                    outputs.extend(existing.is_none().then_some(x));
                    existing.unwrap_or(outputs.len() - 1)
                })
            }
        };
        let found: Vec<_> = reads.iter().map(|&read| find(read)).collect();
        let mut loop_results = Vec::new();
        if found.iter().any(Result::is_ok) {
            let (body, operands) = self.extract_body(&step, &g.resolve_ids(&outputs)?)?;
            loop_results = g.add_scan(Arc::new(body), &operands)?;
        }
        Ok(found
            .into_iter()
            .map(|found| found.map_or_else(|x| x, |position| loop_results[position]))
            .collect())
    }

    /// Returns the stacked value of `x`, if `x` is a sequence row or is loop-invariant.
    fn stack_without_loop(&self, x: Expr<'g>, step: &[NodeId]) -> Option<Expr<'g>> {
        if self.steps != LoopKind::Scan {
            return None;
        } else if step.binary_search(&x.id().ok()?).is_err() {
            return Some(x.broadcast_to(x.shape().ok()?.splice(0..0, &[self.length])));
        }
        self.sequences.iter().find(|existing| existing.inner.is(x)).map(|existing| existing.outer)
    }

    fn extract_body(&self, step: &[NodeId], outputs: &[NodeId]) -> Result<(Body, Vec<Expr<'g>>)> {
        let Self { graph: g, length, reverse, steps, .. } = *self;
        let arguments = self.argument_ids()?;
        let store = g.store();
        let mut extractor = BodyExtractor {
            store: &store,
            step,
            hoists_invariants: steps == LoopKind::Scan,
            argument_indices: arguments.iter().copied().zip(0..).collect(),
            invariants: Vec::new(),
            new_ids: FxHashMap::default(),
            nodes: Vec::new(),
        };
        step.iter().for_each(|&id| _ = extractor.copy_node(id));
        let outputs = outputs.iter().map(|&id| extractor.copy_node(id)).collect();

        let bound = self.sequences.iter().chain(&self.invariants).map(|binding| binding.outer);
        let operands = self.carries.iter().map(|carry| carry.initial).chain(bound);
        let operands = operands.chain(extractor.invariants.iter().map(|&id| g.expr(id)));
        let operands = operands.chain(self.count).collect();
        let step = IrGraph { nodes: extractor.nodes, outputs, assignments: Vec::new() };
        let (carries, sequences) = (self.carries.len(), self.sequences.len());
        Ok((
            Body {
                graph: step,
                carry_count: carries,
                sequence_count: sequences,
                length,
                reverse,
                kind: steps,
            },
            operands,
        ))
    }
}

/// Returns the values that `reads` requests stacked.
pub(super) fn collect_stacked_values<'g>(reads: &[LoopOutput<'g>]) -> Vec<Expr<'g>> {
    reads
        .iter()
        .filter_map(|read| if let LoopOutput::Stacked(x) = read { Some(*x) } else { None })
        .collect()
}

/// Returns whether an iteration can give `carry` a value other than `initial`.
fn is_carry_mutated(body: &Body, carry: usize, initial: Expr<'_>) -> bool {
    let nodes = &body.graph.nodes;
    let mut next = &nodes[body.graph.outputs[carry]];
    let is_same = next.op == Op::Argument(carry);
    while matches!(next.op, Op::Broadcast | Op::Reshape) {
        next = &nodes[next.operands[0]];
    }
    let is_reset = initial.as_splat().is_some_and(|x| next.op == Op::Literal(BitwiseEq(x)));
    body.kind == LoopKind::While && carry == 0 || !is_same && !is_reset
}

fn is_small_constant(store: &NodeStore, id: NodeId) -> bool {
    constant_element_count(store, id).is_some_and(|len| len <= MAX_INLINED_CONSTANT_ELEMENTS)
}

/// Copies a loop body out of the graph. Captured values are inserted at their first use, so equal
/// loops give equal bodies, regardless of the rest of the graph.
struct BodyExtractor<'a> {
    store: &'a NodeStore,
    step: &'a [NodeId],
    hoists_invariants: bool,
    argument_indices: FxHashMap<NodeId, usize>,
    invariants: Vec<NodeId>,
    new_ids: FxHashMap<NodeId, NodeId>,
    nodes: Vec<Node>,
}

impl BodyExtractor<'_> {
    /// Copies `root`, after any of its operands that are not copied yet.
    fn copy_node(&mut self, root: NodeId) -> NodeId {
        let store = self.store;
        let mut order = collect_postorder(root, |id| {
            let is_leaf = self.new_ids.contains_key(&id)
                || self.argument_indices.contains_key(&id)
                || self.is_hoisted(id);
            if is_leaf { &[] } else { &store[id].operands }
        });
        order.retain(|id| !self.new_ids.contains_key(id));
        for id in order {
            let mut node = store[id].clone();
            if let Some(argument_index) = self.resolve_argument_index(id) {
                (node.op, node.operands) = (Op::Argument(argument_index), Operands::new());
            }
            node.operands.iter_mut().for_each(|x| *x = self.new_ids[x]);
            self.new_ids.insert(id, self.nodes.len());
            self.nodes.push(node);
        }
        self.new_ids[&root]
    }

    /// Returns whether a node is loop-invariant and stays outside the body.
    fn is_hoisted(&self, id: NodeId) -> bool {
        // Backends generate better code when broadcasts and constants are visible in the body.
        let is_inlined = || {
            matches!(self.store[id].op, Op::Broadcast | Op::Size(_))
                || is_small_constant(self.store, id)
        };
        self.hoists_invariants && self.step.binary_search(&id).is_err() && !is_inlined()
    }

    /// Returns the loop operand index of a node that the body does not compute.
    fn resolve_argument_index(&mut self, id: NodeId) -> Option<usize> {
        if self.is_hoisted(id) {
            let next = self.argument_indices.len();
            self.argument_indices.entry(id).or_insert_with(|| {
                self.invariants.push(id);
                next
            });
        }
        self.argument_indices.get(&id).copied()
    }
}

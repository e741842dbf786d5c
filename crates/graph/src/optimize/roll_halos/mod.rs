//! Lets the rolls of a periodic stencil share one copy of their source.
//!
//! A roll concatenates two slices, which copies its source. If the source is first extended by a
//! periodic halo, each roll is a slice of that one tensor, and a region reads it in place.

mod carries;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use tensor_core::Shape;

pub(crate) use self::carries::extend_rolled_carries;
use super::fuse::to_elementwise_op;
use super::graph_utils::{push_node, replace_nodes};
use crate::Origin;
use crate::ir::{IrGraph, Node, NodeId, Op};

/// A halo takes at most one part in this many of its axis, on each side.
const MAX_HALO_RATIO: usize = 4;
/// Rows of at least this many cache lines get halos of whole cache lines, which keeps them aligned.
const MIN_ALIGNED_ROW_LINES: usize = 8;
const CACHE_LINE_BYTES: usize = 64;

/// A cyclic shift of `source` along each of its axes.
#[derive(Clone)]
struct Roll {
    source: NodeId,
    shifts: SmallVec<isize, 4>,
}

/// The extension of one source.
#[derive(Clone, Default)]
struct Halo {
    roll_count: usize,
    /// The number of elements before and after each axis.
    widths: SmallVec<[usize; 2], 4>,
    /// Whether the source is a loop's carry that arrives with this halo.
    is_carried: bool,
}

/// The rolls that elementwise ops read, and the halo of each source that has several.
struct Stencils {
    rolls: FxHashMap<NodeId, Roll>,
    halos: FxHashMap<NodeId, Halo>,
}

/// Rewrites the rolls that elementwise ops read, if there are several of one source.
pub(crate) fn share_roll_halos(graph: &mut IrGraph<Shape>) {
    let stencils = Stencils::find_in_graph(graph);
    if !stencils.halos.is_empty() {
        stencils.rewrite_rolls(graph);
    }
}

impl Stencils {
    fn find_in_graph(graph: &IrGraph<Shape>) -> Self {
        let mut rolls = FxHashMap::<NodeId, Roll>::default();
        for id in 0..graph.nodes.len() {
            rolls.extend(match_roll(&graph.nodes, id, &rolls).map(|roll| (id, roll)));
        }
        let elementwise = graph.nodes.iter().filter(|node| to_elementwise_op(&node.op).is_some());
        let operands = elementwise.flat_map(|node| &node.operands);
        let rolls: FxHashMap<_, _> = operands.filter_map(|id| rolls.remove_entry(id)).collect();

        let mut halos = FxHashMap::<NodeId, Halo>::default();
        for Roll { source, shifts } in rolls.values() {
            halos.entry(*source).or_default().include_roll(shifts, &graph.nodes[*source]);
        }
        halos.retain(|_, halo| halo.roll_count > 1);
        Self { rolls, halos }
    }

    fn rewrite_rolls(&self, graph: &mut IrGraph<Shape>) {
        let (mut nodes, mut new_ids) = (Vec::new(), Vec::with_capacity(graph.nodes.len()));
        let mut extended_sources = FxHashMap::<NodeId, NodeId>::default();
        for (id, node) in graph.nodes.iter().enumerate() {
            new_ids.push(match (self.rolls.get(&id), self.halos.get(&id)) {
                (Some(Roll { source, shifts }), _) if let Some(halo) = self.halos.get(source) => {
                    let extended = *extended_sources.entry(*source).or_insert_with(|| {
                        halo.push_extension(&mut nodes, new_ids[*source], &node.origin)
                    });
                    halo.push_window(&mut nodes, extended, shifts, node)
                }
                (_, Some(halo)) if halo.is_carried => {
                    extended_sources.insert(id, nodes.len());
                    halo.push_widened_node(&mut nodes, node.clone())
                }
                _ => {
                    let operands = node.operands.iter().map(|&operand| new_ids[operand]).collect();
                    nodes.push(Node { operands, ..node.clone() });
                    nodes.len() - 1
                }
            });
        }
        replace_nodes(graph, nodes, &new_ids);
    }
}

/// Matches a short roll, and composes it with the one of `earlier` that it reads, if any.
fn match_roll(
    nodes: &[Node<Shape>],
    id: NodeId,
    earlier: &FxHashMap<NodeId, Roll>,
) -> Option<Roll> {
    let (&Op::Concat { axis }, &[tail, head]) = (&nodes[id].op, &nodes[id].operands[..]) else {
        return None;
    };
    let is_slice_from = |part: NodeId, start: usize| {
        nodes[part].op == Op::Slice { axis, start: start.into(), step: 1 }
    };
    let [tail_len, head_len] = [tail, head].map(|part| nodes[part].shape[axis]);
    let is_roll = is_slice_from(tail, head_len)
        && is_slice_from(head, 0)
        && nodes[tail].operands == nodes[head].operands
        && nodes[nodes[head].operands[0]].shape == nodes[id].shape;
    let source = is_roll.then(|| nodes[head].operands[0])?;
    let unshifted = || Roll { source, shifts: nodes[id].shape.iter().map(|_| 0).collect() };
    let mut roll = earlier.get(&source).cloned().unwrap_or_else(unshifted);
    roll.shifts[axis] +=
        if tail_len <= head_len { tail_len as isize } else { -(head_len as isize) };
    (roll.shifts[axis].unsigned_abs() <= nodes[id].shape[axis] / MAX_HALO_RATIO).then_some(roll)
}

impl Halo {
    fn include_roll(&mut self, shifts: &[isize], source: &Node<Shape>) {
        let (last, line_len) = (shifts.len() - 1, CACHE_LINE_BYTES / source.dtype.size());
        let aligns_rows = last > 0 && source.shape[last] >= MIN_ALIGNED_ROW_LINES * line_len;
        self.roll_count += 1;
        self.widths.resize(shifts.len(), [0; 2]);
        for (axis, (widths, &shift)) in self.widths.iter_mut().zip(shifts).enumerate() {
            let alignment = if aligns_rows && axis == last { line_len } else { 1 };
            let width = &mut widths[usize::from(shift < 0)];
            *width = shift.unsigned_abs().next_multiple_of(alignment).max(*width);
        }
    }

    /// Appends the view of `extended` that is rolled by `shifts`, with the shape of `like`.
    fn push_window(
        &self,
        nodes: &mut Vec<Node<Shape>>,
        extended: NodeId,
        shifts: &[isize],
        like: &Node<Shape>,
    ) -> NodeId {
        self.widths.iter().zip(shifts).enumerate().fold(
            extended,
            |view, (axis, ([before, _], shift))| {
                let range = [before.wrapping_add_signed(-shift), like.shape[axis]];
                push_slice(nodes, view, axis, range, &like.origin)
            },
        )
    }

    /// Appends `node` with a shape that includes the halo, and returns the view without the halo.
    fn push_widened_node(&self, nodes: &mut Vec<Node<Shape>>, node: Node<Shape>) -> NodeId {
        let dims = node.shape.iter().zip(&self.widths);
        let shape = dims.map(|(len, [before, after])| before + len + after).collect();
        nodes.push(Node { shape, ..node.clone() });
        self.push_window(nodes, nodes.len() - 1, &vec![0; self.widths.len()], &node)
    }

    /// Appends the nodes that extend `source`, and returns the last.
    fn push_extension(
        &self,
        nodes: &mut Vec<Node<Shape>>,
        mut source: NodeId,
        origin: &Origin,
    ) -> NodeId {
        let (dtype, mut shape) = (nodes[source].dtype, nodes[source].shape.clone());
        for (axis, &[before, after]) in self.widths.iter().enumerate() {
            let len = shape[axis];
            let ranges = [[len - before, before], [0, len], [0, after]].into_iter();
            let parts: Vec<_> = ranges
                .filter(|&[_, part_len]| part_len > 0)
                .map(|range| push_slice(nodes, source, axis, range, origin))
                .collect();
            if parts.len() > 1 {
                shape[axis] += before + after;
                source = push_node(nodes, Op::Concat { axis }, &parts, (dtype, &shape), origin);
            }
        }
        source
    }
}

/// Appends a slice of `x` and returns it. Returns `x` if the slice is all of it.
fn push_slice(
    nodes: &mut Vec<Node<Shape>>,
    x: NodeId,
    axis: usize,
    [start, len]: [usize; 2],
    origin: &Origin,
) -> NodeId {
    let (dtype, mut shape) = (nodes[x].dtype, nodes[x].shape.clone());
    if std::mem::replace(&mut shape[axis], len) == len {
        return x;
    }
    push_node(
        nodes,
        Op::Slice { axis, start: start.into(), step: 1 },
        &[x],
        (dtype, &shape),
        origin,
    )
}

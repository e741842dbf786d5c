//! Keeps a bf16 copy of each weight between runs, instead of casting the weight in each.
//!
//! A copy is one more parameter. The kernel that updates its weight also writes the copy.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use tensor_core::DType::{BF16, F32};
use tensor_core::Shape;

use crate::ir::{IrGraph, Node, Op};
use crate::optimize::eliminate_dead_nodes;
use crate::optimize::graph_utils::push_cast;
use crate::optimize::layout::mark_convolution_operands;
use crate::optimize::phases::is_large;

/// Follows a weight's name in that of its copy.
pub(crate) const BF16_COPY_SUFFIX: &str = " as bf16";

/// Replaces the casts of large weights with their copies. `can_copy` receives the name of a weight,
/// and that of its copy.
pub(crate) fn read_bf16_weight_copies(
    graph: &mut IrGraph<Shape>,
    can_copy: impl Fn(&str, &str) -> bool,
) {
    let new_values: FxHashMap<_, _> = graph.assignments.iter().cloned().collect();
    let mut copied = FxHashSet::default();
    // The cast of a filter also changes its layout.
    for (id, is_filter) in mark_convolution_operands(&graph.nodes).into_iter().enumerate() {
        let cast = &graph.nodes[id];
        if let (Op::Cast, BF16, false) = (&cast.op, cast.dtype, is_filter)
            && let Node { op: Op::Parameter(name), dtype: F32, .. } = &graph.nodes[cast.operands[0]]
            && let copy_name = Arc::<str>::from(format!("{name}{BF16_COPY_SUFFIX}"))
            && is_large(&cast.shape)
            && can_copy(name, &copy_name)
            && copied.insert(name.clone())
        {
            if let Some(&value) = new_values.get(name) {
                let origin = graph.nodes[value].origin.clone();
                let new_copy = push_cast(&mut graph.nodes, value, BF16, &origin);
                graph.assignments.push((copy_name.clone(), new_copy));
            }
            graph.nodes[id].op = Op::Parameter(copy_name);
            graph.nodes[id].operands.clear();
        }
    }
    eliminate_dead_nodes(graph);
}

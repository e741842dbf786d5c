//! Sequences and optionals, whose length and presence are known at import time.

use tensor_core::DType::{Bool, I64};
use tensor_graph::{Dim, Expr, Result};

use super::index::wrap_negative_indices;
use super::movement::concat_with_dim_constraints;
use super::{NodeContext, Operator, declare_generic_value_op};
use crate::onnx::import::context::require_some;
use crate::onnx::import::value::OnnxValue::{self, Absent, Sequence, Tensor};
use crate::onnx::import::value::require_tensors;

pub(super) const OPERATORS: &[Operator] = &[
    declare_generic_value_op("ConcatFromSequence", "axis new_axis", |ctx| {
        let (axis, items) = (ctx.require_int_attribute("axis")?, get_sequence_items(ctx)?);
        let is_new = ctx.get_bool_attribute("new_axis")?;
        let parts: Vec<_> =
            items.iter().map(|&x| if is_new { x.unsqueeze(axis) } else { x }).collect();
        Ok(vec![Tensor(concat_with_dim_constraints(&parts, axis)?)])
    }),
    declare_generic_value_op("Identity", "", |ctx| Ok(vec![ctx.input_value(0).clone()])),
    declare_generic_value_op("Optional", "type", |ctx| Ok(vec![ctx.input_value(0).clone()])),
    declare_generic_value_op("OptionalGetElement", "", |ctx| match ctx.input_value(0) {
        Absent => bail!("expected a non-empty optional as input 0, got an empty one"),
        element => Ok(vec![element.clone()]),
    }),
    declare_generic_value_op("OptionalHasElement", "", |ctx| {
        Ok(vec![Tensor(ctx.graph().scalar(Bool, !matches!(ctx.input_value(0), Absent)))])
    }),
    declare_generic_value_op("SequenceAt", "", lower_sequence_at),
    declare_generic_value_op("SequenceConstruct", "", |ctx| {
        Ok(vec![Sequence(require_tensors(ctx.input_values())?)])
    }),
    declare_generic_value_op("SequenceEmpty", "dtype", |_| Ok(vec![Sequence(Vec::new())])),
    declare_generic_value_op("SequenceErase", "", |ctx| {
        let mut items = get_sequence_items(ctx)?;
        _ = items.remove(resolve_sequence_index(ctx, 1, items.len(), items.len())?);
        Ok(vec![Sequence(items)])
    }),
    declare_generic_value_op("SequenceInsert", "", |ctx| {
        let mut items = get_sequence_items(ctx)?;
        items.insert(resolve_sequence_index(ctx, 2, items.len(), items.len() + 1)?, ctx.input(1)?);
        Ok(vec![Sequence(items)])
    }),
    declare_generic_value_op("SequenceLength", "", |ctx| {
        Ok(vec![Tensor(ctx.graph().scalar(I64, get_sequence_items(ctx)?.len()))])
    }),
    declare_generic_value_op("SequenceMap", "body", lower_sequence_map),
    declare_generic_value_op("SplitToSequence", "axis keepdims", lower_split_to_sequence),
];

/// Returns the items of the sequence in input 0.
fn get_sequence_items<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Vec<Expr<'g>>> {
    match ctx.input_value(0) {
        Sequence(items) => Ok(items.clone()),
        Tensor(x) => bail!("input 0 must be a sequence, got a tensor of shape {}", x.shape()?),
        Absent => bail!("input 0 must be a sequence, got an omitted input or an empty optional"),
    }
}

/// Resolves an index below `slot_count` in a sequence of `len` items. Defaults to the last slot.
fn resolve_sequence_index(
    ctx: &NodeContext<'_, '_>,
    input: usize,
    len: usize,
    slot_count: usize,
) -> Result<usize> {
    let requested = ctx.read_static_ints(input, "")?.and_then(|values| values.first().copied());
    let index = requested
        .map_or(slot_count as i64 - 1, |index| if index < 0 { index + len as i64 } else { index });
    ensure!(
        (0..slot_count as i64).contains(&index),
        "`position` {} is out of range for a sequence of length {len}, expected -{len}..{slot_count}",
        requested.unwrap_or(index)
    );
    Ok(index as usize)
}

fn lower_sequence_at<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Vec<OnnxValue<'g>>> {
    let (items, requested) = (get_sequence_items(ctx)?, ctx.to_shape_element(ctx.input(1)?)?);
    Ok(vec![Tensor(match requested.as_constant() {
        Some(_) => items[resolve_sequence_index(ctx, 1, items.len(), items.len())?],
        None => {
            let index = wrap_negative_indices(requested.to_expr(ctx.graph()), items.len().into());
            ctx.graph().stack(items, 0).take(0, index)
        }
    })])
}

fn lower_sequence_map<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Vec<OnnxValue<'g>>> {
    let (body, len) = (ctx.get_graph_attribute("body")?, get_sequence_items(ctx)?.len());
    let mut outputs = vec![Vec::new(); body.output.len()];
    for index in 0..len {
        let item = |input: &OnnxValue<'g>| match input {
            Sequence(items) if items.len() == len => Ok(Tensor(items[index])),
            Sequence(items) => {
                bail!("input sequences must have equal lengths, got {len} and {}", items.len())
            }
            other => Ok(other.clone()),
        };
        let arguments = ctx.input_values().iter().map(item).collect::<Result<Vec<_>>>()?;
        let results = require_tensors(&ctx.scope.lower_subgraph(body, &arguments)?)?;
        outputs.iter_mut().zip(results).for_each(|(output, result)| output.push(result));
    }
    Ok(outputs.into_iter().map(Sequence).collect())
}

fn lower_split_to_sequence<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Vec<OnnxValue<'g>>> {
    let (x, axis) = (ctx.first_input()?, ctx.resolve_axis_attribute(ctx.first_input()?, 0)?);
    let (len, split_input) = (x.dim(axis), ctx.optional_input(1));
    let mut sizes = ctx.read_input_as_dims(1, "")?.unwrap_or_else(|| vec![Dim::ONE]);
    if split_input.is_none_or(|requested| requested.rank().is_ok_and(|rank| rank == 0)) {
        let chunk_size = sizes[0];
        let count = len.div_ceil(chunk_size).fixed().and_then(|count| usize::try_from(count).ok());
        let count = require_some(
            count,
            format_args!("a static chunk count, got dim {len} and chunk size {chunk_size}"),
        )?;
        ctx.scope.consume_node_budget(count)?;
        sizes = (0..count).map(|chunk| chunk_size.min(len - chunk_size * chunk)).collect();
    }
    let drops_axis = split_input.is_none() && ctx.get_int_attribute_or("keepdims", 1)? == 0;
    let chunks = x.split(axis, sizes).into_iter();
    Ok(vec![Sequence(chunks.map(|x| if drops_axis { x.squeeze(axis) } else { x }).collect())])
}

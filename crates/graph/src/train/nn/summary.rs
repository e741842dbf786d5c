//! A table of a model's layers.

use crate::{Expr, ParamKind, Params, Result};

#[derive(Default)]
struct Row {
    layer: String,
    output: String,
    /// The numbers of trainable and of frozen elements.
    counts: [usize; 2],
}

/// Returns a table of the layers, and other [groups](crate::Graph::group), that `output` depends
/// on: each one's result type, and its counts of trainable and frozen elements.
///
/// # Errors
/// If `output` is poisoned, or depends on a parameter that is not in `params`.
pub fn summary(output: Expr<'_>, params: &Params) -> Result<String> {
    let (mut rows, mut total) = (Vec::<Row>::new(), Row::default());
    for x in output.dependencies()? {
        let (node, param) = (x.to_node()?, x.to_param());
        let Some(layer) = node.origin.group().or(param.as_ref().map(|param| param.name())) else {
            continue;
        };
        let index = rows.iter().rposition(|row| row.layer == layer).unwrap_or_else(|| {
            rows.push(Row { layer: layer.into(), ..Row::default() });
            rows.len() - 1
        });
        rows[index].output = node.ty().to_string();
        if let Some(param) = &param {
            let kind = params.slots[params.find_and_validate_slot(param, false)?].kind;
            if kind != ParamKind::State {
                let column = usize::from(kind == ParamKind::Frozen);
                let count = param.shape().element_count()?;
                rows[index].counts[column] += count;
                total.counts[column] += count;
            }
        }
    }
    rows.push(Row { layer: "total".into(), output: output.ty()?.to_string(), ..total });

    let mut lines = vec![["layer", "output", "trainable", "frozen"].map(String::from)];
    lines.extend(rows.into_iter().map(|Row { layer, output, counts: [trainable, frozen] }| {
        [layer, output, trainable.to_string(), frozen.to_string()]
    }));
    let width = |column: usize| lines.iter().map(|line| line[column].chars().count()).max();
    let [a, b, c, d] = [0, 1, 2, 3].map(|column| width(column).unwrap_or(0));
    let padded = |[layer, output, trainable, frozen]: &[String; 4]| {
        format!("{layer:a$}  {output:b$}  {trainable:>c$}  {frozen:>d$}\n")
    };
    Ok(lines.iter().map(padded).collect())
}

//! Prefix scans of an associative function, in logarithmic depth.

use tensor_core::Position;

use super::control::format_value_types;
use super::tree::{check_same_structure, replace_leaves};
use crate::error::ensure;
use crate::{Dim, Expr, ExprTree, Graph, Padding, Result};

type Combine<'a, 'g> = &'a dyn Fn(&[Expr<'g>], &[Expr<'g>]) -> Result<Vec<Expr<'g>>>;

impl Graph {
    /// Computes the inclusive prefixes of `elements` along `axis` under the associative function
    /// `combine(earlier, later)`, whose arguments are slices of equal length along `axis`. It takes
    /// logarithmically many steps, or is a sequential loop if the size of `axis` is symbolic.
    ///
    /// ```
    /// use tensor_graph::prelude::*;
    ///
    /// // The linear recurrence h[t] = a[t] h[t - 1] + b[t].
    /// let g = Graph::new();
    /// let (a, b) = (g.full(F64, [4], 2.0), g.ones(F64, [4]));
    /// let (_, h) = g.associative_scan((a, b), 0, |(a1, b1), (a2, b2)| Ok((a1 * a2, a2 * b1 + b2)))?;
    /// assert_eq!(h.value()?.to_vec::<f64>()?, [1.0, 3.0, 7.0, 15.0]);
    /// # Ok::<(), tensor_graph::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the sizes of `axis` differ, `combine` fails or changes a type, or an expression is
    /// poisoned.
    #[track_caller]
    pub fn associative_scan<'g, T: ExprTree<'g>>(
        &'g self,
        elements: T,
        axis: impl Position,
        combine: impl Fn(T, T) -> Result<T>,
    ) -> Result<T> {
        let caller_scope = self.current_scope();
        self.try_define("associative_scan", || {
            let leaves = elements.to_leaves();
            let move_axis_first = |leaves: &[Expr<'g>]| map_each(leaves, |x| x.move_axis(axis, 0));
            let restore_tree = |leaves: &[Expr<'g>]| {
                replace_leaves(&elements, &map_each(leaves, |x| x.move_axis(0, axis)))
            };
            let prefixes = scan_first_axis(&move_axis_first(&leaves), &|earlier, later| {
                let (earlier, later) = (restore_tree(earlier), restore_tree(later));
                let expected = format_value_types(&later.to_leaves())?;
                let combined = self.invoke_callback(&caller_scope, || combine(earlier, later))?;
                check_same_structure(
                    [&elements, &combined],
                    ["`elements`", "the result of `combine`"],
                )?;
                let actual = format_value_types(&combined.to_leaves())?;
                ensure!(actual == expected, "`combine` must return [{expected}], got [{actual}]");
                Ok(move_axis_first(&combined.to_leaves()))
            })?;
            Ok(restore_tree(&prefixes))
        })
    }
}

fn map_each<'g>(values: &[Expr<'g>], function: impl Fn(Expr<'g>) -> Expr<'g>) -> Vec<Expr<'g>> {
    values.iter().copied().map(function).collect()
}

fn scan_first_axis<'g>(elements: &[Expr<'g>], combine: Combine<'_, 'g>) -> Result<Vec<Expr<'g>>> {
    let Some(&first) = elements.first() else { return Ok(Vec::new()) };
    let (g, len) = (first.graph, first.dim(0));
    for x in elements {
        let actual = x.shape()?[0];
        ensure!(actual == len, "each of `elements` must have size {len} on `axis`, got {actual}");
    }
    let take_alternate = |values: &[Expr<'g>], start: usize, count: Dim| {
        map_each(values, |x| x.narrow_step(0, start, count, 2))
    };
    match len.fixed() {
        Some(0 | 1) => Ok(elements.to_vec()),
        Some(_) => {
            let (odd_count, even_count) = (len / 2, len.div_ceil(2));
            let pairs = combine(
                &take_alternate(elements, 0, odd_count),
                &take_alternate(elements, 1, odd_count),
            )?;
            let odd = scan_first_axis(&pairs, combine)?;
            let later_even = combine(
                &map_each(&odd, |x| x.narrow(0, 0, even_count - 1)),
                &take_alternate(elements, 2, even_count - 1),
            )?;
            let interleave = |index: usize| {
                let (x, odd) = (elements[index], odd[index]);
                let even = g.concat([x.narrow(0, 0, 1), later_even[index]], 0);
                let paired = g.stack([even.narrow(0, 0, odd_count), odd], 1).merge_axes(0);
                g.concat([paired, even.narrow(0, odd_count, even_count - odd_count)], 0)
            };
            Ok((0..elements.len()).map(interleave).collect())
        }
        None => {
            // An empty sequence is padded, so that the loop has an initial carry.
            let padded = map_each(elements, |x| x.pad(0, 0, 1, Padding::Constant(0.0)));
            let later_count = (len - 1).max(0);
            let heads = map_each(&padded, |x| x.narrow(0, 0, 1));
            let tails = map_each(&padded, |x| x.narrow(0, 1, later_count).unsqueeze(1));
            let (_, later) = g.scan(&heads).over(tails).try_run(|prefix, row| {
                let next = combine(prefix, row)?;
                Ok((next.clone(), next))
            })?;
            let join = |(&head, later): (&Expr<'g>, Expr<'g>)| {
                g.concat([head, later.squeeze(1)], 0).narrow(0, 0, len)
            };
            Ok(heads.iter().zip(later).map(join).collect())
        }
    }
}

//! Einstein summation, decomposed into operations that both tensors and expressions implement.

use std::fmt::{self, Display};
use std::ops::Mul;

use tensor_core::Error;

/// The operations that [`einsum`] requires of an operand.
#[allow(clippy::missing_errors_doc, reason = "the errors depend on the operand type")]
pub trait EinsumOperand: Clone {
    /// The size of an axis.
    type Size: Copy + PartialEq + Display + From<usize> + Mul<Output = Self::Size>;
    /// The error type of the operations.
    type Error: From<Error>;

    /// Returns the size of each axis.
    fn axis_sizes(&self) -> Result<Vec<Self::Size>, Self::Error>;
    /// Reshapes to `dims`.
    fn reshape_to(&self, dims: &[Self::Size]) -> Result<Self, Self::Error>;
    /// Permutes the axes: axis `i` of the result is `axes[i]`.
    fn permute_axes(&self, axes: &[usize]) -> Result<Self, Self::Error>;
    /// Returns the diagonal of the last two axes, as the last axis.
    fn main_diagonal(&self) -> Result<Self, Self::Error>;
    /// Sums over `axes`, and removes them from the shape.
    fn sum_over_axes(&self, axes: &[usize]) -> Result<Self, Self::Error>;
    /// Multiplies `[batch, m, k]` by `[batch, k, n]`.
    fn batched_matmul(&self, other: &Self) -> Result<Self, Self::Error>;
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Label {
    /// An axis of an ellipsis. The last one is -1, so that axes align as in broadcasting.
    Ellipsis(isize),
    Letter(char),
}

impl Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ellipsis(axis) => write!(f, "axis {axis} of the ellipsis"),
            Self::Letter(letter) => write!(f, "label {letter}"),
        }
    }
}

/// Parses the labels of one term. Its ellipsis, if any, has `ellipsis_rank(letter_count)` axes.
fn parse_term(term: &str, ellipsis_rank: impl Fn(usize) -> usize) -> Result<Vec<Label>, String> {
    let letters = |text: &str| {
        let label = |c: char| match c {
            'a'..='z' | 'A'..='Z' => Ok(Label::Letter(c)),
            _ => Err(format!("{term:?} must contain only letters and at most one ellipsis")),
        };
        text.chars().map(label).collect::<Result<Vec<_>, _>>()
    };
    let Some((before, after)) = term.split_once("...") else { return letters(term) };
    let (before, after) = (letters(before)?, letters(after)?);
    let count = ellipsis_rank(before.len() + after.len()) as isize;
    Ok(before.into_iter().chain((-count..0).map(Label::Ellipsis)).chain(after).collect())
}

/// Parses the labels of each operand, and of the result.
fn parse_equation(
    equation: &str,
    ranks: &[usize],
) -> Result<(Vec<Vec<Label>>, Vec<Label>), String> {
    let equation: String = equation.split_whitespace().collect();
    let (left, right) = equation.split_once("->").unzip();
    let terms: Vec<_> = left.unwrap_or(&equation).split(',').collect();
    if terms.len() != ranks.len() {
        return Err(format!(
            "there are {} terms for {} operands, expected one per operand",
            terms.len(),
            ranks.len()
        ));
    }
    let parse_input = |(term, &rank): (&&str, &usize)| {
        let labels = parse_term(term, |letters| rank.saturating_sub(letters))?;
        let wrong_rank = || {
            format!(
                "{term:?} does not match an operand of rank {rank}: expected one letter per axis"
            )
        };
        (labels.len() == rank).then_some(labels).ok_or_else(wrong_rank)
    };
    let inputs: Vec<_> = terms.iter().zip(ranks).map(parse_input).collect::<Result<_, _>>()?;

    let all = inputs.concat();
    let uses = |labels: &[Label], label| labels.iter().filter(|&&other| other == label).count();
    let mut distinct = all.clone();
    distinct.sort_unstable();
    distinct.dedup();
    let ellipsis_rank = distinct.partition_point(|label| matches!(label, Label::Ellipsis(_)));
    let Some(right) = right else {
        let once = distinct[ellipsis_rank..].iter().filter(|&&label| uses(&all, label) == 1);
        return Ok((inputs, distinct[..ellipsis_rank].iter().chain(once).copied().collect()));
    };
    let output = parse_term(right, |_| ellipsis_rank)?;
    match output.iter().find(|&&label| uses(&output, label) > 1 || uses(&all, label) == 0) {
        Some(label) => Err(format!("{label} must be in an operand, and only once in the result")),
        None => Ok((inputs, output)),
    }
}

/// An operand, or a partial result, with a label for each axis.
struct LabeledOperand<F> {
    value: F,
    labels: Vec<Label>,
}

impl<F: EinsumOperand> LabeledOperand<F> {
    fn find_axes(&self, predicate: impl Fn(&Label) -> bool) -> Vec<usize> {
        (0..self.labels.len()).filter(|&axis| predicate(&self.labels[axis])).collect()
    }

    fn permute_to_labels(&self, order: &[Label]) -> Result<F, F::Error> {
        let axes = order.iter().flat_map(|label| self.find_axes(|other| other == label));
        self.value.permute_axes(&axes.collect::<Vec<_>>())
    }

    /// Takes diagonals until no label repeats.
    fn take_diagonals(mut self) -> Result<Self, F::Error> {
        let repeat = |labels: &[Label]| {
            let earlier = |second| labels[..second].iter().position(|l| *l == labels[second]);
            (0..labels.len()).find_map(|second| Some([earlier(second)?, second]))
        };
        while let Some(pair) = repeat(&self.labels) {
            let others = (0..self.labels.len()).filter(|axis| !pair.contains(axis));
            let axes: Vec<_> = others.chain(pair).collect();
            self.value = self.value.permute_axes(&axes)?.main_diagonal()?;
            self.labels = axes[..axes.len() - 1].iter().map(|&axis| self.labels[axis]).collect();
        }
        Ok(self)
    }

    /// Sums over the labels that are not `needed`.
    fn sum_unused_labels(mut self, needed: impl Fn(&Label) -> bool) -> Result<Self, F::Error> {
        let axes = self.find_axes(|label| !needed(label));
        if !axes.is_empty() {
            self.value = self.value.sum_over_axes(&axes)?;
            self.labels.retain(needed);
        }
        Ok(self)
    }

    /// Multiplies by `other`, and sums over every label that is not `needed`.
    fn contract(
        self,
        other: Self,
        needed: impl Fn(&Label) -> bool,
        len: impl Fn(&Label) -> F::Size,
    ) -> Result<Self, F::Error> {
        let a = self.sum_unused_labels(|label| needed(label) || other.labels.contains(label))?;
        let b = other.sum_unused_labels(|label| needed(label) || a.labels.contains(label))?;
        let (shared, rows): (Vec<_>, Vec<_>) = a.labels.iter().partition(|l| b.labels.contains(l));
        let (batch, contracted): (Vec<_>, Vec<_>) = shared.into_iter().partition(&needed);
        let columns: Vec<_> = b.labels.iter().filter(|l| !a.labels.contains(l)).copied().collect();
        let matrices = |term: &Self, groups: [&[Label]; 3]| {
            let count = |group: &[Label]| group.iter().map(&len).fold(1.into(), F::Size::mul);
            term.permute_to_labels(&groups.concat())?.reshape_to(&groups.map(count))
        };
        let product = matrices(&a, [&batch, &rows, &contracted])?
            .batched_matmul(&matrices(&b, [&batch, &contracted, &columns])?)?;
        let labels = [batch, rows, columns].concat();
        Ok(Self { value: product.reshape_to(&labels.iter().map(len).collect::<Vec<_>>())?, labels })
    }
}

/// Evaluates NumPy's notation: letters, ellipses, repeated labels, an implicit result, and axes of
/// size 1 that broadcast.
///
/// # Errors
/// Fails if `equation` is malformed or does not match `operands`, or an operation fails.
pub fn einsum<F: EinsumOperand>(equation: &str, operands: &[F]) -> Result<F, F::Error> {
    let make_error =
        |reason: String| Error::invalid("einsum", format!("in {equation:?}, {reason}"));
    let shapes = operands.iter().map(F::axis_sizes).collect::<Result<Vec<_>, _>>()?;
    let ranks: Vec<_> = shapes.iter().map(Vec::len).collect();
    let (inputs, output) = parse_equation(equation, &ranks).map_err(make_error)?;

    let one = F::Size::from(1);
    let axes: Vec<_> = inputs.concat().into_iter().zip(shapes.concat()).collect();
    let len = |label: &Label| {
        axes.iter().find(|(other, len)| other == label && *len != one).map_or(one, |axis| axis.1)
    };
    if let Some((label, conflicting)) =
        axes.iter().find(|(label, size)| *size != one && *size != len(label))
    {
        return Err(make_error(format!(
            "{label} has conflicting sizes {} and {conflicting}",
            len(label)
        ))
        .into());
    }

    let mut terms = Vec::new();
    for ((operand, labels), shape) in operands.iter().zip(inputs).zip(shapes) {
        // Drop axes that broadcast, because they do not affect the result.
        let full = labels.into_iter().zip(shape).filter(|(label, size)| *size == len(label));
        let (labels, dims): (Vec<_>, Vec<_>) = full.unzip();
        terms.push(LabeledOperand { value: operand.reshape_to(&dims)?, labels }.take_diagonals()?);
    }
    let mut result = terms.remove(0);
    // Contract the operand with the most shared labels next, which defers outer products.
    while let Some(next) = (0..terms.len())
        .rev()
        .max_by_key(|&index| terms[index].find_axes(|label| result.labels.contains(label)).len())
    {
        let other = terms.remove(next);
        let needed = |label: &Label| {
            output.contains(label) || terms.iter().any(|t| t.labels.contains(label))
        };
        result = result.contract(other, needed, len)?;
    }
    result.sum_unused_labels(|label| output.contains(label))?.permute_to_labels(&output)
}

//! The representation of a symbolic dimension: a sum of terms, each a product of atoms.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use super::Dim;
use super::text::quote_name;
use crate::ir::BinaryOp;

/// An upper bound on any axis size, which lets `min(n, i64::MAX)` simplify to `n`.
const MAX_DIM_SIZE: i128 = 1 << 56;

/// A non-polynomial function of two dimensions.
#[derive(Clone, Copy)]
pub(super) enum DimFunction {
    Div,
    Min,
    Max,
}

impl DimFunction {
    pub(super) fn apply(self, a: i64, b: i64) -> Option<i64> {
        match self {
            Self::Div => Some(a.checked_div(b)? - i64::from(a % b != 0 && (a < 0) != (b < 0))),
            Self::Min => Some(a.min(b)),
            Self::Max => Some(a.max(b)),
        }
    }
}

#[derive(Clone)]
enum AtomKind {
    Name(Arc<str>),
    Call(DimFunction, Dim, Dim),
    Undefined,
}

/// An opaque factor of a polynomial. Atoms are compared and ordered by their text.
#[derive(Clone)]
pub(super) struct Atom {
    pub(super) text: Arc<str>,
    kind: AtomKind,
    range: (i128, i128),
}

impl Atom {
    const FULL_RANGE: (i128, i128) = (i64::MIN as i128, i64::MAX as i128);

    pub(super) fn from_name(name: &str) -> Self {
        let kind = AtomKind::Name(name.into());
        Self { text: quote_name(name).into(), kind, range: (0, MAX_DIM_SIZE) }
    }

    pub(super) fn undefined() -> Self {
        Self { text: "?".into(), kind: AtomKind::Undefined, range: Self::FULL_RANGE }
    }

    pub(super) fn from_function(function: DimFunction, a: Dim, b: Dim) -> Self {
        let ((a_low, a_high), (b_low, b_high)) = (a.value_range(), b.value_range());
        let (name, range) = match function {
            DimFunction::Div if b_low >= 0 => {
                let min_divisor = b_low.max(1);
                let low = a_low.div_euclid(min_divisor).min(0);
                ("div", (low, a_high.div_euclid(min_divisor).max(0)))
            }
            DimFunction::Div => ("div", Self::FULL_RANGE),
            DimFunction::Min => ("min", (a_low.min(b_low), a_high.min(b_high))),
            DimFunction::Max => ("max", (a_low.max(b_low), a_high.max(b_high))),
        };
        let text = format!("{name}({a}, {b})").into();
        Self { text, kind: AtomKind::Call(function, a, b), range }
    }

    pub(super) fn is_undefined(&self) -> bool {
        matches!(self.kind, AtomKind::Undefined)
    }

    pub(super) fn name(&self) -> Option<Arc<str>> {
        match &self.kind {
            AtomKind::Name(name) => Some(name.clone()),
            _ => None,
        }
    }

    pub(super) fn as_binary_op(&self) -> Option<(BinaryOp, Dim, Dim)> {
        let AtomKind::Call(function, a, b) = self.kind else { return None };
        let op = match function {
            DimFunction::Div => BinaryOp::Div,
            DimFunction::Min => BinaryOp::Min,
            DimFunction::Max => BinaryOp::Max,
        };
        Some((op, a, b))
    }

    pub(super) fn names(&self) -> Vec<Arc<str>> {
        match &self.kind {
            AtomKind::Call(_, a, b) => [a.names(), b.names()].concat(),
            _ => self.name().into_iter().collect(),
        }
    }

    pub(super) fn evaluate(&self, value_of: &dyn Fn(&str) -> Option<i64>) -> Option<i64> {
        match &self.kind {
            AtomKind::Name(name) => value_of(name),
            AtomKind::Call(f, a, b) => f.apply(a.evaluate(value_of)?, b.evaluate(value_of)?),
            AtomKind::Undefined => None,
        }
    }
}

impl PartialEq for Atom {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

impl Eq for Atom {}

impl Hash for Atom {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.text.hash(state);
    }
}

/// A coefficient times a sorted product of atoms.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Term {
    pub(super) factors: Vec<Atom>,
    pub(super) coefficient: i64,
}

impl Term {
    pub(super) fn value_range(&self) -> (i128, i128) {
        let coefficient = i128::from(self.coefficient);
        self.factors.iter().fold((coefficient, coefficient), |(low, high), atom| {
            let (a, b) = atom.range;
            let corners = [(low, a), (low, b), (high, a), (high, b)];
            let corners = corners.map(|(x, y)| x.saturating_mul(y));
            corners.iter().fold((i128::MAX, i128::MIN), |r, &c| (r.0.min(c), r.1.max(c)))
        })
    }

    /// Divides by `divisor`, or returns `None` if the division is not exact.
    pub(super) fn divide_exact(&self, divisor: &Self) -> Option<Self> {
        let mut factors = self.factors.clone();
        for atom in &divisor.factors {
            factors.remove(factors.iter().position(|factor| factor == atom)?);
        }
        let exact = self.coefficient.checked_rem(divisor.coefficient)? == 0;
        exact.then(|| Self { factors, coefficient: self.coefficient / divisor.coefficient })
    }
}

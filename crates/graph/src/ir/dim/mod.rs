//! Symbolic dimensions, and shapes made of them.

mod arithmetic;
mod dims;
mod intern;
mod term;
mod text;

use std::sync::Arc;

pub use dims::Dims;
use intern::ExpressionId;
pub(crate) use intern::RetainedDims;
use term::{Atom, Term};

/// The size of an axis: a constant, a name, or an arithmetic expression of these.
///
/// A name is a symbolic dimension that a [`Program`](crate::Program) infers from its inputs on each
/// run. Expressions are kept in canonical form, so algebraically equal dimensions compare equal.
/// `/` rounds down.
///
/// ```
/// use tensor_graph::Dim;
///
/// let n = Dim::from("n");
/// assert_eq!((n * 6 + 2) / 2, n + n + n + 1);
/// assert_eq!((n + 1).max(0).to_string(), "n + 1");
/// ```
///
/// Overflow and division by zero give an undefined dimension, which every op rejects.
///
/// A name stays allocated while any graph or program uses it. Otherwise it may be freed once 8,192
/// other expressions have been created since its last use, and copies of it become undefined.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[doc(alias = "SymInt")]
pub struct Dim {
    terms: Option<ExpressionId>,
    constant: i64,
}

impl Dim {
    #[doc(hidden)]
    pub const ONE: Self = Self { terms: None, constant: 1 };

    /// Returns the value, or `None` if the dimension is symbolic.
    pub fn fixed(self) -> Option<i64> {
        self.terms.is_none().then_some(self.constant)
    }

    /// Returns the name, if the dimension is exactly one name.
    pub fn name(self) -> Option<Arc<str>> {
        match (&self.terms()[..], self.constant) {
            ([Term { factors, coefficient: 1 }], 0) if factors.len() == 1 => factors[0].name(),
            _ => None,
        }
    }

    /// Returns the names that this depends on, sorted.
    pub fn names(self) -> Vec<Arc<str>> {
        let expression = self.terms.and_then(ExpressionId::resolve);
        expression.map_or_default(|expression| expression.names.clone())
    }

    /// Evaluates with `value_of` for each name. Returns `None` if one is missing or the result
    /// undefined.
    pub fn evaluate(self, value_of: &dyn Fn(&str) -> Option<i64>) -> Option<i64> {
        if self.terms.is_none() {
            return Some(self.constant);
        }
        self.terms().iter().try_fold(self.constant, |sum, term| {
            let mut factors = term.factors.iter().map(|atom| atom.evaluate(value_of));
            sum.checked_add(factors.try_fold(term.coefficient, |p, f| p.checked_mul(f?))?)
        })
    }

    /// Returns the value of a dimension that is known to be concrete, as in a specialized graph.
    #[doc(hidden)]
    pub fn as_concrete(self) -> usize {
        debug_assert!(
            self.terms.is_none() && self.constant >= 0,
            "expected a concrete non-negative dimension, got {self}"
        );
        self.constant as usize
    }

    pub(crate) fn undefined() -> Self {
        Self::from_atom(Atom::undefined())
    }

    /// Returns whether this is provably a multiple of `other`.
    pub(crate) fn is_multiple_of(self, other: Self) -> bool {
        self == other || (other != 0.into() && self / other * other == self)
    }

    pub(crate) fn is_undefined(self) -> bool {
        self.terms.is_some()
            && self.terms().iter().flat_map(|term| &term.factors).any(Atom::is_undefined)
    }

    /// Returns whether this is negative for all values of the names.
    #[doc(hidden)]
    pub fn is_negative(self) -> bool {
        self.value_range().1 < 0
    }

    /// Returns whether the two differ for all values of the names.
    #[doc(hidden)]
    pub fn is_provably_unequal(self, other: Self) -> bool {
        self != other && ((self - other).is_negative() || (other - self).is_negative())
    }

    /// Returns whether this has the form `a * name + b`, where `a` and `b` are free of `name`.
    pub(crate) fn is_linear_in(self, name: &str) -> bool {
        self.terms().iter().all(|term| {
            let mut uses = term.factors.iter().filter(|atom| atom.names().contains(&name.into()));
            uses.next().is_none_or(|atom| atom.name().is_some()) && uses.next().is_none()
        })
    }

    /// Returns the terms other than the constant. Those of an evicted expression are undefined.
    fn terms(self) -> Arc<[Term]> {
        match self.terms.map(ExpressionId::resolve) {
            None => Arc::default(),
            Some(Some(expression)) => expression.terms.clone(),
            Some(None) => Self::undefined().terms(),
        }
    }

    fn from_atom(atom: Atom) -> Self {
        let term = Term { factors: vec![atom], coefficient: 1 };
        Self { terms: Some(ExpressionId::intern(vec![term])), constant: 0 }
    }

    /// Returns inclusive lower and upper bounds on the value.
    fn value_range(self) -> (i128, i128) {
        let constant = i128::from(self.constant);
        if self.terms.is_none() {
            return (constant, constant);
        }
        let terms = self.terms();
        let ranges = terms.iter().map(Term::value_range);
        ranges.fold((constant, constant), |a, b| (a.0.saturating_add(b.0), a.1.saturating_add(b.1)))
    }
}

impl From<&str> for Dim {
    fn from(name: &str) -> Self {
        Self::from_atom(Atom::from_name(name))
    }
}

impl From<&Dim> for Dim {
    fn from(dim: &Dim) -> Self {
        *dim
    }
}

macro_rules! from_integers {
    ($($integer:ty),*) => {$(
        impl From<$integer> for Dim {
            fn from(value: $integer) -> Self {
                match i64::try_from(value as i128) {
                    Ok(constant) => Self { terms: None, constant },
                    Err(_) => Self::undefined(),
                }
            }
        }
    )*};
}
from_integers!(i32, i64, isize, usize);

//! Arithmetic on dimensions, which keeps them in canonical form.

use std::ops::{Add, Div, Mul, Neg, Sub};

use super::Dim;
use super::intern::ExpressionId;
use super::term::{Atom, DimFunction, Term};
use crate::ir::BinaryOp;

/// An expression with longer text becomes undefined, as each product or `min` can double its size.
const MAX_TEXT_LEN: usize = 4096;

impl Dim {
    /// Returns the minimum of the two dimensions.
    pub fn min(self, other: impl Into<Self>) -> Self {
        self.apply_min_max(DimFunction::Min, other.into())
    }

    /// Returns the maximum of the two dimensions.
    pub fn max(self, other: impl Into<Self>) -> Self {
        self.apply_min_max(DimFunction::Max, other.into())
    }

    /// Returns the quotient, rounded up, for a positive divisor.
    pub fn div_ceil(self, divisor: impl Into<Self>) -> Self {
        let divisor = divisor.into();
        (self + divisor - 1) / divisor
    }

    /// Returns the outermost operation and its operands, where `Div` rounds down. Returns `None`
    /// for a constant or a single name.
    #[doc(hidden)]
    pub fn as_binary_op(self) -> Option<(BinaryOp, Self, Self)> {
        let mut terms = self.to_terms();
        let Term { mut factors, coefficient } = terms.pop()?;
        if !terms.is_empty() {
            let last = Self::from_terms(vec![Term { factors, coefficient }])?;
            return Some((BinaryOp::Add, Self::from_terms(terms)?, last));
        }
        let atom = factors.pop()?;
        match Self::from_terms(vec![Term { factors, coefficient }])? {
            rest if rest == Self::ONE => atom.as_binary_op(),
            rest => Some((BinaryOp::Mul, rest, Self::from_atom(atom))),
        }
    }

    fn apply_min_max(self, function: DimFunction, other: Self) -> Self {
        if self.is_undefined() || other.is_undefined() {
            return Self::undefined();
        }
        let at_most = |a: Self, b: Self| {
            a.value_range().1 <= b.value_range().0 || (a - b).value_range().1 <= 0
        };
        let (low, high) = if at_most(self, other) {
            (self, other)
        } else if at_most(other, self) {
            (other, self)
        } else if self.to_string() < other.to_string() {
            return Self::from_function(function, self, other);
        } else {
            return Self::from_function(function, other, self);
        };
        if matches!(function, DimFunction::Min) { low } else { high }
    }

    fn from_function(function: DimFunction, a: Self, b: Self) -> Self {
        let term = Term { factors: vec![Atom::from_function(function, a, b)], coefficient: 1 };
        Self::from_terms(vec![term]).unwrap_or_else(Self::undefined)
    }

    /// Returns all terms, with the constant as a term of no factors.
    fn to_terms(self) -> Vec<Term> {
        let constant = Term { factors: Vec::new(), coefficient: self.constant };
        self.terms().iter().cloned().chain((self.constant != 0).then_some(constant)).collect()
    }

    /// Returns the canonical form of a sum.
    fn from_terms(mut terms: Vec<Term>) -> Option<Self> {
        terms.sort_by(|a, b| {
            a.factors.iter().map(|atom| &atom.text).cmp(b.factors.iter().map(|atom| &atom.text))
        });
        let (mut merged, mut constant) = (Vec::<Term>::new(), 0_i64);
        for term in terms {
            let total = match merged.last_mut() {
                _ if term.factors.is_empty() => &mut constant,
                Some(last) if last.factors == term.factors => &mut last.coefficient,
                _ => {
                    merged.push(term);
                    continue;
                }
            };
            *total = total.checked_add(term.coefficient)?;
        }
        merged.retain(|term| term.coefficient != 0);
        let text: usize = merged.iter().flat_map(|t| &t.factors).map(|atom| atom.text.len()).sum();
        let intern = || (!merged.is_empty()).then(|| ExpressionId::intern(merged));
        (text <= MAX_TEXT_LEN).then(intern).map(|terms| Self { terms, constant })
    }

    fn multiply_symbolic(self, other: Self) -> Option<Self> {
        let (mut terms, right) = (Vec::new(), other.to_terms());
        for a in self.to_terms() {
            for b in &right {
                let mut factors = [&a.factors[..], &b.factors].concat();
                factors.sort_by(|x, y| x.text.cmp(&y.text));
                let coefficient = a.coefficient.checked_mul(b.coefficient)?;
                terms.push(Term { factors, coefficient });
            }
        }
        Self::from_terms(terms)
    }

    /// Divides out exact multiples of `divisor`, and keeps the remainder as a `div` atom.
    fn divide_symbolic(self, divisor: Self) -> Option<Self> {
        let divisor_terms = divisor.to_terms();
        let (mut exact_part, mut rest) = (Vec::new(), Vec::new());
        for term in self.to_terms() {
            match term.divide_exact(divisor_terms.first()?) {
                Some(quotient) => exact_part.push(quotient),
                None => rest.push(term),
            }
        }
        let exact_part = Self::from_terms(exact_part)?;
        if exact_part * divisor == self {
            return Some(exact_part);
        }
        let Some(divisor) = divisor.fixed().filter(|&divisor| divisor > 0) else {
            return Some(Self::from_function(DimFunction::Div, self, divisor));
        };
        let mut rest = Self::from_terms(rest)?;
        let exact_part = exact_part + rest.constant.div_euclid(divisor);
        rest.constant = rest.constant.rem_euclid(divisor);
        match rest.terms {
            None => Some(exact_part),
            Some(_) => {
                Some(exact_part + Self::from_function(DimFunction::Div, rest, divisor.into()))
            }
        }
    }

    #[inline]
    fn apply_arithmetic(
        self,
        other: Self,
        fixed: impl FnOnce(i64, i64) -> Option<i64>,
        symbolic: fn(Self, Self) -> Option<Self>,
    ) -> Self {
        let result = match (self.fixed(), other.fixed()) {
            (Some(a), Some(b)) => fixed(a, b).map(Self::from),
            _ if self.is_undefined() || other.is_undefined() => None,
            _ => symbolic(self, other),
        };
        result.unwrap_or_else(Self::undefined)
    }
}

macro_rules! operators {
    ($($operator:ident $method:ident: $fixed:expr, $symbolic:expr;)*) => {$(
        impl<D: Into<Dim>> $operator<D> for Dim {
            type Output = Self;

            fn $method(self, other: D) -> Self {
                self.apply_arithmetic(other.into(), $fixed, $symbolic)
            }
        }
    )*};
}

operators! {
    Add add: i64::checked_add, |a, b| Dim::from_terms([a.to_terms(), b.to_terms()].concat());
    Sub sub: i64::checked_sub, |a, b| Some(a.add(-b));
    Mul mul: i64::checked_mul, Dim::multiply_symbolic;
    Div div: |a, b| DimFunction::Div.apply(a, b), Dim::divide_symbolic;
}

impl Neg for Dim {
    type Output = Self;

    fn neg(self) -> Self {
        self * -1
    }
}

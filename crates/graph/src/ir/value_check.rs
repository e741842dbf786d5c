//! Run-time checks of values, with specific error messages.
//!
//! A check is an indexing op that gets an out-of-range index if it fails, which every backend
//! already reports. Its innermost group identifies it, so a stored program keeps the message.

use crate::{Error, Origin};

/// A condition that a run checks.
#[derive(Clone, Copy)]
pub(crate) enum ValueCheck {
    /// The new tokens fit in the KV cache that the enclosing group names. The failing index is
    /// `capacity + row * (capacity + 1) + cache_len`.
    CacheCapacity,
    /// Logits define a probability distribution.
    Logits,
    /// An iterative solver converged. The failing index is its iteration count plus 1.
    Convergence,
    /// The same for a linear system.
    LinearConvergence,
    /// An ODE solver reached every output time. The failing index is twice the index of the first
    /// time that it did not, plus 1 if its step size underflowed.
    Integration,
    /// The output times of a differential equation are valid.
    Times,
    /// A function changes sign over an interval.
    Bracket,
    /// No pivot of an elimination is 0.
    Pivots,
    /// The edges of a histogram are sorted.
    Edges,
}

impl ValueCheck {
    /// Returns the group of the check's node. Checkpoints store it, so it must never change.
    pub(crate) fn group_name(self) -> &'static str {
        match self {
            Self::CacheCapacity => "check_cache_capacity",
            Self::Logits => "check_logits",
            Self::Convergence => "check_convergence",
            Self::LinearConvergence => "check_linear_convergence",
            Self::Integration => "check_integration",
            Self::Times => "check_times",
            Self::Bracket => "check_bracket",
            Self::Pivots => "check_pivots",
            Self::Edges => "check_edges",
        }
    }

    /// Returns the error of the failed check, if `error` is that of a check's node at `origin`.
    pub(crate) fn convert_error(error: &Error, origin: &Origin) -> Option<Error> {
        let &Error::Tensor(tensor_core::Error::Index { index, len, .. }) = error else {
            return None;
        };
        let (outer_groups, group) = split_innermost_group(origin.group()?);
        let mut checks = [
            Self::Convergence,
            Self::LinearConvergence,
            Self::Integration,
            Self::Times,
            Self::Bracket,
            Self::Pivots,
            Self::Edges,
            Self::CacheCapacity,
            Self::Logits,
        ]
        .into_iter();
        let reason = match checks.find(|check| check.group_name() == group)? {
            Self::CacheCapacity => {
                let code = usize::try_from(index).ok()?.checked_sub(len)?;
                let (row, cache_len) = (code / (len + 1), code % (len + 1));
                let problem = if cache_len < len { "cannot fit the new tokens" } else { "is full" };
                format!(
                    "KV cache `{}` {problem}: row {row} holds {cache_len} tokens, and its capacity \
                     is {len}",
                    split_innermost_group(outer_groups).1
                )
            }
            Self::Convergence => format!(
                "no convergence after {} iterations; if that is `max_iterations`, raise it or the \
                 tolerance; otherwise a value is not finite, or the Jacobian is singular: check that \
                 the problem has a solution, and improve the initial guess",
                index - 1
            ),
            Self::LinearConvergence => format!(
                "no convergence after {} iterations; if that is `max_iterations`, raise it or \
                 `restart`, or set a `preconditioner`; `operator` must be linear and not singular in \
                 its dtype's precision, and for conjugate gradients symmetric positive definite",
                index - 1
            ),
            Self::Integration if index % 2 == 0 => format!(
                "`max_steps` steps did not reach `times[{}]`; raise it, or use `OdeMethod::Rodas4` \
                 if the problem is stiff",
                index / 2
            ),
            Self::Integration => format!(
                "the step size underflowed before `times[{}]`: the solution diverges, or \
                 `derivative` is not finite",
                index / 2
            ),
            Self::Times => "`times` must be finite and sorted".to_owned(),
            Self::Bracket => {
                "`function` must change sign between a finite `low` and `high`, and not be NaN"
                    .to_owned()
            }
            Self::Pivots => "the matrix is singular".to_owned(),
            Self::Edges => "`edges` must be in increasing order, and not NaN".to_owned(),
            Self::Logits => {
                "each row of `logits` must have a value above -inf, and no NaN".to_owned()
            }
        };
        let group = (!outer_groups.is_empty()).then(|| outer_groups.into());
        Some(Error::run_failure(&origin.with_group(group), reason))
    }
}

fn split_innermost_group(path: &str) -> (&str, &str) {
    path.rsplit_once('/').unwrap_or(("", path))
}

//! The table of symbolic expressions. A [`Dim`] holds an id into it, which makes it `Copy`.
//!
//! A name is live while a [`RetainedDims`] holds an expression of it, or one was used since the
//! last eviction. Every expression of live names is kept, so dimensions that the compiler derives
//! from those of a graph need no reference of their own.

use std::fmt;
use std::num::NonZeroU64;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock, PoisonError, RwLock};

use rustc_hash::{FxHashMap, FxHashSet};

use super::Dim;
use super::term::{Atom, Term};

/// The minimum number of insertions between two evictions.
const MIN_EVICTION_INTERVAL: usize = 8192;

static TABLE: LazyLock<RwLock<Table>> = LazyLock::new(RwLock::default);

/// The id of a sorted list of terms. Ids are never reused.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct ExpressionId(NonZeroU64);

pub(super) struct Expression {
    pub(super) terms: Arc<[Term]>,
    /// The names in `terms`, sorted.
    pub(super) names: Vec<Arc<str>>,
    is_recently_used: AtomicBool,
}

#[derive(Default)]
struct Table {
    expressions: FxHashMap<ExpressionId, Arc<Expression>>,
    ids: FxHashMap<Arc<[Term]>, ExpressionId>,
    insertion_count: u64,
    len_after_eviction: usize,
}

impl ExpressionId {
    pub(super) fn intern(terms: Vec<Term>) -> Self {
        let table = TABLE.read().unwrap_or_else(PoisonError::into_inner);
        if let Some(id) = table.find_id(&terms) {
            return id;
        }
        // Collecting the names of nested dimensions reads the table again.
        drop(table);
        let mut names: Vec<_> =
            terms.iter().flat_map(|term| &term.factors).flat_map(Atom::names).collect();
        names.sort_unstable();
        names.dedup();
        let mut table = TABLE.write().unwrap_or_else(PoisonError::into_inner);
        table.find_id(&terms).unwrap_or_else(|| table.insert_expression(terms.into(), names))
    }

    /// Returns the expression, or `None` if it was evicted.
    pub(super) fn resolve(self) -> Option<Arc<Expression>> {
        TABLE.read().unwrap_or_else(PoisonError::into_inner).mark_used(self).cloned()
    }
}

impl Table {
    fn find_id(&self, terms: &[Term]) -> Option<ExpressionId> {
        self.ids.get(terms).copied().inspect(|&id| _ = self.mark_used(id))
    }

    fn mark_used(&self, id: ExpressionId) -> Option<&Arc<Expression>> {
        self.expressions
            .get(&id)
            .inspect(|expression| expression.is_recently_used.store(true, Relaxed))
    }

    fn insert_expression(&mut self, terms: Arc<[Term]>, names: Vec<Arc<str>>) -> ExpressionId {
        let id = ExpressionId(NonZeroU64::MIN.saturating_add(self.insertion_count));
        self.insertion_count += 1;
        self.ids.insert(terms.clone(), id);
        let expression = Expression { terms, names, is_recently_used: AtomicBool::new(true) };
        self.expressions.insert(id, Arc::new(expression));
        // The interval grows with the table, which keeps the amortized cost constant.
        let interval = MIN_EVICTION_INTERVAL.max(self.len_after_eviction / 2);
        if self.expressions.len() >= self.len_after_eviction + interval {
            self.evict_dead_names();
        }
        id
    }

    fn evict_dead_names(&mut self) {
        let mut live_names = FxHashSet::default();
        for expression in self.expressions.values() {
            let is_retained = Arc::strong_count(expression) > 1;
            if expression.is_recently_used.swap(is_retained, Relaxed) || is_retained {
                live_names.extend(expression.names.iter().cloned());
            }
        }
        self.expressions
            .retain(|_, expression| expression.names.iter().all(|name| live_names.contains(name)));
        self.ids.retain(|_, id| self.expressions.contains_key(id));
        self.len_after_eviction = self.expressions.len();
    }
}

/// Keeps the names of some dimensions, and every expression of them, from being evicted.
#[derive(Clone, Default)]
pub(crate) struct RetainedDims(FxHashMap<ExpressionId, Option<Arc<Expression>>>);

impl RetainedDims {
    pub(crate) fn insert(&mut self, dim: Dim) {
        if let Some(id) = dim.terms {
            self.0.entry(id).or_insert_with(|| id.resolve());
        }
    }
}

impl fmt::Debug for RetainedDims {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RetainedDims").field("len", &self.0.len()).finish()
    }
}

//! The expression graph, which type-checks, interns and stores nodes.

use std::cell::{Cell, OnceCell, Ref, RefCell};
use std::collections::hash_map::Entry;
use std::fmt;
use std::hash::BuildHasher;
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::{Dfs, NodeFiltered, Walker};
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::eager::EagerState;
use super::rewrite::RewriteRules;
use super::state_updates::StateUpdate;
use crate::error::ensure;
use crate::ir::{Node, NodeId, Op, Operands, RandomKey, RetainedDims, Type, infer_node_type};
use crate::origin::{CallSite, OriginTable};
use crate::{Error, Expr, Origin, Result};

/// An expression graph. Equal subexpressions are deduplicated into one node.
///
/// ```
/// use tensor_graph::prelude::*;
///
/// let g = Graph::new();
/// let x = g.input("x", F32, shape!["batch", 3]);
/// let y = (x * x + 1.0).sum(-1);
/// assert_eq!(y.shape()?, shape!["batch"]);
/// # Ok::<(), tensor_graph::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct Graph {
    store: RefCell<NodeStore>,
    scope: RefCell<Scope>,
    origins: RefCell<OriginTable>,
    errors: RefCell<Vec<Error>>,
    next_stream_id: Cell<u64>,
    /// The key of the random nodes that are evaluated outside a program, allocated on first use.
    pub(crate) random_key: OnceCell<RandomKey>,
    skip_stabilization: Cell<bool>,
    /// Set in a graph that will not be differentiated.
    pub(super) values_only: bool,
    pub(super) rules: Option<Arc<dyn RewriteRules>>,
    pub(crate) mode: Cell<Option<super::Mode>>,
    pub(crate) eager: Option<EagerState>,
}

#[derive(Clone, Default)]
pub(crate) struct NodeStore {
    /// Edges point from an operand to its user, and store the operand index.
    pub(crate) dag: DiGraph<Node, u32>,
    /// Interned nodes by hash. Collisions are resolved by linear probing.
    interned: FxHashMap<u64, NodeId>,
    /// A separate intern table for each [guarded](super::Tracer::new_without_hoisting) body being traced.
    pub(crate) guarded_scopes: Vec<FxHashMap<u64, NodeId>>,
    pub(crate) inputs: Vec<NodeId>,
    pub(crate) names: FxHashMap<Arc<str>, NodeId>,
    /// The `BindDim` node of each data-dependent dimension.
    pub(crate) dim_bindings: FxHashMap<Arc<str>, NodeId>,
    /// The symbolic dimensions of all nodes.
    pub(crate) retained_dims: RetainedDims,
    /// A `(gradient, node)` pair for each gradient that a backward pass completed.
    pub(crate) gradients: Vec<(NodeId, NodeId)>,
    /// The state updates recorded during the forward pass, in order.
    pub(crate) state_updates: Vec<StateUpdate>,
    /// The losses on which `backward` was called.
    pub(crate) backward_losses: Vec<NodeId>,
    /// The flags of [`Graph::declare_tracked_parameter`], by parameter name.
    pub(crate) shared_parameter_flags: FxHashMap<Arc<str>, Arc<AtomicBool>>,
}

impl NodeStore {
    /// Returns `sources` and their transitive users, in the subgraph of the nodes for which
    /// `is_included` is true. It must be true for `sources`.
    pub(crate) fn collect_dependents(
        &self,
        sources: impl IntoIterator<Item = NodeId>,
        is_included: impl Fn(NodeId) -> bool,
    ) -> Vec<NodeId> {
        let mut dfs = Dfs::empty(&self.dag);
        dfs.stack.extend(sources.into_iter().map(NodeIndex::new));
        let subgraph = NodeFiltered::from_fn(&self.dag, |id| is_included(id.index()));
        dfs.iter(&subgraph).map(NodeIndex::index).collect()
    }

    /// Returns the name of each named node. Of several names, the alphabetically first is used.
    pub(crate) fn collect_names_by_node(&self) -> FxHashMap<NodeId, &str> {
        let mut names: Vec<_> = self.names.iter().map(|(name, &id)| (id, &**name)).collect();
        names.sort_unstable();
        names.into_iter().rev().collect()
    }
}

impl std::ops::Index<NodeId> for NodeStore {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.dag[NodeIndex::new(id)]
    }
}

/// The origin that is recorded on newly created nodes.
#[derive(Clone, Default)]
pub(crate) struct Scope {
    /// The outermost op being built, which is the one that the user called.
    pub(crate) call: Option<(&'static str, &'static Location<'static>)>,
    pub(crate) group: Option<Arc<str>>,
    pub(crate) is_gradient: bool,
}

impl From<&Origin> for Scope {
    fn from(origin: &Origin) -> Self {
        let CallSite { op, location, group, is_gradient } = CallSite::clone(&origin.0);
        Self { call: Some((op, location)), group, is_gradient }
    }
}

impl Graph {
    /// Creates an empty graph.
    pub fn new() -> Self {
        Self::default()
    }

    /// Enables or disables rewriting expressions such as `log(1 + x)` and `log(softmax(x))` into
    /// numerically stable forms. It is enabled by default, and affects nodes created after the
    /// call.
    pub fn set_stabilize(&self, stabilize: bool) {
        self.skip_stabilization.set(!stabilize);
    }

    /// Defines an op in terms of others. An error from `build` poisons the result, and errors
    /// inside it name `op` and the line of the caller (of the caller's caller, and so on, through
    /// `#[track_caller]` functions).
    #[track_caller]
    pub fn define<'g>(
        &'g self,
        op: &'static str,
        build: impl FnOnce() -> Result<Expr<'g>>,
    ) -> Expr<'g> {
        let outer = self.enter_op(op);
        self.exit_op(outer, build())
    }

    /// Records `op` as the current call, unless it is nested in an outer call, which is returned.
    #[track_caller]
    #[inline(never)]
    fn enter_op(&self, op: &'static str) -> Option<(&'static str, &'static Location<'static>)> {
        let outer = self.scope.borrow().call;
        self.scope.borrow_mut().call = outer.or(Some((op, Location::caller())));
        outer
    }

    /// Ends the call. Kept out of line, as [`define`](Self::define) has hundreds of instantiations.
    #[inline(never)]
    fn exit_op<'g>(
        &'g self,
        outer: Option<(&'static str, &'static Location<'static>)>,
        result: Result<Expr<'g>>,
    ) -> Expr<'g> {
        let result =
            result.unwrap_or_else(|error| self.create_poisoned_expr(self.attach_origin(error)));
        self.scope.borrow_mut().call = outer;
        result
    }

    /// Puts the nodes that `build` creates into a group, which errors name and DOT draws as a
    /// cluster. Groups nest, with their names joined by `/`.
    pub fn group<T>(&self, name: &str, build: impl FnOnce() -> T) -> T {
        let outer = self.current_scope();
        let path = outer.group.as_ref().map_or(name.into(), |outer| format!("{outer}/{name}"));
        self.with_scope(Scope { group: Some(path.into()), ..outer }, build)
    }

    /// Defines an op like [`define`](Self::define), but returns a `Result` of any type.
    #[track_caller]
    pub(crate) fn try_define<T>(
        &self,
        op: &'static str,
        build: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let outer = self.enter_op(op);
        let result = build().map_err(|error| self.attach_origin(error));
        self.scope.borrow_mut().call = outer;
        result
    }

    pub(crate) fn current_scope(&self) -> Scope {
        self.scope.borrow().clone()
    }

    pub(crate) fn with_scope<T>(&self, scope: Scope, build: impl FnOnce() -> T) -> T {
        let outer = self.scope.replace(scope);
        let result = build();
        self.scope.replace(outer);
        result
    }

    #[track_caller]
    fn current_origin(&self) -> Origin {
        let Scope { call, group, is_gradient } = self.current_scope();
        let (op, location) = call.unwrap_or(("node", Location::caller()));
        self.origins.borrow_mut().intern_origin(CallSite { op, location, group, is_gradient })
    }

    /// Attributes `error` to the op being built, unless it already has an origin.
    pub(crate) fn attach_origin(&self, error: Error) -> Error {
        match error {
            Error::Build { .. } | Error::Run { .. } => error,
            other => Error::Build { origin: self.current_origin(), reason: other.to_string() },
        }
    }

    pub(crate) fn create_poisoned_expr(&self, error: Error) -> Expr<'_> {
        let mut errors = self.errors.borrow_mut();
        errors.push(error);
        Expr { graph: self, node: Err(errors.len() - 1) }
    }

    pub(crate) fn get_error(&self, index: usize) -> Error {
        self.errors.borrow()[index].clone()
    }

    pub(crate) fn store(&self) -> Ref<'_, NodeStore> {
        self.store.borrow()
    }

    pub(crate) fn store_mut(&self) -> std::cell::RefMut<'_, NodeStore> {
        self.store.borrow_mut()
    }

    /// Borrows node `id`. The borrow must end before another node is added.
    pub(crate) fn node(&self, id: NodeId) -> Ref<'_, Node> {
        Ref::map(self.store(), |store| &store[id])
    }

    pub(crate) fn expr(&self, id: NodeId) -> Expr<'_> {
        Expr { graph: self, node: Ok(id) }
    }

    /// Returns the node id of `expr`, which must belong to this graph and not be poisoned.
    pub(crate) fn resolve_id(&self, expr: Expr<'_>) -> Result<NodeId> {
        let id = expr.id()?;
        ensure!(
            std::ptr::eq(self, expr.graph),
            "expressions of different graphs cannot be mixed; build all operands in one graph, or \
             import them with `Graph::copy`"
        );
        Ok(id)
    }

    pub(crate) fn resolve_ids(&self, exprs: &[Expr<'_>]) -> Result<Vec<NodeId>> {
        exprs.iter().map(|&expr| self.resolve_id(expr)).collect()
    }

    /// Creates a graph that skips stabilizing rewrites, and drops `StopGradient` and `Variable`.
    pub(crate) fn new_without_gradient_support(expected_nodes: usize) -> Self {
        let graph = Self { values_only: true, ..Self::default() };
        graph.set_stabilize(false);
        let mut store = graph.store_mut();
        // Rewrites add nodes. Unused capacity costs no memory, but growth would copy all nodes.
        store.dag.reserve_nodes(2 * expected_nodes);
        store.dag.reserve_edges(4 * expected_nodes);
        store.interned.reserve(expected_nodes);
        drop(store);
        graph
    }

    /// Sets extra `rules`, which are tried on each new node that no built-in rewrite matches.
    pub(crate) fn with_rules(self, rules: Arc<dyn RewriteRules>) -> Self {
        Self { rules: Some(rules), ..self }
    }

    /// Returns the nodes in creation order, without copying them.
    pub(crate) fn into_nodes(self) -> Vec<Node> {
        let (nodes, _) = self.store.into_inner().dag.into_nodes_edges();
        nodes.into_iter().map(|node| node.weight).collect()
    }

    pub(crate) fn node_count(&self) -> usize {
        self.store().dag.node_count()
    }

    pub(super) fn is_building_gradient(&self) -> bool {
        self.scope.borrow().is_gradient
    }

    pub(crate) fn should_apply_stability_rewrites(&self) -> bool {
        !self.skip_stabilization.get()
    }

    pub(crate) fn allocate_random_stream(&self) -> u64 {
        self.next_stream_id.replace(self.next_stream_id.get().wrapping_add(1))
    }

    /// Adds a primitive whose result must have the type `ty`.
    ///
    /// # Errors
    /// If `operands` or `ty` are invalid for `op`.
    #[doc(hidden)]
    #[track_caller]
    pub fn add_node(&self, op: Op, operands: &[Expr<'_>], ty: Type) -> Result<Expr<'_>> {
        if let Op::Random { stream, .. } = op {
            self.next_stream_id.set(self.next_stream_id.get().max(stream.wrapping_add(1)));
        }
        self.try_define("node", || self.add_op(op, operands, Some(ty)))
    }

    /// Adds a primitive. `ty` is required if the operands do not determine the result type.
    pub(crate) fn add_op(
        &self,
        op: Op,
        operands: &[Expr<'_>],
        ty: Option<Type>,
    ) -> Result<Expr<'_>> {
        let ids = operands.iter().map(|&x| self.resolve_id(x)).collect::<Result<Operands>>()?;
        let (ty, reads_complex) = {
            let store = self.store();
            let reads_complex = ids.iter().any(|&id| store[id].dtype.is_complex());
            (infer_node_type(&op, &ids, &*store, ty.as_ref())?, reads_complex)
        };
        if (reads_complex || ty.dtype.is_complex())
            && let Some(expanded) = self.decompose_complex_op(&op, operands, &ty)?
        {
            return expanded.id().map(|_| expanded);
        }
        match self.try_rewrite(&op, &ids, &ty)? {
            Some(simpler) => Ok(simpler),
            None => self.intern_node(op, ids, ty),
        }
    }

    /// Stores an already validated node, or returns an existing equal one (hash-consing).
    pub(crate) fn intern_node(&self, op: Op, operands: Operands, ty: Type) -> Result<Expr<'_>> {
        let Type { dtype, shape } = ty;
        let mut guard = self.store_mut();
        let NodeStore {
            dag, interned, guarded_scopes, inputs, dim_bindings, retained_dims, ..
        } = &mut *guard;
        let id = dag.node_count();
        if let Op::BindDim(name) = &op {
            let existing = *dim_bindings.entry(name.clone()).or_insert(id);
            let is_same = existing == id || dag[NodeIndex::new(existing)].operands == operands;
            ensure!(is_same, "dimension `{name}` is bound to two different values, expected one");
        }
        if !matches!(op, Op::Variable | Op::Argument(_)) {
            let is_named = matches!(op, Op::Input(_) | Op::Parameter(_));
            let is_global = is_named || matches!(op, Op::Output(_) | Op::BindDim(_));
            let interned = guarded_scopes.last_mut().filter(|_| !is_global).unwrap_or(interned);
            let ty = (!is_named).then_some((dtype, &shape));
            let mut key = FxBuildHasher.hash_one((&op, &operands, ty));
            loop {
                let existing = match interned.entry(key) {
                    Entry::Occupied(entry) => *entry.get(),
                    Entry::Vacant(entry) => {
                        entry.insert(id);
                        break;
                    }
                };
                let node = &dag[NodeIndex::new(existing)];
                if node.op == op && node.operands == operands {
                    if node.dtype == dtype && node.shape == shape {
                        return Ok(self.expr(existing));
                    }
                    ensure!(
                        !is_named,
                        "the name is already declared with type {} at {}, got {dtype}{shape}; use \
                         the same type or another name",
                        node.ty(),
                        node.origin.location()
                    );
                }
                key = key.wrapping_add(1);
            }
        }
        if matches!(op, Op::Input(_)) {
            inputs.push(id);
        }
        let index =
            dag.add_node(Node { op, operands, dtype, shape, origin: self.current_origin() });
        dag[index].visit_dims(&mut |dim| retained_dims.insert(dim));
        for position in 0..dag[index].operands.len() {
            dag.add_edge(NodeIndex::new(dag[index].operands[position]), index, position as u32);
        }
        drop(guard);
        self.eager.iter().try_for_each(|eager| (eager.compute)(self, &[id]))?;
        Ok(self.expr(id))
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graph").field("nodes", &self.node_count()).finish()
    }
}

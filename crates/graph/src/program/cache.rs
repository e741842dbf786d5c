//! The compilation cache that a program's runners share: an optimized IR graph for each shape
//! bucket, and a plan for each set of dimension values.

use std::sync::{Arc, Mutex, PoisonError};

use smallvec::SmallVec;
use tensor_core::Encoding;

use super::lru_cache::LruCache;
use super::{Plan, PlanKey, Signature};
use crate::backend::{BindingIndices, CompileRequest, OptimizeFn, PackedWeights};
use crate::ir::IrGraph;
use crate::optimize::{CheckpointPolicy, OptimizeOptions, ShapeBucket, has_loops};
use crate::{Error, Program, Result};

const INITIAL_PLAN_CACHE_BYTES: usize = 32 << 20;
const INITIAL_IR_CACHE_BYTES: usize = 16 << 20;

type CacheKey = SmallVec<usize, 16>;

#[derive(Debug)]
pub(crate) struct PlanCache {
    plans: LruCache<Plan>,
    ir_graphs: LruCache<Arc<IrGraph>>,
    packed: PackedWeights,
    /// Each encoding that a plan has used. A cache key has its index here.
    encodings: Mutex<Vec<Encoding>>,
}

impl Default for PlanCache {
    fn default() -> Self {
        let (plans, ir_graphs) =
            (LruCache::new(INITIAL_PLAN_CACHE_BYTES), LruCache::new(INITIAL_IR_CACHE_BYTES));
        Self { plans, ir_graphs, packed: PackedWeights::default(), encodings: Mutex::default() }
    }
}

impl PlanCache {
    /// Returns the part of a cache key that describes the `encoded` parameters.
    fn number_encodings(&self, encoded: &[(usize, Encoding)]) -> Vec<usize> {
        let mut known = self.encodings.lock().unwrap_or_else(PoisonError::into_inner);
        let number = |&(position, encoding): &(usize, Encoding)| {
            let index = known.iter().position(|&other| other == encoding);
            [
                position,
                index.unwrap_or_else(|| {
                    known.push(encoding);
                    known.len() - 1
                }),
            ]
        };
        encoded.iter().flat_map(number).collect()
    }

    pub(crate) fn get_or_compile(
        &self,
        program: &Program,
        plan_key: &PlanKey,
        is_step: bool,
    ) -> Result<Plan> {
        let assigns = is_step && !program.0.ir_graph.assignments.is_empty();
        let key =
            plan_key.dim_values.iter().copied().chain([assigns.into(), plan_key.encoded.len()]);
        let strided = plan_key.strided.iter().flat_map(|(position, layout)| {
            layout.strides().iter().map(|stride| stride.cast_unsigned()).chain([*position]).rev()
        });
        let encodings = self.number_encodings(&plan_key.encoded);
        let key = key.chain(encodings).chain(strided);
        self.plans.get_or_try_insert_with(&key.collect::<CacheKey>(), || {
            let compile_with = |policy| self.compile_plan(program, plan_key, is_step, policy);
            let mut plan = compile_with(CheckpointPolicy::EveryIteration);
            if has_loops(&program.0.ir_graph) {
                for policy in [CheckpointPolicy::Segmented, CheckpointPolicy::SegmentedUnvectorized]
                {
                    plan = retry_if_over_budget(plan, || compile_with(policy));
                }
            }
            plan
        })
    }

    /// Compiles a plan, and returns it with the bytes that it retains.
    fn compile_plan(
        &self,
        program: &Program,
        plan_key: &PlanKey,
        is_step: bool,
        policy: CheckpointPolicy,
    ) -> Result<(Plan, usize)> {
        let dim_values: Vec<_> =
            program.0.signature.dim_names().zip(plan_key.dim_values.iter().copied()).collect();
        let options = OptimizeOptions {
            assigns: is_step && !program.0.ir_graph.assignments.is_empty(),
            bucket: ShapeBucket::from_dim_values(&dim_values),
            policy,
            target: program.0.device.get_target()?,
        };
        let get_or_optimize = |optimize: &OptimizeFn<'_>| {
            if dim_values.is_empty() {
                return optimize().map(Arc::new);
            }
            let key = options.bucket.cache_key().chain([options.assigns.into(), policy as usize]);
            self.ir_graphs.get_or_try_insert_with(&key.collect::<CacheKey>(), || {
                let ir_graph = optimize()?;
                let bytes = ir_graph.estimate_retained_bytes();
                Ok((Arc::new(ir_graph), bytes))
            })
        };
        let request = CompileRequest {
            device: program.0.device,
            dim_values: &dim_values,
            options: &options,
            get_or_optimize: &get_or_optimize,
            storage: plan_key.to_storage_options(program),
            binding_indices: collect_binding_indices(&program.0.signature, is_step),
            budget: program.0.arena_budget,
            packed: &self.packed,
        };
        let compiled =
            program.0.device.get_runtime()?.compile_program(&program.0.ir_graph, &request)?;
        Ok((Plan::new(program, compiled.executable, plan_key, is_step), compiled.retained_bytes))
    }
}

fn collect_binding_indices(signature: &Signature, is_step: bool) -> BindingIndices<'_> {
    let parameters = signature.parameters.iter().enumerate();
    BindingIndices {
        inputs: signature.inputs.iter().map(|input| &*input.name).zip(0..).collect(),
        parameters: parameters
            .map(|(index, (param, assigned))| (param.name(), (index, *assigned && is_step)))
            .collect(),
    }
}

/// Returns `first`, or `second` if `first` is over budget. If both are, reports the lower minimum.
fn retry_if_over_budget<T>(first: Result<T>, second: impl FnOnce() -> Result<T>) -> Result<T> {
    let Err(Error::Budget { least: before, .. }) = first else { return first };
    second().map_err(|error| match error {
        Error::Budget { budget, least } => Error::Budget { budget, least: least.min(before) },
        other => other,
    })
}

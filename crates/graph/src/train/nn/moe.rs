//! A dropless mixture of experts, and its routing.

use tensor_core::DType::{Bool, I64};

use super::layer_config::{ExistingParams, create_fan_in_uniform_init};
use super::{Layer, Spec, check_axis_size};
use crate::error::{bail, ensure};
use crate::{Dim, Dims, Expr, Param, Params, Result, keep, shape};

/// The parameters of a [`MixtureOfExperts`], in the order of its `weights`.
const PARAM_NAMES: [&str; 4] =
    ["gate.weight", "experts.gate_proj", "experts.up_proj", "experts.down_proj"];

/// A sparse feed-forward layer, as in Mixtral and Qwen3-MoE. A router sends each token to `top_k`
/// gated experts, `down(activation(gate(x)) * up(x))`, and sums their weighted outputs.
///
/// No token is dropped, and a change of routing needs no new plan. Only the weights of the selected
/// experts are read, also if they are quantized or memory-mapped.
///
/// ```
/// use tensor_graph::nn::{MixtureOfExperts, load_balancing_loss};
/// use tensor_graph::prelude::*;
///
/// let mut params = Params::seeded(7);
/// let experts = MixtureOfExperts::new(&mut params, "mlp", 64, 128, 8, 2)?;
/// let g = Graph::new();
/// let (y, routing) = experts.forward_with_routing(g.input("x", F32, shape!["tokens", 64]));
/// let loss = y.square().mean(..) + 0.01 * load_balancing_loss(&[routing], None)?;
/// let update = Adam::new(1e-3).minimize(loss, &mut params)?;
/// # Ok::<(), tensor_graph::Error>(())
/// ```
#[derive(Clone, Debug)]
#[doc(alias = "MoE", alias = "SparseMoeBlock")]
pub struct MixtureOfExperts {
    name: String,
    weights: [Param; 4],
    top_k: usize,
    renormalize: bool,
    activation: fn(Expr<'_>) -> Expr<'_>,
}

impl MixtureOfExperts {
    /// Adds the router's `gate.weight [expert_count, width]`, `experts.gate_proj` and
    /// `experts.up_proj` of `[expert_count, hidden, width]`, and
    /// `experts.down_proj [expert_count, width, hidden]`.
    ///
    /// # Errors
    /// If `top_k` is not in `1..=expert_count`, a name already exists, or initialization fails.
    pub fn new(
        params: &mut Params,
        spec: impl Into<Spec>,
        width: usize,
        hidden: usize,
        expert_count: usize,
        top_k: usize,
    ) -> Result<Self> {
        check_top_k(top_k, expert_count.into())?;
        let spec = spec.into();
        for (part, shape) in PARAM_NAMES.iter().zip(list_shapes(expert_count, width, hidden)) {
            let init = create_fan_in_uniform_init(shape[shape.len() - 1]);
            spec.add_weight(params, part, &shape[..], init)?;
        }
        Self::from_params(params, &spec.name, top_k)
    }

    /// Creates the layer from the existing parameters that [`new`](Self::new) lists.
    ///
    /// # Errors
    /// If one is missing or has the wrong shape, or `top_k` is out of range.
    pub fn from_params(params: &Params, name: &str, top_k: usize) -> Result<Self> {
        let existing = ExistingParams { params, name };
        let shape = existing.get_with_rank(PARAM_NAMES[1], 3)?.shape().clone();
        let (expert_count, shapes) = (shape[0], list_shapes(shape[0], shape[2], shape[1]));
        let [router, gate, up, down] =
            [0, 1, 2, 3].map(|index| existing.get_with_shape(PARAM_NAMES[index], &shapes[index]));
        let weights = [router?, gate?, up?, down?];
        check_top_k(top_k, expert_count.into())?;
        Ok(Self { name: name.into(), weights, top_k, renormalize: true, activation: |x| x.silu() })
    }

    /// Sets whether the weights of a token's experts are scaled to sum to 1 (default: true).
    #[must_use]
    #[doc(alias = "norm_topk_prob")]
    pub fn renormalize(self, renormalize: bool) -> Self {
        Self { renormalize, ..self }
    }

    /// Sets the activation of the experts' gates (default: [`Expr::silu`]).
    #[must_use]
    pub fn activation(self, activation: fn(Expr<'_>) -> Expr<'_>) -> Self {
        Self { activation, ..self }
    }

    /// Returns the output for `x [.., width]`, and the routing, for [`load_balancing_loss`].
    #[track_caller]
    pub fn forward_with_routing<'g>(&self, x: Expr<'g>) -> (Expr<'g>, Routing<'g>) {
        let g = x.graph;
        let build = || {
            check_axis_size(x, -1, self.weights[0].shape()[1])?;
            let [router, gate, up, down] = self.weights.each_ref().map(|w| g.parameter(w).t());
            let routing = Routing::top_k(x.matmul(router), self.top_k, self.renormalize);
            let y = routing.dispatch(x, |rows, group_sizes| {
                let gates = (self.activation)(rows.grouped_matmul(gate, group_sizes));
                (gates * rows.grouped_matmul(up, group_sizes)).grouped_matmul(down, group_sizes)
            });
            y.id().map(|_| (y, routing))
        };
        g.try_build_layer("mixture_of_experts", &self.name, build).unwrap_or_else(|error| {
            let poisoned = g.create_poisoned_expr(error);
            (poisoned, Routing { probabilities: poisoned, experts: poisoned, weights: poisoned })
        })
    }
}

impl Layer for MixtureOfExperts {
    fn forward<'g>(&self, x: Expr<'g>) -> Expr<'g> {
        self.forward_with_routing(x).0
    }
}

/// Returns the shape of each of [`PARAM_NAMES`].
fn list_shapes(expert_count: usize, width: usize, hidden: usize) -> [Vec<usize>; 4] {
    let expand = vec![expert_count, hidden, width];
    [vec![expert_count, width], expand.clone(), expand, vec![expert_count, width, hidden]]
}

fn check_top_k(top_k: usize, expert_count: Dim) -> Result<()> {
    let is_valid = top_k > 0 && !(expert_count - top_k).is_negative();
    ensure!(is_valid, "`top_k` must be from 1 to the expert count {expert_count}, got {top_k}");
    Ok(())
}

/// The assignment of tokens to experts. Build one directly for a custom router.
#[derive(Clone, Copy, Debug)]
pub struct Routing<'g> {
    /// The router's distribution over all experts, `[.., expert_count]`.
    pub probabilities: Expr<'g>,
    /// The i64 indices of each token's experts, `[.., top_k]`.
    pub experts: Expr<'g>,
    /// The weights of those experts, `[.., top_k]`.
    pub weights: Expr<'g>,
}

impl<'g> Routing<'g> {
    /// Selects the `top_k` experts with the largest `logits [.., expert_count]`, weighted by their
    /// softmax probabilities. `renormalize` scales each token's weights to sum to 1.
    #[track_caller]
    pub fn top_k(logits: Expr<'g>, top_k: usize, renormalize: bool) -> Self {
        let probabilities = logits.graph.define("top_k_routing", || {
            let (shape, last) = logits.shape_and_axis(-1)?;
            check_top_k(top_k, shape[last]).map(|()| logits.upcast_half().softmax(-1))
        });
        let (weights, experts) = probabilities.top_k(-1, top_k);
        let weights = if renormalize { weights / weights.sum(keep(-1)) } else { weights };
        Self { probabilities, experts, weights }
    }

    /// Applies the experts to `x [.., width]`, and sums each token's weighted outputs.
    ///
    /// `apply_experts` receives `top_k` rows per token, sorted by expert, and each expert's row
    /// count: the operands of [`Expr::grouped_matmul`]. It returns one row for each.
    #[track_caller]
    pub fn dispatch(
        &self,
        x: Expr<'g>,
        apply_experts: impl FnOnce(Expr<'g>, Expr<'g>) -> Expr<'g>,
    ) -> Expr<'g> {
        x.graph.define("dispatch", || {
            let ((shape, last), assignments) = (x.shape_and_axis(-1)?, self.experts.shape()?);
            ensure!(
                assignments.len() == shape.len() && assignments[..last] == shape[..last],
                "`x` must have the leading axes of the routing's experts {assignments}, got {shape}"
            );
            let (token_count, experts) =
                (Dims::from(&shape[..last]).count(), self.experts.flatten(0));
            let order = experts.argsort(0);
            let tokens = order / assignments[last];
            let rows = x.reshape(shape![token_count, shape[last]]).take(0, tokens);
            let outputs = apply_experts(rows, experts.bincount(self.probabilities.dim(-1)));
            let combined = outputs.with_f32_upcast(|outputs| {
                let weights = self.weights.flatten(0).take(0, order).cast(outputs.dtype()?);
                Ok((outputs * weights.unsqueeze(1)).segment_sum(tokens, token_count))
            })?;
            Ok(combined.reshape(shape.with_dim(last, outputs.dim(-1))))
        })
    }
}

/// Computes the auxiliary loss of the Switch Transformer over the `routings` of all layers, as
/// transformers does. It is `top_k` for a uniform routing, and larger for an unbalanced one. Tokens
/// are excluded where `mask`, with one element per token, is zero.
///
/// # Errors
/// If `routings` is empty or poisoned, or the shapes do not match.
#[track_caller]
pub fn load_balancing_loss<'g>(
    routings: &[Routing<'g>],
    mask: Option<Expr<'g>>,
) -> Result<Expr<'g>> {
    let Some(first) = routings.first() else {
        bail!("`routings` must have at least one element, got none");
    };
    let (g, expert_count) = (first.experts.graph, first.probabilities.dim(-1));
    g.try_define("load_balancing_loss", || {
        let dtype = first.probabilities.dtype()?;
        let [mut assignments, mut probability, mut token_count] = [g.scalar(dtype, 0.0); 3];
        for routing in routings {
            let (shape, last) = routing.probabilities.shape_and_axis(-1)?;
            let rows = shape![Dims::from(&shape[..last]).count(), 1];
            let is_counted =
                mask.map_or(g.ones(Bool, &rows), |mask| mask.cast(Bool).reshape(&rows));
            let experts = routing.experts.reshape(rows.with_dim(1, routing.experts.dim(-1)));
            let ones = is_counted.cast(I64).broadcast_to(experts.shape()?).flatten(0);
            assignments += ones.segment_sum(experts.flatten(0), expert_count).cast(dtype);
            let probabilities = routing.probabilities.reshape(rows.with_dim(1, expert_count));
            probability += is_counted.select(probabilities, 0.0).sum(0);
            token_count += is_counted.sum(..).cast(dtype);
        }
        let loss =
            (assignments * probability).sum(..) * expert_count / token_count.maximum(1.0).square();
        loss.id().map(|_| loss)
    })
}

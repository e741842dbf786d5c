//! Recurrent layers, as scans.

use tensor_core::DType::I64;
use tensor_graph::{Expr, Result, shape};

use super::elementwise::hard_sigmoid;
use super::{NodeContext, Operator, declare_multi_output_op};
use crate::onnx::import::broadcast::{constrain_dim, constrain_shape};

macro_rules! attributes {
    ($own:literal) => {
        concat!(
            "activations=Affine|Elu|HardSigmoid|LeakyRelu|Relu|ScaledTanh|Sigmoid|",
            "Softplus|Softsign|Tanh|ThresholdedRelu ",
            "activation_alpha activation_beta clip ",
            "direction=forward|reverse|bidirectional hidden_size layout ",
            $own
        )
    };
}

pub(super) const OPERATORS: &[Operator] = &[
    declare_multi_output_op("GRU", attributes!("linear_before_reset"), |ctx| {
        lower_recurrent_layer(
            ctx,
            CellKind::Gru { linear_before_reset: ctx.get_bool_attribute("linear_before_reset")? },
        )
    }),
    declare_multi_output_op("LSTM", attributes!("input_forget"), |ctx| {
        lower_recurrent_layer(
            ctx,
            CellKind::Lstm { coupled: ctx.get_bool_attribute("input_forget")? },
        )
    }),
    declare_multi_output_op("RNN", attributes!(""), |ctx| {
        lower_recurrent_layer(ctx, CellKind::Rnn)
    }),
];

#[derive(Clone, Copy)]
enum CellKind {
    Rnn,
    Gru { linear_before_reset: bool },
    Lstm { coupled: bool },
}

type Activation<'g> = Box<dyn Fn(Expr<'g>) -> Expr<'g> + 'g>;

/// The weights and activations of one direction.
struct RecurrentCell<'a, 'g> {
    cell: CellKind,
    activations: &'a [Activation<'g>],
    /// `[hidden, gates * hidden]`
    recurrence: Expr<'g>,
    recurrence_bias: Expr<'g>,
    peepholes: Option<Expr<'g>>,
}

impl<'g> RecurrentCell<'_, 'g> {
    /// Returns the next state, given the input projection `x` of the gates.
    fn compute_next_state(&self, x: Expr<'g>, state: &[Expr<'g>]) -> Vec<Expr<'g>> {
        let (f, hidden) = (self.activations, state[0]);
        let recurrent = hidden.matmul(self.recurrence) + self.recurrence_bias;
        match self.cell {
            CellKind::Rnn => vec![f[0](x + recurrent)],
            CellKind::Gru { linear_before_reset } => {
                let (x, recurrent) = (x.chunks::<3>(1), recurrent.chunks::<3>(1));
                let [update, reset] = [0, 1].map(|gate| f[0](x[gate] + recurrent[gate]));
                let [weights, bias] =
                    [self.recurrence, self.recurrence_bias].map(|x| x.chunks::<3>(-1)[2]);
                let memory = if linear_before_reset {
                    reset * recurrent[2]
                } else {
                    (reset * hidden).matmul(weights) + bias
                };
                vec![(1.0 - update) * f[1](x[2] + memory) + update * hidden]
            }
            CellKind::Lstm { coupled } => {
                let gates = (x + recurrent).chunks::<4>(1);
                let gate = |gate: usize, memory: Expr<'g>| {
                    f[0](
                        self.peepholes
                            .map_or(gates[gate], |p| gates[gate] + p.chunks::<3>(0)[gate] * memory),
                    )
                };
                let input = gate(0, state[1]);
                let forget = if coupled { 1.0 - input } else { gate(2, state[1]) };
                let memory = forget * state[1] + input * f[1](gates[3]);
                vec![gate(1, memory) * f[2](memory), memory]
            }
        }
    }
}

/// Returns the outputs of all time steps, followed by each component of the final state.
fn lower_recurrent_layer<'g>(ctx: &NodeContext<'_, 'g>, cell: CellKind) -> Result<Vec<Expr<'g>>> {
    let (gates, state_count, defaults): (usize, usize, &[&str]) = match cell {
        CellKind::Rnn => (1, 1, &["Tanh"]),
        CellKind::Gru { .. } => (3, 1, &["Sigmoid", "Tanh"]),
        CellKind::Lstm { .. } => (4, 2, &["Sigmoid", "Tanh", "Tanh"]),
    };
    let (g, batch_first) = (ctx.graph(), ctx.get_bool_attribute("layout")?);
    let reverse_flags: &[bool] = match ctx.get_string_attribute_or("direction", "forward")? {
        "forward" => &[false],
        "reverse" => &[true],
        _ => &[false, true],
    };
    let (directions, batch_second) =
        (reverse_flags.len(), |x: Expr<'g>| if batch_first { x.transpose(0, 1) } else { x });
    let activations = parse_activations(ctx, defaults, directions)?;

    let x = constrain_dim(batch_second(ctx.first_input()?), 2, ctx.input(1)?.dim(2))?;
    let (dtype, batch, size) = (x.dtype()?, x.dim(1), ctx.input(2)?.dim(2));
    ensure!(x.rank()? == 3, "`X` must have rank 3, got shape {}", x.shape()?);
    let weights = constrain_shape(ctx.input(1)?, &shape![directions, size * gates, x.dim(2)])?;
    let recurrence = constrain_shape(ctx.input(2)?, &shape![directions, size * gates, size])?;
    let bias_shape = shape![directions, size * gates * 2];
    let biases =
        constrain_shape(ctx.optional_input(3).unwrap_or(g.zeros(dtype, &bias_shape)), &bias_shape)?;
    let peepholes = ctx
        .optional_input(7)
        .map(|p| constrain_shape(p, &shape![directions, size * 3]))
        .transpose()?;
    let lengths = ctx
        .optional_input(4)
        .map(|lengths| constrain_shape(lengths.cast(I64), &[batch]))
        .transpose()?;
    let initial = |component: usize| {
        let shape = shape![directions, batch, size];
        constrain_shape(
            ctx.optional_input(5 + component).map_or(g.zeros(dtype, &shape), batch_second),
            &shape,
        )
    };
    let initial = (0..state_count).map(initial).collect::<Result<Vec<_>>>()?;

    let mut outputs = vec![Vec::new(); 1 + state_count];
    for (direction, &reverse) in reverse_flags.iter().enumerate() {
        let for_direction = |x: Expr<'g>| x.index(0, direction);
        let [bias, recurrence_bias] = for_direction(biases).chunks(0);
        let activations = &activations[direction * defaults.len()..];
        let (recurrence, peepholes) = (for_direction(recurrence).t(), peepholes.map(for_direction));
        let step = RecurrentCell { cell, activations, recurrence, recurrence_bias, peepholes };
        let sequences = [x.matmul(for_direction(weights).t()) + bias, g.arange(I64, x.dim(0))];
        let scan =
            g.scan(initial.iter().copied().map(for_direction).collect::<Vec<_>>()).over(sequences);
        let (last, all) = scan.reverse(reverse).run(|state, row| {
            let next = step.compute_next_state(row[0], state);
            let Some(lengths) = lengths else { return (next.clone(), [next[0]]) };
            // After its end, a sequence keeps its state and outputs zeros.
            let is_active = lengths.greater(row[1]).unsqueeze(1);
            let masked =
                next.iter().zip(state).map(|(&next, &current)| is_active.select(next, current));
            (masked.collect(), [is_active.select(next[0], 0.0)])
        })?;
        outputs.iter_mut().zip(all.into_iter().chain(last)).for_each(|(output, x)| output.push(x));
    }
    let all = g.stack(&outputs[0], 1);
    let last = outputs[1..].iter().map(|component| batch_second(g.stack(component, 0)));
    Ok([if batch_first { all.move_axis(2, 0) } else { all }].into_iter().chain(last).collect())
}

fn parse_activations<'g>(
    ctx: &NodeContext<'_, 'g>,
    defaults: &[&str],
    directions: usize,
) -> Result<Vec<Activation<'g>>> {
    let names = ctx
        .get_string_list_attribute("activations")?
        .unwrap_or_else(|| defaults.repeat(directions));
    let expected_count = defaults.len() * directions;
    ensure!(
        names.len() >= expected_count,
        "`activations` must have {expected_count} elements, got {}",
        names.len()
    );
    // Each activation that has an alpha or a beta takes the next one.
    let mut alphas = ctx.get_float_list_attribute("activation_alpha")?.unwrap_or_default().iter();
    let mut betas = ctx.get_float_list_attribute("activation_beta")?.unwrap_or_default().iter();
    let mut alpha = |default| alphas.next().map_or(default, |&alpha| f64::from(alpha));
    let mut beta = |default| betas.next().map_or(default, |&beta| f64::from(beta));
    let clip = ctx.get_optional_float_attribute("clip")?;
    let activation = |(index, name): (usize, &str)| -> Activation<'g> {
        // As in ONNX Runtime, only gates are clipped, not an LSTM's cell state.
        let clip = clip.filter(|_| index % defaults.len() < 2);
        let (function, a, b): (fn(Expr<'g>, f64, f64) -> Expr<'g>, _, _) = match name {
            "Affine" => (|x, a, b| x * a + b, alpha(1.0), beta(0.0)),
            "Elu" => (|x, a, _| x.elu(a), alpha(1.0), 0.0),
            "HardSigmoid" => (hard_sigmoid, alpha(0.2), beta(0.5)),
            "LeakyRelu" => (|x, a, _| x.leaky_relu(a), alpha(0.01), 0.0),
            "Relu" => (|x, _, _| x.relu(), 0.0, 0.0),
            "ScaledTanh" => (|x, a, b| (x * b).tanh() * a, alpha(1.0), beta(1.0)),
            "Sigmoid" => (|x, _, _| x.sigmoid(), 0.0, 0.0),
            "Softplus" => (|x, _, _| x.softplus(), 0.0, 0.0),
            "Softsign" => (|x, _, _| x.softsign(), 0.0, 0.0),
            "ThresholdedRelu" => (|x, a, _| x.greater(a).select(x, 0.0), alpha(1.0), 0.0),
            _ => (|x, _, _| x.tanh(), 0.0, 0.0),
        };
        Box::new(move |x| function(clip.map_or(x, |clip| x.clamp(-clip, clip)), a, b))
    };
    Ok(names.into_iter().enumerate().map(activation).collect())
}

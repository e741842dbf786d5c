//! Recurrent layers.

use super::layer_config::{ExistingParams, create_fan_in_uniform_init};
use super::linear::Affine;
use super::{Dropout, Layer, Linear, Spec, swap_batch_and_time_if};
use crate::error::ensure;
use crate::{Expr, Params, Result, shape};

/// An Elman network: `h = tanh(W x + U h + b)`.
pub type Rnn = Recurrent<1>;

/// Gated recurrent units. The gates are in the order reset, update, new.
pub type Gru = Recurrent<3>;

/// Long short-term memory. The gates are in the order input, forget, cell, output.
pub type Lstm = Recurrent<4>;

/// An [`Rnn`], a [`Gru`] or an [`Lstm`], on `[time, batch, inputs]` unless
/// [`batch_first`](Self::batch_first). The time axis may be symbolic.
///
/// As a [`Layer`] it starts from zeros and returns the hidden state at each time step.
#[derive(Clone, Debug)]
pub struct Recurrent<const GATES: usize> {
    name: String,
    /// The projections of the input and of the hidden state, by layer and then by direction.
    cells: Vec<[Linear; 2]>,
    directions: usize,
    hidden: usize,
    batch_first: bool,
    dropout: Dropout,
    relu: bool,
}

impl<const GATES: usize> Recurrent<GATES> {
    /// An LSTM carries its cell state in addition to the hidden state.
    const STATE_COUNT: usize = match GATES {
        1 | 3 => 1,
        4 => 2,
        _ => panic!("`GATES` must be 1, 3 or 4"),
    };

    /// Adds `weight_ih_l0`, `weight_hh_l0`, `bias_ih_l0` and `bias_hh_l0`.
    ///
    /// # Errors
    /// If a name already exists, or initialization fails.
    pub fn new(
        params: &mut Params,
        spec: impl Into<Spec>,
        inputs: usize,
        hidden: usize,
    ) -> Result<Self> {
        Self::stacked(params, spec, inputs, hidden, 1)
    }

    /// Creates `layers` stacked layers, whose parameter names end in `_l0`, `_l1` and so on.
    ///
    /// # Errors
    /// As for [`new`](Self::new), or if `layers` is 0.
    pub fn stacked(
        params: &mut Params,
        spec: impl Into<Spec>,
        inputs: usize,
        hidden: usize,
        layers: usize,
    ) -> Result<Self> {
        Self::create_with_params(params, spec.into(), [inputs, hidden], layers, &[""])
    }

    /// Like [`stacked`](Self::stacked), with a second set of parameters, ending in `_reverse`, that
    /// reads backwards. Each layer concatenates both results, so the output is `2 * hidden` wide.
    ///
    /// # Errors
    /// As for [`stacked`](Self::stacked).
    pub fn bidirectional(
        params: &mut Params,
        spec: impl Into<Spec>,
        inputs: usize,
        hidden: usize,
        layers: usize,
    ) -> Result<Self> {
        Self::create_with_params(params, spec.into(), [inputs, hidden], layers, &["", "_reverse"])
    }

    /// Creates the layer from existing parameters, whose names give the number of layers and of
    /// directions. The biases are optional.
    ///
    /// # Errors
    /// If a weight is missing, or a shape does not match this kind of layer.
    pub fn from_params(params: &Params, name: &str) -> Result<Self> {
        let existing = ExistingParams { params, name };
        let [inputs, hidden] =
            ["weight_ih_l0", "weight_hh_l0"].map(|part| existing.get_with_rank(part, 2));
        let layers =
            (0..).take_while(|layer| existing.contains(&format!("weight_ih_l{layer}"))).count();
        let directions: &[_] =
            if existing.contains("weight_ih_l0_reverse") { &["", "_reverse"] } else { &[""] };
        let sizes = [inputs?.shape()[1], hidden?.shape()[1]];
        Self::from_projections(name, sizes, layers, directions, |names, shape| {
            Linear::from_existing(existing, names, shape)
        })
    }

    fn create_with_params(
        params: &mut Params,
        spec: Spec,
        sizes @ [_, hidden]: [usize; 2],
        layers: usize,
        directions: &[&str],
    ) -> Result<Self> {
        ensure!(layers > 0, "recurrent layer `{}`: `layers` must be at least 1, got 0", spec.name);
        let inits = [create_fan_in_uniform_init(hidden); 2];
        Self::from_projections(&spec.name, sizes, layers, directions, |names, shape| {
            Linear::with_param_names(params, &spec, names, shape, inits)
        })
    }

    /// Calls `create_projection` with the names of each weight and bias, and the weight's shape.
    fn from_projections(
        name: &str,
        [mut inputs, hidden]: [usize; 2],
        layers: usize,
        directions: &[&str],
        mut create_projection: impl FnMut([&str; 2], [usize; 2]) -> Result<Linear>,
    ) -> Result<Self> {
        let mut cells = Vec::new();
        for layer in 0..layers {
            for direction in directions {
                let mut projection = |source, width| {
                    let [weight, bias] =
                        ["weight", "bias"].map(|p| format!("{p}_{source}_l{layer}{direction}"));
                    create_projection([&weight, &bias], [hidden.saturating_mul(GATES), width])
                };
                cells.push([projection("ih", inputs)?, projection("hh", hidden)?]);
            }
            inputs = hidden * directions.len();
        }
        let (directions, dropout) = (directions.len(), Dropout::new(0.0));
        Ok(Self {
            name: name.into(),
            cells,
            directions,
            hidden,
            batch_first: false,
            dropout,
            relu: false,
        })
    }

    /// Sets whether inputs and outputs are `[batch, time, width]`.
    #[must_use]
    pub fn batch_first(self, batch_first: bool) -> Self {
        Self { batch_first, ..self }
    }

    /// Sets the probability of [`Dropout`] between stacked layers.
    #[must_use]
    pub fn dropout(self, p: f64) -> Self {
        Self { dropout: Dropout::new(p), ..self }
    }

    /// Returns the output at each time step, and the final state. A state is `[h]`, or `[h, c]` for
    /// an LSTM, each `[layers * directions, batch, hidden]`. The initial `state` defaults to zeros.
    ///
    /// # Errors
    /// If `x` or `state` has the wrong shape or dtype.
    #[track_caller]
    pub fn run<'g>(
        &self,
        x: Expr<'g>,
        state: Option<&[Expr<'g>]>,
    ) -> Result<(Expr<'g>, Vec<Expr<'g>>)> {
        let g = x.graph;
        g.try_build_layer("recurrent", &self.name, || {
            ensure!(x.rank()? == 3, "`x` must have rank 3, got shape {}", x.shape()?);
            let mut x = swap_batch_and_time_if(x, self.batch_first);
            let (count, shape) =
                (Self::STATE_COUNT, shape![self.cells.len(), x.dim(1), self.hidden]);
            let zeros = vec![g.zeros(x.dtype()?, &shape); count];
            let first = state.unwrap_or(&zeros);
            ensure!(first.len() == count, "`state` must have {count} tensors, got {}", first.len());
            for part in first {
                ensure!(
                    part.shape()? == shape,
                    "`state` must have shape {shape}, got {}",
                    part.shape()?
                );
            }

            let mut last = vec![Vec::new(); count];
            for layer in 0..self.cells.len() / self.directions {
                let input = if layer == 0 { x } else { self.dropout.forward(x) };
                let mut outputs = Vec::new();
                for cell in
                    (0..self.directions).map(|direction| layer * self.directions + direction)
                {
                    let start: Vec<_> = first.iter().map(|part| part.index(0, cell)).collect();
                    let (end, output) = self.run_layer_in_one_direction(cell, input, &start)?;
                    last.iter_mut().zip(end).for_each(|(all, part)| all.push(part));
                    outputs.extend(output);
                }
                x = g.concat(outputs, -1);
            }
            let last = last.iter().map(|parts| g.stack(parts, 0)).collect();
            Ok((swap_batch_and_time_if(x, self.batch_first), last))
        })
    }

    /// Runs one layer in one direction. The input projection is computed before the loop.
    fn run_layer_in_one_direction<'g>(
        &self,
        cell: usize,
        x: Expr<'g>,
        start: &[Expr<'g>],
    ) -> Result<(Vec<Expr<'g>>, Vec<Expr<'g>>)> {
        let [mut input, mut hidden] = self.cells[cell].each_ref().map(|linear| linear.to_affine(x));
        // A GRU's reset gate scales its hidden bias, which therefore stays in the loop.
        if GATES != 3 {
            input.bias = input.bias.zip(hidden.bias.take()).map(|(a, b)| a + b);
        }
        let scan =
            x.graph.scan(start).over([input.forward(x)]).reverse(cell % self.directions == 1);
        scan.run(|state, projected| {
            let next = self.compute_next_state(projected[0], hidden, state);
            let output = [next[0]];
            (next, output)
        })
    }

    fn compute_next_state<'g>(
        &self,
        x: Expr<'g>,
        hidden: Affine<'g>,
        state: &[Expr<'g>],
    ) -> Vec<Expr<'g>> {
        let h = hidden.forward(state[0]);
        match GATES {
            1 if self.relu => vec![(x + h).relu()],
            1 => vec![(x + h).tanh()],
            3 => {
                let (x, h) = (x.chunks::<3>(-1), h.chunks::<3>(-1));
                let [reset, update] = [0, 1].map(|gate| (x[gate] + h[gate]).sigmoid());
                let new = (x[2] + reset * h[2]).tanh();
                vec![new + update * (state[0] - new)]
            }
            _ => {
                let [input, forget, new, output] = (x + h).chunks(-1);
                let cell = forget.sigmoid() * state[1] + input.sigmoid() * new.tanh();
                vec![output.sigmoid() * cell.tanh(), cell]
            }
        }
    }
}

impl Rnn {
    /// Uses `relu` instead of `tanh`.
    #[must_use]
    pub fn relu(self) -> Self {
        Self { relu: true, ..self }
    }
}

impl<const GATES: usize> Layer for Recurrent<GATES> {
    fn forward<'g>(&self, x: Expr<'g>) -> Expr<'g> {
        self.run(x, None)
            .map_or_else(|error| x.graph.create_poisoned_expr(error), |(output, _)| output)
    }
}

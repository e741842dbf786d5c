//! Generates a random training step. A seed produces the same ops in eager and deferred graphs.

use tensor_core::Rng;
use tensor_graph::Result;
use tensor_graph::prelude::*;

/// Sizes near the SIMD vector and tile widths.
const DIM_SIZES: [usize; 12] = [1, 2, 2, 3, 3, 4, 5, 7, 8, 16, 17, 35];
const MAX_ELEMENTS: usize = 60_000;

#[derive(Clone)]
pub(super) struct Leaves {
    pub(super) dtype: DType,
    /// The value of the symbolic dimension `n`.
    pub(super) n: usize,
    pub(super) params: Params,
    pub(super) inputs: Vec<(String, Tensor)>,
}

impl Leaves {
    /// Returns a copy with `map` applied to the name and value of each input and parameter.
    pub(super) fn map_values(
        &self,
        mut map: impl FnMut(&str, &Tensor) -> Result<Tensor>,
    ) -> Result<Self> {
        let mut mapped = self.clone();
        for (name, value) in &mut mapped.inputs {
            *value = map(name, value)?;
        }
        for (name, value) in self.params.values()?.iter() {
            mapped.params.set(name, map(name, value)?)?;
        }
        Ok(mapped)
    }
}

pub(super) struct TrainStep<'g> {
    pub(super) outputs: Vec<Expr<'g>>,
    pub(super) update: Update<'g>,
    pub(super) leaves: Leaves,
    pub(super) loss: Expr<'g>,
    /// The real inputs and the weights, with their names.
    pub(super) variables: Vec<(String, Expr<'g>)>,
    /// Whether the gradient of `loss` differs from its derivative on purpose.
    pub(super) stops_gradient: bool,
}

pub(super) struct GraphGenerator<'g> {
    pub(super) g: &'g Graph,
    pub(super) rng: Rng,
    pub(super) leaves: Leaves,
    /// Outputs other than the nodes in `pool`, which are all real.
    pub(super) complex_outputs: Vec<Expr<'g>>,
    pub(super) stops_gradient: bool,
    is_eager: bool,
    variables: Vec<(String, Expr<'g>)>,
    weights: Vec<Expr<'g>>,
    pool: Vec<Expr<'g>>,
}

impl<'g> GraphGenerator<'g> {
    pub(super) fn new(g: &'g Graph, seed: u64, is_eager: bool) -> Self {
        let dtype = if seed.is_multiple_of(2) { F64 } else { F32 };
        Self {
            g,
            rng: Rng::seeded(seed),
            leaves: Leaves { dtype, n: 0, params: Params::seeded(seed), inputs: Vec::new() },
            complex_outputs: Vec::new(),
            stops_gradient: false,
            is_eager,
            variables: Vec::new(),
            weights: Vec::new(),
            pool: Vec::new(),
        }
    }

    pub(super) fn generate_train_step(mut self) -> Result<TrainStep<'g>> {
        // A few graphs are large enough for multiple threads and tiles.
        self.leaves.n = match self.sample_below(12) {
            0 => 150 + self.sample_below(500),
            1 | 2 => 0,
            _ => self.sample_dim_size(),
        };
        let n = if self.is_eager { Dim::from(self.leaves.n) } else { Dim::from("n") };
        let shape: Dims = [n]
            .into_iter()
            .chain((0..self.sample_below(3)).map(|_| self.sample_dim_size().into()))
            .collect();
        let first = self.add_float_input(&shape)?;
        self.pool.push(first);
        for _ in 0..3 + self.sample_below(14) {
            let back =
                if self.sample_below(3) == 0 { self.sample_below(self.pool.len()) } else { 0 };
            let y = self.generate_op(self.pool[self.pool.len() - 1 - back])?;
            if self.evaluate_dim(y.shape()?.count()) <= MAX_ELEMENTS {
                self.pool.push(y);
            }
        }

        let mut outputs: Vec<_> =
            (0..self.sample_below(3)).map(|_| self.pick_existing_node()).collect();
        let last = self.pool[self.pool.len() - 1];
        let (weighted, other) =
            (last * self.generate_operand(&last.shape()?)?, self.pick_existing_node().sin());
        let mut loss = self.compute_mean_or_zero(weighted) + self.compute_mean_or_zero(other);
        if self.sample_below(5) == 0 {
            loss += loss.grads_or_zeros([first])?[0].square().sum(..).log1p();
        }
        outputs.extend(self.complex_outputs.iter().chain(&[last, loss]));
        // Scales the loss so that each gradient element is significant in the comparison.
        let scaled = loss * last.shape()?.count().max(Dim::from(1));
        let count = 1 + self.sample_below(self.variables.len());
        let targets: Vec<_> = self.variables[..count].iter().map(|&(_, x)| x).collect();
        outputs.extend(scaled.grads_or_zeros(&targets)?);
        let update = self.generate_update(loss)?;
        let Self { leaves, variables, stops_gradient, .. } = self;
        Ok(TrainStep { outputs, update, leaves, loss, variables, stops_gradient })
    }

    fn compute_mean_or_zero(&self, x: Expr<'g>) -> Expr<'g> {
        if self.is_empty(x) { x.sum(..) } else { x.mean(..) }
    }

    fn generate_update(&mut self, loss: Expr<'g>) -> Result<Update<'g>> {
        let (weights, mut update) = (self.weights.clone(), Update::new());
        for (&w, dw) in weights.iter().zip(loss.grads_or_zeros(&weights)?) {
            let shape = w.shape()?;
            let value = match self.sample_below(8) {
                0 => continue,
                1 => self.generate_operand(&shape)?,
                2 => w.flatten(0).flip(0).reshape(shape) + 0.1 * dw,
                3..6 => {
                    let [mean, power] = [self.add_weight(&shape)?, self.add_weight(&shape)?];
                    let next = [0.9 * mean + 0.1 * dw, 0.9 * power.abs() + 0.1 * dw.square()];
                    update = update.assign(mean, next[0]).assign(power, next[1]);
                    w - 0.05 * next[0] / (next[1].sqrt() + 0.1)
                }
                _ => w - 0.1 * dw,
            };
            update = update.assign(w, value);
        }
        Ok(update)
    }

    /// Returns an existing node or a new leaf, with the given `shape`.
    pub(super) fn generate_operand(&mut self, shape: &Dims) -> Result<Expr<'g>> {
        let count = self.evaluate_dim(shape.count());
        let mut fitting = self.pool.clone();
        fitting.retain(|x| self.evaluate_dim(x.shape().unwrap().count()) == count);
        Ok(match self.sample_below(8) {
            0..3 if !fitting.is_empty() => {
                fitting[self.sample_below(fitting.len())].tanh().reshape(shape)
            }
            3 => self.add_float_input(shape)?,
            4 => self.g.constant(&self.sample_tensor(shape)?).reshape(shape),
            5 => self.generate_broadcast_operand(shape)?,
            _ => {
                let weight = self.add_weight(shape)?;
                self.weights.push(weight);
                self.variables.push((format!("w{}", self.leaves.params.len() - 1), weight));
                weight.reshape(shape)
            }
        })
    }

    /// Returns a literal, a smaller operand or a gathered row, broadcast to `shape`.
    pub(super) fn generate_broadcast_operand(&mut self, shape: &Dims) -> Result<Expr<'g>> {
        let mut source_shape = self.sample_broadcastable_shape(shape);
        let source = match self.sample_below(4) {
            0 => self.g.scalar(self.leaves.dtype, [0.5, 1.0, -1.0][self.sample_below(3)]),
            1 | 2 if !shape.is_empty() => {
                source_shape[0] = 3.into();
                self.add_float_input(&source_shape)?.take(0, self.add_index_input(&shape![1], 3)?)
            }
            _ => self.generate_operand(&source_shape)?,
        };
        Ok(source.broadcast_to(shape))
    }

    pub(super) fn sample_broadcastable_shape(&mut self, shape: &Dims) -> Dims {
        shape
            .iter()
            .map(|&len| if self.sample_below(2) == 0 { Dim::from(1) } else { len })
            .collect()
    }

    /// Returns a complex literal, constant or input with the given `shape`.
    pub(super) fn generate_complex_leaf(&mut self, shape: &Dims) -> Result<Expr<'g>> {
        let value = self.sample_tensor(shape)?.complex(self.sample_tensor(shape)?)?;
        Ok(match self.sample_below(3) {
            0 => self.g.ones(value.dtype(), shape),
            1 => self.g.constant(&value).reshape(shape),
            _ => self.register_input(value, shape),
        })
    }

    fn add_weight(&mut self, shape: &Dims) -> Result<Expr<'g>> {
        let (name, value) = (format!("w{}", self.leaves.params.len()), self.sample_tensor(shape)?);
        Ok(self.g.parameter(&self.leaves.params.insert(&name, value, ParamKind::Trainable)?))
    }

    fn add_float_input(&mut self, shape: &Dims) -> Result<Expr<'g>> {
        let mut value = self.sample_tensor(shape)?;
        if self.sample_below(3) == 0 {
            value = value.t().contiguous()?.t();
        }
        let input = self.register_input(value, shape);
        self.variables.push((format!("x{}", self.leaves.inputs.len() - 1), input));
        Ok(input)
    }

    pub(super) fn add_index_input(&mut self, shape: &Dims, bound: usize) -> Result<Expr<'g>> {
        let values = (0..self.evaluate_dim(shape.count()))
            .map(|_| self.sample_below(bound) as i64)
            .collect();
        Ok(self.register_input(Tensor::from_vec(values, self.evaluate_shape(shape))?, shape))
    }

    fn register_input(&mut self, value: Tensor, shape: &Dims) -> Expr<'g> {
        let name = format!("x{}", self.leaves.inputs.len());
        self.leaves.inputs.push((name.clone(), value.clone()));
        match self.is_eager {
            true => self.g.constant(&value).variable(),
            false => self.g.input(&name, value.dtype(), shape),
        }
    }

    fn sample_tensor(&mut self, shape: &Dims) -> Result<Tensor> {
        let init = Init::Uniform { low: -1.0, high: 1.0 };
        Ok(init.tensor(self.leaves.dtype, self.evaluate_shape(shape), &mut self.rng)?)
    }

    fn pick_existing_node(&mut self) -> Expr<'g> {
        let index = self.sample_below(self.pool.len());
        self.pool[index]
    }

    pub(super) fn is_empty(&self, x: Expr<'g>) -> bool {
        self.evaluate_dim(x.shape().unwrap().count()) == 0
    }

    pub(super) fn evaluate_dim(&self, dim: Dim) -> usize {
        dim.evaluate(&|_| Some(self.leaves.n as i64)).unwrap() as usize
    }

    pub(super) fn concrete_dims_of(&self, x: Expr<'g>) -> Result<Dims> {
        Ok(Dims::from(&self.evaluate_shape(&x.shape()?)))
    }

    fn evaluate_shape(&self, shape: &Dims) -> Shape {
        shape.iter().map(|&dim| self.evaluate_dim(dim)).collect()
    }

    pub(super) fn sample_dim_size(&mut self) -> usize {
        if self.sample_below(40) == 0 { 0 } else { self.sample_nonzero_dim_size() }
    }

    pub(super) fn sample_nonzero_dim_size(&mut self) -> usize {
        DIM_SIZES[self.sample_below(DIM_SIZES.len())]
    }

    pub(super) fn sample_below(&mut self, bound: usize) -> usize {
        self.rng.below(bound)
    }
}

//! The ops that a random training step is built from.

use tensor_graph::Result;
use tensor_graph::prelude::*;

use super::generator::GraphGenerator;

impl<'g> GraphGenerator<'g> {
    pub(super) fn generate_op(&mut self, x: Expr<'g>) -> Result<Expr<'g>> {
        let x = if x.rank()? == 0 { x.unsqueeze(0) } else { x };
        let axis =
            if self.sample_below(2) == 0 { x.rank()? - 1 } else { self.sample_below(x.rank()?) };
        if self.is_empty(x) && self.sample_below(4) == 0 {
            return self.generate_concat(x, axis);
        }
        match self.sample_below(22) {
            0..3 => Ok(self.generate_unary(x)),
            3..7 => self.generate_binary(x),
            7..10 => self.generate_reduction(x, axis),
            10..13 => self.generate_shape_op(x, axis),
            13 => self.generate_indexing(x, axis),
            14..17 => self.generate_matmul(x),
            17 => self.generate_conv_pool(x),
            18 => self.generate_attention(x),
            19 => self.generate_scan(x, axis),
            _ => self.generate_complex_ops(x, axis),
        }
    }

    fn generate_unary(&mut self, x: Expr<'g>) -> Expr<'g> {
        let dtype = self.leaves.dtype;
        match self.sample_below(15) {
            0 | 1 => x.relu(),
            2 => x.tanh(),
            3 => x.sigmoid(),
            4 => x.gelu_tanh(),
            5 => x.gelu(),
            6 => -x.sin(),
            7 => (x.square() + 1.0).log(),
            8 => (x.abs() + 0.5).rsqrt(),
            9 => x.clamp(-0.7, 0.9).exp(),
            10 => x.softplus() * 0.5 - 1.0,
            11 => x.cast(F64).cos().cast(dtype),
            12 => {
                self.stops_gradient = true;
                x * x.greater(0.1).cast(dtype) + x.stop_gradient()
            }
            13 => x * self.g.bernoulli(dtype, x.shape().unwrap(), 0.8) * 1.25,
            _ => x,
        }
    }

    fn generate_binary(&mut self, x: Expr<'g>) -> Result<Expr<'g>> {
        let mut shape = x.shape()?;
        if self.sample_below(2) == 0 {
            shape = self.sample_broadcastable_shape(&shape);
        }
        let y = if self.sample_below(8) == 0 { x } else { self.generate_operand(&shape)? };
        let (a, b) = if self.sample_below(2) == 0 { (x, y) } else { (y, x) };
        Ok(match self.sample_below(9) {
            0 | 1 => a + b,
            2 => a - b * 0.5,
            3 | 4 => a * b.tanh(),
            5 => a / (b.square() + 1.0),
            6 => a.maximum(b + 0.1),
            7 => (a.greater(0.2) | !b.less(0.6)).select(a, b * 2.0),
            _ => (a.sigmoid() + 0.5).pow(b.tanh()),
        })
    }

    fn generate_reduction(&mut self, x: Expr<'g>, axis: usize) -> Result<Expr<'g>> {
        let axes: Vec<_> =
            (0..x.rank()?).filter(|&a| a == axis || self.sample_below(4) == 0).collect();
        let kept = || keep(&axes[..]);
        // The mean and the extrema of no elements are not finite.
        let reduces_nothing = axes.iter().any(|&axis| self.evaluate_dim(x.dim(axis)) == 0);
        let finite_if_empty = [1, 5, 6, 7, 9][self.sample_below(5)];
        Ok(match if reduces_nothing { finite_if_empty } else { self.sample_below(12) } {
            0 => x.mean(&axes[..]),
            1 => x.sum(kept()) * 0.1,
            2 => x.max(&axes[..]),
            3 => x - 0.5 * x.min(kept()),
            4 => x * (x.square().mean(kept()) + 0.1).rsqrt(),
            5 => x.softmax(axis),
            6 => x.log_softmax(axis),
            7 => {
                x.standardize(0.1) * self.generate_operand(&shape![x.dim(-1)])?
                    + self.generate_operand(&shape![x.dim(-1)])?
            }
            8 => x.logsumexp(&axes[..]),
            9 => x.cumsum(axis) / x.dim(axis),
            10 if self.evaluate_dim(x.dim(axis)) <= 8 => {
                x.cos().reshape(self.concrete_dims_of(x)?).prod(axis)
            }
            _ => x.var(&axes[..], 0).tanh(),
        })
    }

    fn generate_shape_op(&mut self, x: Expr<'g>, axis: usize) -> Result<Expr<'g>> {
        let (shape, len) = (x.shape()?, self.evaluate_dim(x.dim(axis)));
        let start = self.sample_below(len.max(1));
        Ok(match self.sample_below(11) {
            0 | 1 => {
                let mut order: Vec<_> = (0..shape.len()).collect();
                self.rng.shuffle(&mut order);
                x.permute(order)
            }
            2 => x.flip(axis),
            3 => x.narrow(axis, start, self.sample_below(len - start + 1)),
            4 => x.slice_step(axis, start as isize.., [-2, 2, 3][self.sample_below(3)]),
            5 | 6 => self.generate_concat(x, axis)?,
            7 => x.pad(
                axis,
                self.sample_below(3),
                self.sample_below(3),
                Padding::Constant(self.sample_below(2) as f64),
            ),
            8 if len.is_multiple_of(2) => {
                let [value, gate] = x.chunks(axis);
                value.tanh() * gate.sigmoid()
            }
            9 if shape.len() < 4 => x.unsqueeze(axis).repeat(axis, self.sample_dim_size()),
            _ => x.flatten(axis.saturating_sub(1)),
        })
    }

    fn generate_concat(&mut self, x: Expr<'g>, axis: usize) -> Result<Expr<'g>> {
        let mut shape = x.shape()?;
        shape[axis] = self.sample_dim_size().into();
        let other = match self.sample_below(2) {
            0 => self.generate_operand(&shape)?,
            _ => self.generate_broadcast_operand(&shape)?,
        };
        let mut parts = [x, other, self.generate_unary(x)];
        self.rng.shuffle(&mut parts);
        Ok(self.g.concat(&parts[self.sample_below(2)..], axis))
    }

    /// Computes a complex value, which may be constant, and combines it with `x`.
    fn generate_complex_ops(&mut self, x: Expr<'g>, axis: usize) -> Result<Expr<'g>> {
        let (g, shape) = (self.g, x.shape()?);
        let mut z = match self.sample_below(3) {
            0 => self.generate_complex_leaf(&shape)?,
            _ => x.tanh().complex(self.generate_operand(&shape)?),
        };
        for _ in 0..=self.sample_below(3) {
            let other = self.generate_complex_leaf(&z.shape()?)?;
            z = match self.sample_below(7) {
                0 => z * other,
                1 => (z - other).conj(),
                2 => (z * 0.2).exp() / (other + 3.0),
                3 => z.sum(keep(..)) * 0.01,
                4 => g.concat([z, other], axis).flip(axis).narrow(axis, 0, z.dim(axis)),
                5 => z.matmul(self.generate_complex_leaf(&shape![z.dim(-1), 1])?) * 0.01,
                _ => {
                    let scan = g.scan([z]).length([0, 2, 5][self.sample_below(3)]);
                    scan.run(|state, _| ([state[0] * other * 0.5 + z], []))?.0[0]
                }
            };
            z = if z.rank()? < shape.len() { z.unsqueeze(0) } else { z };
        }
        self.complex_outputs.push(z);
        Ok(x * z.real().tanh() + z.imag().sin())
    }

    fn generate_indexing(&mut self, x: Expr<'g>, axis: usize) -> Result<Expr<'g>> {
        let (mut shape, count) = (x.shape()?, self.sample_dim_size());
        shape[axis] = if self.sample_below(2) == 0 { 1 } else { count }.into();
        let len = self.evaluate_dim(x.dim(axis));
        if len == 0 {
            return Ok(x.take(axis, self.add_index_input(&shape![0], len)?));
        }
        Ok(match self.sample_below(4) {
            0 => x.take(axis, self.add_index_input(&shape![count], len)?),
            1 => x.log_softmax(axis).gather(axis, self.add_index_input(&shape, len)?),
            2 => x.gather(axis, self.add_index_input(&shape, len)?),
            _ => {
                let mode = [ScatterMode::Add, ScatterMode::Replace][self.sample_below(2)];
                x.scatter(
                    axis,
                    self.add_index_input(&shape, len)?,
                    self.generate_operand(&shape)?,
                    mode,
                )
            }
        })
    }

    fn generate_matmul(&mut self, x: Expr<'g>) -> Result<Expr<'g>> {
        let (shape, k, n) = (x.shape()?, x.dim(-1), Dim::from(self.sample_dim_size()));
        let x =
            if self.evaluate_dim(k) > 8 { x * (self.evaluate_dim(k) as f64).powf(-0.5) } else { x };
        let y = match self.sample_below(5) {
            0 if shape.len() > 1 && self.evaluate_dim(x.dim(-2)) < 100 => x.matmul(x.tanh().t()),
            1 if shape.len() > 2 => {
                let batch = shape[..shape.len() - 2].iter().copied();
                x.matmul(self.generate_operand(&batch.chain([k, n]).collect())?)
            }
            2 => x.matmul(self.generate_operand(&shape![k, n])?),
            _ => x.matmul(self.generate_operand(&shape![n, k])?.t()),
        };
        let y = if self.sample_below(3) > 0 {
            y + self.generate_operand(&shape![y.dim(-1)])?
        } else {
            y
        };
        let y =
            if self.sample_below(4) == 0 { y + self.generate_operand(&y.shape()?)? } else { y };
        Ok(if self.sample_below(2) == 0 { self.generate_unary(y) } else { y })
    }

    fn generate_conv_pool(&mut self, x: Expr<'g>) -> Result<Expr<'g>> {
        let mut x = self.reshape_to_rank(x, 4)?;
        if self.evaluate_dim(x.dim(1)) > 40 {
            x = x.transpose(0, 1);
        }
        // Only the batch may be empty.
        if (1..4).any(|axis| self.evaluate_dim(x.dim(axis)) == 0) {
            return Ok(x);
        }
        let channels = self.evaluate_dim(x.dim(1));
        let x = x.reshape(shape![x.dim(0), channels, x.dim(2), x.dim(3)]);
        let groups = if channels <= 8 && self.sample_below(4) == 0 { channels } else { 1 };
        let (size, outputs) =
            (1 + self.sample_below(3), self.sample_nonzero_dim_size().min(17) * groups);
        let conv_options = Sliding::new().stride(1 + self.sample_below(2)).groups(groups);
        let w = self.generate_operand(&shape![outputs, channels / groups, size, size])?
            * (0.5 / channels as f64);
        let mut y = x.conv(w, conv_options.padding(size / 2));
        if self.sample_below(3) > 0 {
            y += self.generate_operand(&shape![outputs, 1, 1])?;
        }
        let y = if self.sample_below(2) == 0 { y.relu() } else { y };
        let fits = self.evaluate_dim(y.dim(2).min(y.dim(3))) >= 2;
        Ok(match self.sample_below(6) {
            0 | 1 if fits => y.max_pool(2, Sliding::new()),
            2 => y.max_pool(3, Sliding::new().stride(2).padding(1)),
            3 => y.avg_pool(2, Sliding::new().padding(1)),
            4 => y.conv_transpose(w, conv_options),
            _ => y,
        })
    }

    fn generate_attention(&mut self, x: Expr<'g>) -> Result<Expr<'g>> {
        let q = self.reshape_to_rank(x, 4)?;
        let q = if self.sample_below(2) == 0 { q.transpose(1, 2) } else { q };
        let mut shape = q.shape()?;
        let is_self = self.sample_below(2) == 0 && self.evaluate_dim(shape[2]) < 100;
        if !is_self {
            shape[2] = self.sample_dim_size().into();
        }
        let k =
            if is_self && self.sample_below(2) == 0 { q } else { self.generate_operand(&shape)? };
        let mut options = Attention::new().causal(self.sample_below(2) == 0).scale(0.3);
        let scores = shape![q.dim(2), shape[2]];
        match self.sample_below(4) {
            0 => options = options.mask(self.generate_operand(&scores)?),
            1 => options = options.mask(self.add_index_input(&scores, 3)?.greater(0)),
            _ => {}
        }
        Ok(q.attention(k, self.generate_operand(&shape)?, options))
    }

    fn generate_scan(&mut self, x: Expr<'g>, axis: usize) -> Result<Expr<'g>> {
        let xs = self.reshape_to_rank(x.move_axis(axis, 0), 3)?;
        let xs = if self.evaluate_dim(xs.dim(0)) > 5 { xs.narrow(0, 1, 4) } else { xs };
        let (row, width) = (shape![xs.dim(1), xs.dim(2)], self.sample_dim_size());
        let [w, u] = [
            self.generate_operand(&shape![width, row[1]])?,
            self.generate_operand(&shape![width, width])?,
        ];
        let start = self.generate_operand(&shape![row[0], width])?;
        let scan =
            self.g.scan([start, start.zeros_like()]).over([xs]).reverse(self.sample_below(3) == 0);
        let (finals, stacked) = scan.run(|state, row| {
            let gate = (row[0].matmul(w.t()) + state[0].matmul(u.t())) * 0.3;
            let cell = state[1] * gate.sigmoid() + self.generate_unary(gate).tanh();
            ([cell.tanh(), cell], [cell + state[0]])
        })?;
        Ok([finals[0], stacked[0]][self.sample_below(2)])
    }

    fn reshape_to_rank(&mut self, mut x: Expr<'g>, rank: usize) -> Result<Expr<'g>> {
        while x.rank()? < rank {
            x = x.unsqueeze(self.sample_below(x.rank()?));
        }
        Ok(x.flatten(rank - 1))
    }
}

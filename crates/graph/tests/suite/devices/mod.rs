//! Device conformance tests. They run on the device that `TENSOR_DEVICE` selects, at sizes that
//! exercise every GPU kernel.

mod asynchronous;
mod autocast;
mod bindings;
mod contractions;
#[cfg(feature = "cuda")]
mod decoding;
mod functions;
#[cfg(feature = "cuda")]
mod hardware;
#[cfg(feature = "cuda")]
mod launches;
mod libraries;
mod loops;
mod numerics;
mod sizes;
mod state;
mod tensors;
#[cfg(feature = "cuda")]
mod traffic;
mod vectors;
mod weights;

use tensor_graph::prelude::*;

use crate::support::max_relative_error;

fn get_test_device() -> Device {
    std::env::var("TENSOR_DEVICE").map_or(Device::CPU, |name| name.parse().unwrap())
}

/// Returns whether the test device is CUDA, the only one that rounds operands for tensor cores.
fn is_cuda_test_device() -> bool {
    get_test_device().to_string().starts_with("cuda")
}

/// A graph and its input tensors.
struct GraphFixture {
    g: Graph,
    inputs: std::cell::RefCell<Vec<(String, Tensor)>>,
}

impl GraphFixture {
    fn new() -> Self {
        Self { g: Graph::new(), inputs: Default::default() }
    }

    fn add_input(&self, value: Tensor) -> Expr<'_> {
        let mut inputs = self.inputs.borrow_mut();
        let name = format!("x{}", inputs.len());
        let input = self.g.input(&name, value.dtype(), value.shape());
        inputs.push((name, value));
        input
    }

    /// Adds an input of seeded uniform values between `low` and `high`.
    fn add_uniform_input(&self, dtype: DType, shape: &[usize], [low, high]: [f64; 2]) -> Expr<'_> {
        let mut rng = Rng::seeded(self.inputs.borrow().len() as u64);
        self.add_input(
            Init::Uniform { low, high }.tensor(F64, shape, &mut rng).unwrap().cast(dtype).unwrap(),
        )
    }

    fn add_random_input(&self, dtype: DType, shape: &[usize]) -> Expr<'_> {
        self.add_uniform_input(
            dtype,
            shape,
            if dtype.is_float() { [-1.0, 1.0] } else { [-100.0, 100.0] },
        )
    }

    fn run_program(
        &self,
        program: tensor_graph::ProgramBuilder<'_>,
    ) -> tensor_graph::Result<Vec<Tensor>> {
        let inputs = self.inputs.borrow();
        program
            .compile()?
            .runner()
            .run(&Params::seeded(5), inputs.iter().map(|(name, x)| (name, x)))
    }

    /// Compares each output with the reference interpreter's. Integers must match exactly.
    #[track_caller]
    fn assert_matches_interpreter(&self, outputs: &[Expr<'_>]) {
        let [optimized, reference] = [true, false]
            .map(|optimize| self.run_program(self.g.program(outputs).optimize(optimize)).unwrap());
        for (index, (optimized, reference)) in optimized.iter().zip(&reference).enumerate() {
            let agree = match reference.dtype() {
                F64 => max_relative_error(optimized, reference) <= 1e-11,
                F32 => max_relative_error(optimized, reference) <= 2e-5,
                F16 | BF16 => max_relative_error(optimized, reference) <= 1e-2,
                _ => optimized == reference,
            };
            assert!(
                agree && optimized.dtype() == reference.dtype(),
                "output {index}: expected {reference}, got {optimized}"
            );
        }
    }
}

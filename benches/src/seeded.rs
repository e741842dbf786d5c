//! Workloads with random weights and a random batch, for benchmarks that need no file.

use tensor_core::Rng;
use tensor_graph::prelude::*;
use tensor_io::Archive;

use crate::{Result, Workload};

impl Workload {
    /// Creates the gpt workload with `layers` blocks of width 128, on 8 sequences of 128 tokens.
    ///
    /// # Errors
    /// Fails if an allocation fails.
    pub fn new_random_gpt(layers: usize) -> Result<Self> {
        let mut file = RandomArchive::new();
        file.insert_normal("param/embed", &[256, 128], 1.0)?;
        file.insert_normal("param/position", &[128, 128], 1.0)?;
        for i in 0..layers {
            file.insert_layer_norm(&format!("{i}.ln0"), 128)?;
            file.insert_layer_norm(&format!("{i}.ln1"), 128)?;
            for (name, inputs, outputs) in
                [("qkv", 128, 384), ("proj", 128, 128), ("up", 128, 512), ("down", 512, 128)]
            {
                file.insert_layer(&format!("{i}.{name}"), &[inputs, outputs], outputs)?;
            }
        }
        file.insert_layer_norm("ln", 128)?;
        file.insert_layer("head", &[128, 256], 256)?;
        file.insert_labels("batch/x", &[8, 128], 256)?;
        file.insert_labels("batch/y", &[8, 128], 256)?;
        Self::from_archive("gpt", file.tensors)
    }

    /// Creates the cnn workload: two convolutions and two linear layers, on 64 images of 28 x 28.
    ///
    /// # Errors
    /// Fails if an allocation fails.
    pub fn new_random_cnn() -> Result<Self> {
        let mut file = RandomArchive::new();
        file.insert_layer("conv0", &[32, 1, 3, 3], 32)?;
        file.insert_layer("conv1", &[64, 32, 3, 3], 64)?;
        file.insert_layer("fc0", &[3136, 128], 128)?;
        file.insert_layer("fc1", &[128, 10], 10)?;
        file.insert_normal("batch/x", &[64, 1, 28, 28], 1.0)?;
        file.insert_labels("batch/y", &[64], 10)?;
        Self::from_archive("cnn", file.tensors)
    }
}

struct RandomArchive {
    tensors: Archive,
    rng: Rng,
}

impl RandomArchive {
    fn new() -> Self {
        Self { tensors: Archive::new(), rng: Rng::seeded(0) }
    }

    fn insert_normal(&mut self, key: &str, shape: &[usize], std: f64) -> Result<()> {
        let tensor = Init::Normal { mean: 0.0, std }.tensor(F32, shape, &mut self.rng)?;
        self.tensors.insert(key, tensor);
        Ok(())
    }

    fn insert_layer(&mut self, name: &str, weight: &[usize], outputs: usize) -> Result<()> {
        let fan_in = weight.iter().product::<usize>() / outputs;
        self.insert_normal(&format!("param/{name}.w"), weight, (fan_in as f64).sqrt().recip())?;
        self.insert_normal(&format!("param/{name}.b"), &[outputs], 0.01)
    }

    fn insert_layer_norm(&mut self, name: &str, width: usize) -> Result<()> {
        self.tensors.insert(format!("param/{name}.w"), Tensor::ones(F32, [width])?);
        self.tensors.insert(format!("param/{name}.b"), Tensor::zeros(F32, [width])?);
        Ok(())
    }

    fn insert_labels(&mut self, key: &str, shape: &[usize], class_count: usize) -> Result<()> {
        let labels = (0..shape.iter().product()).map(|_: usize| self.rng.below(class_count) as i64);
        self.tensors.insert(key, Tensor::from_vec(labels.collect(), shape)?);
        Ok(())
    }
}

//! A digit classifier as a WebAssembly module, which trains on WebGPU where there is one.

#![cfg(target_family = "wasm")]

#[expect(dead_code, reason = "`compute_accuracy` blocks, which a browser forbids")]
#[path = "../../common/digits.rs"]
mod digits;

use anyhow::Result;
use tensor_graph::prelude::*;
use wasm_bindgen::prelude::*;

const SEED: u64 = 7;

/// A network with one hidden layer. A call must be awaited before the next one.
#[wasm_bindgen]
#[derive(Debug)]
pub struct Classifier {
    params: Params,
    device: Device,
    training: Batches,
    test: Batches,
    trainer: Runner,
    evaluator: Runner,
    predictor: Runner,
}

impl Classifier {
    fn new(device: Device) -> Result<Self> {
        let ((training, test), mut params) = (digits::load_batches(SEED)?, Params::seeded(SEED));
        let hidden = Linear::new(&mut params, "hidden", 64, 128)?;
        let head = Linear::new(&mut params, "head", 128, 10)?;

        let g = Graph::new();
        let (pixels, labels) =
            (g.input("pixels", F32, shape!["batch", 64]), g.input("labels", I64, shape!["batch"]));
        let logits = head.forward(hidden.forward(pixels / 16.0).relu());
        let loss = CrossEntropy::new().smoothing(0.1).mean(logits, labels);
        let update = Adam::new(3e-3).minimize(loss, &mut params)?;
        let correct_count = logits.argmax(-1).equal(labels).cast(I64).sum(..);
        Ok(Self {
            trainer: g.program([loss]).with(update).device(device).compile()?.runner(),
            evaluator: g.program([correct_count]).device(device).compile()?.runner(),
            predictor: g.program([logits.softmax(-1)]).device(device).compile()?.runner(),
            params,
            device,
            training,
            test,
        })
    }
}

#[wasm_bindgen]
#[expect(clippy::missing_errors_doc, reason = "each method throws the library's errors")]
impl Classifier {
    /// Creates an untrained classifier, on WebGPU if the browser has an adapter.
    pub async fn create() -> Result<Self, JsError> {
        let device = Device::wgpu(0).open().await.map_or(Device::CPU, |()| Device::wgpu(0));
        Self::new(device).map_err(|error| JsError::new(&format!("{error:#}")))
    }

    /// What it computes on.
    #[wasm_bindgen(getter)]
    pub fn backend(&self) -> String {
        if self.device == Device::CPU { "WebAssembly" } else { "WebGPU" }.into()
    }

    /// Trains for one epoch and returns the test accuracy.
    #[wasm_bindgen(js_name = trainEpoch)]
    pub async fn train_epoch(&mut self, epoch: u32) -> Result<f64, JsError> {
        for batch in self.training.epoch(epoch.into()) {
            self.trainer.step_async(&mut self.params, &batch?).await?;
        }
        let (mut correct_count, mut sample_count) = (0, 0);
        for batch in self.test.epoch(0) {
            let batch = batch?;
            correct_count +=
                self.evaluator.run_async(&self.params, &batch).await?[0].item::<i64>()?;
            sample_count += batch.samples();
        }
        Ok(correct_count as f64 / sample_count as f64)
    }

    /// Returns each digit's probability, for 64 pixels from 0 to 16.
    pub async fn classify(&mut self, pixels: Vec<f32>) -> Result<Vec<f32>, JsError> {
        let pixels = Tensor::from_vec(pixels, [1, 64])?;
        Ok(self.predictor.run_async(&self.params, [("pixels", &pixels)]).await?[0].to_vec()?)
    }
}

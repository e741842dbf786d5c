//! Creates layers with the shapes and values stored in a workload's file.

use tensor_graph::prelude::*;
use tensor_io::Archive;

use crate::Result;

/// Moves tensors from a file into parameters one at a time, to keep peak memory low.
pub(crate) struct WeightLoader {
    pub(crate) file: Archive,
    pub(crate) params: Params,
}

impl WeightLoader {
    pub(crate) fn has_layer(&self, layer: &str) -> bool {
        self.file.get(&format!("param/{layer}.w")).is_some()
    }

    /// Returns a layer config with the dtype of tensor `key`, and that tensor's shape.
    pub(crate) fn get_spec_and_shape<const RANK: usize>(
        &self,
        layer: &str,
        key: &str,
    ) -> Result<(Spec, [usize; RANK])> {
        let tensor = self.file.tensor(&format!("param/{key}"))?;
        let rank_error = |_| format!("`{key}` must have rank {RANK}, got shape {}", tensor.shape());
        let shape = tensor.shape()[..].try_into().map_err(rank_error)?;
        Ok((Spec::new(layer).dtype(tensor.dtype()).init(Init::Zeros), shape))
    }

    pub(crate) fn take_tensor(&mut self, key: &str) -> Result<Tensor> {
        let key = format!("param/{key}");
        let tensor = self.file.tensor(&key)?.clone();
        self.file.remove(&key);
        Ok(tensor)
    }

    /// Loads a weight and bias. Matrices are `[in, out]` in the file and `[out, in]` in a layer.
    pub(crate) fn load_weight_and_bias(
        &mut self,
        from: &str,
        [weight, bias]: [String; 2],
    ) -> Result<()> {
        let (w, b) =
            (self.take_tensor(&format!("{from}.w"))?, self.take_tensor(&format!("{from}.b"))?);
        self.params.set(&weight, if w.rank() == 2 { w.t() } else { w })?;
        Ok(self.params.set(&bias, b)?)
    }

    /// Calls `new` with the stored weight's shape, then loads the layer's `weight` and `bias`.
    fn load_layer<L, const RANK: usize>(
        &mut self,
        name: &str,
        new: impl FnOnce(&mut Params, Spec, [usize; RANK]) -> tensor_graph::Result<L>,
    ) -> Result<L> {
        let (spec, shape) = self.get_spec_and_shape(name, &format!("{name}.w"))?;
        let layer = new(&mut self.params, spec, shape)?;
        self.load_weight_and_bias(
            name,
            ["weight", "bias"].map(|suffix| format!("{name}.{suffix}")),
        )?;
        Ok(layer)
    }

    pub(crate) fn load_linear(&mut self, name: &str) -> Result<Linear> {
        self.load_layer(name, |params, spec, [inputs, outputs]| {
            Linear::new(params, spec, inputs, outputs)
        })
    }

    pub(crate) fn load_layer_norm(&mut self, name: &str) -> Result<LayerNorm> {
        self.load_layer(name, |params, spec, [width]| LayerNorm::new(params, spec, width))
    }

    pub(crate) fn load_conv2d(&mut self, name: &str) -> Result<Conv2d> {
        self.load_layer(name, |params, spec, [outputs, inputs, height, width]| {
            let same = Sliding::new().padding([height / 2, width / 2]);
            Conv2d::new(params, spec, inputs, outputs, [height, width], same)
        })
    }

    pub(crate) fn load_embedding(&mut self, name: &str) -> Result<Embedding> {
        let (spec, [count, width]) = self.get_spec_and_shape(name, name)?;
        let layer = Embedding::new(&mut self.params, spec, count, width)?;
        let table = self.take_tensor(name)?;
        self.params.set(&format!("{name}.weight"), table)?;
        Ok(layer)
    }

    /// Loads the LSTM. The file has one bias and the layer has two, so the second is frozen at 0.
    pub(crate) fn load_lstm(&mut self) -> Result<Lstm> {
        let (spec, [inputs, gates]) = self.get_spec_and_shape("lstm", "ih.w")?;
        let layer = Lstm::new(&mut self.params, spec, inputs, gates / 4)?;
        self.load_weight_and_bias(
            "ih",
            ["weight", "bias"].map(|suffix| format!("lstm.{suffix}_ih_l0")),
        )?;
        let recurrent = self.take_tensor("hh.w")?;
        self.params.set("lstm.weight_hh_l0", recurrent.t())?;
        self.params.set_kind("lstm.bias_hh_l0", ParamKind::Frozen)?;
        Ok(layer)
    }

    pub(crate) fn load_attention(
        &mut self,
        block: usize,
        heads: usize,
    ) -> Result<MultiheadAttention> {
        let name = format!("{block}.attention");
        let (spec, [width, _]) = self.get_spec_and_shape(&name, &format!("{block}.qkv.w"))?;
        let layer = MultiheadAttention::new(&mut self.params, spec, width, heads)?;
        for (from, to) in [("qkv", "in_proj_"), ("proj", "out_proj.")] {
            self.load_weight_and_bias(
                &format!("{block}.{from}"),
                ["weight", "bias"].map(|suffix| format!("{name}.{to}{suffix}")),
            )?;
        }
        Ok(layer)
    }
}

//! Basic layers that look up their weights by name.

use std::cell::RefCell;

use tensor_core::DType::{F32, I64};
use tensor_core::Shape;

use super::Model;
use super::config::{Vocabulary, WeightInfo, WeightRole};
use crate::nn::{BatchNorm, Dropout, Layer};
use crate::{Expr, Graph, Param, Result, Sliding, keep};

/// A module of a model. Each layer that it applies declares its weights under the module's name, so
/// the forward pass is the only description of a model's weights.
#[derive(Clone)]
pub(super) struct Scope<'a, 'g> {
    pub(super) g: &'g Graph,
    model: &'a Model,
    name: String,
    is_in_head: bool,
    /// Collects the declared weights while a model is traced.
    declared: Option<&'a RefCell<Vec<WeightInfo>>>,
}

impl<'a, 'g> Scope<'a, 'g> {
    pub(super) fn new(
        model: &'a Model,
        g: &'g Graph,
        declared: Option<&'a RefCell<Vec<WeightInfo>>>,
    ) -> Self {
        Self { g, model, name: String::new(), is_in_head: false, declared }
    }

    /// Returns the submodule `name`, which may contain dots.
    pub(super) fn child(&self, name: &str) -> Self {
        Self { name: self.qualify_name(name), ..*self }
    }

    /// Returns the element `index` of the module list `name`.
    pub(super) fn element(&self, name: &str, index: usize) -> Self {
        self.child(&format!("{name}.{index}"))
    }

    /// Returns the module that holds everything but the head.
    pub(super) fn base(&self) -> Self {
        self.child(self.model.head.base_name)
    }

    /// Returns this module, with the weights that it declares marked as part of the head.
    pub(super) fn head(&self) -> Self {
        Self { is_in_head: true, ..self.clone() }
    }

    /// Returns this module for layers whose weights are already declared.
    pub(super) fn reused(&self) -> Self {
        Self { declared: None, ..self.clone() }
    }

    pub(super) fn qualify_name(&self, name: &str) -> String {
        let dot = if self.name.is_empty() || name.is_empty() { "" } else { "." };
        format!("{}{dot}{name}", self.name)
    }

    pub(super) fn declare_weight(
        &self,
        name: &str,
        shape: impl Into<Shape>,
        role: WeightRole,
    ) -> Expr<'g> {
        let param = Param::new(&self.qualify_name(name), F32, shape);
        self.record_weight(&param, role, None);
        self.g.parameter(&param)
    }

    fn record_weight(&self, param: &Param, role: WeightRole, tied_to: Option<String>) {
        let Some(mut declared) = self.declared.map(RefCell::borrow_mut) else { return };
        // Only embedding tables are declared more than once.
        if role != WeightRole::Table || declared.iter().all(|other| other.name() != param.name()) {
            let (param, is_in_head) = (param.clone(), self.is_in_head);
            declared.push(WeightInfo { param, role, is_in_head, tied_to });
        }
    }

    /// Applies the layer `name` to `x`, in a group that errors and profiles show. `build` gets the
    /// layer's module and the size of `axis` of `x`.
    fn apply_layer(
        &self,
        name: &str,
        x: Expr<'g>,
        axis: isize,
        build: impl FnOnce(&Self, usize) -> Expr<'g>,
    ) -> Expr<'g> {
        // Only a poisoned `x` has no fixed width, and its error propagates.
        let (layer, Some(width)) = (self.child(name), x.dim(axis).fixed()) else { return x };
        self.g.group(&layer.name, || build(&layer, width as usize))
    }

    pub(super) fn apply_linear(
        &self,
        name: &str,
        x: Expr<'g>,
        outputs: usize,
        has_bias: bool,
    ) -> Expr<'g> {
        self.apply_layer(name, x, -1, |layer, inputs| {
            let weight = layer.declare_weight("weight", [outputs, inputs], WeightRole::Linear);
            layer.apply_affine(x, weight.t(), [outputs, inputs], has_bias)
        })
    }

    /// Applies a linear layer with a bias and an `[inputs, outputs]` matrix.
    pub(super) fn apply_transposed_linear(
        &self,
        name: &str,
        x: Expr<'g>,
        outputs: usize,
    ) -> Expr<'g> {
        self.apply_layer(name, x, -1, |layer, inputs| {
            let role = WeightRole::TransposedLinear;
            let weight = layer.declare_weight("weight", [inputs, outputs], role);
            layer.apply_affine(x, weight, [outputs, inputs], true)
        })
    }

    /// Applies a language modeling head, whose matrix may be tied to the table of the embedding
    /// with the full name `embedding`.
    pub(super) fn apply_vocabulary_projection(
        &self,
        name: &str,
        x: Expr<'g>,
        (embedding, vocabulary): (&str, Vocabulary),
        has_bias: bool,
    ) -> Expr<'g> {
        if !self.model.is_head_tied {
            return self.apply_linear(name, x, vocabulary.size, has_bias);
        }
        self.apply_layer(name, x, -1, |layer, inputs| {
            let (table, shape) = (format!("{embedding}.weight"), [vocabulary.size, inputs]);
            let weight = self.g.parameter(&Param::new(&table, F32, shape));
            let alias = Param::new(&layer.qualify_name("weight"), F32, shape);
            layer.record_weight(&alias, WeightRole::Linear, Some(table));
            layer.apply_affine(x, weight.t(), shape, has_bias)
        })
    }

    /// Multiplies by `matrix`, and adds this layer's bias and adapter. `shape` is `[outputs,
    /// inputs]`.
    fn apply_affine(
        &self,
        x: Expr<'g>,
        matrix: Expr<'g>,
        shape: [usize; 2],
        has_bias: bool,
    ) -> Expr<'g> {
        let mut y = x.matmul(matrix);
        if has_bias {
            y += self.declare_weight("bias", [shape[0]], WeightRole::Bias);
        }
        let Some(adapter) = self.model.adapters.get(&self.name) else { return y };
        let [down, up] = adapter.describe_params(&self.name, shape).map(|x| self.g.parameter(&x));
        y + (apply_dropout(x, adapter.dropout).matmul(down.t()) * adapter.scale).matmul(up.t())
    }

    pub(super) fn apply_layer_norm(&self, name: &str, x: Expr<'g>, eps: f64) -> Expr<'g> {
        self.apply_layer(name, x, -1, |layer, width| {
            x.standardize(eps) * layer.declare_weight("weight", [width], WeightRole::Gain)
                + layer.declare_weight("bias", [width], WeightRole::Bias)
        })
    }

    /// Applies RMS norm, with a gain of `gain_offset + weight`.
    pub(super) fn apply_rms_norm(
        &self,
        name: &str,
        x: Expr<'g>,
        eps: f64,
        gain_offset: Option<f64>,
    ) -> Expr<'g> {
        self.apply_layer(name, x, -1, |layer, width| {
            let weight = layer.declare_weight("weight", [width], WeightRole::Gain);
            let gain = gain_offset.map_or(weight, |offset| weight + offset);
            x * (x.square().mean(keep(-1)) + eps).rsqrt() * gain
        })
    }

    pub(super) fn apply_batch_norm(&self, name: &str, x: Expr<'g>) -> Expr<'g> {
        let (layer, Some(channels)) = (self.child(name), x.dim(1).fixed()) else { return x };
        let vector = [channels as usize];
        let params = [
            ("weight", F32, &vector[..], WeightRole::Gain),
            ("bias", F32, &vector, WeightRole::Bias),
            ("running_mean", F32, &vector, WeightRole::State),
            ("running_var", F32, &vector, WeightRole::State),
            ("num_batches_tracked", I64, &[], WeightRole::State),
        ];
        let params = params.map(|(part, dtype, shape, role)| {
            let param = Param::new(&layer.qualify_name(part), dtype, shape);
            layer.record_weight(&param, role, None);
            param
        });
        BatchNorm::from_handles(layer.name, params).forward(x)
    }

    pub(super) fn apply_conv(
        &self,
        name: &str,
        x: Expr<'g>,
        outputs: usize,
        (size, sliding): (&[usize], Sliding),
        has_bias: bool,
    ) -> Expr<'g> {
        self.apply_layer(name, x, 1, |layer, inputs| {
            let shape = [&[outputs, inputs], size].concat();
            let y = x.conv(layer.declare_weight("weight", shape, WeightRole::Other), sliding);
            match has_bias {
                true => {
                    y + layer
                        .declare_weight("bias", [outputs], WeightRole::Bias)
                        .align_to_axis(y, 1)
                }
                false => y,
            }
        })
    }

    /// Looks up `indices` in a small table, such as that of positions.
    pub(super) fn apply_embedding(
        &self,
        name: &str,
        indices: Expr<'g>,
        shape: [usize; 2],
    ) -> Expr<'g> {
        let layer = self.child(name);
        let table = layer.declare_weight("weight", shape, WeightRole::Other);
        self.g.group(&layer.name, || table.take(0, indices))
    }

    /// Looks up `tokens`. The padding token's row gets no gradient.
    pub(super) fn apply_token_embedding(
        &self,
        name: &str,
        tokens: Expr<'g>,
        vocabulary: Vocabulary,
        width: usize,
    ) -> Expr<'g> {
        let layer = self.child(name);
        let table = layer.declare_weight("weight", [vocabulary.size, width], WeightRole::Table);
        let rows = self.g.group(&layer.name, || table.take(0, tokens));
        stop_gradient_of_padding(rows, tokens, vocabulary.pad_token)
    }
}

/// Stops the gradient of the embedding `rows` whose index is `padding_index`.
pub(super) fn stop_gradient_of_padding<'g>(
    rows: Expr<'g>,
    indices: Expr<'g>,
    padding_index: Option<i64>,
) -> Expr<'g> {
    padding_index
        .map_or(rows, |index| indices.equal(index).unsqueeze(-1).select(rows.stop_gradient(), rows))
}

pub(super) fn apply_dropout(x: Expr<'_>, p: f64) -> Expr<'_> {
    Dropout::new(p).forward(x)
}

/// Returns whether a regularizer with the parameter `strength` applies in the mode of `g`.
pub(super) fn is_regularizer_active(g: &Graph, strength: f64) -> Result<bool> {
    Ok(strength > 0.0 && g.is_training()?)
}

//! Vision transformers: ViT and DINOv2.

use tensor_core::DType::F32;

use super::config::{HeadConfig, VisionConfig, VisionFamily, WeightRole};
use super::scope::{Scope, apply_dropout, is_regularizer_active};
use super::transformer::SequenceContext;
use super::{Head, Outputs};
use crate::{Dim, Expr, Interpolation, Result, Sliding, shape};

impl VisionConfig {
    pub(super) fn forward<'g>(
        &self,
        root: &Scope<'_, 'g>,
        images: Expr<'g>,
        head: &HeadConfig,
    ) -> Result<Outputs<'g>> {
        let base = root.base();
        let x = self.encode(&base, images)?;
        let class_token = x.index(1, 0);
        let (pooler_output, features) = match (head.kind, self.family) {
            (Head::None, VisionFamily::Vit { pooler }) => {
                let pooled = pooler.map(|(width, activation)| {
                    activation(base.apply_linear("pooler.dense", class_token, width, true))
                });
                (pooled, None)
            }
            (Head::None, VisionFamily::Dinov2 { .. }) => (Some(class_token), None),
            (Head::ImageClassification, VisionFamily::Vit { .. }) => (None, Some(class_token)),
            (Head::ImageClassification, VisionFamily::Dinov2 { .. }) => {
                let patch_mean = x.narrow(1, 1, x.dim(1) - 1).mean(1);
                (Some(class_token), Some(root.g.concat([class_token, patch_mean], 1)))
            }
            _ => return Err(head.create_unsupported_error("a vision transformer")),
        };
        let logits = features.map(|features| head.apply_classifier(root, "classifier", features));
        Ok(Outputs { pooler_output, ..Outputs::new(x, logits) })
    }

    fn encode<'g>(&self, base: &Scope<'_, 'g>, images: Expr<'g>) -> Result<Expr<'g>> {
        let (stack, mut x) = (&self.stack, self.embed_patches(&base.child("embeddings"), images));
        let (layers, [attention_norm, mlp_norm]) = match self.family {
            VisionFamily::Vit { .. } => ("layers", ["layernorm_before", "layernorm_after"]),
            VisionFamily::Dinov2 { .. } => ("encoder.layer", ["norm1", "norm2"]),
        };
        let context = SequenceContext::new(x, None);
        let options = stack.create_attention_options(base, None)?;
        for index in 0..stack.layer_count {
            let layer = base.element(layers, index);
            let normalized = layer.apply_layer_norm(attention_norm, x, stack.eps);
            let qkv = ["attention.q_proj", "attention.k_proj", "attention.v_proj"]
                .map(|name| stack.project_to_heads(&layer, name, normalized, self.has_qkv_bias));
            let attended = context.attend(index, qkv, options);
            let y = layer.apply_linear("attention.o_proj", attended, stack.width, true);
            x += self.finish_branch(
                &layer,
                "layer_scale1.lambda1",
                apply_dropout(y, stack.dropout),
            )?;

            let y = self.apply_mlp(&layer, layer.apply_layer_norm(mlp_norm, x, stack.eps));
            x += self.finish_branch(&layer, "layer_scale2.lambda1", y)?;
        }
        Ok(base.apply_layer_norm("layernorm", x, stack.eps))
    }

    /// Returns the class token and the patches. For an image of another size than `image_size`, the
    /// position embeddings are interpolated.
    fn embed_patches<'g>(&self, scope: &Scope<'_, 'g>, images: Expr<'g>) -> Expr<'g> {
        let (g, width) = (scope.g, self.stack.width);
        let window = (&self.patch_size[..], Sliding::new().stride(self.patch_size));
        let patches = scope.apply_conv("patch_embeddings.projection", images, width, window, true);
        let class_token = scope.declare_weight("cls_token", [1, 1, width], WeightRole::Other);
        if let VisionFamily::Dinov2 { has_mask_token: true, .. } = self.family {
            // Only pretraining reads it, but a saved model must have it.
            let _ = scope.declare_weight("mask_token", [1, width], WeightRole::Other);
        }

        let [rows, columns] = [0, 1].map(|axis| self.image_size[axis] / self.patch_size[axis]);
        let shape = [1, rows * columns + 1, width];
        let positions = scope.declare_weight("position_embeddings", shape, WeightRole::Other);
        let mut grid = positions.slice(1, 1..).t().reshape([1, width, rows, columns]);
        let size = [patches.dim(2), patches.dim(3)];
        if size != [rows, columns].map(Dim::from) {
            grid = grid.resize(size, Interpolation::cubic());
        }
        let class_token = class_token + positions.narrow(1, 0, 1);
        let class_tokens = class_token.broadcast_to(shape![images.dim(0), 1, width]);
        let x = g.concat([class_tokens, (patches + grid).flatten(2).t()], 1);
        apply_dropout(x, self.stack.dropout)
    }

    fn apply_mlp<'g>(&self, layer: &Scope<'_, 'g>, x: Expr<'g>) -> Expr<'g> {
        let stack = &self.stack;
        let VisionFamily::Dinov2 { has_swiglu: true, .. } = self.family else {
            let y = stack.apply_mlp(layer, ["mlp.fc1", "mlp.fc2"], x);
            let is_vit = matches!(self.family, VisionFamily::Vit { .. });
            return if is_vit { apply_dropout(y, stack.dropout) } else { y };
        };
        let [gate, up] =
            layer.apply_linear("mlp.weights_in", x, 2 * stack.mlp_width, true).chunks(-1);
        layer.apply_linear("mlp.weights_out", gate.silu() * up, stack.width, true)
    }

    /// Applies DINOv2's layer scale `gain` and stochastic depth to the residual branch `y`.
    fn finish_branch<'g>(
        &self,
        layer: &Scope<'_, 'g>,
        gain: &str,
        y: Expr<'g>,
    ) -> Result<Expr<'g>> {
        let VisionFamily::Dinov2 { drop_path, .. } = self.family else { return Ok(y) };
        let y = y * layer.declare_weight(gain, [self.stack.width], WeightRole::Gain);
        Ok(match is_regularizer_active(layer.g, drop_path)? {
            true => y * apply_dropout(layer.g.ones(F32, shape![y.dim(0), 1, 1]), drop_path),
            false => y,
        })
    }
}

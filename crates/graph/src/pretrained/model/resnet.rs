//! ResNet.

use super::config::{HeadConfig, ResNetConfig};
use super::scope::Scope;
use super::{Head, Outputs};
use crate::{Expr, Result, Sliding};

/// The ratio of a bottleneck block's width to that of its inner convolutions.
const BOTTLENECK_REDUCTION: usize = 4;

impl ResNetConfig {
    pub(super) fn forward<'g>(
        &self,
        root: &Scope<'_, 'g>,
        images: Expr<'g>,
        head: &HeadConfig,
    ) -> Result<Outputs<'g>> {
        let base = root.base();
        let stem =
            apply_conv_norm(&base.child("embedder.embedder"), images, [self.stem_width, 7, 2]);
        let mut x = (self.activation)(stem).max_pool(3, Sliding::new().stride(2).padding(1));
        for (stage, &[width, block_count]) in self.stages.iter().enumerate() {
            for index in 0..block_count {
                let block = base.element("encoder.stages", stage).element("layers", index);
                let downsamples = index == 0 && (stage > 0 || self.downsamples_in_first_stage);
                x = self.apply_block(&block, x, width, if downsamples { 2 } else { 1 });
            }
        }
        let pooled = x.mean([2, 3]);
        let logits = match head.kind {
            Head::None => None,
            Head::ImageClassification => Some(head.apply_classifier(root, "classifier.1", pooled)),
            _ => return Err(head.create_unsupported_error("ResNet")),
        };
        Ok(Outputs { pooler_output: Some(pooled), ..Outputs::new(x, logits) })
    }

    fn apply_block<'g>(
        &self,
        block: &Scope<'_, 'g>,
        x: Expr<'g>,
        width: usize,
        stride: usize,
    ) -> Expr<'g> {
        let inner = width / BOTTLENECK_REDUCTION;
        let convolutions: &[_] = match (self.has_bottlenecks, self.downsamples_in_bottleneck) {
            (false, _) => &[[width, 3, stride], [width, 3, 1]],
            (true, false) => &[[inner, 1, 1], [inner, 3, stride], [width, 1, 1]],
            (true, true) => &[[inner, 1, stride], [inner, 3, 1], [width, 1, 1]],
        };
        let mut y = x;
        for (index, &convolution) in convolutions.iter().enumerate() {
            // The configured activation applies only after the sum.
            let input = if index == 0 { y } else { y.relu() };
            y = apply_conv_norm(&block.element("layer", index), input, convolution);
        }
        let shortcut = match stride == 1 && x.dim(1) == width.into() {
            true => x,
            false => apply_conv_norm(&block.child("shortcut"), x, [width, 1, stride]),
        };
        (self.activation)(y + shortcut)
    }
}

fn apply_conv_norm<'g>(
    scope: &Scope<'_, 'g>,
    x: Expr<'g>,
    [outputs, size, stride]: [usize; 3],
) -> Expr<'g> {
    let sliding = Sliding::new().stride(stride).padding(size / 2);
    let y = scope.apply_conv("convolution", x, outputs, (&[size; 2], sliding), false);
    scope.apply_batch_norm("normalization", y)
}

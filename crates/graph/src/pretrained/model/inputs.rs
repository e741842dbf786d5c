//! Declaring and validating a model's inputs.

use tensor_core::DType::{Bool, F32, I64};

use super::config::{Architecture, ProblemType, VisionFamily};
use super::{Head, Model};
use crate::error::{bail, ensure};
use crate::{Dim, Dims, Error, Expr, Graph, Result, shape};

/// The label of a position that the loss skips.
pub const IGNORED_LABEL: i64 = -100;

/// The inputs of [`Model::forward`], with transformers' names. Token IDs and masks may have any
/// integer dtype. A model ignores the optional inputs that its architecture does not have.
#[derive(Clone, Copy, Debug, Default)]
pub struct Inputs<'g> {
    /// The token IDs of a text model, `[batch, tokens]`.
    pub input_ids: Option<Expr<'g>>,
    /// 0 for each padding token of `input_ids`, and 1 for the others.
    pub attention_mask: Option<Expr<'g>>,
    /// The segment of each token of `input_ids`. The default is 0.
    pub token_type_ids: Option<Expr<'g>>,
    /// The position of each token of `input_ids`. The default is its index.
    pub position_ids: Option<Expr<'g>>,
    /// The images of a vision model, `[batch, channels, height, width]`.
    pub pixel_values: Option<Expr<'g>>,
    /// The log-mel spectrograms of Whisper, `[batch, mel_bins, frames]`.
    pub input_features: Option<Expr<'g>>,
    /// The decoder's token IDs in an encoder-decoder model, `[batch, target_tokens]`. The default
    /// is `labels`, shifted right.
    pub decoder_input_ids: Option<Expr<'g>>,
    /// The padding mask of `decoder_input_ids`.
    pub decoder_attention_mask: Option<Expr<'g>>,
    /// The targets of the loss. Each [`Head`] gives their shape. The label -100 is ignored.
    pub labels: Option<Expr<'g>>,
}

impl<'g> Inputs<'g> {
    fn list_fields(&mut self) -> [(&'static str, &mut Option<Expr<'g>>); 9] {
        [
            ("input_ids", &mut self.input_ids),
            ("attention_mask", &mut self.attention_mask),
            ("token_type_ids", &mut self.token_type_ids),
            ("position_ids", &mut self.position_ids),
            ("pixel_values", &mut self.pixel_values),
            ("input_features", &mut self.input_features),
            ("decoder_input_ids", &mut self.decoder_input_ids),
            ("decoder_attention_mask", &mut self.decoder_attention_mask),
            ("labels", &mut self.labels),
        ]
    }

    /// Sets the input with the field name `name`.
    ///
    /// # Errors
    /// If no field has that name.
    pub fn set(&mut self, name: &str, value: Expr<'g>) -> Result<()> {
        let names = self.list_fields().map(|(name, _)| name);
        let Some((_, field)) = self.list_fields().into_iter().find(|field| field.0 == name) else {
            bail!("a model has no input `{name}`, expected one of {}", names.join(", "))
        };
        *field = Some(value);
        Ok(())
    }
}

impl Model {
    /// Declares a graph input for each of `names`, which are fields of [`Inputs`]. Token IDs, masks
    /// and class labels are i64, and the others f32. The batch size and the sequence lengths are
    /// symbolic, and so is the image size of a ResNet or DINOv2.
    ///
    /// # Errors
    /// If a name is unknown, or the model has no use for it.
    pub fn declare_inputs<'g>(
        &self,
        g: &'g Graph,
        names: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Inputs<'g>> {
        let (tokens, targets) = (shape!["batch", "tokens"], shape!["batch", "target_tokens"]);
        let (main_name, main_shape) = self.describe_main_input();
        let mut inputs = Inputs::default();
        for name in names {
            let name = name.as_ref();
            let (dtype, shape) = match (name, self.head()) {
                ("pixel_values" | "input_features" | "input_ids", _) if name != main_name => {
                    bail!("the model takes `{main_name}`, not `{name}`")
                }
                ("pixel_values" | "input_features", _) => (F32, main_shape.clone()),
                ("decoder_input_ids" | "decoder_attention_mask", _) => (I64, targets.clone()),
                ("labels", Head::LanguageModel) if self.is_encoder_decoder() => {
                    (I64, targets.clone())
                }
                ("labels", Head::QuestionAnswering) => (I64, shape!["batch", 2]),
                ("labels", Head::SequenceClassification | Head::ImageClassification) => {
                    match (self.head.resolve_problem_type(I64), self.head.label_count) {
                        (ProblemType::SingleLabel, _) => (I64, shape!["batch"]),
                        (_, 1) => (F32, shape!["batch"]),
                        (_, label_count) => (F32, shape!["batch", label_count]),
                    }
                }
                _ => (I64, tokens.clone()),
            };
            inputs.set(name, g.input(name, dtype, shape))?;
        }
        Ok(inputs)
    }

    /// Returns the name and shape of the input that the model cannot run without.
    fn describe_main_input(&self) -> (&'static str, Dims) {
        let any_size = |channels| ("pixel_values", shape!["batch", channels, "height", "width"]);
        match &self.architecture {
            Architecture::Whisper(config) => {
                let frames = 2 * config.max_source_positions;
                ("input_features", shape!["batch", config.mel_bin_count, frames])
            }
            Architecture::Vision(config) => match (config.family, config.image_size) {
                (VisionFamily::Vit { .. }, [height, width]) => {
                    ("pixel_values", shape!["batch", config.channels, height, width])
                }
                _ => any_size(config.channels),
            },
            Architecture::ResNet(config) => any_size(config.channels),
            _ => ("input_ids", shape!["batch", "tokens"]),
        }
    }

    pub(super) fn list_required_inputs(&self) -> impl Iterator<Item = &'static str> {
        let needs_targets =
            self.is_encoder_decoder() && matches!(self.head(), Head::None | Head::LanguageModel);
        [self.describe_main_input().0]
            .into_iter()
            .chain(needs_targets.then_some("decoder_input_ids"))
    }

    pub(super) fn get_main_input<'g>(&self, mut inputs: Inputs<'g>) -> Result<Expr<'g>> {
        let name = self.describe_main_input().0;
        let field = inputs.list_fields().into_iter().find(|field| field.0 == name);
        field.and_then(|field| *field.1).ok_or_else(|| Error::invalid_input(name, "is missing"))
    }

    /// Checks the types of `inputs`, and casts IDs to i64, masks to bool and features to f32.
    pub(super) fn validate_inputs<'g>(&self, mut inputs: Inputs<'g>) -> Result<Inputs<'g>> {
        let main = self.get_main_input(inputs)?;
        let (main_name, expected) = self.describe_main_input();
        let actual = main.shape()?;
        // A ViT also takes other image sizes, so only the axes before them are compared.
        let is_valid = actual.len() == expected.len()
            && (actual.iter().zip(expected.iter()))
                .take(if main_name == "pixel_values" { 2 } else { 3 })
                .all(|(actual, expected)| expected.fixed().is_none() || actual == expected);
        ensure!(is_valid, "input `{main_name}` must have shape {expected}, got {actual}");

        let [source, target] = [inputs.input_ids, inputs.decoder_input_ids];
        for (name, field) in inputs.list_fields() {
            let Some(x) = field.as_mut().filter(|_| name != "labels") else { continue };
            let ty = x.ty()?;
            if let "pixel_values" | "input_features" = name {
                ensure!(ty.dtype.is_float(), "input `{name}` must have a float dtype, got {ty}");
                *x = x.cast(F32);
                continue;
            }
            let is_mask = name.ends_with("mask");
            let tokens = if name.starts_with("decoder") { target } else { source };
            let expected = shape![main.dim(0), tokens.unwrap_or(*x).dim(-1)];
            let is_shared_row =
                name == "position_ids" && ty.shape == expected.with_dim(0, Dim::ONE);
            ensure!(
                ty.shape == expected || is_shared_row,
                "input `{name}` must have shape {expected}, got {}",
                ty.shape
            );
            ensure!(is_mask || ty.dtype.is_integer(), "input `{name}` must be integers, got {ty}");
            *x = x.cast(if is_mask { Bool } else { I64 });
        }
        Ok(inputs)
    }
}

/// Prepends `start_token` to `labels`, drops the last one, and replaces ignored ones with padding.
pub(super) fn shift_tokens_right<'g>(
    labels: Option<Expr<'g>>,
    start_token: Option<i64>,
    pad_token: Option<i64>,
) -> Result<Expr<'g>> {
    let Some(labels) = labels.map(|labels| labels.cast(I64)) else {
        bail!("input `decoder_input_ids` is missing, and there are no `labels` to derive it from")
    };
    let (Some(start_token), Some(pad_token)) = (start_token, pad_token) else {
        bail!(
            "input `decoder_input_ids` is missing, and deriving it needs `decoder_start_token_id` \
             and `pad_token_id` in the model's configuration"
        )
    };
    let tokens = labels.equal(IGNORED_LABEL).select(pad_token, labels);
    let start = labels.graph.full(I64, shape![labels.dim(0), 1], start_token);
    Ok(labels.graph.concat([start, tokens], 1).narrow(1, 0, labels.dim(1)))
}

use tensor_core::DType::F32;

use super::Head;
use crate::{Expr, Param};

/// An elementwise activation function.
pub type Activation = for<'g> fn(Expr<'g>) -> Expr<'g>;

#[derive(Clone, Debug)]
pub enum Architecture {
    Decoder(DecoderConfig),
    Bert(BertConfig),
    T5(T5Config),
    Whisper(WhisperConfig),
    Vision(VisionConfig),
    ResNet(ResNetConfig),
}

#[derive(Clone, Copy, Debug)]
pub struct HeadConfig {
    pub kind: Head,
    /// The name of the module that holds everything but the head. It may be empty.
    pub base_name: &'static str,
    pub label_count: usize,
    pub dropout: f64,
    /// `None` selects by the label count and the dtype of the labels.
    pub problem_type: Option<ProblemType>,
    /// Whether each position of a language model predicts the next position's label.
    pub shifts_labels: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProblemType {
    Regression,
    SingleLabel,
    MultiLabel,
}

/// The hyperparameters that every stack of transformer layers has.
#[derive(Clone, Copy, Debug)]
pub struct StackConfig {
    pub layer_count: usize,
    pub width: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub mlp_width: usize,
    pub activation: Activation,
    pub eps: f64,
    /// The dropout probability of each residual branch.
    pub dropout: f64,
    pub attention_dropout: f64,
}

#[derive(Clone, Copy, Debug)]
pub struct Vocabulary {
    pub size: usize,
    pub pad_token: Option<i64>,
}

#[derive(Clone, Debug)]
pub struct DecoderConfig {
    pub family: DecoderFamily,
    pub stack: StackConfig,
    pub vocabulary: Vocabulary,
    pub layers: Vec<DecoderLayerConfig>,
    pub max_positions: usize,
    pub has_qkv_bias: bool,
    pub has_output_bias: bool,
    pub has_mlp_bias: bool,
    pub has_qk_norm: bool,
    pub is_bidirectional: bool,
    pub embedding_dropout: f64,
    pub logit_soft_cap: Option<f64>,
    pub experts: Option<ExpertsConfig>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DecoderFamily {
    Llama,
    /// Llama with merged projections.
    Phi3,
    /// Llama with scaled embeddings, a norm after each sublayer, and gains that are offset by 1.
    Gemma3,
    /// If `is_transposed`, the layers' matrices are `[inputs, outputs]`.
    Gpt2 {
        is_transposed: bool,
    },
}

#[derive(Clone, Debug)]
pub struct DecoderLayerConfig {
    pub attention_scale: f64,
    pub sliding_window: Option<usize>,
    pub rope: Option<RopeConfig>,
    pub has_experts: bool,
}

#[derive(Clone, Debug)]
pub struct RopeConfig {
    /// The number of rotated elements of each head.
    pub width: usize,
    pub base: f64,
    pub is_interleaved: bool,
    /// The factor of the rotated elements.
    pub attention_factor: f64,
    pub scaling: RopeScaling,
}

/// `factor` is the ratio of the extended context length to `original_length`.
#[derive(Clone, Debug)]
pub enum RopeScaling {
    /// Divides the frequency of each pair by its divisor.
    Divisors(Vec<f64>),
    Dynamic {
        factor: f64,
        original_length: usize,
    },
    Llama3 {
        factor: f64,
        original_length: usize,
        low_freq_factor: f64,
        high_freq_factor: f64,
    },
    Yarn {
        factor: f64,
        original_length: usize,
        beta_fast: f64,
        beta_slow: f64,
        truncate: bool,
    },
    LongRope {
        original_length: usize,
        short_divisors: Vec<f64>,
        long_divisors: Vec<f64>,
    },
}

#[derive(Clone, Copy, Debug)]
pub struct ExpertsConfig {
    pub count: usize,
    pub top_k: usize,
    pub mlp_width: usize,
    pub renormalizes: bool,
    pub jitter_noise: f64,
    /// The weight of the load balancing loss, if it is part of the loss.
    pub balancing_coefficient: Option<f64>,
}

#[derive(Clone, Copy, Debug)]
pub struct BertConfig {
    pub family: BertFamily,
    pub stack: StackConfig,
    pub vocabulary: Vocabulary,
    pub max_positions: usize,
    pub token_type_count: usize,
    pub is_causal: bool,
    /// Whether the model without a head has a pooler.
    pub has_pooler: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BertFamily {
    Bert,
    Roberta,
    DistilBert,
}

#[derive(Clone, Copy, Debug)]
pub struct T5Config {
    pub encoder: StackConfig,
    pub decoder: Option<StackConfig>,
    pub vocabulary: Vocabulary,
    pub decoder_start_token: Option<i64>,
    pub eos_token: i64,
    pub bucket_count: usize,
    pub max_distance: usize,
    pub is_gated: bool,
    pub scales_decoder_outputs: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct WhisperConfig {
    pub encoder: StackConfig,
    pub decoder: StackConfig,
    pub vocabulary: Vocabulary,
    pub decoder_start_token: i64,
    pub mel_bin_count: usize,
    pub max_source_positions: usize,
    pub max_target_positions: usize,
    pub activation_dropout: f64,
    pub encoder_layer_drop: f64,
    pub decoder_layer_drop: f64,
    pub applies_spec_augment: bool,
    pub classifier_width: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct VisionConfig {
    pub family: VisionFamily,
    pub stack: StackConfig,
    pub channels: usize,
    pub image_size: [usize; 2],
    pub patch_size: [usize; 2],
    pub has_qkv_bias: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum VisionFamily {
    /// `pooler` is the width and activation of the pooler of the model without a head.
    Vit {
        pooler: Option<(usize, Activation)>,
    },
    Dinov2 {
        drop_path: f64,
        has_swiglu: bool,
        has_mask_token: bool,
    },
}

#[derive(Clone, Debug)]
pub struct ResNetConfig {
    pub channels: usize,
    pub stem_width: usize,
    /// The width and block count of each stage.
    pub stages: Vec<[usize; 2]>,
    pub activation: Activation,
    pub has_bottlenecks: bool,
    pub downsamples_in_first_stage: bool,
    pub downsamples_in_bottleneck: bool,
}

/// A LoRA adapter, which adds `scale * B A dropout(x)` to the output of a linear layer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AdapterConfig {
    pub rank: usize,
    pub scale: f64,
    pub dropout: f64,
}

#[derive(Clone, Debug)]
pub struct WeightInfo {
    pub param: Param,
    pub role: WeightRole,
    /// Whether it belongs to the head, which a checkpoint for another task does not have.
    pub is_in_head: bool,
    /// The weight that is read in its place.
    pub tied_to: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WeightRole {
    /// The `[outputs, inputs]` matrix of a linear layer.
    Linear,
    /// The `[inputs, outputs]` matrix of a linear layer.
    TransposedLinear,
    /// A table of token embeddings, or the stacked matrices of experts.
    Table,
    Gain,
    Bias,
    /// Any other trainable weight. It always stays in f32.
    Other,
    /// A running statistic.
    State,
}

impl WeightInfo {
    pub fn name(&self) -> &str {
        self.param.name()
    }

    /// Returns the name of the linear layer whose matrix this is, if any.
    pub fn layer_name(&self) -> Option<&str> {
        let is_linear = matches!(self.role, WeightRole::Linear | WeightRole::TransposedLinear);
        self.name().strip_suffix(".weight").filter(|_| is_linear)
    }
}

impl AdapterConfig {
    /// Returns the matrices `A` and `B` of the adapter of `layer`.
    pub fn describe_params(&self, layer: &str, [outputs, inputs]: [usize; 2]) -> [Param; 2] {
        [("A", [self.rank, inputs]), ("B", [outputs, self.rank])]
            .map(|(part, shape)| Param::new(&format!("{layer}.lora_{part}.weight"), F32, shape))
    }
}

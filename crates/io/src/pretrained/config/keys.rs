//! Validated access to the kinds of values in a `config.json`.

use serde::de::DeserializeOwned;
use serde_json::Value;
use tensor_graph::pretrained::config::{Activation, StackConfig, Vocabulary};

use crate::error::Result;
use crate::pretrained::settings::Settings;

/// Bounds that reject implausible values before they are used in an allocation or a loop.
const MAX_SIZE: usize = 1 << 31;
const MAX_LAYER_COUNT: usize = 1 << 12;
const MAX_HEAD_DIM: usize = 1 << 16;

const ACTIVATIONS: [(&[&str], Activation); 14] = [
    (&["gelu", "gelu_python"], |x| x.gelu()),
    (&["gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate"], |x| {
        x.gelu_tanh()
    }),
    (&["gelu_10"], |x| x.gelu().clamp(-10.0, 10.0)),
    (&["quick_gelu"], |x| x * (x * 1.702).sigmoid()),
    (&["silu", "swish"], |x| x.silu()),
    (&["hardswish"], |x| x * x.hard_sigmoid()),
    (&["mish"], |x| x.mish()),
    (&["relu"], |x| x.relu()),
    (&["relu2"], |x| x.relu().square()),
    (&["relu6"], |x| x.relu().minimum(6.0)),
    (&["leaky_relu"], |x| x.leaky_relu(0.01)),
    (&["sigmoid"], |x| x.sigmoid()),
    (&["tanh"], |x| x.tanh()),
    (&["linear"], |x| x),
];

/// A family's names of the keys of a [`StackConfig`].
#[derive(Clone, Copy)]
pub(super) struct StackKeys {
    pub(super) layer_count: &'static str,
    pub(super) width: &'static str,
    pub(super) heads: &'static str,
    /// The default is `width / heads`.
    pub(super) head_dim: Option<&'static str>,
    pub(super) mlp_width: &'static str,
    pub(super) activation: &'static str,
    pub(super) eps: &'static str,
    pub(super) dropout: Option<&'static str>,
    pub(super) attention_dropout: &'static str,
}

pub(super) const BERT_KEYS: StackKeys = StackKeys {
    layer_count: "num_hidden_layers",
    width: "hidden_size",
    heads: "num_attention_heads",
    head_dim: None,
    mlp_width: "intermediate_size",
    activation: "hidden_act",
    eps: "layer_norm_eps",
    dropout: Some("hidden_dropout_prob"),
    attention_dropout: "attention_probs_dropout_prob",
};

impl Settings {
    /// Returns a copy in which each missing key has its value in the JSON object `defaults`.
    pub(super) fn with_defaults(&self, defaults: Value) -> Self {
        let mut settings = self.clone();
        for (key, value) in defaults.as_object().into_iter().flatten() {
            settings.values.entry(key).or_insert_with(|| value.clone());
        }
        settings
    }

    pub(in crate::pretrained) fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.values.insert(key.into(), value.into());
    }

    /// For each pair, lets the first key, which transformers also accepts, override the second.
    pub(super) fn apply_aliases(&mut self, aliases: &[(&str, &str)]) {
        for (alias, key) in aliases {
            if let Some(value) = self.values.get(*alias) {
                self.set(key, value.clone());
            }
        }
    }

    /// Returns the JSON object `key`, unless it is missing, null or empty.
    pub(in crate::pretrained) fn get_section(&self, key: &str) -> Result<Option<Self>> {
        let section = self.get(key)?.map(|values| Self { path: self.path.clone(), values });
        Ok(section.filter(|section| !section.values.is_empty()))
    }

    pub(in crate::pretrained) fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.get(key)?.map_or_else(|| self.reject(key, "is required"), Ok)
    }

    /// Returns the bool `key`, which is false by default.
    pub(in crate::pretrained) fn get_flag(&self, key: &str) -> Result<bool> {
        Ok(self.get(key)?.unwrap_or(false))
    }

    pub(super) fn get_size(&self, key: &str) -> Result<Option<usize>> {
        self.get::<Value>(key)?.map(|_| self.require_size(key)).transpose()
    }

    pub(super) fn require_size(&self, key: &str) -> Result<usize> {
        self.require_in_range(key, 1, MAX_SIZE)
    }

    pub(super) fn require_in_range(&self, key: &str, min: usize, max: usize) -> Result<usize> {
        let value = self.require(key)?;
        self.check(key, (min..=max).contains(&value), format!("must be from {min} to {max}"))?;
        Ok(value)
    }

    pub(super) fn get_positive(&self, key: &str) -> Result<Option<f64>> {
        let value = self.get(key)?;
        self.check(key, value.is_none_or(|value| value > 0.0), "must be positive").map(|()| value)
    }

    pub(super) fn require_positive(&self, key: &str) -> Result<f64> {
        self.get_positive(key)?.map_or_else(|| self.reject(key, "is required"), Ok)
    }

    pub(super) fn get_probability(&self, key: &str) -> Result<Option<f64>> {
        let value = self.get(key)?;
        let is_valid = value.is_none_or(|value| (0.0..=1.0).contains(&value));
        self.check(key, is_valid, "must be from 0 to 1").map(|()| value)
    }

    /// Returns the dropout probability `key`, which is 0 by default.
    pub(in crate::pretrained) fn get_dropout(&self, key: &str) -> Result<f64> {
        Ok(self.get_probability(key)?.unwrap_or(0.0))
    }

    pub(in crate::pretrained) fn check(
        &self,
        key: &str,
        holds: bool,
        requirement: impl AsRef<str>,
    ) -> Result<()> {
        if holds { Ok(()) } else { self.reject(key, requirement.as_ref()) }
    }

    /// Rejects each of `keys` that is set to anything but null, false or an empty collection.
    pub(in crate::pretrained) fn reject_if_set(&self, keys: &[&str]) -> Result<()> {
        keys.iter().try_for_each(|key| {
            let is_unset = match self.values.get(*key) {
                None | Some(Value::Null | Value::Bool(false)) => true,
                Some(Value::Array(items)) => items.is_empty(),
                Some(Value::Object(entries)) => entries.is_empty(),
                Some(_) => false,
            };
            self.check(key, is_unset, "is not implemented")
        })
    }

    pub(super) fn require_activation(&self, key: &str) -> Result<Activation> {
        let name: String = self.require(key)?;
        match ACTIVATIONS.iter().find(|(names, _)| names.contains(&&*name)) {
            Some(&(_, activation)) => Ok(activation),
            None => {
                let names = ACTIVATIONS.map(|(names, _)| names[0]).join(", ");
                self.reject(key, format_args!("must be one of {names}"))
            }
        }
    }

    pub(super) fn read_vocabulary(&self) -> Result<Vocabulary> {
        let size = self.require_size("vocab_size")?;
        // A negative ID counts from the end, as in PyTorch's embedding.
        let resolve = |id: i64| if id < 0 { id + size as i64 } else { id };
        Ok(Vocabulary {
            size,
            pad_token: self.get("pad_token_id")?.map(resolve).filter(|&id| id >= 0),
        })
    }

    pub(super) fn read_stack(&self, keys: StackKeys) -> Result<StackConfig> {
        let (width, heads) = (self.require_size(keys.width)?, self.require_size(keys.heads)?);
        let head_dim = match keys
            .head_dim
            .filter(|key| self.values.get(*key).is_some_and(|x| !x.is_null()))
        {
            Some(key) => self.require_in_range(key, 1, MAX_HEAD_DIM)?,
            None => {
                let is_valid = width.is_multiple_of(heads) && width / heads <= MAX_HEAD_DIM;
                self.check(keys.heads, is_valid, format!("must divide `{}`, {width}", keys.width))?;
                width / heads
            }
        };
        let eps = self.require(keys.eps)?;
        self.check(keys.eps, eps >= 0.0, "must not be negative")?;
        Ok(StackConfig {
            layer_count: self.require_in_range(keys.layer_count, 1, MAX_LAYER_COUNT)?,
            width,
            heads,
            kv_heads: heads,
            head_dim,
            mlp_width: self.require_size(keys.mlp_width)?,
            activation: self.require_activation(keys.activation)?,
            eps,
            dropout: keys.dropout.map_or(Ok(0.0), |key| self.get_dropout(key))?,
            attention_dropout: self.get_dropout(keys.attention_dropout)?,
        })
    }
}

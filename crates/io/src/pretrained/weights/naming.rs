//! Matching a model's weight names with a checkpoint's.

use std::collections::HashMap;

use super::Checkpoint;

/// Replacements of dot-separated parts of a name, which apply in order. A `#` in the result stands
/// for the index of an expert, whose matrix is a separate tensor.
pub(in crate::pretrained) type Renames = &'static [(&'static str, &'static str)];

/// Early checkpoints of BERT have the names of TensorFlow.
const TENSORFLOW_RENAMES: Renames =
    &[("LayerNorm.gamma", "LayerNorm.weight"), ("LayerNorm.beta", "LayerNorm.bias")];

/// The names under which T5's embedding table may be stored.
const T5_EMBEDDING_ALIAS: (&str, &str) = ("shared.weight", "encoder.embed_tokens.weight");

pub(in crate::pretrained) fn apply_renames(name: &str, renames: Renames) -> String {
    let replace = |name: String, (old, new): &(&str, &str)| {
        name.replace(&format!(".{old}."), &format!(".{new}."))
    };
    let padded = renames.iter().fold(format!(".{name}."), replace);
    padded[1..padded.len() - 1].to_owned()
}

/// Removes the first of `prefixes` that is the module of `name`.
pub(in crate::pretrained) fn strip_module<'a>(name: &'a str, prefixes: &[&str]) -> &'a str {
    prefixes.iter().find_map(|prefix| name.strip_prefix(prefix)?.strip_prefix('.')).unwrap_or(name)
}

/// The tensors that hold one weight.
pub(in crate::pretrained) enum StoredWeight<'a> {
    Whole(&'a str),
    /// A tensor for each expert.
    PerExpert(Vec<&'a str>),
    /// The half with this index, along axis 1, of the experts' merged gate and up matrices.
    Half(&'a str, usize),
}

impl<'a> StoredWeight<'a> {
    pub(in crate::pretrained) fn names(&self) -> &[&'a str] {
        match self {
            Self::Whole(name) | Self::Half(name, _) => std::slice::from_ref(name),
            Self::PerExpert(names) => names,
        }
    }
}

/// Finds weights in a checkpoint, with or without the name of the base module.
pub(in crate::pretrained) struct NameResolver<'a> {
    prefixes: &'a [&'static str],
    renames: Renames,
    /// The name of each tensor, by its name without a prefix.
    stored_names: HashMap<String, &'a str>,
}

impl<'a> NameResolver<'a> {
    pub(in crate::pretrained) fn new(
        checkpoint: &'a Checkpoint,
        prefixes: &'a [&'static str],
        renames: Renames,
    ) -> Self {
        let normalize = |name| apply_renames(strip_module(name, prefixes), TENSORFLOW_RENAMES);
        let stored_names = checkpoint.names().map(|name| (normalize(name), name)).collect();
        Self { prefixes, renames, stored_names }
    }

    /// Returns the name that the weight `name` usually has in a checkpoint.
    pub(super) fn get_usual_name(&self, name: &str) -> String {
        apply_renames(strip_module(name, self.prefixes), self.renames)
    }

    pub(in crate::pretrained) fn find_weight(&self, name: &str) -> Option<StoredWeight<'a>> {
        let find = |name: &str| self.stored_names.get(name).copied();
        let (name, renamed) = (strip_module(name, self.prefixes), self.get_usual_name(name));
        let alias = (name == T5_EMBEDDING_ALIAS.0).then_some(T5_EMBEDDING_ALIAS.1);
        if let Some(stored) = find(&renamed).or_else(|| find(name)).or_else(|| find(alias?)) {
            return Some(StoredWeight::Whole(stored));
        }
        if renamed.contains('#') {
            let find_expert = |index: usize| find(&renamed.replace('#', &index.to_string()));
            let names: Vec<_> = (0..).map_while(find_expert).collect();
            if !names.is_empty() {
                return Some(StoredWeight::PerExpert(names));
            }
        }
        let (module, matrix) = name.rsplit_once('.')?;
        let half = ["gate_proj", "up_proj"].iter().position(|&part| part == matrix)?;
        Some(StoredWeight::Half(find(&format!("{module}.gate_up_proj"))?, half))
    }
}

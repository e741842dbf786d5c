//! Saving a parameter store, and loading an archive into one.

use std::collections::{BTreeMap, HashSet};

use tensor_core::{DType, EncodedTensor, Shape, Tensor};
use tensor_graph::{ParamKind, Params};

use super::Mismatch;
use crate::archive::{Archive, Value};
use crate::binary::checkpoint::TrainingState;
use crate::binary::serialization::{from_stored_name, to_stored_name};
use crate::error::{Error, ErrorKind, Result, with_file_context, with_tensor_context};
use crate::mapped::MappedArchive;
use crate::unreadable::UnreadableTensors;

const KINDS: [(ParamKind, &str); 3] = [
    (ParamKind::Trainable, "trainable"),
    (ParamKind::Frozen, "frozen"),
    (ParamKind::State, "state"),
];

impl Archive {
    /// Creates an archive that shares the tensors of `params`, with their kinds, the seed and the
    /// step count. Every writable format with named tensors stores all of these.
    ///
    /// # Errors
    /// If a file-backed parameter cannot be read, or `params` is a
    /// [`model_part`](Params::model_part) that matched nothing.
    #[doc(alias = "state_dict")]
    pub fn from_params(params: &Params) -> Result<Self> {
        params.check_selection()?;
        let (mut archive, mut slots) = (Self::new(), Vec::new());
        for param in params.iter() {
            let name = param.name();
            match params.quantized(name) {
                Some(quantized) => archive.insert(name, quantized),
                None => archive.insert(name, params.value(name)?),
            };
            let kind = to_stored_name(&KINDS, params.kind(name).unwrap_or(ParamKind::Frozen))?;
            slots.push([name, kind, param.dtype().name()].map(String::from));
        }
        archive.training = Some(TrainingState { seed: params.seed(), step: params.steps(), slots });
        Ok(archive)
    }

    /// Creates a parameter store of all tensors, with the saved kinds, seed and step count. Without
    /// a saved kind, unquantized floats are trainable and other tensors are frozen.
    ///
    /// # Errors
    /// If a kind is unknown, a tensor is unreadable, or a required copy fails.
    pub fn to_params(&self) -> Result<Params> {
        self.to_param_source().to_params()
    }

    /// Loads every parameter of a model by name. Floats are cast to the parameter's float dtype; a
    /// quantized tensor stays quantized, and freezes its parameter. An archive that was created
    /// [from parameters](Self::from_params) also restores its seed, its step count, and any state
    /// that the model does not have yet, such as optimizer state.
    ///
    /// # Errors
    /// Lists every missing, unexpected or mismatched name. `params` is then unchanged.
    #[doc(alias = "load_state_dict")]
    pub fn restore(&self, params: &mut Params) -> Result<()> {
        self.to_param_source().restore_all_params(params)
    }

    /// Loads the matching parameters like [`restore`](Self::restore), and returns the mismatches.
    /// The seed and the step count are unchanged. Use this to fine-tune with a new head.
    ///
    /// # Errors
    /// If no parameter matches, a parameter's tensor is unreadable, or a required copy fails.
    /// `params` is then unchanged.
    #[doc(alias = "load_state_dict")]
    pub fn restore_partly(&self, params: &mut Params) -> Result<Mismatch> {
        let mismatch = self.to_param_source().restore_matching_params(params)?;
        let restored_count = params.len() - mismatch.missing.len() - mismatch.misshapen.len();
        if restored_count == 0 && !mismatch.is_empty() {
            return Err(ErrorKind::Mismatch(mismatch).into());
        }
        Ok(mismatch)
    }

    fn to_param_source(&self) -> ParamSource<'_> {
        let values = self.iter().map(|(name, value)| (name, value.clone().into())).collect();
        ParamSource { values, unreadable: &self.unreadable, training: self.training.as_ref() }
    }
}

/// Loading with file-backed float and quantized weights, which are frozen.
///
/// An instruction maps the rows that it needs and then unmaps them, so at most `resident_limit`
/// bytes of a parameter are resident. A run fails if that is less than one row of a matmul operand,
/// or less than an entire parameter that another op uses. State, such as optimizer state, is
/// loaded normally.
impl MappedArchive {
    /// Like [`Archive::to_params`], with file-backed weights.
    ///
    /// # Errors
    /// If a tensor is corrupt, or a kind is unknown.
    pub fn to_params_in_file(&self, resident_limit: usize) -> Result<Params> {
        with_file_context(&self.path, || self.to_param_source(resident_limit)?.to_params())
    }

    /// Like [`Archive::restore`], with file-backed weights.
    ///
    /// # Errors
    /// If a tensor is corrupt, or a name is missing, unexpected or mismatched.
    pub fn restore_in_file(&self, params: &mut Params, resident_limit: usize) -> Result<()> {
        with_file_context(&self.path, || {
            self.to_param_source(resident_limit)?.restore_all_params(params)
        })
    }

    fn to_param_source(&self, resident_limit: usize) -> Result<ParamSource<'_>> {
        let (unreadable, training) = (&self.index.unreadable, self.index.training.as_ref());
        let mut source = ParamSource { values: BTreeMap::new(), unreadable, training };
        let state = source.list_state_slot_names();
        for (name, entry) in &self.index.entries {
            let value = if entry.can_be_file_backed() && !state.contains(name.as_str()) {
                let file = &self.shards[entry.shard].1;
                ParamValue::Encoded(with_tensor_context(name, || {
                    entry.to_file_backed_tensor(file, resident_limit)
                })?)
            } else {
                self.value(name)?.into()
            };
            source.values.insert(name, value);
        }
        Ok(source)
    }
}

/// The tensors and training state from which parameters are loaded.
struct ParamSource<'a> {
    values: BTreeMap<&'a str, ParamValue>,
    unreadable: &'a UnreadableTensors,
    training: Option<&'a TrainingState>,
}

/// A tensor in the representation that a parameter store uses.
enum ParamValue {
    Dense(Tensor),
    Encoded(EncodedTensor),
}

impl<'a> ParamSource<'a> {
    fn to_params(&self) -> Result<Params> {
        self.unreadable.ensure_all_readable()?;
        let mut params = Params::new();
        for [name, kind, dtype] in self.iter_saved_slots() {
            if let Some(value) = self.values.get(name) {
                let dtype = dtype.parse().map_err(|_| Error::unknown(dtype))?;
                value.insert_into(&mut params, name, from_stored_name(&KINDS, kind)?, dtype)?;
            }
        }
        for (name, value) in &self.values {
            let (dtype, _) = value.dtype_and_shape();
            let kind =
                if dtype.real().is_float() { ParamKind::Trainable } else { ParamKind::Frozen };
            if !params.contains(name) {
                value.insert_into(&mut params, name, kind, dtype)?;
            }
        }
        self.restore_counters(&mut params);
        Ok(params)
    }

    fn restore_all_params(&self, params: &mut Params) -> Result<()> {
        let (mut restored, state) = (params.clone(), self.list_state_slot_names());
        let mut mismatch = self.restore_matching_params(&mut restored)?;
        for name in mismatch.unexpected.extract_if(.., |name| state.contains(name.as_str())) {
            let value = &self.values[name.as_str()];
            value.insert_into(&mut restored, &name, ParamKind::State, value.dtype_and_shape().0)?;
        }
        if !mismatch.is_empty() {
            return Err(ErrorKind::Mismatch(mismatch).into());
        }
        self.restore_counters(&mut restored);
        *params = restored;
        Ok(())
    }

    fn restore_matching_params(&self, params: &mut Params) -> Result<Mismatch> {
        let (mut restored, mut mismatch) = (params.clone(), Mismatch::default());
        for param in params.iter() {
            let name = param.name();
            let Some(value) = self.values.get(name) else {
                self.unreadable.ensure_readable(name)?;
                mismatch.missing.push(name.to_owned());
                continue;
            };
            let (stored_dtype, stored_shape) = value.dtype_and_shape();
            let (dtype, shape) = (param.dtype(), param.shape());
            let is_convertible =
                stored_dtype == dtype || stored_dtype.is_float() && dtype.is_float();
            match value {
                _ if !is_convertible || stored_shape != shape => {
                    let types = format!("{stored_dtype}{stored_shape}, expected {dtype}{shape}");
                    mismatch.misshapen.push((name.to_owned(), types));
                }
                ParamValue::Dense(tensor) => restored.set(
                    name,
                    with_tensor_context(name, || cast_without_overflow(tensor, dtype))?,
                )?,
                // A running statistic must stay writable.
                ParamValue::Encoded(tensor) if params.kind(name) == Some(ParamKind::State) => {
                    let cast = || cast_without_overflow(&tensor.decode()?, dtype);
                    restored.set(name, with_tensor_context(name, cast)?)?;
                }
                ParamValue::Encoded(tensor) => restored.set_encoded(name, tensor.clone())?,
            }
        }
        let names = self.values.keys().copied().chain(self.unreadable.iter().map(|(name, _)| name));
        mismatch.unexpected =
            names.filter(|name| !params.contains(name)).map(String::from).collect();
        *params = restored;
        Ok(mismatch)
    }

    /// Returns the name, kind and dtype of each saved slot.
    fn iter_saved_slots(&self) -> impl Iterator<Item = [&'a str; 3]> + use<'a> {
        let slots = self.training.into_iter().flat_map(|training| &training.slots);
        slots.map(|slot| slot.each_ref().map(String::as_str))
    }

    /// Returns the names of the slots that were saved as state.
    fn list_state_slot_names(&self) -> HashSet<&'a str> {
        let is_state =
            |kind| from_stored_name(&KINDS, kind).is_ok_and(|kind| kind == ParamKind::State);
        self.iter_saved_slots().filter(|slot| is_state(slot[1])).map(|slot| slot[0]).collect()
    }

    fn restore_counters(&self, params: &mut Params) {
        if let Some(training) = self.training {
            params.set_seed(training.seed);
            params.set_steps(training.step);
        }
    }
}

impl ParamValue {
    /// Returns the dtype and shape of the decoded values.
    fn dtype_and_shape(&self) -> (DType, &Shape) {
        match self {
            Self::Dense(tensor) => (tensor.dtype(), tensor.shape()),
            Self::Encoded(tensor) => (tensor.encoding().dtype(), tensor.shape()),
        }
    }

    /// Inserts the value. An encoded tensor is frozen regardless of `kind`, and decodes to `dtype`.
    fn insert_into(
        &self,
        params: &mut Params,
        name: &str,
        kind: ParamKind,
        dtype: DType,
    ) -> Result<()> {
        match self {
            Self::Dense(tensor) => params.insert(name, tensor.clone(), kind)?,
            Self::Encoded(tensor) => params.insert_encoded(name, dtype, tensor.clone())?,
        };
        Ok(())
    }
}

impl From<Value> for ParamValue {
    fn from(value: Value) -> Self {
        match value {
            Value::Dense(tensor) => Self::Dense(tensor),
            Value::Quantized(tensor) => Self::Encoded(tensor.into()),
        }
    }
}

/// Casts `tensor` to `dtype` with rounding, but fails if a finite value would become infinite.
fn cast_without_overflow(tensor: &Tensor, dtype: DType) -> Result<Tensor> {
    let result = tensor.cast(dtype)?;
    if dtype == tensor.dtype() || dtype.size() > tensor.dtype().size() {
        return Ok(result);
    }
    let rounded = result.cast(DType::F32)?;
    if rounded.iter::<f32>()?.any(f32::is_infinite) {
        let original = tensor.cast(DType::F64)?;
        for (original, rounded) in original.iter::<f64>()?.zip(rounded.iter::<f32>()?) {
            if original.is_finite() && rounded.is_infinite() {
                return Err(Error::invalid(format!(
                    "the value {original} overflows the parameter's dtype {dtype}"
                )));
            }
        }
    }
    Ok(result)
}

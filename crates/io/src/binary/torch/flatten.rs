//! Flattening a pickle's nested containers into dotted names.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::numpy::NumpyObject;
use super::pickle::{MAX_OPCODES, Object, ObjectId, Pickle};
use super::tensors::{Storages, parse_rebuild_call};
use crate::archive::Archive;
use crate::binary::{FileIndex, MAX_HEADER_BYTES, format_float};
use crate::error::{Error, Result, quote_truncated};

const MAX_NESTING: usize = 32;
/// The fixed cost charged per name, which limits a file to about a million names.
const NAME_OVERHEAD_BYTES: usize = 100;

/// Indexes tensors as entries, and numbers and strings as metadata. Other objects are unreadable.
pub(super) fn build_index(pickle: &Pickle, storages: &Storages) -> Result<FileIndex> {
    let mut visitor = PickleVisitor {
        pickle,
        storages,
        index: FileIndex::default(),
        bytes_used: 0,
        visit_count: 0,
    };
    visitor.visit_object(pickle.root, None, 0)?;
    Ok(visitor.index)
}

struct PickleVisitor<'a> {
    pickle: &'a Pickle,
    storages: &'a Storages,
    index: FileIndex,
    /// Bytes of names, text and arrays so far. Limited because objects can be shared or form cycles.
    bytes_used: usize,
    visit_count: usize,
}

impl<'a> PickleVisitor<'a> {
    fn consume_traversal_budget(&mut self, bytes: usize) -> Result<()> {
        (self.bytes_used, self.visit_count) = (self.bytes_used + bytes, self.visit_count + 1);
        if self.bytes_used as u64 <= MAX_HEADER_BYTES && self.visit_count <= MAX_OPCODES {
            return Ok(());
        }
        Err(Error::unsupported(format!(
            "the pickle's names, text and arrays exceed the limit of {MAX_HEADER_BYTES} bytes"
        )))
    }

    /// Visits an object and its children. `path` is `None` for the root.
    fn visit_object(&mut self, id: ObjectId, path: Option<&str>, depth: usize) -> Result<()> {
        let (pickle, name) = (self.pickle, path.unwrap_or(Archive::UNNAMED));
        self.consume_traversal_budget(NAME_OVERHEAD_BYTES + name.len())?;
        if depth > MAX_NESTING {
            return Err(Error::unsupported(format!("pickle nesting depth exceeds {MAX_NESTING}")));
        }
        if let Some(text) = self.format_as_metadata(id)? {
            self.index.metadata.insert(name.to_owned(), text);
            return Ok(());
        }
        if let Some(object) = NumpyObject::parse(pickle, id) {
            return self.visit_numpy_object(&object, name);
        }
        let members = self.list_module_members(id)?;
        let mut visit_child = |key: &str, value: ObjectId| {
            let child_path = path.map_or_else(|| key.to_owned(), |path| format!("{path}.{key}"));
            self.visit_object(value, Some(&child_path), depth + 1)
        };
        if let Some(members) = members {
            return members.into_iter().try_for_each(|(key, value)| visit_child(key, value));
        }
        let entry = match &pickle.objects[id] {
            Object::List(items) => {
                return items
                    .iter()
                    .enumerate()
                    .try_for_each(|(index, &item)| visit_child(&index.to_string(), item));
            }
            _ if let Some(pairs) = iter_dict_items(pickle, id) => {
                return pairs.enumerate().try_for_each(|(index, [key, value])| {
                    match &pickle.objects[key] {
                        Object::Text(key) => visit_child(key, value),
                        Object::Integer(key) => visit_child(&key.to_string(), value),
                        _ => visit_child(&format!("#{index}"), value),
                    }
                });
            }
            &Object::Call { callee, arguments, .. } => parse_rebuild_call(
                pickle,
                self.storages,
                callee,
                arguments,
            )
            .unwrap_or_else(|| {
                let callee_name = quote_truncated(pickle.get_global_name(callee).unwrap_or("code"));
                Err(Error::unsupported(format!(
                    "unpickling it would run {callee_name}; save dense tensors or a `state_dict()`"
                )))
            }),
            other => Err(Error::unsupported(format!("expected a tensor, got {other}"))),
        };
        self.index.insert_entry(name, entry)
    }

    fn visit_numpy_object(&mut self, object: &NumpyObject<'_>, name: &str) -> Result<()> {
        let entry = object.to_entry();
        if let Ok(entry) = &entry {
            self.consume_traversal_budget(entry.byte_count())?;
            if let Some(text) = object.format_scalar(entry)? {
                self.index.metadata.insert(name.to_owned(), text);
                return Ok(());
            }
        }
        self.index.insert_entry(name, entry)
    }

    /// If the object is a `torch.nn.Module`, returns what its `state_dict()` visits: its parameters,
    /// persistent buffers and submodules.
    fn list_module_members(&mut self, id: ObjectId) -> Result<Option<Vec<(&'a str, ObjectId)>>> {
        let pickle = self.pickle;
        let Object::Call { state: Some(state), .. } = pickle.objects[id] else { return Ok(None) };
        let attributes = self.list_named_items(Some(state))?;
        let get_attribute = |name: &str| Some(attributes.iter().find(|item| item.0 == name)?.1);
        let groups = ["_parameters", "_buffers", "_modules"].map(get_attribute);
        if groups.contains(&None) {
            return Ok(None);
        }
        let mut transient_buffers = HashSet::new();
        let set = get_attribute("_non_persistent_buffers_set");
        for &item in set.and_then(|set| get_set_items(pickle, set)).unwrap_or_default() {
            let name = pickle.get_string(item).unwrap_or_default();
            self.consume_traversal_budget(name.len())?;
            transient_buffers.insert(name);
        }
        let mut members = Vec::new();
        for group in groups {
            members.extend(self.list_named_items(group)?);
        }
        members.retain(|(name, _)| !transient_buffers.contains(name));
        Ok(Some(members))
    }

    /// Returns the items of a dictionary, with an empty name for any key that is not a string.
    fn list_named_items(&mut self, id: Option<ObjectId>) -> Result<Vec<(&'a str, ObjectId)>> {
        let pickle = self.pickle;
        let pairs = id.and_then(|id| iter_dict_items(pickle, id)).into_iter().flatten();
        let items = pairs.map(|[key, value]| (pickle.get_string(key).unwrap_or_default(), value));
        items.map(|item| self.consume_traversal_budget(item.0.len()).map(|()| item)).collect()
    }

    /// Formats a scalar, or a list of scalars, as JSON. Returns `None` for other objects.
    fn format_as_metadata(&mut self, id: ObjectId) -> Result<Option<String>> {
        let objects = &self.pickle.objects;
        let mut item = |id: ObjectId| {
            let value = match &objects[id] {
                Object::None => Value::Null,
                Object::Bool(value) => json!(value),
                Object::Integer(value) => {
                    return self.consume_traversal_budget(8).map(|()| Some(value.to_string()));
                }
                Object::Float(value) => {
                    return self.consume_traversal_budget(8).map(|()| Some(format_float(*value)));
                }
                Object::Text(text) | Object::Global(text) => json!(text),
                _ => return Ok(None),
            };
            let text = value.to_string();
            self.consume_traversal_budget(text.len()).map(|()| Some(text))
        };
        match &objects[id] {
            Object::Text(text) | Object::Global(text) => Ok(item(id)?.map(|_| text.clone())),
            Object::List(items) => {
                let items: Result<Option<Vec<_>>> = items.iter().map(|&id| item(id)).collect();
                Ok(items?.map(|items| format!("[{}]", items.join(","))))
            }
            _ => item(id),
        }
    }
}

fn get_set_items(pickle: &Pickle, id: ObjectId) -> Option<&[ObjectId]> {
    match pickle.objects[id] {
        // Before protocol 4, a set is stored as the call `set(list)`.
        Object::Call { arguments, .. } => pickle.get_list(*pickle.get_list(arguments)?.first()?),
        _ => pickle.get_list(id),
    }
}

/// Returns the key-value pairs of a `dict` or one of its subclasses.
fn iter_dict_items(pickle: &Pickle, id: ObjectId) -> Option<impl Iterator<Item = [ObjectId; 2]>> {
    let (constructor_pairs, items) = match &pickle.objects[id] {
        Object::Dictionary(items) => (&[][..], items),
        Object::Call { items, .. } if !items.is_empty() => (&[][..], items),
        Object::Call { callee, arguments, items, .. } => {
            matches!(
                pickle.get_global_name(*callee)?,
                "collections.OrderedDict" | "collections.defaultdict"
            )
            .then_some(())?;
            // Python 2 passed an `OrderedDict` its pairs as a constructor argument.
            let first = pickle.get_list(*arguments)?.first();
            (first.and_then(|&pairs| pickle.get_list(pairs)).unwrap_or_default(), items)
        }
        _ => return None,
    };
    let constructor_pairs =
        constructor_pairs.iter().map_while(|&pair| pickle.get_list(pair)?.try_into().ok());
    Some(constructor_pairs.chain(items.as_chunks().0.iter().copied()))
}

//! Renders loads and stores. Every binding is an array of 32-bit words, whatever its tensors' dtypes.

use tensor_core::DType;

use super::BindingKind;
use super::statements::BodyWriter;
use super::values::{decode_words, encode_words, format_atom};
use crate::backend::gpu::ir::{Array, Atom, AtomKind, Memory};

/// One page of an operand.
#[derive(Clone, Copy)]
pub(super) struct BoundPage {
    pub(super) binding: usize,
    pub(super) kind: BindingKind,
}

impl BoundPage {
    /// Returns a reference to the word at `index`.
    pub(super) fn format_word(self, index: &str) -> String {
        match self.kind {
            BindingKind::Vectors => format!("b{}[({index}) >> 2u][({index}) & 3u]", self.binding),
            _ => format!("b{}[{index}]", self.binding),
        }
    }

    pub(super) fn format_load(self, index: &str) -> String {
        match self.kind {
            BindingKind::Atomics => format!("atomicLoad(&{})", self.format_word(index)),
            _ => self.format_word(index),
        }
    }

    /// Returns an expression for `count` words from `index` on, which is a vector unless it is 1.
    fn format_vector_load(self, index: &str, count: usize) -> String {
        let words = (0..count).map(|word| self.format_load(&format!("{index} + {word}u")));
        match (self.kind, count) {
            (_, 1) => self.format_load(index),
            (BindingKind::Vectors, 4) => format!("b{}[{index} >> 2u]", self.binding),
            _ => format!("vec{count}u({})", words.collect::<Vec<_>>().join(", ")),
        }
    }

    fn format_store(self, index: &str, words: &[String]) -> String {
        let store = |(offset, word): (usize, &String)| {
            let target = self.format_word(&format!("{index} + {offset}u"));
            match self.kind {
                BindingKind::Atomics => format!("atomicStore(&{target}, {word}); "),
                _ => format!("{target} = {word}; "),
            }
        };
        match self.kind {
            BindingKind::Vectors => {
                format!("b{}[{index} >> 2u] = vec4u({});", self.binding, words.join(", "))
            }
            _ => words.iter().enumerate().map(store).collect(),
        }
    }
}

/// Returns the number of words that an element takes in shared memory, where none share a word.
fn count_shared_words(dtype: DType) -> usize {
    dtype.size().div_ceil(4)
}

impl BodyWriter<'_> {
    /// Declares the index of the first word of an access. Returns its name, and the position in that
    /// word of an access that is smaller than it.
    fn declare_address(
        &mut self,
        array: Array,
        index: &str,
        width: usize,
    ) -> (String, Option<String>) {
        let size = array.dtype.size();
        let operand = match array.memory {
            Memory::Operand(operand) => operand,
            Memory::Shared(offset) => {
                let (first, words) = (offset / size.min(4), count_shared_words(array.dtype));
                self.shared_expansion = self.shared_expansion.max(4 / size.min(4));
                let aligned = format!("(u32({index}) & ~{}u)", width - 1);
                return (self.declare_temporary(format!("{first}u + {aligned} * {words}u")), None);
            }
        };
        // The mask proves the alignment to the compiler, which can then merge the accesses.
        let element = format!("(o{operand} >> {}u) + u32({index})", size.ilog2());
        let element = if width > 1 { format!("({element}) & ~{}u", width - 1) } else { element };
        if size >= 4 {
            return (self.declare_temporary(format!("({element}) * {}u", size / 4)), None);
        }
        let element = self.declare_temporary(element);
        let shift = (size * width < 4).then(|| format!("(({element} * {}u) & 31u)", 8 * size));
        (self.declare_temporary(format!("{element} >> {}u", 2 - size.ilog2())), shift)
    }

    /// Writes the statement that `format` returns for the page of `operand` that has word `index`.
    fn write_for_page(
        &mut self,
        operand: usize,
        index: &str,
        format: impl Fn(BoundPage, &str) -> String,
    ) {
        let (pages, page_words) = (&self.operands[operand], self.capabilities.page_bytes / 4);
        if let &[page] = &pages[..] {
            return self.write_line(format(page, index));
        }
        let within = self.declare_temporary(format!("{index} % {page_words}u"));
        for (number, &page) in pages.iter().enumerate() {
            let statement = format(page, &within);
            self.write_line(format!("if {index} / {page_words}u == {number}u {{ {statement} }}"));
        }
    }

    /// Returns an expression for each element of a load.
    pub(super) fn write_load(
        &mut self,
        array: Array,
        index: Atom,
        width: usize,
        predicate: Atom,
    ) -> Vec<String> {
        let is_predicated = predicate.kind != AtomKind::Integer(1);
        let (mut index, predicate) = (self.format_runtime_atom(index), format_atom(predicate));
        if is_predicated {
            // Loading the first element instead needs no branch.
            index = format!("select(0i, {index}, {predicate})");
        }
        let ((first, shift), size) =
            (self.declare_address(array, &index, width), array.dtype.size());
        let Memory::Operand(operand) = array.memory else {
            let count = count_shared_words(array.dtype);
            let load = |word| match is_predicated {
                true => format!("select(0u, shared_words[{first} + {word}u], {predicate})"),
                false => format!("shared_words[{first} + {word}u]"),
            };
            let words: Vec<_> = (0..count * width).map(load).collect();
            return words.chunks(count).map(|words| decode_words(array.dtype, words)).collect();
        };
        let count = (size * width).div_ceil(4);
        let mut loaded = match &self.operands[operand][..] {
            &[page] => page.format_vector_load(&first, count),
            _ => {
                let variable = format!("{first}_words");
                let ty = if count == 1 { "u32".into() } else { format!("vec{count}u") };
                self.write_line(format!("var {variable} = {ty}();"));
                self.write_for_page(operand, &first, |page, index| {
                    format!("{variable} = {};", page.format_vector_load(index, count))
                });
                variable
            }
        };
        if let Some(shift) = shift {
            loaded = format!("({loaded} >> {shift})");
        }
        if is_predicated {
            let zeros = if count == 1 { "0u".into() } else { format!("vec{count}u()") };
            loaded = format!("select({zeros}, {loaded}, {predicate})");
        }
        let loaded = self.declare_temporary(loaded);
        let get_word = |byte: usize| {
            let word = if count == 1 { loaded.clone() } else { format!("{loaded}[{}]", byte / 4) };
            if byte.is_multiple_of(4) { word } else { format!("({word} >> {}u)", byte % 4 * 8) }
        };
        let decode = |lane: usize| {
            let bytes = (lane * size..(lane + 1) * size).step_by(4);
            decode_words(array.dtype, &bytes.map(get_word).collect::<Vec<_>>())
        };
        (0..width).map(decode).collect()
    }

    pub(super) fn write_store(&mut self, array: Array, index: Atom, values: &[Atom]) {
        let (index, size) = (self.format_runtime_atom(index), array.dtype.size());
        let (first, shift) = self.declare_address(array, &index, values.len());
        let values: Vec<_> = values.iter().map(|&value| self.format_runtime_atom(value)).collect();
        let words: Vec<_> = values.iter().flat_map(|x| encode_words(array.dtype, x)).collect();
        let Memory::Operand(operand) = array.memory else {
            for (offset, word) in words.iter().enumerate() {
                self.write_line(format!("shared_words[{first} + {offset}u] = {word};"));
            }
            return;
        };
        let pack = |parts: &[String]| {
            let shifted = parts.iter().zip((0..).step_by(8 * size)).map(|(x, bits)| match bits {
                0_usize => x.clone(),
                _ => format!("({x} << {bits}u)"),
            });
            format!("({})", shifted.collect::<Vec<_>>().join(" | "))
        };
        let words: Vec<_> = words.chunks(4 / size.min(4)).map(pack).collect();
        let mask = u32::MAX >> (32 - 8 * (size * values.len()).min(4));
        self.write_for_page(operand, &first, |page, index| match &shift {
            None => page.format_store(index, &words),
            // Other threads may be writing the rest of the word.
            Some(shift) => format!(
                "atomicAnd(&{0}, ~({mask}u << {shift})); atomicOr(&{0}, {1} << {shift});",
                page.format_word(index),
                words[0]
            ),
        });
    }
}

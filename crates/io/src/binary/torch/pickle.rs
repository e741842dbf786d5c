//! Parses a Python pickle into a flat list of objects, without executing code.
//!
//! A pickle is a stack machine program that may call any function. This VM only records each call
//! and its arguments. The pickle crates either do not support PyTorch's persistent storage IDs, or
//! build trees, which a malicious file can make deep or exponentially large.

use std::collections::HashMap;
use std::fmt;
use std::io::Read;

use crate::binary::{MAX_HEADER_BYTES, read_array, read_exact_vec};
use crate::error::{Error, ErrorKind, Result, quote_truncated};

/// Each tensor takes about 30 opcodes.
pub(super) const MAX_OPCODES: usize = 1 << 23;

/// The index of an object in its [`Pickle`].
pub(super) type ObjectId = usize;

#[derive(Debug)]
pub(super) enum Object {
    None,
    Bool(bool),
    Integer(i128),
    Float(f64),
    Text(String),
    Bytes(Vec<u8>),
    /// An object whose value is discarded, with a description of its type.
    Other(&'static str),
    /// A list, a tuple or a set.
    List(Vec<ObjectId>),
    /// Alternating keys and values.
    Dictionary(Vec<ObjectId>),
    /// A class or a function, as `module.name`.
    Global(String),
    /// The unevaluated call `callee(*arguments)`, and what is later added to its result.
    Call {
        callee: ObjectId,
        arguments: ObjectId,
        /// Alternating keys and values, if the result is a subclass of `dict`.
        items: Vec<ObjectId>,
        /// The argument of `__setstate__`, which is usually a dictionary of attributes.
        state: Option<ObjectId>,
    },
    /// A reference to data outside the pickle, with the object that is its persistent ID.
    Persistent(ObjectId),
}

/// Describes the object in an error message.
impl fmt::Display for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::None => f.write_str("None"),
            Self::Bool(value) => write!(f, "{value}"),
            Self::Integer(value) => write!(f, "{value}"),
            Self::Float(value) => write!(f, "{value:?}"),
            Self::Text(text) | Self::Global(text) => f.write_str(&quote_truncated(text)),
            Self::Bytes(bytes) => write!(f, "{} bytes", bytes.len()),
            Self::Other(description) => f.write_str(description),
            Self::List(items) => write!(f, "a list of {} items", items.len()),
            Self::Dictionary(items) => write!(f, "a dictionary of {} items", items.len() / 2),
            Self::Call { .. } => f.write_str("a function call"),
            Self::Persistent(_) => f.write_str("a raw storage"),
        }
    }
}

#[derive(Debug)]
pub(super) struct Pickle {
    pub(super) objects: Vec<Object>,
    pub(super) root: ObjectId,
}

impl Pickle {
    /// Parses one pickle of protocol 2 to 5, and leaves `reader` positioned after it.
    pub(super) fn parse(reader: &mut dyn Read) -> Result<Self> {
        let mut vm = PickleVm::default();
        let mut reader = reader.take(MAX_HEADER_BYTES);
        for _ in 0..MAX_OPCODES {
            let offset = MAX_HEADER_BYTES - reader.limit();
            let opcode: Result<u8> = read_array::<1>(&mut reader).map(|[opcode]| opcode);
            let known_opcode: Option<u8> = opcode.as_ref().ok().copied();
            let result = opcode.and_then(|opcode| match opcode {
                b'.' => vm.pop().map(Some),
                _ => vm.execute_opcode(opcode, &mut reader).map(|()| None),
            });
            match result {
                Ok(None) => {}
                Ok(Some(root)) => return Ok(Self { objects: vm.objects, root }),
                Err(_) if reader.limit() == 0 => break,
                Err(error) if matches!(error.kind(), ErrorKind::Io(_)) => return Err(error),
                Err(error) => {
                    let suffix = known_opcode
                        .map_or_else(String::new, |opcode| format!(" (opcode {opcode:#04x})"));
                    let message =
                        format!("the pickle is corrupt at its byte {offset}: {error}{suffix}");
                    return Err(Error::invalid(message));
                }
            }
        }
        Err(Error::unsupported(format!(
            "the pickle exceeds the limit of {MAX_HEADER_BYTES} bytes or {MAX_OPCODES} opcodes"
        )))
    }

    pub(super) fn get_list(&self, id: ObjectId) -> Option<&[ObjectId]> {
        if let Object::List(items) = &self.objects[id] { Some(items) } else { None }
    }

    pub(super) fn get_string(&self, id: ObjectId) -> Option<&str> {
        if let Object::Text(text) = &self.objects[id] { Some(text) } else { None }
    }

    pub(super) fn get_global_name(&self, id: ObjectId) -> Option<&str> {
        if let Object::Global(name) = &self.objects[id] { Some(name) } else { None }
    }

    /// Returns the object's value if it is a non-negative integer.
    pub(super) fn get_usize(&self, id: ObjectId) -> Option<usize> {
        if let Object::Integer(value) = self.objects[id] { value.try_into().ok() } else { None }
    }
}

#[derive(Default)]
struct PickleVm {
    objects: Vec<Object>,
    stack: Vec<ObjectId>,
    /// The stack depth at each open mark.
    marks: Vec<usize>,
    memo: HashMap<u64, ObjectId>,
}

/// Reads an unsigned integer of `len` bytes.
fn read_uint(reader: &mut dyn Read, len: usize) -> Result<u64> {
    let mut bytes = [0; 8];
    reader.read_exact(&mut bytes[..len])?;
    Ok(u64::from_le_bytes(bytes))
}

/// Reads a length prefix of `len` bytes, followed by that many bytes.
fn read_length_prefixed(reader: &mut dyn Read, len: usize) -> Result<Vec<u8>> {
    let count = read_uint(reader, len)?;
    read_exact_vec(reader, count)
}

fn read_string(reader: &mut dyn Read, len: usize) -> Result<Object> {
    Ok(String::from_utf8(read_length_prefixed(reader, len)?)
        .map_or_else(|error| Object::Bytes(error.into_bytes()), Object::Text))
}

fn decode_long(bytes: &[u8]) -> Object {
    let mut extended = [if bytes.last() >= Some(&0x80) { 0xff } else { 0 }; 16];
    extended
        .get_mut(..bytes.len())
        .map(|low| low.copy_from_slice(bytes))
        .map_or(Object::Other("an integer of more than 128 bits"), |()| {
            Object::Integer(i128::from_le_bytes(extended))
        })
}

fn read_line(reader: &mut dyn Read) -> Result<String> {
    let mut bytes = Vec::new();
    loop {
        match read_array(reader)? {
            [b'\n'] => return String::from_utf8(bytes).map_err(Error::invalid),
            [byte] => bytes.push(byte),
        }
    }
}

impl PickleVm {
    /// Executes one opcode. The comments give the opcode names from Python's `pickletools`.
    fn execute_opcode(&mut self, opcode: u8, reader: &mut dyn Read) -> Result<()> {
        let object = match opcode {
            b'N' => Object::None,
            0x88 | 0x89 => Object::Bool(opcode == 0x88), // NEWTRUE, NEWFALSE
            b'K' => Object::Integer(read_uint(reader, 1)?.into()), // BININT1
            b'M' => Object::Integer(read_uint(reader, 2)?.into()), // BININT2
            b'J' => Object::Integer(i32::from_le_bytes(read_array(reader)?).into()), // BININT
            0x8a => decode_long(&read_length_prefixed(reader, 1)?), // LONG1
            0x8b => decode_long(&read_length_prefixed(reader, 4)?), // LONG4
            b'G' => Object::Float(f64::from_be_bytes(read_array(reader)?)), // BINFLOAT
            0x8c | b'U' => read_string(reader, 1)?,      // SHORT_BINUNICODE, SHORT_BINSTRING
            b'X' | b'T' => read_string(reader, 4)?,      // BINUNICODE, BINSTRING
            0x8d => read_string(reader, 8)?,             // BINUNICODE8
            b'C' => read_length_prefixed(reader, 1).map(Object::Bytes)?, // SHORT_BINBYTES
            b'B' => read_length_prefixed(reader, 4).map(Object::Bytes)?, // BINBYTES
            0x8e | 0x96 => read_length_prefixed(reader, 8).map(Object::Bytes)?, // BINBYTES8, BYTEARRAY8
            b']' | b')' | 0x8f => Object::List(Vec::new()), // EMPTY_LIST, EMPTY_TUPLE, EMPTY_SET
            b'l' | b't' | 0x91 => Object::List(self.pop_to_mark()?), // LIST, TUPLE, FROZENSET
            0x85..=0x87 => Object::List(self.pop_items(usize::from(opcode - 0x84))?), // TUPLE1 to 3
            b'}' => Object::Dictionary(Vec::new()),         // EMPTY_DICT
            b'd' => Object::Dictionary(self.pop_to_mark()?), // DICT
            b'c' => Object::Global(format!("{}.{}", read_line(reader)?, read_line(reader)?)), // GLOBAL
            0x93 => self.pop_global()?,              // STACK_GLOBAL
            b'Q' => Object::Persistent(self.pop()?), // BINPERSID
            // REDUCE, NEWOBJ, and NEWOBJ_EX, which also has keywords
            b'R' | 0x81 | 0x92 => {
                let operands = self.pop_items(if opcode == 0x92 { 3 } else { 2 })?;
                Object::Call {
                    callee: operands[0],
                    arguments: operands[1],
                    items: Vec::new(),
                    state: None,
                }
            }
            _ => return self.execute_stack_opcode(opcode, reader),
        };
        self.stack.push(self.objects.len());
        self.objects.push(object);
        Ok(())
    }

    /// Executes an opcode that creates no object.
    fn execute_stack_opcode(&mut self, opcode: u8, reader: &mut dyn Read) -> Result<()> {
        let width = if matches!(opcode, b'q' | b'h') { 1 } else { 4 };
        match opcode {
            0x80 => _ = read_uint(reader, 1)?,         // PROTO
            0x95 => _ = read_uint(reader, 8)?,         // FRAME
            b'(' => self.marks.push(self.stack.len()), // MARK
            b'0' => _ = self.pop()?,                   // POP
            b'b' => self.set_top_state()?,             // BUILD
            b'1' => _ = self.pop_to_mark()?,           // POP_MARK
            b'2' => self.stack.push(self.peek()?),     // DUP
            b'q' | b'r' => _ = self.memo.insert(read_uint(reader, width)?, self.peek()?), // BINPUT, LONG_BINPUT
            0x94 => _ = self.memo.insert(self.memo.len() as u64, self.peek()?),           // MEMOIZE
            // BINGET, LONG_BINGET
            b'h' | b'j' => {
                let key = read_uint(reader, width)?;
                let undefined_error = || Error::invalid(format!("memo entry {key} is undefined"));
                self.stack.push(*self.memo.get(&key).ok_or_else(undefined_error)?);
            }
            // APPEND, SETITEM, APPENDS, SETITEMS, ADDITEMS
            b'a' | b's' | b'e' | b'u' | 0x90 => {
                let items = match opcode {
                    b'a' => self.pop_items(1),
                    b's' => self.pop_items(2),
                    _ => self.pop_to_mark(),
                };
                self.extend_top_container(items?, matches!(opcode, b's' | b'u'))?;
            }
            _ => {
                return Err(Error::invalid(format!(
                    "unknown opcode {opcode:#04x} for pickle protocols 2 to 5"
                )));
            }
        }
        Ok(())
    }

    fn pop_global(&mut self) -> Result<Object> {
        /// Limited because each use of a memoized string copies it.
        const MAX_NAME_BYTES: usize = 256;
        let operands = self.pop_items(2)?;
        match (&self.objects[operands[0]], &self.objects[operands[1]]) {
            (Object::Text(module), Object::Text(name))
                if module.len() + name.len() <= MAX_NAME_BYTES =>
            {
                Ok(Object::Global(format!("{module}.{name}")))
            }
            (module, name) => Err(Error::invalid(format!(
                "a global must be two strings of at most {MAX_NAME_BYTES} bytes, got {module} and {name}"
            ))),
        }
    }

    fn set_top_state(&mut self) -> Result<()> {
        let (new_state, top) = (self.pop()?, self.peek()?);
        if let Object::Call { state, .. } = &mut self.objects[top] {
            *state = Some(new_state);
        }
        Ok(())
    }

    fn extend_top_container(&mut self, new_items: Vec<ObjectId>, are_pairs: bool) -> Result<()> {
        let top = self.peek()?;
        match &mut self.objects[top] {
            Object::Call { .. } if !are_pairs => {}
            Object::List(items) | Object::Dictionary(items) | Object::Call { items, .. } => {
                items.extend(new_items)
            }
            other => {
                return Err(Error::invalid(format!(
                    "cannot add items to {other}; expected a list, a set or a dictionary"
                )));
            }
        }
        Ok(())
    }

    fn peek(&self) -> Result<ObjectId> {
        self.stack.last().copied().ok_or_else(|| self.make_stack_underflow_error(1))
    }

    fn pop(&mut self) -> Result<ObjectId> {
        self.stack.pop().ok_or_else(|| self.make_stack_underflow_error(1))
    }

    fn pop_items(&mut self, count: usize) -> Result<Vec<ObjectId>> {
        let start = self.stack.len().checked_sub(count);
        Ok(self.stack.split_off(start.ok_or_else(|| self.make_stack_underflow_error(count))?))
    }

    fn pop_to_mark(&mut self) -> Result<Vec<ObjectId>> {
        let count = self.marks.pop().and_then(|mark| self.stack.len().checked_sub(mark));
        self.pop_items(count.ok_or_else(|| Error::invalid("the opcode has no matching MARK"))?)
    }

    fn make_stack_underflow_error(&self, count: usize) -> Error {
        Error::invalid(format!("the stack must hold {count} objects, got {}", self.stack.len()))
    }
}

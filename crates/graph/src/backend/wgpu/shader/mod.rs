//! Renders the kernel IR as WGSL, and legalizes what WGSL does not support.

mod library;
mod math;
mod memory;
mod statements;
mod values;

use self::memory::BoundPage;
use self::statements::{BodyWriter, flatten_statements, has_barrier};
use super::adapter::Capabilities;
use crate::backend::gpu::ir::{Array, Expression, KernelBody, Memory, Statement};

/// The blocks along the first axis of a dispatch, which is limited to 65,535.
pub(super) const GRID_WIDTH: usize = 1 << 15;

/// The element type of a binding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum BindingKind {
    Words,
    /// Four words. Each store must write a whole element.
    Vectors,
    /// Words that several threads write.
    Atomics,
}

/// One of the horizontally fused kernels of a shader.
///
/// Its arguments are its first block, its end block, the number of its check, the byte offset of each
/// operand in its first page, and its sizes. They follow a 0, and the arguments of the earlier parts.
pub(super) struct ShaderPart<'a> {
    pub(super) body: &'a KernelBody,
    pub(super) size_count: usize,
    pub(super) bindings: PartBindings,
}

/// The indices of the bindings of a part.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct PartBindings {
    /// The pages of each operand.
    pub(super) operands: Vec<Vec<usize>>,
    /// The page that starts with the random key, if the part reads that.
    pub(super) key: Option<usize>,
    /// The page that starts with the status, if the part can fail or is guarded.
    pub(super) status: Option<usize>,
    /// Whether the part is skipped after a failure, and in a loop that has ended.
    pub(super) is_guarded: bool,
}

/// The WGSL of one dispatch. Its arguments are the binding after those of the pages.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct ShaderSource {
    pub(super) code: String,
    /// For each page.
    pub(super) is_written: Vec<bool>,
}

/// What a shader does with one binding.
#[derive(Clone, Copy, Default)]
struct BindingUse {
    has_vector_access: bool,
    /// In bytes.
    min_store_size: Option<usize>,
}

impl BindingUse {
    fn record_access(&mut self, bytes: usize, is_store: bool) {
        self.has_vector_access |= bytes == 16;
        if is_store {
            self.min_store_size = Some(self.min_store_size.map_or(bytes, |size| size.min(bytes)));
        }
    }

    fn select_kind(self) -> BindingKind {
        match self.min_store_size {
            Some(..4) => BindingKind::Atomics,
            None | Some(16) if self.has_vector_access => BindingKind::Vectors,
            _ => BindingKind::Words,
        }
    }
}

fn analyze_bindings(parts: &[ShaderPart<'_>], binding_count: usize) -> Vec<BindingUse> {
    let mut uses = vec![BindingUse::default(); binding_count];
    for ShaderPart { body, bindings, .. } in parts {
        for statement in flatten_statements(&body.statements) {
            let (Array { memory, dtype }, width, is_store) = match statement {
                &Statement::Let(_, Expression::Load { array, width, .. }) => (array, width, false),
                Statement::Store { array, values, .. } => (*array, values.len(), true),
                Statement::Fail(_) => {
                    bindings.status.iter().for_each(|&status| uses[status].record_access(1, true));
                    continue;
                }
                _ => continue,
            };
            if let Memory::Operand(operand) = memory {
                for &binding in &bindings.operands[operand] {
                    uses[binding].record_access(width * dtype.size(), is_store);
                }
            }
        }
    }
    uses
}

/// Renders a shader with `block_size` threads in a block, that runs each of `parts` on its own blocks.
pub(super) fn render_shader(
    parts: &[ShaderPart<'_>],
    [block_size, binding_count]: [usize; 2],
    capabilities: &Capabilities,
) -> ShaderSource {
    let uses = analyze_bindings(parts, binding_count);
    let locate_page = |&binding: &usize| BoundPage { binding, kind: uses[binding].select_kind() };
    let (mut branches, mut argument_count, mut shared_bytes) = (Vec::new(), 1, 0);
    let mut take_argument = || {
        argument_count += 1;
        format!("arguments[{}][{}]", (argument_count - 1) / 4, (argument_count - 1) % 4)
    };
    for ShaderPart { body, size_count, bindings } in parts {
        let operands =
            bindings.operands.iter().map(|pages| pages.iter().map(locate_page).collect());
        let status = bindings.status.iter().map(locate_page).collect();
        let operands: Vec<Vec<_>> = operands.chain([status]).collect();
        let mut writer = BodyWriter::new(capabilities, &operands);
        let [first, end, check] = [(); 3].map(|()| take_argument());
        writer.write_line(format_args!(
            "if global_block < {end} {{\nlet block = i32(global_block - {first});\nlet check = {check};"
        ));
        for index in 0..bindings.operands.len() {
            writer.write_line(format_args!("let o{index} = {};", take_argument()));
        }
        for index in 0..*size_count {
            writer.write_line(format_args!("let a{index} = i32({});", take_argument()));
        }
        for (key, word) in bindings.key.iter().flat_map(|key| (0..4).map(move |word| (key, word))) {
            let value = locate_page(key).format_load(&format!("{word}u"));
            writer.write_line(format_args!("let key{word} = {value};"));
        }
        if let Some(status) = bindings.status.as_ref().filter(|_| bindings.is_guarded) {
            let words = ["0u", "1u"].map(|word| locate_page(status).format_load(word));
            let mut flags = format!("i32({})", words.join(" | "));
            if has_barrier(&body.statements) {
                flags = writer.declare_uniform(flags);
            }
            writer.write_line(format_args!("if {flags} != 0i {{ return; }}"));
        }
        writer.write_statements(&body.statements);
        shared_bytes = shared_bytes.max(body.shared_bytes * writer.shared_expansion);
        branches.push(writer.code + "}");
    }

    let mut code = String::new();
    for (binding, usage) in uses.iter().enumerate() {
        let access = if usage.min_store_size.is_some() { "read_write" } else { "read" };
        let element = match usage.select_kind() {
            BindingKind::Words => "u32",
            BindingKind::Vectors => "vec4u",
            BindingKind::Atomics => "atomic<u32>",
        };
        code += &format!(
            "@group(0) @binding({binding}) var<storage, {access}> b{binding}: array<{element}>;\n"
        );
    }
    code += &format!(
        "@group(0) @binding({binding_count}) var<uniform> arguments: array<vec4u, {}>;
var<workgroup> shared_words: array<u32, {}>;
var<workgroup> uniform_value: i32;
var<private> zero: u32;
@compute @workgroup_size({block_size})
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_id) local_id: vec3u) {{
zero = arguments[0][0];
let thread = i32(local_id.x);
let global_block = id.y * {GRID_WIDTH}u + id.x;
{}
}}
",
        usize::div_ceil(argument_count, 4),
        shared_bytes.div_ceil(4).max(1),
        branches.join(" else ")
    );
    library::link_functions(&mut code, capabilities);
    ShaderSource { code, is_written: uses.iter().map(|x| x.min_store_size.is_some()).collect() }
}

pub(super) fn stores_to_operand(body: &KernelBody, operand: usize) -> bool {
    let is_store = |x| matches!(x, &Statement::Store { array, .. } if array.memory == Memory::Operand(operand));
    flatten_statements(&body.statements).into_iter().any(is_store)
}

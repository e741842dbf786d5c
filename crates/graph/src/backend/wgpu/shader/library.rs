//! Links a shader with the functions that it calls.

use std::sync::LazyLock;

use rustc_hash::{FxHashMap, FxHashSet};
use tensor_core::DType::{F32, F64};

use super::math::build_function;
use super::statements::BodyWriter;
use super::values::get_type_name;
use crate::backend::wgpu::adapter::Capabilities;

type Definitions = FxHashMap<&'static str, &'static str>;

static PRELUDE: LazyLock<Definitions> =
    LazyLock::new(|| split_functions(include_str!("prelude.wgsl")));
static NATIVE_F64: LazyLock<Definitions> =
    LazyLock::new(|| split_functions(include_str!("native_f64.wgsl")));
static EMULATED_F64: LazyLock<Definitions> =
    LazyLock::new(|| split_functions(include_str!("emulated_f64.wgsl")));

/// Returns the definition of each function of `source` after its keyword, by name.
fn split_functions(source: &'static str) -> Definitions {
    let split =
        |text: &'static str| Some((text.split_once('(')?.0, &text[..text.find("\n}")? + 2]));
    source.split("\nfn ").skip(1).filter_map(split).collect()
}

/// Appends the functions that `source` calls, directly or not.
pub(super) fn link_functions(source: &mut String, capabilities: &Capabilities) {
    let f64_functions = if capabilities.has_f64 { &*NATIVE_F64 } else { &*EMULATED_F64 };
    let (mut scanned_len, mut visited) = (0, FxHashSet::default());
    while scanned_len < source.len() {
        let mut definitions = String::new();
        for text in source[scanned_len..].split('(') {
            let name = text.rsplit(|x: char| !x.is_ascii_alphanumeric() && x != '_').next();
            let Some(name) = name.filter(|&name| !visited.contains(name)) else { continue };
            visited.insert(name.to_owned());
            let definition = PRELUDE.get(name).or(f64_functions.get(name)).map(|&x| x.to_owned());
            if let Some(definition) = definition.or_else(|| render_function(name, capabilities)) {
                definitions += &format!("fn {definition}\n");
            }
        }
        scanned_len = source.len();
        *source += &definitions;
    }
    if visited.contains("to_native") || visited.contains("from_native") {
        source.insert_str(0, "enable wgpu_f64;\n");
    }
    // Browsers require this directive, and naga rejects it. They also cannot prove that a shuffle's
    // threads are converged.
    if cfg!(target_family = "wasm") && visited.contains("subgroupShuffleXor") {
        source.insert_str(0, "enable subgroups;\ndiagnostic(off, subgroup_uniformity);\n");
    }
}

/// Renders the function of `math.rs` with a `name` such as `f32_exp`, if there is one.
fn render_function(name: &str, capabilities: &Capabilities) -> Option<String> {
    let (dtype_name, op_name) = name.split_once('_')?;
    let dtype = [F32, F64].into_iter().find(|dtype| dtype.to_string() == dtype_name)?;
    let (body, result) = build_function(op_name, dtype)?;
    let ty = get_type_name(dtype.into());
    let parameters =
        ["a0", "a1"][..body.parameter_count].iter().map(|name| format!("{name}: {ty}"));
    let parameters = parameters.collect::<Vec<_>>().join(", ");
    let mut writer = BodyWriter::new(capabilities, &[]);
    writer.write_statements(&body.statements);
    let result = super::values::format_atom(result);
    Some(format!("{name}({parameters}) -> {ty} {{\n{}return {result};\n}}", writer.code))
}

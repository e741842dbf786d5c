//! Tests each operator on small inputs. The expected outputs are derived from the specification, or
//! come from ONNX Runtime.

use tensor_core::Tensor;

use super::{are_all_close, compile_model, run_model, text};

/// One node with its inputs and outputs.
pub(super) struct OperatorCase {
    pub(super) opset: i64,
    node: &'static str,
    pub(super) inputs: Vec<Tensor>,
    outputs: Vec<Tensor>,
}

impl OperatorCase {
    /// Returns the model's text. If `symbolic`, each dim above 1 of the first input is a symbol.
    pub(super) fn to_model_text(&self, symbolic: bool) -> String {
        let declare = |(name, x): (char, &Tensor)| {
            let format_dim = |(axis, &len): (usize, &usize)| match len {
                2.. if symbolic && name == 'a' => format!("n{axis}"),
                _ => len.to_string(),
            };
            let shape: Vec<_> = x.shape().iter().enumerate().map(format_dim).collect();
            format!("{name}: {}({}); ", x.dtype(), shape.join(","))
        };
        let inputs: String = ('a'..).zip(&self.inputs).map(declare).collect();
        let outputs: String = (0..self.outputs.len()).map(|i| format!("y{i} ")).collect();
        format!("{inputs}{outputs}= {}", self.node)
    }
}

pub(super) fn load_cases() -> impl Iterator<Item = OperatorCase> {
    let mut opset = 0;
    let files = [include_str!("operators.txt"), include_str!("peer.txt")];
    files.into_iter().flat_map(str::lines).filter_map(move |line| {
        opset = line.strip_prefix("opset ").map_or(opset, |number| number.parse().unwrap());
        let [node, inputs, outputs] = line.split('|').collect::<Vec<_>>().try_into().ok()?;
        let case = || OperatorCase {
            opset,
            node,
            inputs: text::parse_tensors(inputs),
            outputs: text::parse_tensors(outputs),
        };
        (!line.starts_with('#')).then(case)
    })
}

#[test]
fn operators_match_specification_with_static_and_symbolic_dims() {
    assert!(load_cases().count() > 150);
    let mut failures = Vec::new();
    for case in load_cases() {
        for text in [case.to_model_text(false), case.to_model_text(true)] {
            let model = text::parse_model(case.opset, &text);
            match compile_model(&model)
                .and_then(|program| Ok(run_model(&model, &program, &case.inputs)?))
            {
                Ok(actual) if are_all_close(&actual, &case.outputs) => {}
                Ok(actual) => {
                    failures.push(format!("{text}: {actual:?}, expected {:?}", case.outputs))
                }
                Err(error) => failures.push(format!("{text}: {error}")),
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

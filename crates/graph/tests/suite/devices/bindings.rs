//! Kernels that exceed a GPU's limits on the number and the size of its bindings.

use tensor_graph::prelude::*;

use super::{GraphFixture, get_test_device};
use crate::support::{assert_error_contains, to_f64_vec};

#[test]
fn one_kernel_can_read_and_write_many_parameters() {
    let (g, mut params) = (Graph::new(), Params::new());
    let values: Vec<_> = (0..40)
        .map(|index| {
            let value = Tensor::full(F32, [5], index).unwrap();
            g.parameter(&params.insert(&format!("p{index}"), value, ParamKind::State).unwrap())
        })
        .collect();
    let total = values[1..].iter().fold(values[0], |sum, &value| sum + value);
    let update = values.iter().fold(Update::new(), |update, &x| update.assign(x, x + total));
    let mut runner = g.program([total]).with(update).compile().unwrap().runner();
    for expected in [780.0, 41.0 * 780.0] {
        assert_eq!(to_f64_vec(&runner.step(&mut params, NO_INPUTS).unwrap()[0]), [expected; 5]);
    }
    assert_eq!(to_f64_vec(&params.value("p7").unwrap()), [7.0 + 42.0 * 780.0; 5]);
}

#[test]
fn concurrent_stores_to_one_word_keep_all_bytes() {
    let t = GraphFixture::new();
    let parts = [3, 1, 6].map(|len| t.add_random_input(I8, &[7, len]));
    t.assert_matches_interpreter(&[
        t.g.concat(parts.map(|x| x + 1), 1),
        parts[2].transpose(0, 1).greater(0),
    ]);
}

#[test]
#[ignore = "takes 400 MB"]
fn tensor_can_exceed_one_binding() {
    let (g, mut params, len) = (Graph::new(), Params::new(), (1 << 25) + 4096);
    let marked = [0, (1 << 25) - 1, 1 << 25, len as i64 - 1];
    let table = g.parameter(&params.add("table", I32, [len], Init::Zeros).unwrap());
    let rows = g.constant(&Tensor::from_slice(&marked, [4]).unwrap());
    let update = Update::new().assign(table, table + g.arange(I32, len));
    let mut runner = g.program([table.take(0, rows)]).with(update).compile().unwrap().runner();
    runner.step(&mut params, NO_INPUTS).unwrap();
    let outputs = runner.step(&mut params, NO_INPUTS).unwrap();
    assert_eq!(to_f64_vec(&outputs[0]), marked.map(|row| row as f64));
    let table = params.value("table").unwrap();
    assert_eq!(
        to_f64_vec(&table.narrow(0, (1 << 25) - 1, 2).unwrap()),
        [67_108_862.0, 67_108_864.0]
    );
}

#[test]
#[ignore = "needs a wgpu adapter"]
fn exceeded_limits_leave_parameters_unchanged() {
    let (g, mut params) = (Graph::new(), Params::new());
    let total = g.parameter(&params.add("total", F32, [], Init::Zeros).unwrap());
    let x = g.input("x", F32, shape!["n"]);
    let outer = x.unsqueeze(0) * x.unsqueeze(1);
    let [mut reducing, mut storing] = [outer.max(..), outer.cumsum(1).max(..)].map(|value| {
        let program = g.program([total]).with(Update::new().assign(total, total + value));
        program.device(get_test_device()).compile().unwrap().runner()
    });
    let [small, large] = [2, 1 << 20].map(|len| Tensor::ones(F32, [len]).unwrap());
    reducing.step(&mut params, [("x", &small)]).unwrap();
    assert_error_contains(reducing.step(&mut params, [("x", &large)]), &["32-bit indices"]);
    assert_error_contains(
        storing.step(&mut params, [("x", &large)]),
        &["out of memory", "smaller batch"],
    );
    storing.step(&mut params, [("x", &small)]).unwrap();
    assert_eq!((params.steps(), to_f64_vec(&params.value("total").unwrap())), (2, vec![3.0]));
}

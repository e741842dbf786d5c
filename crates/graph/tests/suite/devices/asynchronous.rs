//! Runs that are awaited.

use std::pin::pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};

use tensor_graph::prelude::*;

use super::get_test_device;
use super::state::{build_classifier, iter_batch_inputs, make_batch};
use crate::support::assert_error_contains;

struct ChannelWaker(mpsc::Sender<()>);

impl Wake for ChannelWaker {
    fn wake(self: Arc<Self>) {
        _ = self.0.send(());
    }
}

/// Polls `future` only when it has been woken.
fn block_on<T>(future: impl Future<Output = T> + Send) -> T {
    let (mut future, (sender, wakeups)) = (pin!(future), mpsc::channel());
    let waker = Waker::from(Arc::new(ChannelWaker(sender)));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(value) => return value,
            Poll::Pending => wakeups.recv().unwrap(),
        }
    }
}

#[test]
fn awaited_steps_are_bit_identical_to_blocking_steps() {
    let mut params = Params::seeded(2);
    let (mut runner, mut awaited) = (build_classifier(&mut params).runner(), params.clone());
    block_on(get_test_device().open()).unwrap();
    for label in [0, 3, 1] {
        let (batch, invalid) = (make_batch(4, label), make_batch(4, 9));
        let expected = runner.step(&mut params, iter_batch_inputs(&batch)).unwrap();
        let inputs = [("x", &invalid[0].1), ("y", &invalid[1].1)];
        assert_error_contains(block_on(runner.step_async(&mut awaited, inputs)), &["index 9"]);
        let inputs = [("x", &batch[0].1), ("y", &batch[1].1)];
        assert_eq!(block_on(runner.step_async(&mut awaited, inputs)).unwrap(), expected);
    }
    block_on(awaited.download_async()).unwrap();
    assert_eq!((awaited.steps(), awaited.values().unwrap()), (3, params.values().unwrap()));
}

#[test]
fn dropped_step_is_counted_if_it_takes_effect() {
    let (g, mut params) = (Graph::new(), Params::new());
    let count = g.parameter(&params.add("count", I32, [], Init::Zeros).unwrap());
    let update = Update::new().assign(count, count + 1);
    let mut runner = g.program([count]).with(update).compile().unwrap().runner();
    _ = pin!(runner.step_async(&mut params, NO_INPUTS))
        .poll(&mut Context::from_waker(Waker::noop()));
    let count = block_on(runner.run_async(&params, NO_INPUTS)).unwrap()[0].item::<i32>().unwrap();
    assert_eq!(count as u64, params.steps());
}

#[test]
fn device_tensor_can_be_awaited() {
    let tensor = Tensor::from_vec(vec![1_u8, 2, 3, 4, 5, 6, 7], [7]).unwrap();
    let rows = DeviceTensor::upload(&tensor, get_test_device()).unwrap().rows(1..6).unwrap();
    assert_eq!(block_on(rows.download_async()).unwrap(), tensor.narrow(0, 1, 5).unwrap());
}

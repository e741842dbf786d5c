//! The data loader, and image augmentation.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tensor_graph::data::{DataLoader, Dataset, Sample, augment};
use tensor_graph::prelude::*;
use tensor_graph::{Batch, Error, Result};

use crate::support::{assert_close, assert_error_contains};

/// Returns samples with their `index`, and a random number as `noise`.
fn create_noisy_dataset(len: i64) -> impl Dataset<Item = Sample> {
    (0..len).collect::<Vec<_>>().map(|index, rng| {
        Ok(Sample::new()
            .with("index", Tensor::scalar(index))
            .with("noise", Tensor::scalar(rng.next_u64() as i64)))
    })
}

fn collect_values(batches: impl Iterator<Item = Result<Batch>>, name: &str) -> Vec<Vec<i64>> {
    batches.map(|batch| batch.unwrap().get(name).unwrap().to_vec().unwrap()).collect()
}

#[test]
fn batches_depend_only_on_seed_and_step() -> Result<()> {
    let loader = DataLoader::new(create_noisy_dataset(10), 4)?.shuffled(3);
    let noise = collect_values(loader.clone().workers(0).steps(0..9), "noise");
    assert_eq!(
        collect_values(loader.clone().workers(3).prefetch(1).steps(4..9), "noise"),
        noise[4..]
    );
    assert_eq!(noise.concat().into_iter().collect::<BTreeSet<_>>().len(), 30);

    let indices = Tensor::from_fn([10], |index| index as i64)?;
    let expected =
        collect_values(Batches::new([("index", &indices)], 4)?.shuffled(3).steps(0..9), "index");
    assert_eq!(collect_values(loader.steps(0..9), "index"), expected);
    let of_tensors = DataLoader::new(Batch::new([("index", &indices)])?, 4)?.drop_last(true);
    assert_eq!(collect_values(of_tensors.epoch(1), "index"), [[0, 1, 2, 3], [4, 5, 6, 7]]);
    Ok(())
}

#[test]
fn shards_partition_each_step_and_none_is_empty() -> Result<()> {
    let load_shard = |len, rank| -> Result<_> {
        Ok(collect_values(
            DataLoader::new(create_noisy_dataset(len), 2)?.shard(rank, 3)?.epoch(0),
            "index",
        ))
    };
    for (rank, expected) in
        [[vec![0, 1], vec![6]], [vec![2, 3], vec![7]], [vec![4, 5], vec![8, 9]]].iter().enumerate()
    {
        assert_eq!(load_shard(10, rank)?, expected);
        assert_eq!(load_shard(7, rank)?[1], [6]);
    }
    assert_error_contains(load_shard(10, 3), &["`rank`", "got 3"]);
    Ok(())
}

#[test]
fn buckets_group_similar_lengths_and_keep_every_sample() -> Result<()> {
    let loader = DataLoader::new(create_noisy_dataset(41), 4)?.shuffled(1);
    assert_error_contains(loader.clone().bucket_by_length([1]), &["`lengths`", "41"]);
    let batches = collect_values(loader.bucket_by_length(0..41)?.epoch(0), "index");
    // One sample is left for the last batch, so a batch can span one gap.
    assert!(
        batches.iter().all(|batch| batch.is_sorted() && batch[batch.len() - 1] - batch[0] <= 4)
    );
    assert!(!batches[..10].is_sorted());
    assert!(batches.concat().into_iter().collect::<BTreeSet<_>>().into_iter().eq(0..41));
    Ok(())
}

#[test]
fn collation_pads_only_named_tensors() -> Result<()> {
    let sequences = vec![vec![1_i64], vec![2, 3, 4]]
        .map(|ids, _| Ok(Sample::new().with("ids", Tensor::from_slice(&ids, [ids.len()])?)));
    let loader = DataLoader::new(sequences, 2)?;
    let load_first = |loader: DataLoader| loader.epoch(0).next().unwrap();
    assert_error_contains(load_first(loader.clone()), &["`ids`", "sample 1", "`pad`"]);
    assert_error_contains(load_first(loader.clone().pad("idz", 0)), &["idz"]);
    assert_error_contains(load_first(loader.clone().pad("ids", 0.5)), &["cannot pad `ids`"]);
    let padded = loader.pad("ids", -100).pad_to_multiple_of(2);
    assert_eq!(collect_values(padded.epoch(0), "ids"), [[1, -100, -100, -100, 2, 3, 4, -100]]);
    Ok(())
}

#[test]
fn loading_is_lazy_and_reports_errors_and_panics_in_order() -> Result<()> {
    let load_count = Arc::new(AtomicUsize::new(0));
    let counter = load_count.clone();
    let dataset = (0..1000).collect::<Vec<_>>().map(move |index, _| {
        counter.fetch_add(1, Ordering::Relaxed);
        assert_ne!(index, 500, "a bug in the transform");
        if index == 1 { Err(Error::other("corrupt sample")) } else { Ok(Sample::new()) }
    });
    let loader = DataLoader::new(dataset, 1)?.workers(2);
    let results: Vec<_> = loader.steps(0..u64::MAX).take(3).map(|batch| batch.is_ok()).collect();
    assert_eq!(results, [true, false, true]);
    assert!(load_count.load(Ordering::Relaxed) <= 3 + 2 * 2);
    let iterate = std::panic::AssertUnwindSafe(|| loader.steps(499..510).count());
    assert!(std::panic::catch_unwind(iterate).is_err());
    Ok(())
}

#[test]
fn random_split_is_disjoint_and_complete() -> Result<()> {
    let [training, test] = (0..10).collect::<Vec<_>>().random_split(0.25, 1)?;
    assert_eq!((training.len(), test.len()), (7, 3));
    let all = training.items().chain(test.items()).collect::<Result<BTreeSet<_>>>()?;
    assert!(all.into_iter().eq(0..10));
    assert_error_contains(test.load(3, &mut Rng::seeded(0)), &["`index`", "got 3"]);
    assert_error_contains(vec![1, 2].random_split(f64::NAN, 1), &["`test_fraction`"]);
    Ok(())
}

#[test]
fn augmentation_covers_every_crop_and_flip() -> Result<()> {
    let (image, rng) = (Tensor::from_vec(vec![1_u8, 2], [1, 1, 2])?, &mut Rng::seeded(0));
    let mut collect_outcomes = |augment: &dyn Fn(&mut Rng) -> Result<Tensor>| {
        (0..60).map(|_| augment(rng).unwrap().to_vec::<u8>().unwrap()).collect::<BTreeSet<_>>()
    };
    assert_eq!(
        collect_outcomes(&|rng| augment::random_flip(&image, rng)),
        [vec![1, 2], vec![2, 1]].into()
    );
    let crops = collect_outcomes(&|rng| augment::random_crop(&image, [1, 2], 1, rng));
    assert_eq!(crops, [vec![0, 0], vec![0, 1], vec![1, 2], vec![2, 0]].into());
    // Half of the area is one pixel, which is then enlarged.
    let resized =
        collect_outcomes(&|rng| augment::random_resized_crop(&image, [2, 2], 0.5..=0.5, rng));
    assert_eq!(resized, [vec![1; 4], vec![2; 4]].into());

    let channels = Tensor::from_vec(vec![51_u8, 255], [2, 1, 1])?;
    assert_close(&augment::normalize(&channels, &[0.4, 0.5], &[0.1, 0.25])?, &[-2.0, 2.0], 1e-6);
    assert_error_contains(
        augment::normalize(&channels, &[0.5], &[0.5]),
        &["one value per channel"],
    );
    assert_error_contains(augment::center_crop(&image, [2, 2]), &["`size`", "[1, 2]"]);
    Ok(())
}

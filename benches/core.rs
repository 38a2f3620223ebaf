//! Micro-benchmarks of the core on one thread, without Python. Run them with `cargo bench`.

use std::sync::{Arc, LazyLock};

use divan::Bencher;
use divan::counter::ItemsCount;
use gold::align::align_row;
use gold::atoms::Atoms;
use gold::kernel::{Chunk, MergedLoss, Pairing, PrefixLoss, Terms, Tokens, row_statistics};
use gold::matches::match_ids;
use gold::vocabulary::{Kind, Vocabulary};

const WIDTH: usize = 128_000;
const SHARED: usize = 100_000;
const ROWS: usize = 32;

/// Both sides spell the same first `SHARED` numbers. Their other tokens add a letter of their own.
static VOCABULARIES: LazyLock<[Vocabulary; 2]> = LazyLock::new(|| {
    ["s", "t"].map(|letter| {
        let spelling =
            |id| if id < SHARED { format!("{id}") } else { format!("{}{letter}", id - SHARED) };
        let mut tokens =
            Vec::from_iter((0..WIDTH).map(|id| (Kind::Piece, spelling(id).into_bytes())));
        fastrand::Rng::with_seed(letter.as_bytes()[0].into()).shuffle(&mut tokens);
        Vocabulary::new(tokens)
    })
});

fn main() {
    divan::main();
}

/// The same text on both sides.
fn text(tokens: usize) -> [Vec<u32>; 2] {
    let matches = match_ids(&VOCABULARIES[0], &VOCABULARIES[1]);
    [0, 1].map(|side| matches.iter().cycle().take(tokens).map(|pair| pair[side]).collect())
}

/// Bell-shaped, and wider for a higher seed, since equal shapes are the hard case of `uld`.
fn logits(seed: u64) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..ROWS * WIDTH)
        .map(|_| (5.0 + seed as f32) * (random.f32() + random.f32() + random.f32()))
        .collect()
}

#[divan::bench(args = [true, false])]
fn align(bencher: Bencher, agreeing: bool) {
    let [student, mut teacher] = text(10_000);
    if !agreeing {
        teacher.reverse();
    }
    let [ours, theirs] = &*VOCABULARIES;
    bencher
        .counter(ItemsCount::new(student.len()))
        .bench(|| align_row(ours, theirs, &student, &teacher));
}

#[divan::bench(sample_count = 5)]
fn atoms() -> Atoms {
    Atoms::new(VOCABULARIES.each_ref(), [WIDTH; 2], [false; 2])
}

fn time_kernel(bencher: Bencher, teacher: &[f32], run: impl Fn(Chunk<f32>) -> Terms) {
    let ids = text(ROWS).map(|ids| Vec::from_iter(ids.into_iter().map(i64::from)));
    let groups = Vec::from_iter((0..ROWS).map(|row| [row, row + 1, row, row + 1]));
    let student = logits(1);
    bencher.counter(ItemsCount::new(ROWS)).with_inputs(|| student.clone()).bench_local_refs(
        |logits| {
            run(Chunk {
                student: Tokens { logits, width: WIDTH, ids: &ids[0] },
                teacher: Tokens { logits: teacher, width: WIDTH, ids: &ids[1] },
                groups: &groups,
                continues: &std::array::from_fn::<_, ROWS, _>(|row| row > 0),
                group_weights: &[1.0; ROWS],
                token_weights: &[0.0; ROWS],
                needs_gradient: true,
            })
        },
    );
}

#[divan::bench(args = ["jsd", "uld", "uld, near-identical", "hybrid"], sample_count = 10)]
fn merged(bencher: Bencher, case: &str) {
    let matches = match_ids(&VOCABULARIES[0], &VOCABULARIES[1]);
    let matches = Vec::from_iter(matches.iter().map(|pair| pair.map(|id| id as usize)));
    let pairing = match case {
        "jsd" => Pairing::by_id([WIDTH; 2], None),
        "hybrid" => Pairing::by_matches([WIDTH; 2], &matches, [0.8, 0.2]),
        _ => Pairing::by_matches([WIDTH; 2], &[], [0.0, 1.0]),
    };
    let loss = MergedLoss {
        pairing: pairing.unwrap(),
        beta: 0.5,
        temperatures: [1.0; 2],
        bayesian: false,
    };
    let mut teacher = logits(2);
    if case.ends_with("near-identical") {
        teacher.iter_mut().zip(logits(1)).for_each(|(noise, logit)| *noise = logit + 1e-4 * *noise);
    }
    time_kernel(bencher, &teacher, |chunk| loss.run(chunk, 1).unwrap());
}

#[divan::bench(sample_count = 10)]
fn prefix(bencher: Bencher) {
    let loss = PrefixLoss::new(Arc::new(atoms()), 0.0, [1.0; 2]);
    time_kernel(bencher, &logits(2), |chunk| loss.run(chunk, 1).unwrap());
}

#[divan::bench(sample_count = 10)]
fn statistics(bencher: Bencher) {
    let (logits, matched) = (logits(1), vec![true; WIDTH]);
    let tokens = Tokens { logits: &logits[..], width: WIDTH, ids: &[0; ROWS] };
    bencher.counter(ItemsCount::new(ROWS)).bench(|| row_statistics(&tokens, &matched, 1));
}

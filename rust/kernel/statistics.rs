//! What the metrics need from each row of logits, at temperature 1.

use multiversion::multiversion;

use super::chunk::Tokens;
use super::real::{Real, max, sum};
use crate::error::Result;
use crate::parallel;

const BLOCK: usize = 1024;

/// For each row: −ln P(token), the probability of the `matched` ids, and the likeliest id.
pub fn row_statistics<T: Real>(
    tokens: &Tokens<'_, &[T]>,
    matched: &[bool],
    threads: usize,
) -> Result<Vec<[f64; 3]>> {
    tokens.check(tokens.logits.len(), matched.len(), "model")?;
    let rows = tokens.logits.chunks(tokens.width).zip(tokens.ids).collect();
    Ok(parallel::map(threads, rows, || (), |_, (row, &id)| describe(row, id as usize, matched)))
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn describe<T: Real>(row: &[T], token: usize, matched: &[bool]) -> [f64; 3] {
    let (mut peak, mut peak_block) = (T::neg_infinity(), 0);
    for (block, logits) in row.chunks(BLOCK).enumerate() {
        let greatest = max(logits);
        if greatest > peak {
            (peak, peak_block) = (greatest, block * BLOCK);
        }
    }
    let likeliest =
        peak_block + row[peak_block..].iter().position(|&logit| logit == peak).unwrap_or(0);

    let (mut total, mut matched_total) = (0.0, 0.0);
    let (mut all, mut some) = ([T::zero(); BLOCK], [T::zero(); BLOCK]);
    for (logits, matched) in row.chunks(BLOCK).zip(matched.chunks(BLOCK)) {
        let len = logits.len();
        let (all, some, matched) = (&mut all[..len], &mut some[..len], &matched[..len]);
        for i in 0..len {
            all[i] = (logits[i] - peak).exp_fast();
            some[i] = if matched[i] { all[i] } else { T::zero() };
        }
        total += sum(all);
        matched_total += sum(some);
    }
    [total.ln() - (row[token] - peak).wide(), matched_total / total, likeliest as f64]
}

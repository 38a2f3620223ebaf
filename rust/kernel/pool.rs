//! Sums masses by class in log space, and takes gradients back through the sum.

use multiversion::multiversion;

use super::real::{Real, resized};

/// Stands in for ln 0, so that a masked logit leaves every difference finite.
pub const LOG_ZERO: f64 = -1e30;
/// A sum below this may have lost members to underflow.
const SMALLEST_SAFE_SUM: f64 = 1e-28;

#[derive(Default)]
pub struct Pool<T> {
    /// The logarithm of each mass, none far above zero.
    pub logs: Vec<T>,
    weights: Vec<T>,
    sums: Vec<f64>,
    peaks: Vec<T>,
}

impl<T: Real> Pool<T> {
    /// Writes the logarithm of each class's total. Those in `dropped` get −∞; all others need a member.
    pub fn forward(&mut self, classes: &[u32], dropped: &[usize], pooled: &mut [T]) {
        let count = pooled.len();
        let weights = resized(&mut self.weights, self.logs.len());
        exponentiate(&mut self.logs, weights);
        accumulate(weights, classes, count, dropped, &mut self.sums);
        if !take_logarithms(&self.sums, pooled) {
            // Measure each class against its own largest member, which cannot underflow.
            let peaks = resized(&mut self.peaks, count);
            peaks.fill(T::of(LOG_ZERO));
            for (&log, &class) in self.logs.iter().zip(classes) {
                let peak = &mut peaks[class as usize];
                *peak = if log > *peak { log } else { *peak };
            }
            for (log, &class) in self.logs.iter_mut().zip(classes) {
                *log = *log - peaks[class as usize];
            }
            exponentiate(&mut self.logs, weights);
            accumulate(weights, classes, count, dropped, &mut self.sums);
            take_logarithms(&self.sums, pooled);
            pooled.iter_mut().zip(&*peaks).for_each(|(log, &peak)| *log = *log + peak);
        }
        dropped.iter().for_each(|&class| pooled[class] = T::neg_infinity());
    }

    /// From the gradient in the pooled logarithms, which it overwrites, to that in `logs`.
    pub fn backward(&mut self, classes: &[u32], gradient: &mut [T]) -> &mut [T] {
        divide(gradient, &self.sums);
        let weights = &mut self.weights[..classes.len()];
        for (weight, &class) in weights.iter_mut().zip(classes) {
            *weight = (*weight * gradient[class as usize]).flushed();
        }
        weights
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn exponentiate<T: Real>(logs: &mut [T], weights: &mut [T]) {
    for (log, weight) in logs.iter_mut().zip(weights) {
        *log = if *log < T::of(LOG_ZERO) { T::of(LOG_ZERO) } else { *log };
        *weight = log.exp_fast();
    }
}

fn accumulate<T: Real>(
    weights: &[T],
    classes: &[u32],
    count: usize,
    dropped: &[usize],
    sums: &mut Vec<f64>,
) {
    sums.clear();
    sums.resize(count, 0.0);
    for (&weight, &class) in weights.iter().zip(classes) {
        sums[class as usize] += weight.wide();
    }
    dropped.iter().for_each(|&class| sums[class] = 1.0);
}

/// Returns whether every sum was large enough to trust.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn take_logarithms<T: Real>(sums: &[f64], logs: &mut [T]) -> bool {
    let mut unsafe_sums = 0u32;
    for (&sum, log) in sums.iter().zip(logs) {
        let sum = T::of(sum);
        unsafe_sums += u32::from(sum < T::of(SMALLEST_SAFE_SUM));
        *log = if sum.is_nan() { sum } else { sum.ln_fast() };
    }
    unsafe_sums == 0
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn divide<T: Real>(values: &mut [T], sums: &[f64]) {
    for (value, &sum) in values.iter_mut().zip(sums) {
        *value = *value / T::of(sum);
    }
}

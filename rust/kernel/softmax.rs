//! The softmax of one row, and gradients of log-probabilities.

use multiversion::multiversion;

use super::real::{Real, max, resized, sum};

/// What turns a row's logits into probabilities at some temperature.
#[derive(Clone, Copy)]
pub struct Normalizer<T> {
    max: T,
    inverse_temperature: T,
    total: f64,
}

impl<T: Real> Normalizer<T> {
    #[inline(always)]
    fn shift(&self, logit: T) -> T {
        (logit - self.max) * self.inverse_temperature
    }

    pub fn log_probability(&self, logit: T) -> f64 {
        self.shift(logit).wide() - self.total.ln()
    }

    /// ln Σ exp of the tempered logits.
    pub fn log_total(&self) -> f64 {
        self.max.wide() * self.inverse_temperature.wide() + self.total.ln()
    }
}

/// A non-negative vector held twice: as `scale · weights` and as `exp(shift + logs)`.
///
/// The logarithms stay exact where the values underflow.
#[derive(Clone, Copy)]
pub struct Masses<'a, T> {
    pub weights: &'a [T],
    pub logs: &'a [T],
    pub scale: T,
    pub shift: T,
}

impl<T: Real> Masses<'_, T> {
    pub fn split_at(self, middle: usize) -> (Self, Self) {
        let (weights, logs) = (self.weights.split_at(middle), self.logs.split_at(middle));
        (
            Self { weights: weights.0, logs: logs.0, ..self },
            Self { weights: weights.1, logs: logs.1, ..self },
        )
    }

    #[inline(always)]
    pub fn values(self) -> impl Iterator<Item = T> {
        self.weights.iter().map(move |&weight| weight * self.scale)
    }
}

/// Reused buffers that hold the latest row given to [`Softmax::fill`].
#[derive(Default)]
pub struct Softmax<T> {
    weights: Vec<T>,
    logs: Vec<T>,
    len: usize,
}

impl<T: Real> Softmax<T> {
    /// Exponentiates `logits`, rearranged by the permutation `order` if there is one.
    pub fn fill(&mut self, logits: &[T], order: Option<&[u32]>, temperature: f64) -> Normalizer<T> {
        let logs = self.logits(logits.len());
        match order {
            Some(order) => gather(logits, order, logs),
            None => logs.copy_from_slice(logits),
        }
        self.normalize(temperature)
    }

    /// Room for a row that is computed in place, before [`Softmax::normalize`].
    pub fn logits(&mut self, len: usize) -> &mut [T] {
        self.len = len;
        resized(&mut self.logs, len)
    }

    pub fn normalize(&mut self, temperature: f64) -> Normalizer<T> {
        let logs = &mut self.logs[..self.len];
        let inverse_temperature = T::of(temperature.recip());
        let normalizer = Normalizer { max: max(logs), inverse_temperature, total: 1.0 };
        let weights = resized(&mut self.weights, self.len);
        exponentiate(normalizer, logs, weights);
        Normalizer { total: sum(weights), ..normalizer }
    }

    /// The probabilities, times `exp(log_factor)`.
    pub fn masses(&self, normalizer: Normalizer<T>, log_factor: f64) -> Masses<'_, T> {
        Masses {
            weights: &self.weights[..self.len],
            logs: &self.logs[..self.len],
            scale: T::of(log_factor.exp() / normalizer.total),
            shift: T::of(log_factor - normalizer.total.ln()),
        }
    }
}

pub fn gather<T: Real>(values: &[T], indices: &[u32], gathered: &mut [T]) {
    for (slot, &index) in gathered.iter_mut().zip(indices) {
        *slot = values[index as usize];
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn exponentiate<T: Real>(normalizer: Normalizer<T>, logs: &mut [T], weights: &mut [T]) {
    for (log, weight) in logs.iter_mut().zip(weights) {
        *log = normalizer.shift(*log);
        *weight = log.exp_fast();
    }
}

/// Overwrites `row` with the gradient of Σ coefficient · −ln P(token) over up to two temperatures.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
pub fn write_surprisal_gradient<T: Real>(
    row: &mut [T],
    token: usize,
    parts: [Option<(Normalizer<T>, f64)>; 2],
) {
    let slope =
        |(part, coefficient): (Normalizer<T>, f64)| coefficient * part.inverse_temperature.wide();
    let scaled = |part: (Normalizer<T>, f64)| (part.0, T::of(slope(part) / part.0.total));
    match parts.map(|part| part.map(scaled)) {
        [None, None] => return row.fill(T::zero()),
        [Some((only, scale)), None] | [None, Some((only, scale))] => {
            for logit in row.iter_mut() {
                *logit = (only.shift(*logit).exp_fast() * scale).flushed();
            }
        }
        [Some(first), Some(second)] => {
            for logit in row.iter_mut() {
                let weights = (first.0.shift(*logit).exp_fast(), second.0.shift(*logit).exp_fast());
                *logit = (weights.0 * first.1 + weights.1 * second.1).flushed();
            }
        }
    }
    row[token] = row[token] - T::of(parts.into_iter().flatten().map(slope).sum());
}

/// Turns a gradient in the log-probabilities into one in the logits, times `factor`.
/// `total` is the sum of `gradient`.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
pub fn through_softmax<T: Real>(
    gradient: &mut [T],
    total: f64,
    weights: &[T],
    normalizer: Normalizer<T>,
    factor: f64,
) {
    let factor = T::of(factor) * normalizer.inverse_temperature;
    let mean = T::of(total / normalizer.total);
    for (entry, &weight) in gradient.iter_mut().zip(weights) {
        *entry = ((*entry - mean * weight) * factor).flushed();
    }
}

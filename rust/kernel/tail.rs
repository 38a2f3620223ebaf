//! Fills in a teacher's rows of which only some entries are known. `gold.loss.top_k` has the definition.

use multiversion::multiversion;

use super::real::{Real, max, resized, sum};
use crate::error::{Result, ensure};
use crate::parallel;

/// What every unlisted id gets, as a share of an even weight, so that no logarithm is infinite.
pub const TAIL_FLOOR: f64 = 1e-4;
const LEAST_WEIGHT: f64 = 1e-30;

pub struct Tail<'a> {
    /// For each student id, the teacher id that stands for its class, or the teacher's width if none does.
    pub carriers: &'a [i32],
    /// The same for each teacher id.
    pub owners: &'a [i32],
    pub temperatures: [f64; 2],
}

/// One of the teacher's rows. Its first entry is the realised token.
pub struct Listed<'a, T> {
    pub ids: &'a [i64],
    pub log_probabilities: &'a [T],
    pub log_tail: T,
    /// The logits that share out the tail. Without them, it is spread evenly.
    pub student: Option<&'a [T]>,
}

impl Tail<'_> {
    pub fn fill<T: Real>(
        &self,
        rows: Vec<Listed<T>>,
        dense: &mut [T],
        threads: usize,
    ) -> Result<()> {
        let width = self.owners.len();
        let within = |ids: &[i32], end: usize| ids.iter().all(|&id| (id as usize) < end);
        let fits = |row: &Listed<T>| {
            row.student.is_none_or(|logits| logits.len() == self.carriers.len())
                && row.ids.len() == row.log_probabilities.len()
                && !row.ids.is_empty()
                && row.ids.iter().all(|&id| (id as usize) < width)
        };
        ensure!(
            width > 0
                && dense.len() == rows.len() * width
                && within(self.carriers, width + 1)
                && within(self.owners, width)
                && rows.iter().all(fits),
            "the teacher's entries do not fit its {width} ids"
        );
        let tasks = rows.into_iter().zip(dense.chunks_mut(width)).collect();
        parallel::map(threads, tasks, Vec::new, |scratch, (listed, row)| {
            self.fill_row(&listed, row, scratch);
        });
        Ok(())
    }

    fn fill_row<T: Real>(&self, listed: &Listed<T>, row: &mut [T], scratch: &mut Vec<T>) {
        match listed.student {
            Some(logits) => self.weigh(logits, listed.ids, row, scratch),
            None => row.fill(T::one()),
        }
        listed.ids.iter().for_each(|&id| row[id as usize] = T::zero());
        to_logarithms(row, listed.log_tail - T::of(sum(row).max(LEAST_WEIGHT * TAIL_FLOOR).ln()));
        for (&id, &log) in listed.ids.iter().zip(listed.log_probabilities) {
            row[id as usize] = log;
        }
    }

    fn weigh<T: Real>(&self, logits: &[T], ids: &[i64], row: &mut [T], scratch: &mut Vec<T>) {
        let masses = resized(scratch, logits.len());
        let share =
            T::of(exponentiate(logits, T::of(self.temperatures[0].recip()), masses).recip());
        row.fill(T::zero());
        // A student whose output is not finite must not make the teacher's look so.
        if share.is_finite() {
            for (&carrier, &mass) in self.carriers.iter().zip(&*masses) {
                if let Some(weight) = row.get_mut(carrier as usize) {
                    *weight = *weight + mass * share;
                }
            }
        }
        ids.iter().for_each(|&id| row[self.owners[id as usize] as usize] = T::zero());
        if self.temperatures[1] != 1.0 {
            raise(row, T::of(self.temperatures[1]));
        }
        let even = (sum(row) / row.len() as f64).max(LEAST_WEIGHT);
        add_floor(row, self.owners, self.owners[ids[0] as usize], T::of(even));
    }
}

/// Returns the sum.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn exponentiate<T: Real>(logits: &[T], factor: T, masses: &mut [T]) -> f64 {
    let peak = max(logits);
    for (mass, &logit) in masses.iter_mut().zip(logits) {
        *mass = ((logit - peak) * factor).exp_fast().flushed();
    }
    sum(masses)
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn raise<T: Real>(weights: &mut [T], power: T) {
    for weight in weights {
        let raised = (weight.ln_fast() * power).exp_fast();
        *weight = if *weight > T::min_positive_value() { raised } else { T::zero() };
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn add_floor<T: Real>(weights: &mut [T], owners: &[i32], realised: i32, even: T) {
    let floor = even * T::of(TAIL_FLOOR);
    for (weight, &owner) in weights.iter_mut().zip(owners) {
        *weight = *weight + if owner == realised { even } else { floor };
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn to_logarithms<T: Real>(weights: &mut [T], shift: T) {
    for weight in weights {
        *weight = weight.ln_fast() + shift;
    }
}

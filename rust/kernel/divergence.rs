//! The generalised Jensen-Shannon divergence between vectors that need not sum to one.

use multiversion::multiversion;

use super::real::{Real, sum};
use super::softmax::Masses;

const BLOCK: usize = 1024;

/// Returns D(student, teacher), and writes its gradient in the student's logarithms.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
pub fn divergence<T: Real>(
    beta: f64,
    student: Masses<'_, T>,
    teacher: Masses<'_, T>,
    gradient: &mut [T],
) -> f64 {
    if beta == 0.0 {
        sum_terms(student, teacher, gradient, |s, log_s, t, log_t| {
            (weighted(t, log_t - log_s) + (s - t), s - t)
        })
    } else if beta == 1.0 {
        sum_terms(student, teacher, gradient, |s, log_s, t, log_t| {
            let reverse = weighted(s, log_s - log_t);
            (reverse + (t - s), reverse)
        })
    } else {
        let (teacher_share, student_share) = (T::of(beta), T::of(1.0 - beta));
        sum_terms(student, teacher, gradient, |s, log_s, t, log_t| {
            let (s, t) = (s * student_share, t * teacher_share);
            let log_mixture = (s + t + T::min_positive_value()).ln_fast();
            let reverse = weighted(s, log_s - log_mixture);
            (weighted(t, log_t - log_mixture) + reverse, reverse)
        })
    }
}

/// `mass · log_ratio`, with 0 · ∞ = 0.
#[inline(always)]
fn weighted<T: Real>(mass: T, log_ratio: T) -> T {
    if mass == T::zero() { mass } else { mass * log_ratio }
}

#[inline(always)]
fn sum_terms<T: Real>(
    student: Masses<'_, T>,
    teacher: Masses<'_, T>,
    gradient: &mut [T],
    term_and_slope: impl Fn(T, T, T, T) -> (T, T),
) -> f64 {
    let mut total = 0.0;
    let mut terms = [T::zero(); BLOCK];
    for (block, slopes) in gradient.chunks_mut(BLOCK).enumerate() {
        let (start, len) = (block * BLOCK, slopes.len());
        let terms = &mut terms[..len];
        let (s, log_s) = (&student.weights[start..][..len], &student.logs[start..][..len]);
        let (t, log_t) = (&teacher.weights[start..][..len], &teacher.logs[start..][..len]);
        for i in 0..len {
            (terms[i], slopes[i]) = term_and_slope(
                s[i] * student.scale,
                log_s[i] + student.shift,
                t[i] * teacher.scale,
                log_t[i] + teacher.shift,
            );
        }
        total += sum(terms);
    }
    total
}

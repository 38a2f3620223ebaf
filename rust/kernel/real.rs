//! Scalar functions and reductions that vectorise. `f64` uses the exact library functions.

use multiversion::multiversion;
use num_traits::Float;

const LANES: usize = 32;
/// Partial sums move to `f64` this often, so their error does not grow with the vocabulary.
const BLOCK: usize = 1024;

pub trait Real: Float + Default + Send + Sync + 'static {
    fn of(value: f64) -> Self;
    fn wide(self) -> f64;
    fn narrow(self) -> f32;
    /// `exp` for arguments that are not far above zero. Underflow gives 0.
    fn exp_fast(self) -> Self;
    /// `ln` for positive normal numbers.
    fn ln_fast(self) -> Self;

    /// Zero for values near the subnormal range, which slow matrix products down on many CPUs.
    #[inline(always)]
    fn flushed(self) -> Self {
        if self.abs() < Self::min_positive_value() * Self::of(1e8) { Self::zero() } else { self }
    }
}

impl Real for f64 {
    fn of(value: f64) -> Self {
        value
    }
    fn wide(self) -> f64 {
        self
    }
    fn narrow(self) -> f32 {
        self as f32
    }
    fn exp_fast(self) -> Self {
        self.exp()
    }
    fn ln_fast(self) -> Self {
        self.ln()
    }
}

/// ln 2 in two parts, the first with so few bits that its product with an exponent is exact.
const LN_2_HIGH: f32 = 355.0 / 512.0;
const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;

impl Real for f32 {
    #[inline(always)]
    fn of(value: f64) -> Self {
        value as f32
    }
    #[inline(always)]
    fn wide(self) -> f64 {
        f64::from(self)
    }
    #[inline(always)]
    fn narrow(self) -> f32 {
        self
    }

    /// exp(x) = 2ⁿ·exp(r) with |r| ≤ ln 2 / 2, and a Taylor series for exp(r).
    #[inline(always)]
    fn exp_fast(self) -> Self {
        // Adding 1.5·2²³ rounds to an integer and leaves it in the low bits.
        const ROUND: f32 = 12_582_912.0;
        let rounded = self * std::f32::consts::LOG2_E + ROUND;
        let power = rounded - ROUND;
        let r = self - power * LN_2_HIGH - power * LN_2_LOW;
        let square = r * r;
        let high = (1.0 / 24.0 + r * (1.0 / 120.0)) + square * (1.0 / 720.0 + r * (1.0 / 5040.0));
        let series = 1.0 + (r + square * ((0.5 + r * (1.0 / 6.0)) + square * high));
        let scale = f32::from_bits(rounded.to_bits().wrapping_add(127) << 23);
        if self < -87.0 { 0.0 } else { series * scale }
    }

    /// ln(x) = n·ln 2 + 2·atanh((m − 1) / (m + 1)), where x = 2ⁿ·m and √½ ≤ m < √2.
    #[inline(always)]
    fn ln_fast(self) -> Self {
        let bits = self.to_bits() as i32;
        let power = bits.wrapping_sub(std::f32::consts::FRAC_1_SQRT_2.to_bits() as i32) >> 23;
        let mantissa = f32::from_bits(bits.wrapping_sub(power << 23) as u32);
        let ratio = (mantissa - 1.0) / (mantissa + 1.0);
        let square = ratio * ratio;
        let tail = 2.0 / 3.0 + square * (2.0 / 5.0 + square * (2.0 / 7.0 + square * (2.0 / 9.0)));
        let power = power as f32;
        power * LN_2_HIGH + (ratio * (2.0 + square * tail) + power * LN_2_LOW)
    }
}

#[inline(always)]
fn fold_lanes<T: Real>(values: &[T], start: T, combine: impl Fn(T, T) -> T) -> [T; LANES] {
    let mut lanes = [start; LANES];
    let (whole, rest) = values.as_chunks::<LANES>();
    for values in whole {
        for lane in 0..LANES {
            lanes[lane] = combine(lanes[lane], values[lane]);
        }
    }
    for (lane, &value) in lanes.iter_mut().zip(rest) {
        *lane = combine(*lane, value);
    }
    lanes
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
pub fn sum<T: Real>(values: &[T]) -> f64 {
    let mut totals = [0.0; LANES];
    for block in values.chunks(BLOCK) {
        for (total, lane) in totals.iter_mut().zip(fold_lanes(block, T::zero(), |a, b| a + b)) {
            *total += lane.wide();
        }
    }
    totals.iter().sum()
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
pub fn max<T: Real>(values: &[T]) -> T {
    let greater = |a: T, b: T| if b > a { b } else { a };
    fold_lanes(values, T::neg_infinity(), greater).into_iter().fold(T::neg_infinity(), greater)
}

/// The first `len` entries of a reused buffer, with unspecified contents.
pub fn resized<T: Real>(buffer: &mut Vec<T>, len: usize) -> &mut [T] {
    if buffer.len() < len {
        buffer.resize(len, T::zero());
    }
    &mut buffer[..len]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fast_functions_are_as_good_as_single_precision_allows() {
        for step in 0..=870_000 {
            let x = -(step as f32) / 10_000.0;
            let exact = f64::from(x).exp();
            assert!((x.exp_fast().wide() / exact - 1.0).abs() < 1.5e-7, "exp({x})");
            let y = exact as f32;
            let exact = f64::from(y).ln();
            assert!((y.ln_fast().wide() - exact).abs() <= 2.5e-7 * exact.abs(), "ln({y})");
        }
    }

    #[test]
    fn exp_handles_the_extremes() {
        assert_eq!([0.0, -1e4, f32::NEG_INFINITY].map(f32::exp_fast), [1.0, 0.0, 0.0]);
        assert!(f32::NAN.exp_fast().is_nan());
    }

    #[test]
    fn reductions_see_every_entry() {
        for len in [1, 31, 32, 33, 1025, 5000] {
            let values: Vec<f32> = (1..=len).map(|n| n as f32).collect();
            assert_eq!((sum(&values), max(&values)), ((len * (len + 1) / 2) as f64, len as f32));
        }
    }
}

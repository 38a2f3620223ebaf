//! Σ |sort(student) − sort(teacher)| without sorting either vector.
//!
//! The value and the gradient need only one sign an entry: whether the student is above the teacher
//! at that entry's rank. Both vectors are counted into the same buckets, which gives each bucket's
//! range of ranks on each side. Where the two ranges do not overlap, every partner lies in another
//! bucket, on the same side, so the whole bucket shares a sign. Only the rest are sorted.

use super::radix::sort_descending;
use super::real::{Real, resized, sum};
use super::softmax::Masses;

/// The exponent and six mantissa bits of an `f32`: 64 buckets an octave.
const BUCKETS: usize = 1 << 14;
/// In the table of signs, marks a bucket whose entries must be compared one by one.
const CONTESTED: i8 = 2;

#[inline(always)]
fn bucket<T: Real>(value: T) -> usize {
    (value.narrow().to_bits() >> 17) as usize % BUCKETS
}

pub struct SortedL1<T> {
    student: Side<T, u32>,
    /// The teacher gets no gradient, so its entries need no index.
    teacher: Side<T, ()>,
    signs: Box<[i8; BUCKETS]>,
    signed_teacher: Vec<T>,
}

struct Side<T, Tag> {
    counts: Box<[u32; BUCKETS]>,
    /// The entries in contested buckets, from the largest down.
    contested: Vec<(T, Tag)>,
    spare: Vec<(T, Tag)>,
}

impl<T: Real> Default for SortedL1<T> {
    fn default() -> Self {
        let signs = Box::new([0; BUCKETS]);
        Self { student: Side::new(), teacher: Side::new(), signs, signed_teacher: Vec::new() }
    }
}

impl<T: Real, Tag: Copy> Side<T, Tag> {
    fn new() -> Self {
        Self { counts: Box::new([0; BUCKETS]), contested: Vec::new(), spare: Vec::new() }
    }

    fn count(&mut self, masses: Masses<'_, T>) {
        self.counts.fill(0);
        masses.values().for_each(|value| self.counts[bucket(value)] += 1);
    }

    /// Writes sign · value for each entry, and sets the contested ones aside.
    fn apply_signs(
        &mut self,
        masses: Masses<'_, T>,
        signs: &[i8; BUCKETS],
        signed: &mut [T],
        tag: impl Fn(u32) -> Tag,
    ) {
        let factors = [-T::one(), T::zero(), T::one(), T::zero()];
        self.contested.clear();
        for ((value, slot), index) in masses.values().zip(signed).zip(0..) {
            let sign = signs[bucket(value)];
            *slot = value * factors[(sign + 1) as usize % factors.len()];
            if sign == CONTESTED {
                self.contested.push((value, tag(index)));
            }
        }
        sort_descending(&mut self.contested, &mut self.spare);
    }
}

impl<T: Real> SortedL1<T> {
    /// Returns the distance, and writes its gradient in the student's logarithms.
    pub fn distance(
        &mut self,
        student: Masses<'_, T>,
        teacher: Masses<'_, T>,
        gradient: &mut [T],
    ) -> f64 {
        if !(student.scale.is_finite() && teacher.scale.is_finite()) {
            gradient.fill(T::nan());
            return f64::NAN;
        }
        self.student.count(student);
        self.teacher.count(teacher);
        let contested = self.sign_buckets();
        let signed_teacher = resized(&mut self.signed_teacher, teacher.weights.len());
        self.student.apply_signs(student, &self.signs, gradient, |index| index);
        self.teacher.apply_signs(teacher, &self.signs, signed_teacher, |_| ());

        let (mut student_rest, mut teacher_rest) =
            (&self.student.contested[..], &self.teacher.contested[..]);
        let mut distance = -sum(signed_teacher);
        for (bucket, lead) in contested {
            let (student_entries, teacher_entries);
            (student_entries, student_rest) =
                student_rest.split_at(self.student.counts[bucket] as usize);
            (teacher_entries, teacher_rest) =
                teacher_rest.split_at(self.teacher.counts[bucket] as usize);
            for (index, signed) in compare(student_entries, teacher_entries, lead) {
                gradient[index as usize] = signed;
            }
            distance += compare(teacher_entries, student_entries, -lead)
                .map(|(_, signed)| signed.wide())
                .sum::<f64>();
        }
        distance + sum(gradient)
    }

    /// Fills the table of signs. Returns the contested buckets from the largest down, each with
    /// how many more student entries than teacher entries lie above it.
    fn sign_buckets(&mut self) -> Vec<(usize, i64)> {
        let mut contested = Vec::new();
        let mut lead = 0;
        // Bucket 0 holds zeros, whose sign does not matter.
        for bucket in (1..BUCKETS).rev() {
            let student_count = i64::from(self.student.counts[bucket]);
            let teacher_count = i64::from(self.teacher.counts[bucket]);
            self.signs[bucket] = if lead >= teacher_count {
                1
            } else if lead + student_count <= 0 {
                -1
            } else {
                contested.push((bucket, lead));
                CONTESTED
            };
            lead += student_count - teacher_count;
        }
        contested
    }
}

/// One side's entries of a bucket, positive where they exceed the entry of equal rank.
fn compare<'a, T: Real, Tag: Copy, Other>(
    own: &'a [(T, Tag)],
    other: &'a [(T, Other)],
    lead: i64,
) -> impl Iterator<Item = (Tag, T)> {
    own.iter().zip(lead..).map(|(&(value, tag), partner)| {
        // Arithmetic instead of branches, since nearly equal vectors make the order a coin toss.
        let order = match usize::try_from(partner).map(|partner| other.get(partner)) {
            Err(_) => -1,
            Ok(None) => 1,
            Ok(Some(&(partner, _))) => i32::from(value > partner) - i32::from(value < partner),
        };
        (tag, value * T::of(order.into()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn by_sorting(student: &[f64], teacher: &[f64]) -> (f64, Vec<f64>) {
        let mut order: Vec<usize> = (0..student.len()).collect();
        order.sort_by(|&a, &b| student[b].total_cmp(&student[a]));
        let mut teacher = teacher.to_vec();
        teacher.sort_by(|a, b| b.total_cmp(a));
        teacher.resize(teacher.len().max(student.len()), 0.0);
        let mut distance: f64 = teacher[student.len()..].iter().sum();
        let mut gradient = vec![0.0; student.len()];
        for (&index, partner) in order.iter().zip(teacher) {
            let gap = student[index] - partner;
            distance += gap.abs();
            gradient[index] = if gap == 0.0 { 0.0 } else { gap.signum() * student[index] };
        }
        (distance, gradient)
    }

    #[test]
    fn equals_sorting_with_ties_zeros_and_unequal_lengths() {
        let mut random = fastrand::Rng::with_seed(0);
        let mut kernel = SortedL1::default();
        for case in 0..600 {
            let spread = [0.0, 0.01, 1.0, 30.0][case % 4];
            let mut vector = || {
                let len = random.usize(..500);
                let entry = |_| match case % 3 {
                    0 => f64::from(random.u8(..4)) / 4.0,
                    _ => (-spread * random.f64()).exp(),
                };
                Vec::from_iter((0..len).map(entry))
            };
            let (student, teacher) = (vector(), vector());
            let masses = |weights| Masses { weights, logs: weights, scale: 1.0, shift: 0.0 };
            let mut gradient = vec![0.0; student.len()];
            let distance = kernel.distance(masses(&student), masses(&teacher), &mut gradient);
            let expected = by_sorting(&student, &teacher);
            assert!((distance - expected.0).abs() < 1e-10);
            assert_eq!(gradient, expected.1);
        }
    }
}

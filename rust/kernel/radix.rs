//! A stable sort of non-negative values, in linear time for `f32`.

use std::cmp::Reverse;

use super::real::Real;

const DIGIT_BITS: usize = 11;
const DIGITS: usize = 3;
/// Below this many entries, clearing the counts costs more than comparing.
const FEWEST: usize = 1024;

/// Sorts by value, from the largest down. Ties keep their order, as in the dense definition.
pub fn sort_descending<T: Real, Tag: Copy>(entries: &mut Vec<(T, Tag)>, spare: &mut Vec<(T, Tag)>) {
    if entries.is_sorted_by(|a, b| a.0 >= b.0) {
        return;
    }
    if entries.len() < FEWEST || size_of::<T>() > size_of::<f32>() {
        return entries.sort_by_key(|&(value, _)| Reverse(value.wide().to_bits()));
    }
    let digit = |value: T, place: usize| {
        (!value.narrow().to_bits() >> (place * DIGIT_BITS)) as usize % (1 << DIGIT_BITS)
    };
    let mut starts = [[0u32; 1 << DIGIT_BITS]; DIGITS];
    for &(value, _) in entries.iter() {
        (0..DIGITS).for_each(|place| starts[place][digit(value, place)] += 1);
    }
    spare.resize(entries.len(), entries[0]);
    for (place, starts) in starts.iter_mut().enumerate() {
        let mut total = 0;
        starts.iter_mut().for_each(|start| total += std::mem::replace(start, total));
        for &entry in entries.iter() {
            let start = &mut starts[digit(entry.0, place)];
            spare[*start as usize] = entry;
            *start += 1;
        }
        std::mem::swap(entries, spare);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equals_a_stable_comparison_sort() {
        let mut random = fastrand::Rng::with_seed(0);
        for len in [0, 5, FEWEST, 20_000] {
            let mut value = || if random.bool() { 0.25 } else { (-80.0 * random.f32()).exp() };
            let mut entries = Vec::from_iter((0..len as u32).map(|index| (value(), index)));
            let mut expected = entries.clone();
            expected.sort_by(|a, b| b.0.total_cmp(&a.0));
            sort_descending(&mut entries, &mut Vec::new());
            assert_eq!(entries, expected);
        }
    }
}

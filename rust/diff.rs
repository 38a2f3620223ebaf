//! The stretches on which two byte strings agree, found in linear time.
//!
//! At a difference, Myers' search looks for the fewest edits that lead back to agreement. It has a
//! fixed budget, so each search costs a constant and moves on by at least that budget. When the
//! budget runs out, hashing finds the nearest point of agreement at a cost linear in its distance,
//! and the gap before it is searched again for shorter agreements.

use rustc_hash::FxHashMap;

/// This many equal bytes in a row mean that the sides are back in step.
const ANCHOR: usize = 16;
const EDIT_BUDGET: usize = 64;

/// A position on the left and one on the right.
type Point = (usize, usize);

/// `left[self.left..][..len] == right[self.right..][..len]`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Run {
    pub left: usize,
    pub right: usize,
    pub len: usize,
}

impl Run {
    pub fn end(self) -> Point {
        (self.left + self.len, self.right + self.len)
    }
}

/// Non-empty runs of equal bytes, in order and disjoint on both sides.
pub fn common_runs(left: &[u8], right: &[u8]) -> Vec<Run> {
    // The usual case, and `==` is far quicker than counting equal bytes.
    if left == right && !left.is_empty() {
        return vec![Run { left: 0, right: 0, len: left.len() }];
    }
    let mut runs = Vec::new();
    // A shared ending is settled first, or an answer could meet its draft in the reasoning before it.
    let start = run_from(left, right, (0, 0)).len;
    let mut len = common_suffix(&left[start..], &right[start..]);
    if len < ANCHOR && start + len < left.len().min(right.len()) {
        len = 0;
    }
    let ending = Run { left: left.len() - len, right: right.len() - len, len };
    collect_runs(&left[..ending.left], &right[..ending.right], (0, 0), ANCHOR, &mut runs);
    runs.extend((len > 0).then_some(ending));
    runs
}

fn collect_runs(left: &[u8], right: &[u8], mut at: Point, anchor: usize, runs: &mut Vec<Run>) {
    while at.0 < left.len() && at.1 < right.len() {
        let path = fewest_edits(left, right, at, anchor).unwrap_or_else(|| {
            let far = nearest_anchor(left, right, at, anchor);
            let shared = common_suffix(&left[at.0..far.0], &right[at.1..far.1]);
            let gap_end = (far.0 - shared, far.1 - shared);
            if anchor > 1 {
                collect_runs(&left[..gap_end.0], &right[..gap_end.1], at, anchor / 2, runs);
            }
            vec![run_from(left, right, gap_end)]
        });
        at = path[path.len() - 1].end();
        runs.extend(path.into_iter().filter(|run| run.len > 0));
    }
}

pub fn common_suffix(left: &[u8], right: &[u8]) -> usize {
    left.iter().rev().zip(right.iter().rev()).take_while(|(a, b)| a == b).count()
}

fn run_from(left: &[u8], right: &[u8], at: Point) -> Run {
    let len = left[at.0..].iter().zip(&right[at.1..]).take_while(|(a, b)| a == b).count();
    Run { left: at.0, right: at.1, len }
}

/// The path of fewest edits from `start` to an anchor or to the end of both sides, within budget.
fn fewest_edits(left: &[u8], right: &[u8], start: Point, anchor: usize) -> Option<Vec<Run>> {
    let in_step = |run: &Run| run.len >= anchor || run.end() == (left.len(), right.len());
    // Each node is a run and the index of the node one edit before it.
    let mut nodes = vec![(run_from(left, right, start), None)];
    // The furthest node so far for each number of left bytes skipped.
    let mut front = vec![Some(0)];
    let mut level = 0;
    for edits in 1..=EDIT_BUDGET {
        let arrived = (level..nodes.len()).filter(|&index| in_step(&nodes[index].0));
        if let Some(last) = arrived.max_by_key(|&index| nodes[index].0.len) {
            let backwards = std::iter::successors(Some(last), |&index| nodes[index].1);
            let mut path: Vec<Run> = backwards.map(|index| nodes[index].0).collect();
            path.reverse();
            return Some(path);
        }
        level = nodes.len();
        let mut next = Vec::with_capacity(edits + 1);
        for skipped in 0..=edits {
            let step = |from: Option<usize>, skip: Point| {
                let parent = (*front.get(from?)?)?;
                let end = nodes[parent].0.end();
                let at = (end.0 + skip.0, end.1 + skip.1);
                (at.0 <= left.len() && at.1 <= right.len()).then_some((at, parent))
            };
            let best = step(skipped.checked_sub(1), (1, 0)).max(step(Some(skipped), (0, 1)));
            next.push(best.map(|(at, parent)| {
                nodes.push((run_from(left, right, at), Some(parent)));
                nodes.len() - 1
            }));
        }
        front = next;
    }
    None
}

/// The nearest positions from `start` at which both sides have the same anchor, or else their ends.
fn nearest_anchor(left: &[u8], right: &[u8], start: Point, anchor: usize) -> Point {
    let (mut seen_left, mut seen_right) = (FxHashMap::default(), FxHashMap::default());
    for distance in 0..(left.len() - start.0).max(right.len() - start.1) {
        let at = (start.0 + distance, start.1 + distance);
        if let Some(window) = left.get(at.0..at.0 + anchor) {
            if let Some(&position) = seen_right.get(window) {
                return (at.0, position);
            }
            seen_left.entry(window).or_insert(at.0);
        }
        if let Some(window) = right.get(at.1..at.1 + anchor) {
            if let Some(&position) = seen_left.get(window) {
                return (position, at.1);
            }
            seen_right.entry(window).or_insert(at.1);
        }
    }
    (left.len(), right.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The number of bytes in common, after checking that the runs are well formed.
    fn shared(left: &[u8], right: &[u8]) -> usize {
        let runs = common_runs(left, right);
        let mut end = (0, 0);
        for run in &runs {
            assert!(run.len > 0 && run.left >= end.0 && run.right >= end.1);
            assert_eq!(left[run.left..][..run.len], right[run.right..][..run.len]);
            end = run.end();
        }
        runs.iter().map(|run| run.len).sum()
    }

    #[test]
    fn insertions_of_any_length_and_density_cost_next_to_no_shared_byte() {
        let mut random = fastrand::Rng::with_seed(0);
        let (mut total, mut lost) = (0, 0);
        for _ in 0..500 {
            let text: Vec<u8> = (0..random.usize(..400)).map(|_| random.u8(b'a'..=b'z')).collect();
            let (spacing, longest) = (random.usize(1..80), random.usize(1..200));
            let mut noisy = Vec::new();
            for &byte in &text {
                if random.usize(..spacing) == 0 {
                    noisy.extend((0..random.usize(1..=longest)).map(|_| random.u8(128..)));
                }
                noisy.push(byte);
            }
            total += 2 * text.len();
            lost += 2 * text.len() - shared(&text, &noisy) - shared(&noisy, &text);
        }
        // Between long insertions, a letter or two can be paired with an earlier occurrence.
        assert!(lost * 1000 < total, "{lost} of {total}");
    }

    #[test]
    fn unrelated_sides_give_valid_runs() {
        let mut random = fastrand::Rng::with_seed(1);
        for alphabet in (1..40).cycle().take(500) {
            let mut side =
                || Vec::from_iter((0..random.usize(..300)).map(|_| random.u8(..alphabet)));
            let (left, right) = (side(), side());
            assert!(shared(&left, &right) <= left.len().min(right.len()));
        }
        assert_eq!(shared(&[b'a'; 100_000], &[b'b'; 100_000]), 0);
    }
}

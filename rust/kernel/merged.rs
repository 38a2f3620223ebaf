//! `jsd`, `uld` and `hybrid`: each side's group becomes one vector, and the two are compared.

use std::ops::Range;

use super::chunk::{Chunk, Scores};
use super::divergence::divergence;
use super::real::{Real, resized, sum};
use super::softmax::{Normalizer, Softmax, through_softmax, write_surprisal_gradient};
use super::sorted_l1::SortedL1;
use crate::error::{Result, ensure};
use crate::parallel;

/// Which entries meet by identity, under the divergence. The others meet by rank.
pub struct Pairing {
    widths: [usize; 2],
    /// How many ids of each head enter the softmax.
    used: [usize; 2],
    /// Each side's ids with the matched ones first, unless they already are.
    orders: [Option<Vec<u32>>; 2],
    matched: usize,
    /// The weights of the matched and the unmatched part.
    weights: [f64; 2],
}

impl Pairing {
    /// Every id that both heads have meets itself.
    pub fn by_id(widths: [usize; 2]) -> Self {
        let matched = widths[0].min(widths[1]);
        Self { widths, used: [matched; 2], orders: [None, None], matched, weights: [1.0, 0.0] }
    }

    /// The `[student id, teacher id]` pairs in `matches` meet each other, and the rest by rank.
    pub fn by_matches(
        widths: [usize; 2],
        matches: &[[usize; 2]],
        weights: [f64; 2],
    ) -> Result<Self> {
        let order = |side: usize| {
            let mut unmatched = vec![true; widths[side]];
            for id in matches.iter().map(|pair| pair[side]) {
                ensure!(
                    unmatched.get(id) == Some(&true),
                    "matched id {id} repeats or is out of range"
                );
                unmatched[id] = false;
            }
            let rest = (0..widths[side]).filter(|&id| unmatched[id]);
            let ids = matches.iter().map(|pair| pair[side]).chain(rest);
            Ok((!matches.is_empty()).then(|| ids.map(|id| id as u32).collect()))
        };
        let orders = [order(0)?, order(1)?];
        Ok(Self { widths, used: widths, orders, matched: matches.len(), weights })
    }
}

pub struct MergedLoss {
    pub pairing: Pairing,
    pub beta: f64,
    pub temperatures: [f64; 2],
    /// Whether a group's last row gives the full distribution, instead of its first.
    pub bayesian: bool,
}

/// The rows of one group, or one student row that is in no group.
struct Task<'a, T> {
    logits: &'a mut [T],
    rows: Range<usize>,
    group: Option<usize>,
}

#[derive(Default)]
struct Scratch<T: Real> {
    student: Softmax<T>,
    teacher: Softmax<T>,
    gradient: Vec<T>,
    sorted_l1: SortedL1<T>,
}

/// One side of a group after the merge.
struct Merged<T> {
    /// The row that gives the full distribution.
    base: usize,
    normalizers: Vec<Normalizer<T>>,
    /// The log-probability of the other rows' tokens.
    log_factor: f64,
}

impl MergedLoss {
    pub fn run<T: Real>(&self, chunk: Chunk<'_, T>, threads: usize) -> Result<Scores> {
        chunk.check(self.pairing.widths)?;
        let mut chunk = chunk;
        let mut unclaimed = std::mem::take(&mut chunk.student.logits);
        let mut groups = chunk.groups.iter().enumerate().peekable();
        let (mut tasks, mut row) = (Vec::new(), 0);
        while row < chunk.student.ids.len() {
            let group = groups.next_if(|(_, group)| group[0] == row);
            let rows = row..group.map_or(row + 1, |(_, group)| group[1]);
            let logits;
            (logits, unclaimed) = unclaimed.split_at_mut(rows.len() * chunk.student.width);
            row = rows.end;
            tasks.push(Task { logits, rows, group: group.map(|(index, _)| index) });
        }
        let work = |scratch: &mut Scratch<T>, task| self.score(&chunk, task, scratch);
        let mut scores = Scores::default();
        for part in parallel::map(threads, tasks, Scratch::default, work) {
            scores.terms.extend(part.terms);
            scores.student_surprisals.extend(part.student_surprisals);
        }
        Ok(scores)
    }

    fn score<T: Real>(&self, chunk: &Chunk<T>, task: Task<T>, scratch: &mut Scratch<T>) -> Scores {
        let width = chunk.student.width;
        let ids = &chunk.student.ids[task.rows.clone()];
        let student = self.merge(0, task.logits, ids, &mut scratch.student);
        let mut scores = Scores::default();
        // The slope of the weighted term in each of the log-probabilities that scale the vector.
        let mut slope = 0.0;
        if let Some(group) = task.group {
            let [_, _, start, end] = chunk.groups[group];
            let logits =
                &chunk.teacher.logits[start * chunk.teacher.width..end * chunk.teacher.width];
            let teacher =
                self.merge(1, logits, &chunk.teacher.ids[start..end], &mut scratch.teacher);
            scores.terms.push(self.compare(&student, &teacher, scratch));
            if chunk.needs_gradient {
                let (weight, normalizer) =
                    (chunk.group_weights[group], student.normalizers[student.base]);
                let weights = scratch.student.masses(normalizer, 0.0).weights;
                let gradient = &mut scratch.gradient[..weights.len()];
                let total = sum(gradient);
                through_softmax(gradient, total, weights, normalizer, weight);
                slope = total * weight;
            }
        }

        let is_plain = self.temperatures[0] == 1.0 && self.pairing.used[0] == width;
        for (index, row) in task.logits.chunks_mut(width).enumerate() {
            let (token, tempered) = (ids[index] as usize, student.normalizers[index]);
            let plain = if is_plain { tempered } else { scratch.student.fill(row, None, 1.0) };
            scores.student_surprisals.push(-plain.log_probability(row[token]));
            if !chunk.needs_gradient {
                continue;
            }
            let is_base = task.group.is_some() && index == student.base;
            let cross_entropy = (plain, chunk.token_weights[task.rows.start + index]);
            let scalar = (tempered, if is_base { 0.0 } else { -slope });
            write_surprisal_gradient(row, token, [cross_entropy, scalar]);
            if is_base {
                let gradient = &scratch.gradient[..self.pairing.used[0]];
                add_unpermuted(row, gradient, self.pairing.orders[0].as_deref());
            }
        }
        scores
    }

    /// Normalises each row of one side, and leaves the base row in `softmax`.
    fn merge<T: Real>(
        &self,
        side: usize,
        logits: &[T],
        ids: &[i64],
        softmax: &mut Softmax<T>,
    ) -> Merged<T> {
        let (width, used) = (self.pairing.widths[side], self.pairing.used[side]);
        let temperature = self.temperatures[side];
        let base = if self.bayesian { ids.len() - 1 } else { 0 };
        let (mut normalizers, mut log_factor) = (Vec::with_capacity(ids.len()), 0.0);
        for (index, row) in logits.chunks(width).enumerate().filter(|&(index, _)| index != base) {
            let normalizer = softmax.fill(&row[..used], None, temperature);
            log_factor += normalizer.log_probability(row[ids[index] as usize]);
            normalizers.push(normalizer);
        }
        let order = self.pairing.orders[side].as_deref();
        normalizers.insert(base, softmax.fill(&logits[base * width..][..used], order, temperature));
        Merged { base, normalizers, log_factor }
    }

    /// Returns the term, and leaves its gradient in the student's logarithms in `scratch`.
    fn compare<T: Real>(
        &self,
        ours: &Merged<T>,
        theirs: &Merged<T>,
        scratch: &mut Scratch<T>,
    ) -> f64 {
        let Pairing { matched, weights, used, .. } = self.pairing;
        let student = scratch.student.masses(ours.normalizers[ours.base], ours.log_factor);
        let teacher = scratch.teacher.masses(theirs.normalizers[theirs.base], theirs.log_factor);
        let (student, teacher) = (student.split_at(matched), teacher.split_at(matched));
        let gradient = resized(&mut scratch.gradient, used[0]).split_at_mut(matched);
        let mut term = weights[0] * divergence(self.beta, student.0, teacher.0, gradient.0);
        if used != [matched; 2] {
            term += weights[1] * scratch.sorted_l1.distance(student.1, teacher.1, gradient.1);
        }
        for (part, weight) in [(gradient.0, weights[0]), (gradient.1, weights[1])] {
            if weight != 1.0 {
                part.iter_mut().for_each(|entry| *entry = *entry * T::of(weight));
            }
        }
        term
    }
}

fn add_unpermuted<T: Real>(row: &mut [T], values: &[T], order: Option<&[u32]>) {
    match order {
        Some(order) => {
            for (&id, &value) in order.iter().zip(values) {
                row[id as usize] = row[id as usize] + value;
            }
        }
        None => row.iter_mut().zip(values).for_each(|(entry, &value)| *entry = *entry + value),
    }
}

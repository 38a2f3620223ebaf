//! Groups: the shortest runs of student and teacher tokens that spell the same bytes.

use crate::diff::{Run, common_runs, common_suffix};
use crate::error::{Error, Result, ensure};
use crate::parallel;
use crate::vocabulary::{Kind, Vocabulary};

/// Below this many tokens a thread costs more to start than it saves.
pub const TOKENS_PER_THREAD: usize = 8192;

/// Half-open token ranges: `[student start, student end, teacher start, teacher end]`.
pub type Group = [usize; 4];

#[derive(Debug, PartialEq, Eq)]
pub struct RowAlignment {
    pub groups: Vec<Group>,
    /// Whether the last group pairs the two stop tokens.
    pub stopped: bool,
    /// How many student and teacher tokens stand for text and are in no group.
    pub left_out: [usize; 2],
}

/// Aligns two batches of completions row by row.
pub fn align_batch(
    student: &Vocabulary,
    teacher: &Vocabulary,
    student_rows: &[&[i64]],
    teacher_rows: &[&[i64]],
    threads: usize,
) -> Result<Vec<RowAlignment>> {
    ensure!(
        student_rows.len() == teacher_rows.len(),
        "student_ids has {} rows but teacher_ids has {}",
        student_rows.len(),
        teacher_rows.len()
    );
    let tokens: usize = student_rows.iter().chain(teacher_rows).map(|row| row.len()).sum();
    let align = |_: &mut (), row: usize| {
        let student_ids = checked(student, student_rows[row], "student_ids", row)?;
        let teacher_ids = checked(teacher, teacher_rows[row], "teacher_ids", row)?;
        Ok(align_row(student, teacher, &student_ids, &teacher_ids))
    };
    let rows = (0..student_rows.len()).collect();
    parallel::map(threads.min(tokens / TOKENS_PER_THREAD), rows, || (), align).into_iter().collect()
}

fn checked(vocabulary: &Vocabulary, ids: &[i64], name: &str, row: usize) -> Result<Vec<u32>> {
    for (position, &id) in ids.iter().enumerate() {
        vocabulary
            .check(id)
            .map_err(|error| Error(format!("{name}[{row}][{position}]: {error}")))?;
    }
    Ok(ids.iter().map(|&id| id as u32).collect())
}

pub fn align_row(
    student_vocabulary: &Vocabulary,
    teacher_vocabulary: &Vocabulary,
    student_ids: &[u32],
    teacher_ids: &[u32],
) -> RowAlignment {
    let mut student = Spelled::new(student_vocabulary, student_ids);
    let mut teacher = Spelled::new(teacher_vocabulary, teacher_ids);
    if student.has_extra_space(&teacher) {
        student.absorb_leading_space();
    } else if teacher.has_extra_space(&student) {
        teacher.absorb_leading_space();
    }

    let mut groups = text_groups(&student, &teacher);
    let left_out = [
        student.count_outside(groups.iter().map(|group| (group[0], group[1]))),
        teacher.count_outside(groups.iter().map(|group| (group[2], group[3]))),
    ];
    let stops = student.stop.zip(teacher.stop);
    groups.extend(stops.map(|(student_stop, teacher_stop)| {
        [student_stop, student_stop + 1, teacher_stop, teacher_stop + 1]
    }));
    RowAlignment { groups, stopped: stops.is_some(), left_out }
}

/// One side of a row, decoded.
struct Spelled<'a> {
    vocabulary: &'a Vocabulary,
    /// The ids before the stop token.
    ids: &'a [u32],
    stop: Option<usize>,
    bytes: Vec<u8>,
    /// The positions in `ids` of each piece of `bytes`: one token, or a lone space and the next.
    pieces: Vec<(usize, usize)>,
    /// Where each piece starts in `bytes`, and where the last one ends.
    bounds: Vec<usize>,
}

impl<'a> Spelled<'a> {
    fn new(vocabulary: &'a Vocabulary, ids: &'a [u32]) -> Self {
        let stop = vocabulary.stop_position(ids);
        let ids = &ids[..stop.unwrap_or(ids.len())];
        let mut bytes = Vec::with_capacity(ids.len() * 6);
        let mut pieces = Vec::with_capacity(ids.len());
        let mut bounds = Vec::with_capacity(ids.len() + 1);
        bounds.push(0);
        for (position, &id) in ids.iter().enumerate() {
            if vocabulary.append_bytes(id, &mut bytes) > 0 {
                pieces.push((position, position + 1));
                bounds.push(bytes.len());
            }
        }
        Self { vocabulary, ids, stop, bytes, pieces, bounds }
    }

    fn has_extra_space(&self, other: &Self) -> bool {
        let indent = |bytes: &[u8]| bytes.iter().take_while(|&&byte| byte == b' ').count();
        let (own_indent, other_indent) = (indent(&self.bytes), indent(&other.bytes));
        own_indent == other_indent + 1
            && !other.bytes.is_empty()
            && self.bytes.get(own_indent) == other.bytes.get(other_indent)
    }

    fn absorb_leading_space(&mut self) {
        self.bytes.remove(0);
        self.bounds[1..].iter_mut().for_each(|bound| *bound -= 1);
        if self.bounds[1] == 0 {
            self.bounds.remove(0);
            self.pieces[0].0 = self.pieces.remove(0).0;
        }
    }

    /// The index of the first bound at or after `offset`, searching from `near`.
    fn seek(&self, mut near: usize, offset: usize) -> usize {
        while near > 0 && self.bounds[near - 1] >= offset {
            near -= 1;
        }
        near + self.bounds[near..].iter().take_while(|&&bound| bound < offset).count()
    }

    fn count_outside(&self, spans: impl Iterator<Item = (usize, usize)>) -> usize {
        let is_text = |&&id: &&u32| self.vocabulary.kind(id) != Kind::Special;
        let (mut count, mut covered) = (0, 0);
        for (start, end) in spans.chain([(self.ids.len(), 0)]) {
            count += self.ids[covered..start].iter().filter(is_text).count();
            covered = end;
        }
        count
    }
}

/// The runs of equal bytes, with reasoning beside reasoning and answer beside answer.
fn runs_by_part(student: &Spelled, teacher: &Spelled) -> ((usize, usize), Vec<Run>) {
    let (left, right) = (&student.bytes, &teacher.bytes);
    let ends = (student.vocabulary.reasoning_end(left), teacher.vocabulary.reasoning_end(right));
    // A side that has stopped without closing any reasoning has none. One that has not may be cut short.
    let (start, answers, mut runs) = match ends {
        (Some(student_end), Some(teacher_end)) => (
            (0, 0),
            (student_end, teacher_end),
            common_runs(&left[..student_end], &right[..teacher_end]),
        ),
        (Some(student_end), None) if teacher.stop.is_some() => {
            ((student_end, 0), (student_end, 0), Vec::new())
        }
        (None, Some(teacher_end)) if student.stop.is_some() => {
            ((0, teacher_end), (0, teacher_end), Vec::new())
        }
        _ => return ((0, 0), common_runs(left, right)),
    };
    for run in common_runs(&left[answers.0..], &right[answers.1..]) {
        let run = Run { left: run.left + answers.0, right: run.right + answers.1, len: run.len };
        match runs.last_mut() {
            Some(last) if last.end() == (run.left, run.right) => last.len += run.len,
            _ => runs.push(run),
        }
    }
    (start, runs)
}

/// Within each run of equal bytes, a group lies between two token bounds that the sides share.
fn text_groups(student: &Spelled, teacher: &Spelled) -> Vec<Group> {
    let mut groups = Vec::with_capacity(student.pieces.len().min(teacher.pieces.len()) + 1);
    let (mut student_piece, mut teacher_piece) = (0, 0);
    // The byte offsets before which nothing can be regrouped.
    let (mut settled, runs) = runs_by_part(student, teacher);
    for Run { left, right, len } in runs {
        // A stray byte that equals the next real one hides where the run truly starts.
        let earlier =
            common_suffix(&student.bytes[settled.0..left], &teacher.bytes[settled.1..right]);
        let (start, len) = ((left - earlier, right - earlier), len + earlier);
        settled = (left, right);
        (student_piece, teacher_piece) =
            (student.seek(student_piece, start.0), teacher.seek(teacher_piece, start.1));
        let mut open: Option<(usize, usize)> = None;
        while student_piece < student.bounds.len() && teacher_piece < teacher.bounds.len() {
            let offsets =
                (student.bounds[student_piece] - start.0, teacher.bounds[teacher_piece] - start.1);
            if offsets.0.max(offsets.1) > len {
                break;
            }
            if offsets.0 == offsets.1
                && let Some(first) = open.replace((student_piece, teacher_piece))
            {
                groups.push([
                    student.pieces[first.0].0,
                    student.pieces[student_piece - 1].1,
                    teacher.pieces[first.1].0,
                    teacher.pieces[teacher_piece - 1].1,
                ]);
                settled = (student.bounds[student_piece], teacher.bounds[teacher_piece]);
            }
            student_piece += usize::from(offsets.0 <= offsets.1);
            teacher_piece += usize::from(offsets.1 <= offsets.0);
        }
    }
    groups
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Aligns two spellings, with `|` between tokens, `$` for a stop token and `^` for BOS.
    fn align(student: &[u8], teacher: &[u8]) -> RowAlignment {
        let side = |text: &[u8]| {
            let pieces: Vec<&[u8]> = text.split(|&byte| byte == b'|').collect();
            let id = |(piece, id): (&&[u8], u32)| match *piece {
                b"$" => 0,
                b"^" => 1,
                _ => id,
            };
            (Vocabulary::of(&pieces), Vec::from_iter(pieces.iter().zip(2..).map(id)))
        };
        let (student, teacher) = (side(student), side(teacher));
        align_row(&student.0, &teacher.0, &student.1, &teacher.1)
    }

    #[test]
    fn groups_are_the_shortest_runs() {
        let row = align(b"Hu|gging| Face|$", b"Hug|g|ing| Face|$|$");
        assert_eq!(row.groups, [[0, 2, 0, 3], [2, 3, 3, 4], [3, 4, 4, 5]]);
        assert_eq!((row.stopped, row.left_out), (true, [0, 0]));
    }

    #[test]
    fn a_stop_group_needs_both_sides() {
        let row = align(b"a|$", b"a");
        assert_eq!((row.groups, row.stopped), (vec![[0, 1, 0, 1]], false));
    }

    #[test]
    fn one_extra_space_joins_the_first_group() {
        assert_eq!(align(b" Hi", b"Hi").groups, [[0, 1, 0, 1]]);
        assert_eq!(align(b"1|2", b" |1|2").groups, [[0, 1, 0, 2], [1, 2, 2, 3]]);
        assert_eq!(align(b" | |1", b" |1").groups, [[0, 2, 0, 1], [2, 3, 1, 2]]);
        assert_eq!(align(b" ", b"^").left_out, [1, 0]);
    }

    #[test]
    fn structural_tokens_change_no_group() {
        let row = align(b"^|a|^|b|^|c", b"$|ab|c");
        assert_eq!((row.groups, row.left_out), (vec![[1, 4, 1, 2], [5, 6, 2, 3]], [0, 0]));
    }

    #[test]
    fn only_tokens_that_hold_a_difference_are_left_out() {
        let row = align(b"a|e|\xcc\x81|b", b"a|\xc3\xa9|b");
        assert_eq!((row.groups, row.left_out), (vec![[0, 1, 0, 1], [3, 4, 2, 3]], [2, 1]));
        let row = align(b"\xe4|\xe4\xb8\xad", b"\xe4\xb8\xad");
        assert_eq!((row.groups, row.left_out), (vec![[1, 2, 0, 1]], [1, 0]));
        assert_eq!(align(b"\x04| Hi", b" Hi").groups, [[1, 2, 0, 1]]);
    }

    #[test]
    fn an_answer_is_not_paired_with_reasoning() {
        let plain = Vocabulary::of(&["a", "b", "c", "#"]);
        let marked = plain.clone().with_markers(&[(1, b"#".to_vec())], b"#");
        let groups = |student, teacher| align_row(&marked, &marked, student, teacher).groups;
        assert_eq!(groups(&[2, 3, 1, 2, 4], &[2, 3, 0]), [[3, 4, 0, 1]]);
        assert_eq!(groups(&[2, 3, 1, 4], &[5, 2, 3]), [[2, 3, 0, 1]]);
        assert_eq!(groups(&[2, 3, 1, 4], &[2]), [[0, 1, 0, 1]]);
    }

    #[test]
    fn any_ids_give_ordered_groups_of_equal_bytes() {
        let vocabulary = Vocabulary::of(&["a", "b", " ", "ab", "ba", " a", "aaa", "  ", "c"]);
        let mut random = fastrand::Rng::with_seed(0);
        for _ in 0..20_000 {
            let longest = [4, 12, 150][random.usize(..3)];
            let mut ids = || Vec::from_iter((0..random.usize(..longest)).map(|_| random.u32(..13)));
            let (student, teacher) = (ids(), ids());
            let mut end = (0, 0);
            for [s_start, s_end, t_start, t_end] in
                align_row(&vocabulary, &vocabulary, &student, &teacher).groups
            {
                assert!(end.0 <= s_start && s_start < s_end && end.1 <= t_start && t_start < t_end);
                let student_text = vocabulary.decode(&student[s_start..s_end]);
                let teacher_text = vocabulary.decode(&teacher[t_start..t_end]);
                let spaced = student_text == format!(" {teacher_text}")
                    || teacher_text == format!(" {student_text}");
                assert!(
                    student_text == teacher_text || (end == (0, 0) && spaced),
                    "{student_text:?} {teacher_text:?}"
                );
                end = (s_end, t_end);
            }
        }
    }
}

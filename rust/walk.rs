//! Walks each group atom by atom, and says which logits predict every atom on each side.

use std::ops::Range;

use crate::align::Group;
use crate::atoms::{Atoms, REST, Splits, Table};

/// A side's latest token, of which `depth` atoms are spelled.
#[derive(Clone, Copy)]
pub struct Latest<'a> {
    pub row: usize,
    splits: &'a Splits,
    depth: usize,
    /// The ids that begin with the atoms spelled so far.
    candidates: &'a [u32],
}

impl<'a> Latest<'a> {
    fn new(row: usize, splits: &'a Splits, spelled: &[u32]) -> Self {
        Self { row, splits, depth: spelled.len(), candidates: splits.starting_with(spelled) }
    }

    fn next_atom(&self, id: u32) -> Option<u32> {
        self.splits.of(id).get(self.depth).copied()
    }

    /// Each candidate id with its next atom, or with [`REST`] if it ends here.
    pub fn branches(&self) -> impl Iterator<Item = (u32, u32)> {
        self.candidates.iter().map(|&id| (id, self.next_atom(id).unwrap_or(REST)))
    }
}

/// Where one side stands before an atom.
#[derive(Clone, Copy)]
pub struct Position<'a> {
    pub latest: Option<Latest<'a>>,
    /// The row of the token that begins here. `None` in mid-token.
    pub following: Option<usize>,
    /// The atom that comes next in the text.
    pub atom: u32,
}

/// One comparison of the two sides' next atom.
pub struct Term<'a> {
    pub group: usize,
    pub sides: [Position<'a>; 2],
}

/// The terms of `groups`, whose `ids` must be within the tables.
///
/// `continues[g]` says whether group `g` directly follows the one before, in the same completion.
pub fn walk<'a>(
    atoms: &'a Atoms,
    ids: [&[i64]; 2],
    groups: &[Group],
    continues: &[bool],
) -> Vec<Term<'a>> {
    let mut terms = Vec::with_capacity(groups.len() * 5 / 4);
    let mut latest = [None, None];
    for (index, group) in groups.iter().enumerate() {
        if !continues[index] {
            latest = [None, None];
        }
        let rows = [group[0]..group[1], group[2]..group[3]];
        let lengths = [0, 1].map(|side| {
            let lengths = &atoms.tables[side].lengths;
            ids[side][rows[side].clone()].iter().map(|&id| lengths[id as usize]).sum::<usize>()
        });
        let [ours, theirs] = [0, 1].map(|side| {
            let spaced = !continues[index] && lengths[side] == lengths[1 - side] + 1;
            positions(&atoms.tables[side], ids[side], rows[side].clone(), spaced, &mut latest[side])
        });
        for (student, teacher) in ours.into_iter().zip(theirs) {
            terms.push(Term { group: index, sides: [student, teacher] });
            if student.atom != teacher.atom {
                break;
            }
        }
    }
    terms
}

/// One side's position before each atom of a group. Leaves its last token in `latest`.
fn positions<'a>(
    table: &'a Table,
    ids: &[i64],
    rows: Range<usize>,
    spaced: bool,
    latest: &mut Option<Latest<'a>>,
) -> Vec<Position<'a>> {
    let mut positions = Vec::new();
    for row in rows.clone() {
        // A token whose leading space is taken away or handed to it is under way before its first atom.
        let respaced = match &table.lending {
            _ if row == rows.start => spaced.then_some(&table.unspaced),
            Some(lending) if lending.lends[ids[row - 1] as usize] => Some(&lending.spaced),
            _ => None,
        };
        let (under_way, splits) = (respaced.is_some(), respaced.unwrap_or(&table.whole));
        let atoms = splits.of(ids[row] as u32);
        positions.extend(atoms.iter().enumerate().map(|(depth, &atom)| match depth {
            0 if !under_way => Position { latest: *latest, following: Some(row), atom },
            _ => Position {
                latest: Some(Latest::new(row, splits, &atoms[..depth])),
                following: None,
                atom,
            },
        }));
        *latest = Some(Latest::new(row, splits, atoms));
    }
    positions
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::vocabulary::Vocabulary;

    #[test]
    fn an_indent_lends_its_last_space_to_the_next_word() {
        let student = Vocabulary::of(&["   ", "    ", "x", " x"]);
        let atoms = Atoms::new([&student, &student], [6, 6], [true, false]);
        let terms = walk(&atoms, [&[3, 4], &[2, 5]], &[[0, 2, 0, 2]], &[false]);
        let realised = Vec::from_iter(terms.iter().map(|term| term.sides.map(|side| side.atom)));
        assert_eq!(realised, [[3, 3], [6, 6]]);
    }

    #[test]
    fn a_number_is_walked_digit_by_digit_and_then_reads_the_row_before() {
        let student = Vocabulary::of(&["2", "0", "4", "20", "204"]);
        let teacher = Vocabulary::of(&["2", "0", "4"]);
        let atoms = Atoms::new([&student, &teacher], [7, 5], [false; 2]);
        let terms =
            walk(&atoms, [&[5, 0], &[2, 3, 0]], &[[0, 1, 0, 2], [1, 2, 2, 3]], &[false, true]);
        let following =
            Vec::from_iter(terms.iter().map(|term| term.sides.map(|side| side.following)));
        assert_eq!(following, [[Some(0), Some(0)], [None, Some(1)], [Some(1), Some(2)]]);
        let after_twenty = terms[2].sides[0].latest.unwrap();
        assert_eq!(
            (after_twenty.row, Vec::from_iter(after_twenty.branches())),
            (0, vec![(5, REST), (6, 5)])
        );
    }
}

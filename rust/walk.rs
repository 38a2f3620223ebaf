//! Walks along the text, and says before each step which tokens could write what comes next.
//!
//! A side's *candidates* are the tokens that it could have written in place of a realised one, and that
//! have agreed with the text at every step since. Each leaves the walk in a term where its class is not
//! the text's. So the realised classes' probabilities multiply to that of the realised tokens.

use std::ops::Range;

use crate::align::Group;
use crate::atoms::{Atoms, Beginning, Beginnings, Cursor, REST, STOP, Shift, Table};

/// For how many groups after its own a candidate is followed.
pub const LOOK_BACK: usize = 4;

/// A token of some row, with the atom that it goes on with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Branch {
    pub row: u32,
    pub id: u32,
    /// [`REST`] for one that has ended, since no row says what would follow it.
    pub atom: u32,
}

/// The tokens of a row that begin with the atom that its realised token `id` has just spelled.
///
/// They can be thousands, and few outlast the next step, so a walk lists only those that do.
#[derive(Clone, Copy)]
pub struct Siblings {
    pub row: u32,
    pub id: u32,
    pub atom: u32,
    pub shift: Option<Shift>,
}

impl Siblings {
    fn all(self, table: &Table, lengths: &[usize]) -> impl Iterator<Item = Candidate> {
        self.among(table.beginnings(self.shift, lengths).of(self.atom), lengths)
    }

    fn going_on_with(
        self,
        next: u32,
        table: &Table,
        lengths: &[usize],
    ) -> impl Iterator<Item = Candidate> {
        self.among(table.beginnings(self.shift, lengths).of_both(self.atom, next), lengths)
    }

    fn among(self, beginnings: &[Beginning], lengths: &[usize]) -> impl Iterator<Item = Candidate> {
        beginnings.iter().filter(move |of| of.id != self.id).map(move |of| Candidate {
            branch: Branch { row: self.row, id: of.id, atom: of.next },
            at: of.start.map(|at| at + lengths[self.atom as usize] as Cursor),
        })
    }
}

/// Where one side stands before a step.
#[derive(Clone, Default)]
pub struct Position {
    /// In the order of their rows.
    pub branches: Vec<Branch>,
    /// Further branches, at least one, until [`Term::expand`] lists them.
    pub siblings: Option<Siblings>,
    /// A row of which every id is a further branch, likewise.
    pub shifted: Option<(u32, Shift)>,
    /// The row of the token that begins here. `None` in mid-token.
    pub following: Option<usize>,
    /// The atom that comes next in the text.
    pub atom: u32,
}

impl Position {
    /// Whether a branch, listed or not, goes on with `atom`.
    pub fn has_branch(&self, atom: u32, table: &Table, lengths: &[usize]) -> bool {
        let in_siblings = |of: Siblings| of.going_on_with(atom, table, lengths).next().is_some();
        let in_row = |(_, shift)| !table.beginnings(Some(shift), lengths).of(atom).is_empty();
        self.branches.iter().any(|branch| branch.atom == atom)
            || self.siblings.is_some_and(in_siblings)
            || self.shifted.is_some_and(in_row)
    }
}

/// One comparison of the two sides' next atom.
#[derive(Clone, Default)]
pub struct Term {
    pub group: usize,
    /// How many terms of the same student token come before it.
    pub depth: usize,
    /// Whether that token has bytes left, so that a later term may count on this one.
    pub goes_on: bool,
    pub sides: [Position; 2],
}

impl Term {
    /// Makes `whole` this term with every branch listed, in the memory that it has.
    pub fn expand(&self, atoms: &Atoms, whole: &mut Self) {
        (whole.group, whole.depth, whole.goes_on) = (self.group, self.depth, self.goes_on);
        for (side, listed) in whole.sides.iter_mut().enumerate() {
            let (position, table) = (&self.sides[side], &atoms.tables[side]);
            (listed.following, listed.atom) = (position.following, position.atom);
            listed.branches.clone_from(&position.branches);
            if let Some(siblings) = position.siblings {
                listed.branches.extend(siblings.all(table, &atoms.lengths).map(|of| of.branch));
            }
            if let Some((row, shift)) = position.shifted {
                let candidates = whole_row(row, table.beginnings(Some(shift), &atoms.lengths));
                listed.branches.extend(candidates.map(|of| of.branch));
            }
        }
    }
}

/// The terms that [`visit`] finds, with every branch listed.
pub fn walk(atoms: &Atoms, ids: [&[i64]; 2], groups: &[Group], continues: &[bool]) -> Vec<Term> {
    let mut terms = Vec::with_capacity(groups.len() * 5 / 4);
    visit(atoms, ids, groups, continues, |term| {
        let mut whole = Term::default();
        term.expand(atoms, &mut whole);
        terms.push(whole);
    });
    terms
}

/// Calls `see` with each term of `groups`, whose `ids` must be within the tables.
///
/// `continues[g]` says whether group `g` directly follows the one before, in the same completion.
pub fn visit(
    atoms: &Atoms,
    ids: [&[i64]; 2],
    groups: &[Group],
    continues: &[bool],
    mut see: impl FnMut(&Term),
) {
    let mut term = Term::default();
    let mut sides = [0, 1].map(|side| Walker::new(&atoms.tables[side], &atoms.lengths, ids[side]));
    for (index, group) in groups.iter().enumerate() {
        let oldest = if continues[index] { index.saturating_sub(LOOK_BACK) } else { index };
        for (side, walker) in sides.iter_mut().enumerate() {
            walker.enter(group[2 * side]..group[2 * side + 1], groups[oldest][2 * side]);
        }
        // Most groups are one token that both sides have, which needs no spelling.
        if let Some(atom) = sides[0].whole_atom()
            && sides[1].whole_atom() == Some(atom)
        {
            (term.group, term.depth, term.goes_on) = (index, 0, false);
            for (walker, position) in sides.iter_mut().zip(&mut term.sides) {
                walker.pass_whole_atom(atom, position);
            }
            see(&term);
            continue;
        }
        let is_stop = sides.iter().all(Walker::is_at_stop);
        if !continues[index] && !is_stop {
            let lengths = sides.each_ref().map(Walker::group_length);
            for (side, walker) in sides.iter_mut().enumerate() {
                walker.has_extra_space = lengths[side] == lengths[1 - side] + 1;
            }
        }
        let [student, teacher] = &mut sides;
        // The teacher's special tokens are no text, but the student must learn not to write its own.
        while student.reach_token(false) && teacher.reach_token(!is_stop) {
            let [student_side, teacher_side] = &mut term.sides;
            student.describe(student_side);
            teacher.describe(teacher_side);
            let is_stray = student.is_at_stray() && student.can_begin_with(teacher_side.atom);
            (term.group, term.depth) = (index, student.steps);
            let realised = [student_side.atom, teacher_side.atom];
            let lengths = realised.map(|atom| atoms.lengths[atom as usize]);
            let step =
                lengths[0].min(lengths[1]).min(student.rest().len()).min(teacher.rest().len());
            student.advance(step, if is_stray { &[] } else { &realised });
            if step > 0 {
                teacher.advance(step, &realised);
            }
            if is_stray {
                student_side.atom = teacher_side.atom;
            }
            if student_side.following.is_some()
                || student_side.shifted.is_some()
                || student_side.branches.len() + student_side.siblings.iter().len() > 1
            {
                term.goes_on = !student.rest().is_empty();
                see(&term);
            }
            if is_stop {
                student.leave_token();
                teacher.leave_token();
                break;
            }
        }
    }
}

struct Candidate {
    branch: Branch,
    /// `None` if it has parted from the text without leaving the realised class.
    at: Option<Cursor>,
}

impl Candidate {
    fn new(table: &Table, row: u32, id: u32, at: Option<Cursor>) -> Self {
        Self { branch: Branch { row, id, atom: table.atom_at(at) }, at }
    }

    fn is(&self, row: usize, id: u32) -> bool {
        (self.branch.row as usize, self.branch.id) == (row, id)
    }

    fn after(&self, table: &Table, text: &[u8]) -> Self {
        let Branch { row, id, .. } = self.branch;
        let at = self.at.filter(|&at| table.rest(id, at).starts_with(text));
        Self::new(table, row, id, at.map(|at| at + text.len() as Cursor))
    }
}

fn whole_row(row: u32, ids: &Beginnings) -> impl Iterator<Item = Candidate> {
    let candidate = move |&Beginning { id, start, atom, .. }| Candidate {
        branch: Branch { row, id, atom },
        at: start,
    };
    ids.all.iter().map(candidate)
}

/// One side.
struct Walker<'a> {
    table: &'a Table,
    lengths: &'a [usize],
    ids: &'a [i64],
    /// The group's tokens that have not begun.
    rows: Range<usize>,
    has_extra_space: bool,
    /// The row, the id and the place of the realised token that is being spelled.
    token: Option<(usize, u32, Cursor)>,
    /// How many steps have been taken in it.
    steps: usize,
    /// Whether nothing of `token` is spelled, so that its whole row is still in question.
    is_fresh: bool,
    /// Set while every id of `token`'s row is a candidate, which is too many to list.
    shift: Option<Shift>,
    /// `token` is among them unless it is fresh or shifted.
    candidates: Vec<Candidate>,
    /// Further candidates, of a row no earlier than any of those.
    siblings: Option<Siblings>,
}

impl<'a> Walker<'a> {
    fn new(table: &'a Table, lengths: &'a [usize], ids: &'a [i64]) -> Self {
        let (rows, candidates) = (0..0, Vec::new());
        Self {
            table,
            lengths,
            ids,
            rows,
            has_extra_space: false,
            token: None,
            steps: 0,
            is_fresh: false,
            shift: None,
            candidates,
            siblings: None,
        }
    }

    fn enter(&mut self, rows: Range<usize>, oldest_row: usize) {
        self.close_token();
        self.candidates.retain(|candidate| candidate.branch.row as usize >= oldest_row);
        self.siblings.take_if(|siblings| (siblings.row as usize) < oldest_row);
        self.rows = rows;
    }

    fn id(&self, row: usize) -> u32 {
        self.ids[row] as u32
    }

    /// The atom that is this side's whole group.
    fn whole_atom(&self) -> Option<u32> {
        self.table.whole_atom(self.id(self.rows.start)).filter(|_| self.rows.len() == 1)
    }

    /// Does for such a group what `reach_token`, `describe` and `advance` would.
    #[inline(always)]
    fn pass_whole_atom(&mut self, atom: u32, position: &mut Position) {
        let (row, id) = (self.rows.start, self.id(self.rows.start));
        position.branches.clear();
        (position.siblings, position.shifted) = (self.siblings, None);
        (position.following, position.atom) = (Some(row), atom);
        if self.siblings.is_some() || !self.candidates.is_empty() {
            position.branches.extend(self.candidates.iter().map(|of| of.branch));
            self.follow(self.table.spelling(id), &[atom]);
        }
        let siblings = Siblings { row: row as u32, id, atom, shift: None };
        self.siblings = self.table.has_siblings(id).then_some(siblings);
    }

    fn is_at_stop(&self) -> bool {
        self.rows.len() == 1 && self.table.atom(self.table.start(self.id(self.rows.start))) == STOP
    }

    fn group_length(&self) -> usize {
        self.rows.clone().map(|row| self.table.spelling(self.id(row)).len()).sum()
    }

    fn can_begin_with(&self, atom: u32) -> bool {
        !self.table.beginnings(None, self.lengths).of(atom).is_empty()
    }

    /// Whether a token begins here that no encoder would have written.
    fn is_at_stray(&self) -> bool {
        self.is_fresh && self.token.is_some_and(|(_, id, _)| !self.table.is_text(id))
    }

    fn rest(&self) -> &'a [u8] {
        self.token.map_or(&[], |(_, id, at)| self.table.rest(id, at))
    }

    /// Moves past tokens that are spelled to their end. Returns whether the group has another.
    fn reach_token(&mut self, skips_empty: bool) -> bool {
        loop {
            if self.is_fresh && skips_empty && self.rest().is_empty() {
                self.leave_token();
            }
            let lends = self.token.is_some_and(|(_, id, _)| self.table.lends(id))
                && self.rest().len() == 1
                && self.rows.clone().next().is_some_and(|row| self.table.is_text(self.id(row)));
            if self.is_fresh || !(lends || self.rest().is_empty()) {
                return true;
            }
            let Some(row) = self.rows.next() else { return false };
            self.close_token();
            self.open(row, lends);
        }
    }

    /// A token whose leading space is handed to it or taken away is under way before its first atom.
    fn open(&mut self, row: usize, is_lent_space: bool) {
        let (table, id) = (self.table, self.id(row));
        let stripped = std::mem::take(&mut self.has_extra_space).then_some(Shift::Stripped);
        self.shift = is_lent_space.then_some(Shift::Lent).or(stripped);
        (self.steps, self.is_fresh) = (0, self.shift.is_none());
        let start = self.shift.map_or(table.start(id), |shift| table.shifted_start(id, shift));
        self.token = Some((row, id, start));
        if let Some(shift) = self.shift.take_if(|_| !table.is_text(id)) {
            self.list_row(row, &table.shift_all(shift, Some(id), self.lengths));
        }
    }

    fn list_row(&mut self, row: usize, ids: &Beginnings) {
        if let Some(siblings) = self.siblings.take() {
            self.candidates.extend(siblings.all(self.table, self.lengths));
        }
        self.candidates.extend(whole_row(row as u32, ids));
    }

    /// From here on, the next row speaks for the realised token.
    fn close_token(&mut self) {
        if let Some((row, id, _)) = self.token.take() {
            if let Some(shift) = self.shift.take() {
                self.list_row(row, self.table.beginnings(Some(shift), self.lengths));
            }
            self.candidates.retain(|other| !other.is(row, id));
        }
        self.is_fresh = false;
    }

    fn leave_token(&mut self) {
        self.shift = None;
        self.close_token();
        self.candidates.clear();
        self.siblings = None;
    }

    fn describe(&self, position: &mut Position) {
        let (row, _, at) = self.token.expect("`reach_token` found one");
        position.branches.clear();
        position.branches.extend(self.candidates.iter().map(|of| of.branch));
        position.siblings = self.siblings;
        position.shifted = self.shift.map(|shift| (row as u32, shift));
        position.following = self.is_fresh.then_some(row);
        position.atom = self.table.atom(at);
    }

    /// Spells `step` bytes, and keeps the realised token and the candidates that had an atom in `realised`.
    fn advance(&mut self, step: usize, realised: &[u32]) {
        let (table, (row, id, at)) = (self.table, self.token.expect("`reach_token` found one"));
        let text = &self.rest()[..step];
        self.candidates.retain(|other| !other.is(row, id));
        self.follow(text, realised);
        let (row, end, shift) = (row as u32, step as Cursor, self.shift.take());
        if std::mem::take(&mut self.is_fresh) || shift.is_some() {
            for atom in distinct(realised) {
                let beginnings = table.beginnings(shift, self.lengths).of(atom);
                let mut others = beginnings.iter().filter(|other| other.id != id);
                if atom > REST && atom == table.atom(at) && step == self.lengths[atom as usize] {
                    self.siblings = others.next().map(|_| Siblings { row, id, atom, shift });
                } else {
                    let begun =
                        others.map(|other| Candidate::new(table, row, other.id, other.start));
                    self.candidates.extend(begun.map(|other| other.after(table, text)));
                }
            }
        }
        // A token with no bytes has none left to be predicted.
        self.candidates.extend((step > 0).then(|| Candidate::new(table, row, id, Some(at + end))));
        self.steps += 1;
        self.token = Some((row as usize, id, at + end));
    }

    /// Keeps the candidates that have an atom in `realised`, and moves them past `text`.
    fn follow(&mut self, text: &[u8], realised: &[u32]) {
        self.candidates.retain(|other| realised.contains(&other.branch.atom));
        if let Some(siblings) = self.siblings.take() {
            for atom in distinct(realised) {
                self.candidates.extend(siblings.going_on_with(atom, self.table, self.lengths));
            }
        }
        self.candidates.iter_mut().for_each(|other| *other = other.after(self.table, text));
    }
}

fn distinct(realised: &[u32]) -> impl Iterator<Item = u32> {
    realised.chunk_by(PartialEq::eq).map(|same| same[0])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::vocabulary::Vocabulary;

    fn atoms(student: &[&str], teacher: &[&str], whole_indents: [bool; 2]) -> Atoms {
        let widths = [student.len() + 2, teacher.len() + 2];
        Atoms::new([&Vocabulary::of(student), &Vocabulary::of(teacher)], widths, whole_indents)
    }

    fn following(terms: &[Term]) -> Vec<[Option<usize>; 2]> {
        terms.iter().map(|term| term.sides.each_ref().map(|side| side.following)).collect()
    }

    #[test]
    fn an_indent_lends_its_last_space_to_the_next_word() {
        let tokens = ["   ", "    ", "x", " x"];
        let atoms = atoms(&tokens, &tokens, [true, false]);
        let terms = walk(&atoms, [&[3, 4], &[2, 5]], &[[0, 2, 0, 2]], &[false]);
        let realised = terms.iter().map(|term| term.sides.each_ref().map(|side| side.atom));
        assert_eq!(Vec::from_iter(realised), [[3, 3], [6, 6]]);
    }

    #[test]
    fn a_number_is_walked_digit_by_digit_and_then_reads_the_row_before() {
        let atoms = atoms(&["2", "0", "4", "20", "204"], &["2", "0", "4"], [false; 2]);
        let terms =
            walk(&atoms, [&[5, 0], &[2, 3, 0]], &[[0, 1, 0, 2], [1, 2, 2, 3]], &[false, true]);
        assert_eq!(following(&terms), [[Some(0), Some(0)], [None, Some(1)], [Some(1), Some(2)]]);
        assert_eq!(terms[2].sides[0].branches, [Branch { row: 0, id: 6, atom: 5 }]);
    }

    #[test]
    fn crossing_spellings_are_walked_to_their_end() {
        let student = ["ri", "vers", "ide", "river", "s"];
        let atoms = atoms(&student, &["ri", "vers", "ide", "river", "s", "side"], [false; 2]);
        let terms = walk(&atoms, [&[2, 3, 4], &[5, 7]], &[[0, 3, 0, 2]], &[false]);
        let rows = Vec::from_iter(following(&terms).iter().filter_map(|sides| sides[0]));
        assert_eq!(rows, [0, 1, 2]);
    }

    #[test]
    fn a_longer_token_that_fits_the_text_ends_as_the_rest() {
        let atoms =
            atoms(&["2", "0", "4", "8", "20", "48", "204"], &["2", "0", "4", "8"], [false; 2]);
        let terms =
            walk(&atoms, [&[6, 7], &[2, 3, 4, 5]], &[[0, 1, 0, 2], [1, 2, 2, 4]], &[false, true]);
        assert_eq!(terms[3].sides[0].branches[0], Branch { row: 0, id: 8, atom: REST });
    }
}
